"""A model of the swapped kernel's time. Its constants are fitted to an H100, and serve only to rank plans."""

from collections.abc import Sequence

from coda_agent.compiler.layout.packing import BLOCK
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.planner import size_class
from coda_agent.compiler.products import Loop
from coda_agent.compiler.source import ceil_div
from coda_agent.compiler.swapped.geometry import keeps_products_in_flight, stage_bytes, weight_bytes
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block

# Bytes a nanosecond: from memory, from the L2 cache, into one multiprocessor, and as a program first fills its rings.
MEMORY, CACHE, INTAKE, FILLING = 2760, 10100, 173, 924
# Nanoseconds: for a launch, for a program's start, for a copy to land, and for a step's barriers.
LAUNCH, START, LATENCY, BARRIERS = 874, 710, 857, 24
# To widen a block of weights: among other warpgroups, and for one alone.
WIDENING, WIDENING_ALONE = 77, 92
# To multiply a block by one token, and the fewest tokens that it is ever charged for.
PRODUCT, LEAST_CHARGED = 1.32, 54
DRAINING = 0.145  # the share of a step's shorter half that shows, if its products do not stay in flight
# For each result: staged, and handed over. Then for a cluster to meet, and what that costs the programs beside it.
STAGING, HANDING_OVER, MEETING, CROWDING = 0.063, 0.136, 367, 858
CACHED_BYTES = 40_000_000  # of dense weights, which may then be in the L2 cache
REGISTERS, SHARED_OVERHEAD = 65536, 1024  # of a multiprocessor; bytes for each program


def nanoseconds(block: Block, loops: Sequence[Loop], plan: Plan, target: Target) -> float:
    """Programs run in waves. A wave takes as long as one program, one multiprocessor's work, or its bytes."""
    rows = block.batch * size_class(block)
    matrices, row_tiles = float(block.batch), float(block.batch * ceil_div(size_class(block), plan.tile_m))
    if block.experts:
        matrices = block.expert_count * (1 - (1 - 1 / block.expert_count) ** rows)
        row_tiles = rows / plan.tile_m + matrices / 2 if rows >= matrices * plan.tile_m else matrices
    tokens, split = rows / row_tiles, plan.split_k > 1
    dense_bytes = sum(2 * matrices * len(loop.rights) * block.width * loop.depth for loop in loops)
    cold = block.quantized or bool(block.experts) or dense_bytes > CACHED_BYTES

    results = tokens * plan.tile_n * len(block.accumulators) * (HANDING_OVER if split else STAGING)
    life, work, fetched, weights = START + results + MEETING * split, results + CROWDING * split, 0.0, 0.0
    for loop in loops:
        steps, in_flight = ceil_div(loop.depth, plan.tile_k * plan.split_k), keeps_products_in_flight(loop, plan)
        size = plan.tile_n * weight_bytes(loop, plan.tile_k) + 2 * tokens * plan.tile_k
        blocks, lead = plan.tile_n * plan.tile_k / BLOCK**2, plan.stages - in_flight
        loading, widening = size / INTAKE, blocks * len(loop.packed) * WIDENING
        product = blocks * len(loop.rights) * PRODUCT * max(plan.tile_m, LEAST_CHARGED)
        busy = _longest(loading, widening, product)
        alone = _longest(busy, blocks * len(loop.packed) * WIDENING_ALONE * 4 / plan.warps) + BARRIERS
        alone += 0 if in_flight else DRAINING * min(loading + widening, product)
        life += steps * _longest(alone, LATENCY * (1 if cold else 0.4) / lead) + min(lead, steps) * size / FILLING
        work += steps * busy
        fetched += steps * size
        weights += steps * plan.tile_n * weight_bytes(loop, plan.tile_k) * matrices / row_tiles * cold

    def wave(programs: float) -> float:
        each = -(-programs // target.multiprocessors)
        return _longest(life, each * work, programs * weights / MEMORY, programs * fetched / CACHE) if programs else 0

    places = target.multiprocessors * _resident(block, loops, plan, target)
    full, rest = divmod(row_tiles * ceil_div(block.width, plan.tile_n) * plan.split_k, places)
    return LAUNCH + full * wave(places) + wave(rest)


def _resident(block: Block, loops: Sequence[Loop], plan: Plan, target: Target) -> int:
    """How many programs fit on one multiprocessor."""
    threads, results = 32 * plan.warps, plan.tile_m * plan.tile_n * len(block.accumulators)
    widened = max(len(loop.packed) for loop in loops) * plan.tile_n * plan.tile_k // (32 * threads)
    registers = results // threads + (56 + 8 * min(widened, 4) if widened else 48)
    shared = max(plan.stages * stage_bytes(loops, plan), 4 * results * (plan.split_k == 1))
    by_shared = (target.shared_bytes + SHARED_OVERHEAD) // (shared + SHARED_OVERHEAD)
    return max(1, min(by_shared, REGISTERS // (threads * 8 * ceil_div(registers, 8))))


def _longest(*times: float) -> float:
    """A little more than the longest, since things that overlap never do so perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)
