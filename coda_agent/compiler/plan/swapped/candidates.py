"""Chooses plans for the swapped kernel: a few tilings, with each split of K, ranked by `costs.py`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.swapped.costs import nanoseconds
from coda_agent.compiler.plan.swapped.geometry import is_brief, stage_bytes, swapped_obstacle
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import Hints
from coda_agent.primitives.lanes import ceil_div, padded

SHORTLIST = 4
MODEL_ERROR = 0.3  # a plan that seems this much slower than the best is not worth compiling
LEAST_TOKENS, FEW_TOKENS, MOST_TOKENS = 8, 32, 128  # of a tile
# Up to so many rows a dense product is likely to be faster with its operands swapped, and up to so many it may be.
FEW_ROWS, SOME_ROWS = 64, 128
SPLITS = (1, 2, 4, 8)  # a cluster has at most 8 programs
MAX_SCRATCH_BYTES = 2**25  # the shares of a split K should stay in the L2 cache
ACCUMULATOR_REGISTERS = 128
RESERVED_SHARED_BYTES = 2048
# With a producer: the tokens, and the columns of all accumulators. A taller tile widens each weight less often.
FED_TILINGS = ((256, 128), (128, 256), (128, 128), (64, 256), (64, 128))
LEAST_FED_ROWS, MOST_SPLIT_WAVES = 128, 2
BUSY = 0.75  # the share of multiprocessors from which such a plan is the likeliest
# What a column of a tile costs, in products with one token: to widen a weight, and to hand a share's result over.
WIDENING_TOKENS, HANDING_OVER = 128, 768
FED_STEPS, FED_STAGES, LEAST_FED_STAGES = (128, 64), 6, 3  # the longer step of K is faster, where its ring fits
# The columns of all a tile's accumulators, the step of K, the stages and the warps: by whether the weights are
# quantized, and whether a tile has few tokens.
TILINGS = {
    (False, True): [(64, 128, 4, 4), (64, 256, 4, 4), (128, 64, 4, 4)],
    (False, False): [
        (64, 64, 4, 4),
        (64, 128, 3, 4),
        (64, 128, 6, 4),
        (128, 64, 3, 4),
        (128, 64, 6, 4),
        (256, 64, 6, 8),
    ],
    (True, True): [(64, 128, 4, 4), (64, 256, 6, 4), (128, 128, 4, 4), (256, 64, 4, 4)],
    (True, False): [(64, 128, 4, 4), (128, 64, 4, 4), (128, 128, 6, 8), (256, 64, 6, 8)],
}


def swapped_plans(work: Workload) -> list[Plan]:
    """Likeliest first."""
    times = {plan: nanoseconds(work, plan) for plan in feasible_plans(work)}
    ranked = sorted(times, key=times.__getitem__)[:SHORTLIST]
    ranked = [plan for plan in ranked if times[plan] < times[ranked[0]] * (1 + MODEL_ERROR)]
    fed = with_producer(work)[:2]
    ranked = ranked[: SHORTLIST - len(fed)]
    busy = fed and _programs(work, fed[0]) >= BUSY * work.target.multiprocessors
    return [*fed, *ranked] if busy else [*ranked, *fed]


def _programs(work: Workload, plan: Plan) -> int:
    return work.tile_count(plan.tile_m, plan.tile_n) * plan.split_k


def with_producer(work: Workload) -> list[Plan]:
    """The plans for a quantized product that is bound by the tensor cores, if this is one. Likeliest first."""
    loops, plans = [loop for loop in work.loops if not is_brief(work, loop)], list[Plan]()
    suited = all(len(loop.packed) == len(loop.rights) and loop.left.suits_tma for loop in loops)
    if work.experts or work.size_class < LEAST_FED_ROWS or not suited:
        return plans
    for tokens, columns in FED_TILINGS:
        tile_n = columns // padded(work.block.accumulator_count)
        if work.size_class < tokens or tile_n < max(work.placement.least_chunk, 2 * BLOCK):
            continue
        for step in FED_STEPS:
            plan = Plan("hopper", tokens, tile_n, step, tile_n, FED_STAGES, warps=8, swapped=True, fed=True)
            room = (work.target.shared_bytes - RESERVED_SHARED_BYTES) // stage_bytes(work, plan)
            if room >= LEAST_FED_STAGES:
                # Larger clusters would leave multiprocessors idle. Each share needs a step.
                splits = (1, 2) if min(loop.depth for loop in loops) > step else (1,)
                plans += [replace(plan, stages=min(plan.stages, room), split_k=split) for split in splits]
                break

    def waves(plan: Plan) -> int:
        return ceil_div(_programs(work, plan), work.target.multiprocessors)

    def time(plan: Plan) -> float:
        product = (plan.tile_m + WIDENING_TOKENS) * sum(loop.depth for loop in loops) / plan.split_k
        return waves(plan) * plan.tile_n * (product + (plan.split_k > 1) * HANDING_OVER * plan.tile_m)

    return sorted((plan for plan in plans if plan.split_k == 1 or waves(plan) <= MOST_SPLIT_WAVES), key=time)


def with_swapped_rivals(dense: list[Plan], work: Workload) -> list[Plan]:
    """The dense kernel's plans for a block, and among them some of this kernel's if the block has few rows."""
    if work.block.height > SOME_ROWS or work.block.hints != Hints() or work.whole_rows or swapped_obstacle(work):
        return dense
    narrow = swapped_plans(work)
    return [*narrow[:3], dense[0]] if work.block.height <= FEW_ROWS else [*dense[:2], *narrow[:2]]


def feasible_plans(work: Workload) -> Iterator[Plan]:
    block, count, least = work.block, work.block.accumulator_count, max(work.placement.least_chunk, BLOCK)
    for tokens, split in itertools.product(_heights(work), SPLITS):
        places = block.batch * work.size_class + min(work.experts, work.size_class) * tokens
        if split > 1 and 4 * split * places * block.width * count > MAX_SCRATCH_BYTES:
            continue
        for columns, step, stages, warps in TILINGS[block.quantized, tokens <= FEW_TOKENS]:
            tile_n = max(columns // padded(count), least, 16 * warps)
            plan = Plan("hopper", tokens, tile_n, step, tile_n, stages, warps=warps, split_k=split, swapped=True)
            room = (work.target.shared_bytes - RESERVED_SHARED_BYTES) // stage_bytes(work, plan)
            steps = ceil_div(max(loop.depth for loop in work.loops), step)
            if room > 1 and split <= steps and tokens * tile_n * count <= ACCUMULATOR_REGISTERS * 32 * warps:
                yield replace(plan, stages=min(stages, room, max(steps, 2)))


def _heights(work: Workload) -> list[int]:
    """How many tokens a tile may have. Blocks with the same ids share their route only if they agree on that."""
    columns = padded(work.block.accumulator_count) * max(work.placement.least_chunk, BLOCK)
    most = min(MOST_TOKENS, ACCUMULATOR_REGISTERS * 128 // columns)
    if work.experts:
        # Room for a popular expert's rows saves widening its weights twice, and is nearly free up to 16 tokens.
        # Past 64, an empty place costs more than a second tile does.
        mean = padded(ceil_div(work.size_class, work.experts))
        wanted = max(LEAST_TOKENS, min(4 * mean, 16), min(2 * mean, 64), mean // 2)
        return [min(wanted, most)]
    tallest = min(max(work.size_class, LEAST_TOKENS), most)
    return [tallest, *(height for height in (64, 32, 16) if height < tallest and work.size_class <= 8 * height)]
