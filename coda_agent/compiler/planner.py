"""Chooses plans for a block. The first is used as it is; the tuner times them all."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from coda_agent.compiler.hopper.geometry import MAX_ACCUMULATOR_COLUMNS, STEP, Geometry
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Consumers, Plan
from coda_agent.compiler.schedule.blocks import BlockSchedule, schedule_block
from coda_agent.compiler.source import ceil_div
from coda_agent.compiler.target import Target
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import padded, place

SHORTLIST = 3
MAX_STAGES = 8
CHUNK_ELEMENTS = (4096, 2048)  # for a consumer: 32 registers a thread for each value, or 16 where that would spill
RESERVED_SHARED_BYTES = 3 * 1024  # barriers, and Triton's scratch for a column's reduction
# Consumers, the tile's rows, and the columns of all its accumulators together.
ARRANGEMENTS: list[tuple[Consumers, int, int]] = [
    ("cooperative", 128, 256),
    ("pingpong", 128, 192),
    ("pingpong", 128, 128),
    ("cooperative", 128, 128),
    ("pingpong", 64, 256),
    ("pingpong", 64, 128),
    ("cooperative", 128, 64),
    ("single", 64, 128),
    ("single", 64, 64),
    ("single", 64, 32),
]


def size_class(block: Block) -> int:
    """The number of rows that a block is planned and tuned for, so that a similar number needs neither again."""
    return padded(max(block.height, 1))


def hopper_plans(block: Block, memory: Memory, target: Target) -> list[Plan]:
    """The solver's choice, then the best ways to run the next few arrangements."""
    feasible = _hinted(block, list(feasible_hopper_plans(block, memory, target)))
    ranked = rank(block, feasible, memory, target, SHORTLIST)
    # In case the model misjudges this epilogue, the tuner always sees the consumers arranged in a second way.
    unlike = [plan for plan in feasible if plan.consumers != ranked[0].plan.consumers]
    if unlike and len({schedule.plan.consumers for schedule in ranked}) == 1:
        ranked[-1:] = rank(block, unlike, memory, target, 1)
    return [schedule.filled_plan() for schedule in ranked]


def rank(block: Block, plans: list[Plan], memory: Memory, target: Target, count: int) -> list[BlockSchedule]:
    """The fastest schedule of each of the `count` fastest arrangements. One whose bound rules it out is not solved."""
    schedules = [schedule_block(block, plan, memory) for plan in plans]
    bounds = [schedule.least_cycles(tiles_each(block, schedule.plan, target)) for schedule in schedules]
    best: dict[tuple[Consumers, int, int], tuple[float, BlockSchedule]] = {}
    for bound, schedule in sorted(zip(bounds, schedules, strict=True), key=itemgetter(0)):
        plan, times = schedule.plan, sorted(cycles for cycles, _ in best.values())
        if len(times) >= count and bound >= times[count - 1]:
            break
        to_beat = best[arrangement(plan)][0] if arrangement(plan) in best else math.inf
        if bound < to_beat and (cycles := schedule.cycles(tiles_each(block, plan, target))) < to_beat:
            best[arrangement(plan)] = cycles, schedule
    return [schedule for _, schedule in sorted(best.values(), key=itemgetter(0))[:count]]


def arrangement(plan: Plan) -> tuple[Consumers, int, int]:
    return plan.consumers, plan.tile_m, plan.tile_n


def tiles_each(block: Block, plan: Plan, target: Target) -> int:
    """How many tiles the busiest multiprocessor makes."""
    tiles = block.batch * ceil_div(size_class(block), plan.tile_m) * ceil_div(block.width, plan.tile_n)
    return ceil_div(tiles, target.multiprocessors)


def feasible_hopper_plans(block: Block, memory: Memory, target: Target) -> Iterator[Plan]:
    """Each tiling that the block fits, with each way to fetch its inputs and the deepest ring that fits."""
    has_inputs = any(node.view and node.width for node in ir.walk(block.results))
    for plan in dict.fromkeys(_tilings(block, target)):
        geometry = Geometry(block, replace(plan, ring_inputs=True), memory)
        stages = (target.shared_bytes - RESERVED_SHARED_BYTES - geometry.staging_bytes) // geometry.stage_bytes
        plan = replace(plan, stages=min(stages, MAX_STAGES), prefetch=True)
        # A ping-pong consumer that held a slot for its epilogue would stall the other one's product.
        if geometry.ring_inputs and plan.consumers != "pingpong":
            yield replace(plan, ring_inputs=True)
        yield plan
        if has_inputs:
            yield replace(plan, prefetch=False)


def _tilings(block: Block, target: Target) -> Iterator[Plan]:
    count, least = len(block.accumulators), max(place(block).least_chunk, 16)
    for (consumers, tile_m, columns), elements in itertools.product(ARRANGEMENTS, CHUNK_ELEMENTS):
        tile_n = max(columns // padded(count), least)
        rows = tile_m // 2 if consumers == "cooperative" else tile_m
        chunk = max(least, math.gcd(tile_n, elements // rows))
        accumulator_registers = rows * tile_n * count // 128
        # The tiles in flight ask least of the L2 cache when they cover a square.
        group = 2 ** max(0, round(math.log2(target.multiprocessors * tile_n * count / tile_m) / 2))
        if tile_n * count <= MAX_ACCUMULATOR_COLUMNS and accumulator_registers <= 192 and tile_n % chunk == 0:
            yield Plan("hopper", tile_m, tile_n, STEP, chunk, 2, group, consumers=consumers)


def _hinted(block: Block, plans: list[Plan]) -> list[Plan]:
    """The plans that follow the author's hints. A hint that no plan meets is ignored, since hints change no result."""
    tile, schedule = block.hints.tile, block.hints.schedule
    count = len(block.accumulators)
    plans = [plan for plan in plans if plan.backend == "hopper" and plan.consumers == schedule] or plans
    exact = [plan for plan in plans if (plan.tile_m, plan.tile_n) == tile]
    return exact or [plan for plan in plans if (plan.tile_m, plan.tile_n * count) == tile] or plans
