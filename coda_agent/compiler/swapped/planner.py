"""Chooses plans for the swapped kernel, by a model of its latency, its bytes and its instructions."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from coda_agent.compiler import ptx, routing
from coda_agent.compiler.layout.packing import BLOCK
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.planner import size_class
from coda_agent.compiler.products import Loop, loops_of
from coda_agent.compiler.source import ceil_div
from coda_agent.compiler.swapped.geometry import stage_bytes
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import padded, place

SHORTLIST = 3
MAX_TOKENS = 128


def plans(block: Block, memory: Memory, target: Target) -> list[Plan]:
    """Likeliest first. A dense product with many rows has none: the other Hopper kernel is faster."""
    if not (block.experts or block.quantized) and block.height > MAX_TOKENS:
        return []
    loops = loops_of(block, memory)
    return sorted(feasible(block, loops, target), key=lambda plan: _cost(block, loops, plan, target))[:SHORTLIST]


def _tokens(block: Block) -> int:
    rows = 2 * padded(ceil_div(size_class(block), block.expert_count)) if block.experts else size_class(block)
    return min(max(rows, 8), MAX_TOKENS)


def _tiles(block: Block, plan: Plan) -> float:
    down = block.batch * ceil_div(size_class(block), plan.tile_m)
    return max(down, routing.experts_met(block) if block.experts else 0) * ceil_div(block.width, plan.tile_n)


def feasible(block: Block, loops: Sequence[Loop], target: Target) -> Iterator[Plan]:
    count, least = len(block.accumulators), max(place(block).least_chunk, BLOCK)
    tokens = max(min(_tokens(block), 16384 // padded(count * least)), 8)
    for tile_n, split in itertools.product((64, 128, 256), (1, 2, 4, 8) if hasattr(ptx, "_meet") else (1,)):
        if tile_n == least or (tile_n > least and tile_n * count <= min(256, 16384 // tokens)):
            step = 64 if tile_n * count > 128 or tokens > 32 else 128
            plan = Plan("hopper", tokens, tile_n, step, tile_n, 2, split_k=split, swapped=True)
            resident = min(ceil_div(int(_tiles(block, plan)) * split, target.multiprocessors), 2 if tokens > 32 else 4)
            stages = (target.shared_bytes // resident - 1024) // stage_bytes(loops, plan)
            steps = ceil_div(max(loop.depth for loop in loops), step * split)
            yield replace(plan, stages=max(min(stages, steps, 6), 2))


def _cost(block: Block, loops: Sequence[Loop], plan: Plan, target: Target) -> float:
    programs = _tiles(block, plan) * plan.split_k
    steps = sum(ceil_div(loop.depth, plan.tile_k * plan.split_k) for loop in loops)
    each = steps * stage_bytes(loops, plan) + 8000
    return max(ceil_div(int(programs), target.multiprocessors), 2) * each + 50000 * (plan.split_k > 1)
