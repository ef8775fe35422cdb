"""The portable mainloops. A product's operands come through TMA descriptors where they can, and else by pointers."""

import torch

from coda_agent.compiler.device import packing
from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame
from coda_agent.compiler.emit.source import TYPES, Code, Index, Parameters, operand_box
from coda_agent.compiler.memory import TMA_ALIGNMENT, Packed, Strided
from coda_agent.compiler.plan.portable import MAX_BOX
from coda_agent.compiler.plan.workload import Loop
from coda_agent.primitives.lanes import padded
from coda_agent.primitives.mainloops import Combine

MOST_UNROLLED_CHOICES = 16


def fp32_precision() -> str:
    """PyTorch's own setting for fp32 products."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def descriptor(parameters: Parameters, stem: str, tensor: Strided, box: tuple[int, int]) -> str:
    """A descriptor whose layout in shared memory is left to Triton."""
    return parameters.descriptor(stem, tensor, box, type=f"tensordesc<{TYPES[tensor.dtype][0]}[1,{box[0]},{box[1]}]>")


class Products:
    """Writes the products of the tile at `batch`, `row_tile` and `column_tile` into `product0`, `product1`...."""

    def __init__(self, epilogue: Epilogue, by_descriptor: bool) -> None:
        self.block, self.plan, self.parameters = epilogue.block, epilogue.plan, epilogue.parameters
        self.epilogue, self.by_descriptor = epilogue, by_descriptor
        self.sliced = self.plan.tile_k > MAX_BOX
        self.code = Code()

    def emit(self, once: Code) -> Code:
        """What all tiles share goes into `once`."""
        plan, code = self.plan, self.code
        products = [f"product{index}" for index in range(self.block.accumulator_count)]
        shape = (plan.warps,) * self.sliced + (plan.tile_m, plan.tile_n)
        for product in products:
            code.add(f"{product} = tl.zeros({shape}, tl.float32)", self.block.line)
        if not self.by_descriptor:
            self.index_operands()
        for number, loop in enumerate(self.epilogue.work.loops):
            # Where no load runs along K, as in a weight's gradient, any K shares one kernel.
            along_k = not self.by_descriptor and any(each.strides[2] == 1 for each in loop.operands)
            depth = self.parameters.size(f"K{number}", loop.depth, aligned=along_k)
            if self.block.live_k:
                once.add(f"live{number} = {self.epilogue.live(self.block.live_k, depth)}", self.block.line)
                self.live_steps(number, loop)
                continue
            # A mask that cuts through 16 bytes makes every load a scalar one, so then only the last step has it.
            peeled = along_k and loop.depth * loop.left.dtype.itemsize % TMA_ALIGNMENT != 0
            end = f"{depth} - {plan.tile_k - 1}" if peeled else depth
            if self.by_descriptor:  # or a flattened loop gets a second copy of the epilogue, for an empty K
                code.add(f"tl.assume({depth} > 0)")
            with code.under(f"for first_k in range(0, {end}, {plan.tile_k})"):
                self.step(number, loop, None if peeled or (along_k and loop.depth % plan.tile_k == 0) else depth)
            if peeled:
                code.add(f"first_k = {depth} // {plan.tile_k} * {plan.tile_k}")
                self.step(number, loop, depth)
        for product in products if self.sliced else ():
            code.add(f"{product} = tl.sum({product}, 0)", self.block.line)
        return code

    def live_steps(self, number: int, loop: Loop) -> None:
        """Pointers are masked at the count. Boxes cannot be, so they end there, and the first begins before K does."""
        live, step, code = f"live{number}", self.plan.tile_k, self.code
        if self.by_descriptor:
            code.add(f"steps{number} = tl.maximum(tl.cdiv({live}, {step}), 1)")
            code.add(f"tl.assume(steps{number} > 0)")
            with code.under(f"for step in range(steps{number})"):
                code.add(f"first_k = {live} + (step - steps{number}) * {step}")
                self.step(number, loop, None)
        else:
            with code.under(f"for first_k in range(0, {live}, {step})"):
                self.step(number, loop, live)

    def index_operands(self) -> None:
        plan, code, epilogue, lanes = self.plan, self.code, self.epilogue, self.epilogue.placement.accumulator
        width, period = epilogue.width(Frame(lanes)), lanes.period
        rows = f"row_tile * {plan.tile_m} + tl.arange(0, {plan.tile_m})"
        if route := epilogue.route:
            rows = f"tl.load({self.parameters.pointer('rows_of_route', route.rows)} + {rows})"
            code.add(f"expert = tl.load({self.parameters.pointer('experts_of_route', route.experts)} + row_tile)")
        code.add(f"operand_rows = {rows}")
        first, numbers = f"column_tile * {epilogue.tile_columns}", f"tl.arange(0, {plan.tile_n})"
        with_idle_lanes = f"tiles.padded_columns({first}, {numbers}, {width}, {period}, {padded(period)})"
        code.add(f"operand_columns = {with_idle_lanes if period > 1 else f'{first} + {numbers}'}")
        code.add(f"rows_inside, columns_inside = (operand_rows < M)[:, None], (operand_columns < {width})[None, :]")

    def step(self, number: int, loop: Loop, depth: str | None) -> None:
        """`depth` is given if the step may overhang it. Triton lets no name change its type from loop to loop."""
        code, precision = self.code, fp32_precision() if loop.left.dtype == torch.float32 else None
        if not self.by_descriptor:
            code.add(f"ks = first_k + tl.arange(0, {self.plan.tile_k})")
        code.add(f"left{number} = {self.left(loop.left, depth)}")
        for index, right in loop.rights.items():
            weight = loop.packed.get(index)
            loaded = self.widened(weight, right, depth) if weight else self.right(right, depth)
            code.add(f"right{number}_{index} = {loaded}")
        dot = "portable.dot_in_slices" if self.sliced else "arithmetic.dot"
        for index in loop.rights:
            product = f"{dot}(left{number}, right{number}_{index}, product{index}, {precision!r})"
            code.add(f"product{index} = {product}", self.block.line)

    def left(self, tensor: Strided, depth: str | None) -> str:
        if self.by_descriptor:
            return self.box("a", tensor, "row_tile", self.plan.tile_m, k_last=True)
        rows = "operand_rows"
        if self.epilogue.route and tensor.shape[1] != self.block.rows:
            sharers = self.block.rows // tensor.shape[1]
            rows = f"(operand_rows // {self.parameters.add(('sharers', sharers), 'sharers', 'i32', sharers)})"
        batch = "batch" if self.block.batch > 1 else None
        address = self.parameters.address("a", tensor, batch, f"{rows}[:, None]", "ks[None, :]")
        return f"tl.load({address}, rows_inside{f' & (ks < {depth})[None, :]' if depth else ''}, 0.0)"

    def right(self, tensor: Strided, depth: str | None) -> str:
        if self.by_descriptor:
            return self.box("b", tensor, "column_tile", self.plan.tile_n, k_last=False)
        address = self.parameters.address("b", tensor, self.which(tensor), "operand_columns[None, :]", "ks[:, None]")
        mask = " & ".join(["columns_inside"] * self.epilogue.ragged + [f"(ks < {depth})[:, None]"] * bool(depth))
        return f"tl.load({address}, {mask}, 0.0)" if mask else f"tl.load({address})"

    def which(self, right: Strided) -> str | None:
        """The index of the tile's own right operand, where there are several."""
        return "expert" if self.epilogue.route else "batch" if self.block.batch > 1 and right.strides[0] else None

    def box(self, stem: str, tensor: Strided, tile: str, extent: int, k_last: bool) -> str:
        """One step of an operand, [batch, M or N, K], in either major order."""
        stored, box, place = operand_box(tensor, f"{tile} * {extent}", extent, "first_k", self.plan.tile_k)
        loaded = f"portable.box({descriptor(self.parameters, stem, stored, box)}, {place})"
        return loaded + ".T" * (tensor.suits_tma != k_last)

    def widened(self, weight: Packed, right: Strided, depth: str | None) -> str:
        """A step of a quantized weight, gathered from the order that device/packing.py gives it."""
        code, parameters, quantization = self.code, self.parameters, weight.quantization
        name, size = parameters.fresh("weight"), packing.BLOCK
        first_expert, first_row = (
            parameters.add((weight, stem), stem, "i32", getattr(weight, stem)) for stem in ("first_expert", "first_row")
        )
        experts: list[Index] = [(first_expert, self.which(right))] * (len(weight.codes.shape) == 4)
        rows, order = f"{name}_rows", packing.code_order(quantization.bits)
        code.add(f"{rows} = ({first_row} + operand_columns)[None, :]")
        blocks = parameters.address("codes", weight.codes, *experts, f"{rows} // {size}", f"first_k // {size}", None)
        places = f"{packing.position(order, packing.ROW, rows)} + {packing.position(order, packing.K, 'ks[:, None]')}"
        code.add(f"{name}_codes = portable.gather_codes({blocks}, {places}, columns_inside, {quantization.bits})")
        # A step lies within one block, and the padding of a block has scales too: no load needs a mask for K.
        ks = "first_k" if quantization.group % self.plan.tile_k == 0 else "ks[:, None]"
        group = f"{ks} // {parameters.add((weight, 'group'), 'group', 'i32', quantization.group)}"
        index = *experts, f"{rows} // {size}", group, packing.position(packing.scale_order(), packing.ROW, rows)
        scales, zeros = (
            part and f"tl.load({parameters.address(stem, part, *index)}, columns_inside, 0)"
            for stem, part in (("scales", weight.scales), ("zeros", weight.zeros))
        )
        dtype, inside = TYPES[weight.dtype][1], depth and f"(ks < {depth})[:, None]"
        return f"portable.dequantize({name}_codes, {scales}, {zeros}, {inside}, {quantization.format!r}, {dtype})"


