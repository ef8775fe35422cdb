"""Chooses plans for the dense kernel. The first is used as it is; the tuner times them all."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from coda_agent.compiler.plan import Consumers, Plan
from coda_agent.compiler.plan.dense.costs import STEPS_IN_LOCKSTEP, tile_costs
from coda_agent.compiler.plan.dense.geometry import (
    MAX_ACCUMULATOR_COLUMNS,
    STEP,
    Geometry,
    accumulators_in_slot,
    piece_width,
)
from coda_agent.compiler.plan.dense.scheduling import BlockSchedule, schedule_of
from coda_agent.compiler.plan.dense.tile_loop import UNROLLED_CODE_BYTES, code_bytes
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Hints
from coda_agent.primitives.lanes import ceil_div, is_power_of_two, padded

SHORTLIST = 3
MODEL_ERROR = 0.05
MAX_STAGES, LEAST_STAGES = 8, 4
CHUNKS = (64, 32)  # 32 registers a thread for each value, or 16 where that would spill
RESERVED_SHARED_BYTES = 3 * 1024  # barriers, and Triton's scratch for a column's reduction
NARROWEST_PIECE = 32  # of a tile that is no power of two wide: each is a load of its own
LONG_RUN = 2  # tiles for each multiprocessor
CACHED_OPERAND_BYTES = 16 << 20
LONELY_BYTES = 256 << 10  # of the right operands: a tile with more is slow if most multiprocessors have none
LEAST_SPLIT_STEPS = 16  # for each share of K, or handing the sums over costs more than it saves
# Consumers, the tile's rows, and the columns of all its accumulators together.
ARRANGEMENTS: list[tuple[Consumers, int, int]] = [
    ("cooperative", 128, 384),  # only for products that take turns
    ("cooperative", 128, 256),
    ("pingpong", 128, 192),
    ("pingpong", 128, 160),
    ("pingpong", 128, 128),
    ("cooperative", 128, 192),
    ("cooperative", 128, 128),
    ("pingpong", 64, 256),
    ("pingpong", 64, 128),
    ("cooperative", 128, 96),
    ("cooperative", 128, 64),
    ("single", 64, 192),
    ("single", 64, 128),
    ("single", 64, 96),
    ("single", 64, 64),
    ("single", 64, 32),
]
Arrangement = tuple[Consumers, int, int, int]


def dense_plans(work: Workload) -> list[Plan]:
    """The solver's choice, then the best ways to run the next few arrangements."""
    if not (feasible := eligible_plans(work)):
        return []
    schedules = [schedule_of(work, plan) for plan in feasible]
    ranked = rank(work, schedules, SHORTLIST)

    def against_shortlist(schedule: BlockSchedule, height: int = 0) -> float:
        times = [some.cycles(tiles_each(work, some.plan, height)) for some in (schedule, *ranked)]
        return times[0] / min(times[1:])

    # In a long product the thread blocks can drift apart, and then share less in L2. The largest tile suffers least.
    widest = max((plan.tile_n for plan in feasible if plan.consumers == "cooperative"), default=0)
    if (largest := ("cooperative", 128, widest, 1)) not in {arrangement(some.plan) for some in ranked}:
        others = rank(work, [some for some in schedules if arrangement(some.plan) == largest], 1)
        ranked += [other for other in others if against_shortlist(other) < 1 + 2 * MODEL_ERROR]
    # The fewest rows of the class may fill the GPU with other tiles than the most do.
    others = rank(work, schedules, 1, work.fewest_rows)
    ranked += [other for other in others if against_shortlist(other, work.fewest_rows) < 1 - MODEL_ERROR]
    return [schedule.filled_plan() for schedule in ranked]


def eligible_plans(work: Workload) -> list[Plan]:
    """A hint that no plan meets is ignored, since hints change no result."""
    feasible = list(feasible_plans(work))
    feasible = [plan for plan in feasible if plan.consumers == work.block.hints.schedule] or feasible
    feasible = work.with_hinted_tile(feasible) or feasible
    feasible = [plan for plan in feasible if not _overhangs(work, plan, feasible)]
    return [plan for plan in feasible if not _drifts(work, plan)] or feasible


def _overhangs(work: Workload, plan: Plan, others: list[Plan]) -> bool:
    """Whether a narrower tile of the same kind is already as wide as the block, as it is for an adapter's rank."""
    alike = (other for other in others if (other.consumers, other.tile_m) == (plan.consumers, plan.tile_m))
    return any(work.block.width <= other.tile_n < plan.tile_n for other in alike)


def _drifts(work: Workload, plan: Plan) -> bool:
    """Over a long K such a plan ties in the tuner's short bursts, and then loses 10 to 20% under sustained load."""
    steps = sum(ceil_div(loop.depth, STEP) for loop in work.loops)
    long = steps > STEPS_IN_LOCKSTEP and tiles_each(work, plan) > LONG_RUN
    roomy = plan.tile_n * accumulators_in_slot(work) >= 192 and plan.tile_m == 128 and plan.stages > LEAST_STAGES
    return long and plan.consumers == "pingpong" and not roomy


def rank(work: Workload, schedules: list[BlockSchedule], count: int, height: int = 0) -> list[BlockSchedule]:
    """The fastest schedule of each of the `count` fastest arrangements. One whose bound rules it out is not solved."""
    bounds = [schedule.least_cycles(tiles_each(work, schedule.plan, height)) for schedule in schedules]
    best: dict[Arrangement, tuple[float, BlockSchedule]] = {}
    for bound, schedule in sorted(zip(bounds, schedules, strict=True), key=itemgetter(0)):
        plan, times = schedule.plan, sorted(cycles for cycles, _ in best.values())
        if len(times) >= count and bound >= times[count - 1]:
            break
        to_beat = best[arrangement(plan)][0] if arrangement(plan) in best else math.inf
        if bound < to_beat and (cycles := schedule.cycles(tiles_each(work, plan, height))) < to_beat:
            best[arrangement(plan)] = cycles, schedule
    return [schedule for _, schedule in sorted(best.values(), key=itemgetter(0))[:count]]


