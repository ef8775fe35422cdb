"""What one output tile of a block asks of a multiprocessor under a plan, counted from the block's IR."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from coda_agent.compiler.device.arithmetic import INSTRUCTIONS
from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.plan import WGMMA_ROWS, Plan, sharing
from coda_agent.compiler.plan.dense.geometry import STEP, Geometry, column_shares
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import ir
from coda_agent.primitives.fitting import WIDEN
from coda_agent.primitives.groups import GROUP
from coda_agent.primitives.ir import Block, Node, Tile
from coda_agent.primitives.lanes import ceil_div

# ALU and special-function instructions for each element. The device functions state their own.
MAPS: dict[str, tuple[float, float]] = {
    **dict.fromkeys([ir.ACCUMULATOR.name, WIDEN.name, "negate", "abs"], (0, 0)),
    **dict.fromkeys(["add", "subtract"], (0.5, 0)),  # half of them join a multiplication
    **dict.fromkeys(["exp2", "sqrt", "rsqrt"], (1, 1)),
    **dict.fromkeys(["log", "log2"], (20, 0)),
    "divide": (4, 1),
    **INSTRUCTIONS,
}
MULTIPROCESSORS = 132
MULTICAST_SHARE = 0.9  # Not a half: without multicast, the hardware merges some neighbours' loads by itself.
STEPS_IN_LOCKSTEP = 128  # Over a longer K, thread blocks drift apart and lose as much as multicast saves.
HALF_LINES = 1.3  # Boxes whose rows are half a cache line.
MEETING = 10  # What it costs a team to share its row statistics, in passes through shared memory.
ACROSS_WARPS = 2  # More ALU instructions for each element of a column's reduction: its rows lie in other threads.


@dataclass(frozen=True)
class TileCosts:
    """Bytes and instructions are for a whole tile; `*_registers` are bytes in one warp group."""

    steps: int  # of K
    step_flops: int
    step_bytes: int
    step_demand: int  # bytes that it asks of the L2 cache, times the share of the multiprocessors that do so
    step_reads: int  # bytes that its MMAs read from shared memory
    staging_bytes: int  # of shared memory that the ring cannot have
    chunks: int
    alu: float
    sfu: float
    ring_bytes: int  # of inputs that ride the operands' ring
    buffered_bytes: int  # of inputs that a consumer fetches by TMA
    read_bytes: int  # of inputs that plain loads fetch in every chunk
    store_bytes: int
    exchanges: int  # passes through shared memory, each between two barriers
    accumulator_registers: int
    working_registers: int


def tile_costs(work: Workload, plan: Plan) -> TileCosts:
    block, geometry = work.block, Geometry(work, plan) if plan.backend == "hopper" else None
    nodes = _values(block)
    chunks, shares = plan.tile_n // plan.chunk * (geometry.passes if geometry else 1), column_shares(block)

    @functools.cache
    def elements(node: Node) -> float:
        """How many of a value a tile makes. A thread holds two of an MMA's 64 rows, so a vector has 32 copies."""
        by_row = isinstance(node.type, Tile) and node.type.by_row
        by_row &= not (node.view and not node.operands and work.memory.find(node.view).alike_rows % plan.rows == 0)
        return (plan.tile_m if by_row else 32 * plan.sharers) * plan.tile_n * shares[node]

    def size(node: Node) -> float:
        assert node.view
        return elements(node) * node.view.dtype.itemsize

    instructions = _instructions(block)
    riding = geometry.tma_inputs if geometry else {}
    read = sum(size(node) for node in nodes if node.view and node not in riding and node.op is ir.LOAD)
    ring = sum(size(node) for node in riding)
    stored = [elements(store.value) * store.target.dtype.itemsize for store in block.stores]
    down_columns = sum(reduction.axis == "column" for reduction in block.reductions)
    meetings = (len(work.stages) - 1) * geometry.passes if geometry and geometry.members > 1 else 0

    loops = [(ceil_div(loop.depth, plan.tile_k * plan.split_k), len(loop.rights) * plan.tile_n) for loop in work.loops]
    steps = sum(count for count, _ in loops)
    columns = sum(count * width for count, width in loops) // max(steps, 1)
    depth_bytes = plan.tile_k * max((term.left.dtype.itemsize for term in block.terms), default=0)
    mmas = len(geometry.runs) if geometry else 1
    groups = plan.team if geometry else ceil_div(plan.warps, 4)
    # Beside the accumulators live a chunk's inputs or what has become of them, one packed result, and any prefetch.
    in_hand = max(ring + read, 4 * _kept_elements(block, elements))
    working = (in_hand + max(stored, default=0) + read * (plan.prefetch and chunks > 1)) / chunks
    crowd = min(1.0, work.tile_count(plan.tile_m, plan.tile_n) * plan.split_k / MULTIPROCESSORS)
    return TileCosts(
        steps=steps,
        step_flops=plan.tile_m * columns * depth_bytes,  # in bf16's worth: fp32 operands take twice as long
        step_bytes=(plan.tile_m + columns) * depth_bytes,
        step_demand=round((plan.tile_m + columns * _right_weight(geometry, steps)) * depth_bytes * crowd),
        step_reads=plan.tile_m // WGMMA_ROWS * (columns + WGMMA_ROWS * mmas) * depth_bytes,
        staging_bytes=geometry.epilogue_bytes if geometry else 0,
        chunks=chunks,
        alu=sum(round(alu * elements(node)) for (alu, _), node in instructions),
        sfu=sum(round(sfu * elements(node)) for (_, sfu), node in instructions),
        ring_bytes=round(ring * plan.ring_inputs),
        buffered_bytes=round(ring * (not plan.ring_inputs)),
        read_bytes=round(read),
        store_bytes=round(sum(stored)),
        exchanges=chunks * (len(stored) + down_columns) + meetings * MEETING,
        accumulator_registers=plan.tile_m * plan.tile_n * block.accumulator_count * 4 // groups,
        working_registers=round(working / groups),
    )


