"""The portable back end: plain Triton, with pointers and masks, and one program for each tile."""

import torch

from coda_agent.compiler.epilogue import Epilogue, Frame
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.partials import Partials
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.products import Loop, loops_of
from coda_agent.compiler.source import IMPORTS, Code, Emitted, Parameters
from coda_agent.primitives.ir import Block, Reduction


def fp32_precision() -> str:
    """PyTorch's own setting for fp32 products."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def emit(block: Block, plan: Plan, memory: Memory) -> tuple[Emitted, dict[Reduction, Partials]]:
    parameters = Parameters()
    height = parameters.size("M", block.height)
    loops = loops_of(block, memory)
    epilogue = Epilogue(block, plan, memory, parameters)
    products = Code()
    for index in range(len(block.accumulators)):
        products.add(f"acc{index} = tl.zeros(({plan.tile_m}, {plan.tile_n}), tl.float32)", block.line)
    for index, loop in enumerate(loops):
        _multiply(products, loop, parameters.size(f"K{index}", loop.depth, aligned=True), epilogue)
    epilogue.emit()

    counts = [parameters.size(name, getattr(epilogue, name)) for name in ("row_tiles", "column_tiles")]
    code = Code()
    code.add(f"batch, row_tile, column_tile = tiles.locate(tl.program_id(0), {', '.join(counts)}, {plan.group})")
    code.add(f"first_row, row_end = batch * {height} + row_tile * {plan.tile_m}, (batch + 1) * {height}")
    code.add("row_part, strip = batch * row_tiles + row_tile, column_tile")
    for part in (epilogue.before, products, epilogue.body, epilogue.after):
        code.extend(part)
    source = IMPORTS + "\n\n" + code.as_function("@triton.jit", "kernel", parameters.names)
    grid = block.batch * epilogue.row_tiles * epilogue.column_tiles
    options = (("num_warps", plan.warps), ("num_stages", plan.stages))
    return Emitted(source, tuple(parameters.by_key.values()), grid, options), epilogue.partials


def _multiply(code: Code, loop: Loop, depth: str, epilogue: Epilogue) -> None:
    block, plan, parameters = epilogue.block, epilogue.plan, epilogue.parameters
    frame = Frame(epilogue.placement.accumulator)
    batch = "batch" if block.batch > 1 else None
    rows = epilogue.name(code, "operand_rows", f"row_tile * {plan.tile_m} + tl.arange(0, {plan.tile_m})")
    columns = epilogue.name(code, "operand_columns", epilogue.columns(frame, "column_tile"))
    left_mask = [f"({rows} < M)[:, None]"]
    right_mask = [f"({columns} < {epilogue.width(frame)})[None, :]"] if epilogue.ragged else []
    if loop.depth % plan.tile_k:
        left_mask.append(f"(ks < {depth})[None, :]")
        right_mask.append(f"(ks < {depth})[:, None]")

    def load(address: str, masks: list[str]) -> str:
        return f"tl.load({address}, {' & '.join(masks)}, 0.0)" if masks else f"tl.load({address})"

    precision = fp32_precision() if loop.left.dtype == torch.float32 else None
    suffix = depth.removeprefix("K")  # Triton lets no name change its type from one loop to the next
    with code.under(f"for first_k in range(0, {depth}, {plan.tile_k})"):
        code.add(f"ks = first_k + tl.arange(0, {plan.tile_k})")
        address = parameters.address("a", loop.left, batch, f"{rows}[:, None]", "ks[None, :]")
        code.add(f"left{suffix} = {load(address, left_mask)}")
        for index, right in loop.rights.items():
            address = parameters.address("b", right, batch, f"{columns}[None, :]", "ks[:, None]")
            code.add(f"right{suffix} = {load(address, right_mask)}")
            code.add(f"acc{index} = arithmetic.dot(left{suffix}, right{suffix}, acc{index}, {precision!r})", block.line)
