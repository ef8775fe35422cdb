"""The portable back end's plans for a block. The first is used as it is; the tuner times them all."""

from dataclasses import replace

import torch

from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.stages import WIDEST_ROW, row_lanes
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import ceil_div, padded
from coda_agent.primitives.mainloops import Combine

SHORTLIST = 4
MAX_BOX = 256  # of TMA; also the longest step of K that warps do not divide among themselves
LEAST_DOT = 16  # rows, or columns
LEAST_SLICED = 8  # columns, which is the width of one `mma`
CHUNKS = (64, 32)  # the narrower is for an epilogue that would spill beside the largest tile
SWEEPING_WARPS = 16  # on a multiprocessor, which then has 128 registers for each thread
SWEEP_STAGES = 3  # the next two tiles are on their way, since so few warps would not hide the wait
STAGING_BYTES = 32 * 1024  # for an epilogue's boxes
# Rows, the columns of all accumulators together, the step of K, the most stages, and warps.
Tiling = tuple[int, int, int, int, int]
BY_DESCRIPTOR: list[Tiling] = [(128, 256, 64, 4, 8), (128, 128, 64, 3, 4), (64, 128, 64, 4, 4)]
BY_POINTER: list[Tiling] = [(128, 128, 64, 4, 8), (128, 256, 64, 4, 8), (64, 128, 64, 4, 4)]
SMALL: list[Tiling] = [(64, 64, 64, 5, 4), (64, 32, 128, 5, 4), (32, 32, 128, 5, 4)]
NARROWEST: Tiling = (16, 16, 256, 4, 4)
SLICED: list[Tiling] = [(32, 16, 512, 3, 8), (32, 16, 1024, 2, 16), (32, 8, 512, 3, 8)]  # warps share K
ONE_ROW: Tiling = (1, 8, 1024, 3, 8)
IN_FP32: list[Tiling] = [(64, 64, 32, 4, 4), (128, 128, 32, 4, 8)]


def takes_descriptors(work: Workload) -> bool:
    if not work.block.terms or work.experts or work.block.quantized or not work.target.is_hopper_or_later:
        return False
    movable = work.operands_suit_tma and all(each.dtype.itemsize == 2 for loop in work.loops for each in loop.operands)
    movable = movable and work.boxes_can_end_at_k
    return movable and work.placement.accumulator.period == 1 and work.placement.least_chunk <= MAX_BOX


def portable_plans(work: Workload) -> list[Plan]:
    block = work.block
    if work.target.interpreted and (block.terms or not work.whole_rows):
        return [_fitted(work, (128, 128 * _count(block), BLOCK * bool(block.terms), 1, 4))]
    plans = list(
        dict.fromkeys(_products(work) if block.terms else _whole_rows(work) if work.whole_rows else _passes(work))
    )
    plans = list(filter(work.holds_rows, plans))
    return work.with_hinted_tile(plans) or plans[:SHORTLIST]