def combine(mainloop: Combine, epilogue: Epilogue) -> None:
    """Sums each chunk into `acc0`, in a fixed order. Unrolled, all of a token's rows are on their way at once."""
    code, parameters, frame = epilogue.body, epilogue.parameters, Frame(epilogue.placement.accumulator)
    rows, columns = f"{epilogue.rows(frame)}[:, None]", f"{epilogue.columns(frame)}[None, :]"
    address = parameters.address("mixed", epilogue.memory.find(mainloop.rows), rows, "choice", columns)
    term = f"arithmetic.widen(tl.load({address}, {epilogue.mask(frame, True, True)}))"
    if mainloop.weights:
        address = parameters.address("weights", epilogue.memory.find(mainloop.weights), rows, "choice")
        term += f" * arithmetic.widen(tl.load({address}, {epilogue.mask(frame, True, False)}))"
    choices = mainloop.rows.shape[1]
    unrolled = choices <= MOST_UNROLLED_CHOICES
    steps = f"tl.static_range({choices})" if unrolled else f"range({parameters.size('choices', choices)})"
    code.add(f"acc0 = tl.zeros(({epilogue.plan.tile_m}, {epilogue.plan.chunk}), tl.float32)", epilogue.block.line)
    with code.under(f"for choice in {steps}"):
        code.add(f"acc0 += {term}", epilogue.block.line)
