"""Writes the portable kernel: one program for each tile, or a few persistent ones for each multiprocessor."""

from coda_agent.compiler.emit.epilogue import write_epilogue
from coda_agent.compiler.emit.kernels import KernelKind
from coda_agent.compiler.emit.portable.epilogue import DescriptorEpilogue, PointerEpilogue
from coda_agent.compiler.emit.portable.finishing import finish_rows
from coda_agent.compiler.emit.portable.mainloops import Products, combine
from coda_agent.compiler.emit.source import Code, triton_kernel
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.portable import portable_plans, takes_descriptors
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.mainloops import Combine, Product, Tiles


def emit(work: Workload, plan: Plan) -> Emitted:
    block, by_descriptor = work.block, takes_descriptors(work)
    epilogue = (DescriptorEpilogue if by_descriptor else PointerEpilogue)(work, plan)
    parameters = epilogue.parameters
    # Loads along M are vectors only if the kernel knows M's alignment. Elsewhere any M shares one kernel.
    along_m = not by_descriptor and any(work.memory.find(term.left).strides[2] != 1 for term in block.terms)
    parameters.size("M", block.height, aligned=along_m)
    code = Code()
    products = Products(epilogue, by_descriptor).emit(code) if isinstance(block.mainloop, Product) else Code()
    if isinstance(block.mainloop, Combine):
        combine(block.mainloop, epilogue)
    stages = write_epilogue(epilogue)
    finish_rows(epilogue)

    counts = ", ".join(parameters.size(name, getattr(epilogue, name)) for name in ("row_tiles", "column_tiles"))
    grid = block.batch * epilogue.row_tiles * epilogue.column_tiles
    if block.live_rows:
        code.add(f"row_tiles = tl.cdiv({epilogue.live(block.live_rows, 'M')}, {plan.tile_m})", block.line)

    def locate(tile: str) -> None:
        code.add(f"batch, row_tile, column_tile = tiles.locate({tile}, {counts}, {plan.group})")

    if plan.sweepers:
        code.add("batch, column_tile = tl.cast(0, tl.int32), tl.cast(0, tl.int32)")
        code.extend(epilogue.opening)
        turns = f"tl.program_id(0), row_tiles, tl.num_programs(0), num_stages={plan.stages}"
        with code.under(f"for row_tile in tl.range({turns})"):
            _finish(code, *stages)
            with code.under("if row_tile + tl.num_programs(0) >= row_tiles"):  # Triton's names end with their loop
                code.extend(epilogue.closing)
        grid = min(grid, epilogue.row_parts)
    # Smaller tiles share a multiprocessor, and so hide each other's epilogues.
    elif by_descriptor and plan.tile_m * plan.tile_n * block.accumulator_count > 128 * 128:
        # Flattened into one loop, a tile's first loads run under the epilogue before it. That takes two counters.
        # With more than one product in such a loop, `ptxas` serializes them.
        tile_count = "row_tiles * column_tiles" if block.live_rows else parameters.size("tile_count", grid)
        flatten = len(block.terms) == 1
        code.add("finished = tl.program_id(0) - tl.num_programs(0)")
        with code.under(f"for tile in tl.range(tl.program_id(0), {tile_count}, tl.num_programs(0), flatten={flatten})"):
            locate("tile")
            code.extend(products)
            code.add("finished += tl.num_programs(0)")
            locate("finished")
            _finish(code, *stages)
        grid = min(grid, work.target.multiprocessors)
    else:
        if block.live_rows:
            with code.under("if tl.program_id(0) >= row_tiles * column_tiles"):
                code.add("return")
        locate("tl.program_id(0)")
        if epilogue.route and not work.reduces_columns:  # then even a tile with no rows has partials to write
            with code.under(f"if row_tile >= tl.load({parameters.pointer('count_of_route', epilogue.route.count)})"):
                code.add("return")
        code.extend(products)
        _finish(code, *stages)
    return triton_kernel(code, parameters, grid, work.target, plan.warps, plan.stages)


def _finish(code: Code, epilogue: PointerEpilogue, *later: PointerEpilogue) -> None:
    plan, block = epilogue.plan, epilogue.block
    accumulators = range(block.accumulator_count if isinstance(block.mainloop, Product) else 0)
    code.add(f"first_row, row_end = batch * M + row_tile * {plan.tile_m}, (batch + 1) * M")
    code.add(f"row_part = {'tl.program_id(0)' if plan.sweepers else 'batch * row_tiles + row_tile'}")
    code.extend(epilogue.before)
    count = plan.tile_n // plan.chunk
    for index in accumulators if count > 1 else ():
        code.add(f"chunks{index} = portable.chunks(product{index}, {plan.chunk})")
    with code.under(f"for chunk in tl.static_range({count})", when=count > 1):
        code.add(f"strip = column_tile * {count} + chunk" if count > 1 else "strip = column_tile")
        for index in accumulators:
            code.add(f"acc{index} = chunks{index}[chunk]" if count > 1 else f"acc{index} = product{index}")
        code.extend(epilogue.loads, epilogue.body)
    code.extend(epilogue.after)
    for stage in later:
        code.extend(stage.before, stage.loads, stage.body, stage.after)


def _obstacle(work: Workload) -> str:
    gathers = all(each and not (each.along_n or each.quantization.tabled) for each in work.weights.values())
    return "" if gathers else "the portable kernel cannot widen this view of a quantized weight"


PORTABLE = KernelKind(
    lambda block: isinstance(block.mainloop, Product | Combine | Tiles), portable_plans, emit, _obstacle
)