def arrangement(plan: Plan) -> Arrangement:
    return plan.consumers, plan.tile_m, plan.tile_n, plan.split_k


def tiles_each(work: Workload, plan: Plan, height: int = 0) -> int:
    """How many tiles, or shares of one, the busiest multiprocessor makes; by default for the block's size class."""
    # A cluster lies within one of the chip's eight parts, and some of those have no room for a last one.
    resident = work.target.multiprocessors - (8 * (plan.split_k - 2) if plan.split_k > 2 else 0)
    if work.whole_rows:
        resident -= resident % work.column_tiles(plan)
    return ceil_div(work.tile_count(plan.tile_m, plan.tile_n, height) * plan.split_k, resident)


def feasible_plans(work: Workload) -> Iterator[Plan]:
    """Each tiling that the block fits, with each way to fetch its inputs and the deepest ring that fits."""
    loads = [node for node in ir.walk(work.block.results) if node.view and node.width]
    room = work.target.shared_bytes - RESERVED_SHARED_BYTES
    for tiling in dict.fromkeys(_tilings(work)):
        for plan in _ways_to_fetch(work, tiling):
            geometry = Geometry(work, plan)
            stages = (room - geometry.epilogue_bytes) // geometry.stage_bytes
            if plan.input_slots and stages < LEAST_STAGES:
                continue
            rolled = geometry.passes > 1 and code_bytes(tile_costs(work, plan), plan) > UNROLLED_CODE_BYTES
            plan = replace(plan, stages=min(stages, MAX_STAGES), rolled=rolled)
            yield replace(plan, prefetch=True)
            if any(node not in geometry.tma_inputs for node in loads):
                yield plan


def _ways_to_fetch(work: Workload, plan: Plan) -> Iterator[Plan]:
    # A ping-pong consumer that held a slot for its epilogue would stall the other one's product.
    may_ride = plan.consumers != "pingpong" and plan.split_k == 1 and not work.whole_rows
    riding = replace(plan, ring_inputs=True)
    if may_ride and is_power_of_two(plan.tile_n * work.block.accumulator_count):
        yield from [riding] if Geometry(work, riding).tma_inputs else []
    if Geometry(work, replace(plan, input_slots=1)).tma_inputs:
        chunks = plan.tile_n // plan.chunk * plan.sharers // plan.team
        yield from (replace(plan, input_slots=slots) for slots in (2, 1) if slots <= chunks)
    yield plan


def _tilings(work: Workload) -> Iterator[Plan]:
    count, least = work.block.accumulator_count, max(work.placement.least_chunk, 16)
    # A column's reduction holds a whole chunk of its own while it crosses the threads.
    most_registers = 160 if work.reduces_columns else 192
    steps = min(ceil_div(loop.depth, STEP) for loop in work.loops)
    for (consumers, tile_m, columns), widest in itertools.product(ARRANGEMENTS, CHUNKS):
        tile_n = max(columns // padded(count), least)
        chunk = max(least, math.gcd(tile_n, widest))
        plan = Plan("hopper", tile_m, tile_n, STEP, chunk, 2, consumers=consumers)
        if work.whole_rows and not _suits_whole_rows(work, plan):
            continue
        plan = plan if work.whole_rows else _shared_loads(work, plan)
        accumulator_registers = tile_m // plan.team * tile_n * count // 128
        too_wide = tile_n * accumulators_in_slot(work) > MAX_ACCUMULATOR_COLUMNS
        if too_wide or accumulator_registers > most_registers or tile_n % chunk:
            continue
        if tile_n > piece_width(plan) < NARROWEST_PIECE:
            continue
        if accumulator_registers > 128 and chunk > max(least, CHUNKS[-1]):
            continue
        if consumers != "pingpong" or tiles_each(work, plan) > 1 or work.block.hints != Hints():
            yield plan
        for shares in (2, 4) if consumers != "pingpong" and not work.whole_rows else ():
            split = replace(plan, split_k=shares, multicast=False)
            if steps >= LEAST_SPLIT_STEPS * shares and tiles_each(work, split, work.fewest_rows) == 1:
                yield split


def _suits_whole_rows(work: Workload, plan: Plan) -> bool:
    """With few rows, one team would read all the weights while the rest of the chip stood idle."""
    few = 4 * work.tile_count(plan.tile_m, plan.tile_n) <= work.target.multiprocessors
    right_bytes = sum(2 * loop.depth * len(loop.rights) * plan.tile_n for loop in work.loops)
    return work.holds_rows(plan) and not (few and right_bytes > LONELY_BYTES and work.column_tiles(plan) > 1)


def _shared_loads(work: Workload, plan: Plan) -> Plan:
    """How a product of many rounds of tiles spares the L2 cache."""
    if tiles_each(work, plan, work.fewest_rows) < LONG_RUN or work.size_class < plan.group * plan.tile_m:
        return plan
    # A group's left operands should stay in the cache while its columns go by.
    depth = sum(loop.depth for loop in work.loops)
    group = 2 * plan.group if 2 * plan.group * plan.tile_m * depth * 2 <= CACHED_OPERAND_BYTES else plan.group
    # Ping-pong tiles of 192 columns measure no faster with multicast, which ties two thread blocks' pace together.
    widest = plan.consumers == "pingpong" and plan.tile_n * accumulators_in_slot(work) >= 192
    return replace(plan, group=group, multicast=not widest)
