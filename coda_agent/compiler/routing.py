"""The launch that sorts rows by expert, for all the blocks that share their ids."""

from coda_agent.compiler.device.routes import MAX_HEIGHT
from coda_agent.compiler.memory import Route
from coda_agent.compiler.source import Code, Emitted, Parameters, triton_kernel
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import padded

IDS_PER_WARP = 256
LEAST_STEP, MOST_STEP = 256, 4096


def emit(route: Route, target: Target) -> Emitted:
    assert route.height <= MAX_HEIGHT.value
    parameters, code = Parameters(), Code()
    (row_count,), (stride,) = route.ids.shape, route.ids.strides
    step = min(max(padded(max(row_count, 1)), LEAST_STEP), MOST_STEP)
    arguments = [
        parameters.pointer("ids", route.ids),
        "1" if stride == 1 else parameters.stride("stride", stride, aligned=False),
        parameters.size("row_count", row_count),
        parameters.size("expert_count", route.expert_count),
        parameters.size("height", route.height),
        parameters.size("capacity", route.capacity),
    ]
    tables = [parameters.pointer(name, getattr(route, name)) for name in ("count", "experts", "sizes", "rows")]
    code.add(f"route = {', '.join(tables)}")
    code.add(f"routes.sort({', '.join(arguments)}, route, {max(padded(route.expert_count), 64)}, {step})")
    grid = min(route.expert_count, target.multiprocessors) if row_count else 0
    return triton_kernel(code, parameters, grid, target, max(step // IDS_PER_WARP, 4), modules=["routes"])


def experts_met(block: Block) -> float:
    """How many experts get a row, on average, if each row's is drawn evenly."""
    return block.expert_count * (1 - (1 - 1 / block.expert_count) ** block.rows)


def needs_idle_tiles(block: Block) -> bool:
    """Whether tiles with no rows must run the epilogue all the same: each has its own partials of a column."""
    return any(reduction.axis == "column" for reduction in block.reductions)