def _right_weight(geometry: Geometry | None, steps: int) -> float:
    """What a byte of the right operands asks of the L2 cache, beside one of the left."""
    if not geometry:
        return 1.0
    n_major = any(not right.suits_tma for loop in geometry.work.loops for right in loop.rights.values())
    shared = geometry.plan.multicast and steps <= STEPS_IN_LOCKSTEP
    return (HALF_LINES if n_major and geometry.piece_width < STEP else 1.0) * (MULTICAST_SHARE if shared else 1.0)


def _kept_elements(block: Block, elements: Callable[[Node], float]) -> float:
    """The most elements that wait, while one result leaves, for later ones; less the accumulators that they replace."""
    return max([0.0, *(sum(map(elements, kept)) - sum(map(elements, spent)) for kept, spent in _waiting(block))])


@functools.lru_cache
def _waiting(block: Block) -> list[tuple[list[Node], list[Node]]]:
    """As each result leaves: the values that later ones need, and the accumulators that have been read."""
    order = list(ir.walk(block.results))
    results, made, found = sorted(block.results, key=order.index), set[Node](), []
    for at, result in enumerate(results):
        made.update(ir.walk([result]))
        later = results[at + 1 :]
        kept = made & {*later, *(operand for node in ir.walk(later, made.__contains__) for operand in node.operands)}
        found.append(([node for node in kept if node.width], [node for node in made if node.op is ir.ACCUMULATOR]))
    return found


@functools.lru_cache
def _values(block: Block) -> list[Node]:
    return [node for node in ir.walk(block.results) if node.width]


@functools.lru_cache
def _instructions(block: Block) -> list[tuple[tuple[float, float], Node]]:
    """Each step of the epilogue: its instructions for an element, and the value whose elements it goes over."""
    steps: list[tuple[tuple[float, float], Node]] = [((1, 0), store.value) for store in block.stores]
    for node in _values(block):
        if node.op is GROUP:
            traits = traits_of(node.attribute[0])
            steps.append(((traits.alu, traits.sfu), node.operands[0]))
        elif not node.op.lanes:  # to move columns is only to rename registers
            steps.append((MAPS.get(node.op.name, (1, 0)), node))
    for reduction, alu, sfu in sharing.instructions(block.reductions):
        steps.append(((alu + ACROSS_WARPS * (reduction.axis == "column"), sfu), reduction.value))
    return steps
