"""What the dense kernel can take, and how a plan divides its registers and shared memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from coda_agent.compiler.memory import Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Loop, Workload
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Node, Store, Tile
from coda_agent.primitives.lanes import is_power_of_two, padded

STEP = 64  # of K
SWIZZLE_BYTES = 128
SCRATCH_BYTES = 2048
STAGING_BUFFERS = 2  # of each consumer, for its TMA stores
MAX_INPUT_BYTES = 32 * 1024  # of one chunk
MAX_ACCUMULATOR_COLUMNS = 256  # that one step of K multiplies, which is also the widest wgmma


def dense_obstacle(work: Workload) -> str:
    """Why the dense kernel cannot take this block, or "" if it can."""
    if reason := work.hopper_obstacle(MAX_ACCUMULATOR_COLUMNS):
        return reason
    if not work.operands_suit_tma:
        return "an operand has no contiguous dimension, or its rows are not 16-byte aligned"
    return ""


def piece_width(plan: Plan) -> int:
    """Gluon's tensors are a power of two wide, so an accumulator of 192 columns is three pieces of 64."""
    return plan.tile_n & -plan.tile_n


def runs_of(loops: Sequence[Loop], count: int) -> list[tuple[int, ...]]:
    """The accumulators that share a wgmma, which then reads their left operand from shared memory once."""
    majors = [{right.suits_tma for right in loop.rights.values()} for loop in loops]
    alike = all(len(major) == 1 for major in majors)
    fused = alike and all(len(loop.rights) == count for loop in loops)
    return [tuple(range(count))] if fused else [(index,) for index in range(count)]


def accumulators_in_slot(work: Workload) -> int:
    """How many right operands a slot of the ring has room for. Products that take turns, as KL's two do, share it."""
    return 1 if all(len(loop.rights) == 1 for loop in work.loops) else work.block.accumulator_count


@functools.lru_cache
def column_shares(block: Block) -> dict[Node, float]:
    """Each value's lanes for one of the accumulator's. One that repeats across heads has its reader's."""
    shares: dict[Node, float] = defaultdict(lambda: 1.0)
    for node in reversed([node for node in ir.walk(block.results) if node.width]):
        if isinstance(node.type, Tile) and not node.type.repeats:
            shares[node] = (node.width or 0) / max(block.width, 1)
        for operand in node.operands:
            shares.setdefault(operand, shares[node])
    return shares


@dataclass(frozen=True)
class TmaInput:
    tensor: Strided  # [batch, M, columns]
    lanes: int
    repeats: bool  # across the block's width
    bytes: int  # of one chunk of one run of the epilogue
    offset: int  # from the start of that chunk's inputs


class Geometry:
    def __init__(self, work: Workload, plan: Plan) -> None:
        self.work, self.block, self.plan = work, work.block, plan
        self.runs = runs_of(work.loops, self.block.accumulator_count)
        self.piece_width = piece_width(plan)
        self.pieces = plan.tile_n // self.piece_width  # of each accumulator
        self.passes = plan.sharers // plan.team  # runs of the epilogue that one consumer makes for a tile
        self.chunks = plan.tile_n // plan.chunk
        # Inputs that ride the ring borrow the first run's slots, so they need no memory of their own.
        self.ring_slot_bytes = len(self.runs[0]) * plan.tile_n * STEP * 2
        self.tma_inputs = self._tma_inputs() if plan.ring_inputs or plan.input_slots else {}
        self.buffers_inputs = bool(plan.input_slots and self.tma_inputs)
        self.input_bytes = sum(item.bytes for item in self.tma_inputs.values())
        # The inputs of each stage that has some, and how many fetches of a chunk's inputs a consumer makes for a tile.
        by_stage = [[node for node in self.tma_inputs if node in stage.nodes] for stage in work.stages]
        self.fetching = {stage: nodes for stage, nodes in enumerate(by_stage) if nodes}
        self.fetches = self.passes * len(self.fetching) * self.chunks
        self.members = work.column_tiles(plan) if work.whole_rows else 1  # of the team of thread blocks that hold a row
        self.chunk_input_pitch = padded(max(self.input_bytes * plan.sharers, 1))
        self.chunks_per_slot = math.gcd(self.chunks, self.ring_slot_bytes // self.chunk_input_pitch)
        self.store_boxes = {store: box for store in self.block.stores if (box := self._store_box(store))}
        row_bytes = [box * store.target.dtype.itemsize for store, box in self.store_boxes.items()]
        self.staging_row_bytes = max(row_bytes, default=0)

    def rights_of(self, run: int) -> str:
        """The name of the memory that holds a run's right operands."""
        return f"rights{run if accumulators_in_slot(self.work) > 1 else 0}"

    @property
    def stage_bytes(self) -> int:
        return (self.plan.tile_m + self.plan.tile_n * accumulators_in_slot(self.work)) * STEP * 2

    @property
    def epilogue_bytes(self) -> int:
        """The shared memory that the ring cannot have."""
        plan = self.plan
        each = STAGING_BUFFERS * plan.rows * self.staging_row_bytes + plan.input_slots * self.input_bytes
        # A result that TMA cannot store changes its layout in Triton's scratch, so that its stores coalesce.
        each += SCRATCH_BYTES * (len(self.store_boxes) < len(self.block.stores))
        return plan.consumer_count * each

    def ring_box(self, item: TmaInput, sharer: str) -> str:
        """The index of one consumer's box of an input, in a ring that is seen as boxes of that size."""
        first = item.offset * self.plan.sharers // item.bytes
        within = f"chunk % {self.chunks_per_slot} * {self.chunk_input_pitch // item.bytes} + {first}"
        return f"slot * {self.ring_slot_bytes // item.bytes} + {within} + {sharer}"

    def _store_box(self, store: Store) -> int | None:
        """The columns of the boxes in which TMA would send it, or None if it cannot."""
        target = self.work.memory.find_writable(store.target).in_batches(self.block.batch)
        lanes = self.work.placement.of(store.value).count(self.plan.chunk)
        return min(lanes, SWIZZLE_BYTES // target.dtype.itemsize) if target.moves_in_boxes(lanes) else None

    def _tma_inputs(self) -> dict[Node, TmaInput]:
        plan, shares, candidates = self.plan, column_shares(self.block), []
        for node in ir.walk(self.block.results):
            if node.op is ir.LOAD and isinstance(node.type, Tile) and node.type.by_row and node.width:
                tensor, lanes = self.work.memory.find(node.attribute), int(plan.chunk * shares[node])
                whole_boxes = not node.type.repeats or (lanes and tensor.shape[-1] % lanes == 0)
                if not node.operands and whole_boxes and lanes <= 256 and is_power_of_two(lanes):
                    tensor = tensor.in_batches(self.block.batch)
                    item = TmaInput(tensor, lanes, node.type.repeats, plan.rows * lanes * tensor.dtype.itemsize, 0)
                    candidates += [(node, item)] if tensor.moves_in_boxes(lanes) else []
        room = self.ring_slot_bytes // plan.sharers if plan.ring_inputs else MAX_INPUT_BYTES
        inputs, offset = {}, 0
        for node, item in sorted(candidates, key=lambda candidate: -candidate[1].bytes):
            if offset + item.bytes <= room:
                inputs[node] = replace(item, offset=offset)
                offset += item.bytes
        return inputs
