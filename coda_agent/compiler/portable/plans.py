"""The portable back end's plans for a block. The first is used as it is; the tuner times them all."""

import torch

from coda_agent.compiler.plan import Plan
from coda_agent.compiler.planner import size_class
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import padded, place


def portable_plans(block: Block, target: Target) -> list[Plan]:
    least, count = max(place(block).least_chunk, 16), padded(max(len(block.accumulators), 1))
    height, width = max(size_class(block), 16), max(padded(max(block.width, 1)), least)
    if target.interpreted:
        shapes = [(128, 128 * count, 64)]
    elif not block.accumulators:
        down_columns = any(reduction.axis == "column" for reduction in block.reductions)
        shapes = [(64, 128, 0)] if down_columns else [(8, 512, 0), (32, 128, 0)]
    elif any(term.left.dtype == torch.float32 for term in block.terms):
        shapes = [(64, 64, 32), (128, 128, 32)]
    else:
        shapes = [(128, 128, 64), (128, 256, 64), (64, 128, 64), (64, 64, 64)]
    plans = []
    for rows, columns, tile_k in shapes:
        tile_n = max(min(columns // count, width), least)
        # A tile that had to be widened gives up rows.
        tile_m = min(max(rows * columns // max(tile_n * count, columns), 16 if tile_k else 1), height)
        stage_bytes = max((tile_m + tile_n * count) * tile_k * block.dtype.itemsize, 1)
        stages = max(1, min(target.shared_bytes // stage_bytes, 4 if tile_k else 1))
        warps = 8 if tile_m * tile_n * count >= (128 * 128 if tile_k else 64 * 128) else 4
        plans.append(Plan("portable", tile_m, tile_n, tile_k, tile_n, stages, warps=warps))
    plans = list(dict.fromkeys(plans))
    return [
        plan for plan in plans if block.hints.tile in ((plan.tile_m, plan.tile_n), (plan.tile_m, plan.tile_n * count))
    ] or plans