def _products(work: Workload) -> list[Plan]:
    block, least = work.block, work.placement.least_chunk
    if any(term.left.dtype == torch.float32 for term in block.terms):
        return [_fitted(work, tiling) for tiling in IN_FP32]
    if takes_descriptors(work):
        usual, lean = (max(chunk, least) for chunk in CHUNKS)
        plans = [_fitted(work, tiling, STAGING_BYTES) for tiling in (*BY_DESCRIPTOR, *SMALL, NARROWEST)]
        if not work.whole_rows:
            plans = [replace(plan, chunk=min(plan.tile_n, usual)) for plan in plans]
            plans.insert(1, replace(plans[0], chunk=min(plans[0].chunk, lean)))
    else:
        deep = not block.quantized and max(term.left.shape[2] for term in block.terms) >= SLICED[0][2]
        sliced = [*SLICED[:-1], ONE_ROW] if block.height == 1 else SLICED
        narrow = sliced if deep and max(least, LEAST_DOT) * _count(block) <= 32 else [NARROWEST]
        # Few rows wait on memory, and many narrow tiles keep the most loads in flight.
        wide = BY_POINTER if _height(work) >= 64 else []
        plans = [_fitted(work, tiling) for tiling in wide + SMALL + narrow]
    return _busy_first(work, plans, work.target.multiprocessors * 3 // 4)


def _passes(work: Workload) -> list[Plan]:
    """A block with no product wants long rows, unless its partials are of columns, and 16 bytes a thread or more."""
    if work.reduces_columns:
        shapes = [(64, 128, 8), (16, 256, 1), (32, 128, 4), (16, 64, 4)]  # the second needs no shared memory
    elif isinstance(work.block.mainloop, Combine):
        shapes = [(1, 1024, 4), (2, 1024, 4), (1, 256, 1)]
    else:
        shapes = [(4, 512, 4), (8, 512, 4), (16, 128, 4), (32, 128, 4), (2, 512, 4)]
    width = padded(max(work.block.width, 1))
    # A narrow matrix gives the columns that it lacks to rows.
    tilings = [(rows * max(columns // width, 1), min(columns, width), 0, 1, warps) for rows, columns, warps in shapes]
    plans = [replace(_fitted(work, tiling), group=1) for tiling in tilings]
    plans = _busy_first(work, plans, work.target.multiprocessors)
    # A tile of whole rows can finish their statistics.
    by_rows = {reduction.axis for reduction in work.block.reductions} == {"row"}
    return [*_whole_rows(work)[:2], *plans] if by_rows and plans[0].tile_n < width <= WIDEST_ROW // 2 else plans


def _whole_rows(work: Workload) -> list[Plan]:
    """The plans of a block with no product that hold each row in registers, where those suffice."""
    if (tile_n := row_lanes(work.block)) > WIDEST_ROW:
        return []
    if work.target.interpreted:
        return [Plan("portable", WIDEST_ROW // tile_n, tile_n, 0, tile_n, 1, 1, sweepers=2 * work.reduces_columns)]
    if work.reduces_columns:
        return _sweeps(tile_n)
    # The elements of a tile, and of a thread.
    tilings = [(max(size, tile_n), each) for size in (2048, 4096) for each in (16, 32)]
    plans = [
        Plan("portable", size // tile_n, tile_n, 0, tile_n, 1, 1, min(size // each // 32, 16)) for size, each in tilings
    ]
    return _busy_first(work, plans, work.target.multiprocessors)


def _sweeps(tile_n: int) -> list[Plan]:
    """Warps lie side by side along a row, so that a thread has the same columns in every tile."""
    plans = []
    for each, columns in ((16, 8), (32, 16), (8, 8), (16, 16)):  # of a thread: its elements, and its columns
        warps = min(max(tile_n // columns // 32, 1), 16)
        rows = max(each * 32 * warps // tile_n, 1)
        sweepers = SWEEPING_WARPS // warps
        plans.append(Plan("portable", rows, tile_n, 0, tile_n, SWEEP_STAGES, 1, warps, sweepers=sweepers))
    return plans


def _count(block: Block) -> int:
    return padded(max(block.accumulator_count, 1))


def _fitted(work: Workload, tiling: Tiling, reserved_bytes: int = 0) -> Plan:
    """A tiling, cut down to a small block or widened to hold its heads."""
    (rows, columns, tile_k, stages, warps), block, count = tiling, work.block, _count(work.block)
    least = max(work.placement.least_chunk, LEAST_SLICED if tile_k > MAX_BOX else LEAST_DOT)
    tile_n = max(min(columns // count, padded(max(block.width, 1))), least)
    # A tile that had to be widened gives up rows.
    tile_m = min(rows * columns // max(tile_n * count, columns), _height(work))
    tile_m = max(tile_m, LEAST_DOT if tile_k else 1)
    if tile_k > MAX_BOX and not work.experts:  # absent rows would cost as much to stage as the weights
        tile_m = min(tile_m, work.size_class)
    tile_k = min(tile_k, BLOCK) if block.quantized else tile_k
    stage_bytes = max((tile_m + tile_n * count) * tile_k * block.dtype.itemsize, 1)
    stages = max(1, min((work.target.shared_bytes - reserved_bytes) // stage_bytes, stages))
    warps = min(warps, 4) if 0 < tile_k <= MAX_BOX and tile_m * tile_n * count < 128 * 128 else warps
    return Plan("portable", tile_m, tile_n, tile_k, tile_n, stages, warps=warps)


def _height(work: Workload) -> int:
    """The most rows that a tile is likely to fill. An expert may well have twice its share."""
    if work.experts:
        return padded(ceil_div(2 * work.size_class, work.experts))
    return max(work.size_class, LEAST_DOT)


def _busy_first(work: Workload, plans: list[Plan], wanted: int) -> list[Plan]:
    """The plans that make enough tiles, in their order; then the others, most tiles first."""

    def shortfall(plan: Plan) -> int:
        row_tiles = max(ceil_div(work.size_class, plan.tile_m), min(work.experts, work.size_class))
        return max(0, wanted - work.block.batch * row_tiles * ceil_div(work.block.width, plan.tile_n))

    return sorted(plans, key=shortfall)
