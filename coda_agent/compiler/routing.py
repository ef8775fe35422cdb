"""The launch that sorts rows by expert, for all the blocks that share their ids."""

from coda_agent.compiler.device.routes import RUN
from coda_agent.compiler.memory import Route
from coda_agent.compiler.source import Code, Emitted, Parameters, ceil_div, triton_kernel
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import padded

LEAST_STEP, MOST_STEP = 128, 4096  # ids that are counted at once
MOST_WARPS = 16
TILES_BY_EXPERTS = 4096  # the most pairs that are compared at once


def emit(route: Route, target: Target) -> Emitted:
    parameters, code = Parameters(), Code()
    (row_count,), (stride,) = route.ids.shape, route.ids.strides
    bins, step = max(padded(route.expert_count), 32), min(max(padded(max(row_count, 1)) // 2, LEAST_STEP), MOST_STEP)
    tiles = max(TILES_BY_EXPERTS // max(bins, 256), 1)
    runs = ceil_div(row_count, RUN.value)
    grid = min(max(runs, ceil_div(route.capacity, tiles)), target.multiprocessors)
    ids = [
        parameters.pointer("ids", route.ids),
        parameters.stride("stride", stride, aligned=False),
        parameters.size("row_count", row_count),
        parameters.size("expert_count", route.expert_count),
    ]
    tables = [parameters.pointer(name, getattr(route, name)) for name in ("count", "experts", "sizes", "rows")]
    share = parameters.size("share", ceil_div(runs, max(grid, 1)) * RUN.value)
    capacity = parameters.size("capacity", route.capacity)
    code.add(f"ids, route = ({', '.join(ids)}), ({', '.join(tables)})")
    code.add(
        f"routes.sort(ids, route, {share}, {capacity}, {route.height}, {padded(route.height)}, {bins}, {step}, {tiles})"
    )
    return triton_kernel(code, parameters, grid, target, min(step // 32, MOST_WARPS), modules=["routes"])


def experts_met(block: Block) -> float:
    """How many experts get a row, on average, if each row's is drawn evenly."""
    return block.expert_count * (1 - (1 - 1 / block.expert_count) ** block.rows)


def needs_idle_tiles(block: Block) -> bool:
    """Whether tiles with no rows must run the epilogue all the same: each has its own partials of a column."""
    return any(reduction.axis == "column" for reduction in block.reductions)
