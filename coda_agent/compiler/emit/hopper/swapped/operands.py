"""Source for the rings of one loop over K: how each operand is fetched, and how it is multiplied."""

from dataclasses import replace

from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.emit.source import TYPES, Code, Parameters, batch_of
from coda_agent.compiler.memory import Packed, Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.swapped.geometry import has_whole_vectors, spans
from coda_agent.compiler.plan.workload import Loop, Workload
from coda_agent.primitives.lanes import ceil_div


class Operands:
    """The kernel defines `rows`, `column`, and `batch` or `expert`. A product reads the ring's `slot`."""

    def __init__(self, work: Workload, plan: Plan, loop: Loop, parameters: Parameters) -> None:
        self.block, self.experts, self.plan, self.parameters = work.block, work.experts, plan, parameters
        self.setup = Code()  # before the loop
        self.rings = Code() if plan.fed else self.setup  # a producer shares them, and has the rest to itself
        self.ring_names: list[str] = []
        self.loads: list[str] = []  # in each step, from shared memory
        self.products: list[str] = []  # and then
        self._fetches: list[tuple[str, str, str]] = []  # a device function, its ring, and its other arguments
        ragged = loop.depth % plan.tile_k
        self.depth = parameters.size(parameters.fresh("K"), loop.depth, aligned=True) if ragged else "None"
        self.tokens = self._ring("tokens", TYPES[loop.left.dtype][1], plan.tile_m, plan.tile_k, swizzled=True)
        for index, right in loop.rights.items():
            if index in loop.packed:
                self._packed(index, loop.packed[index], right)
            else:
                self._dense(index, right)
        self._left(loop.left)

    def fetches(self, slot: str, step: str) -> list[str]:
        return [f"swapped.{name}({ring}, {slot}, {step}, {self.depth}, {rest})" for name, ring, rest in self._fetches]

    def _ring(self, stem: str, dtype: str, rows: int, columns: int, swizzled: bool = False) -> str:
        function = "operand_ring" if swizzled else "plain_ring"
        self.ring_names.append(name := self.parameters.fresh(stem))
        self.rings.add(f"{name} = swapped.{function}({dtype}, {self.plan.stages}, {rows}, {columns})")
        return name

    def _start(self, stem: str, tensor: Strided, rows: str) -> str:
        """The address of some rows of this tile's matrix, among a tensor's [matrices, rows, K]."""
        tensor = _tidy(tensor)
        matrix = None if not tensor.strides[0] else "expert" if self.experts else "batch"
        address, name = self.parameters.address(stem, tensor, matrix, rows, None), self.parameters.fresh("start")
        self.setup.add(f"{name} = {address}")
        return name

    def _left(self, left: Strided) -> None:
        if self.plan.fed:
            descriptor = self.parameters.descriptor("a", left, (self.plan.tile_m, BLOCK))
            self._fetches.insert(0, ("fetch_tokens", self.tokens, f"ring, {descriptor}, {batch_of(left)}, row"))
            return
        rows, sharers = "rows", self.block.height // left.shape[1]
        if sharers > 1:
            rows = f"(rows // {self.parameters.add((left, 'sharers'), 'sharers', 'i32', sharers)})"
        self._fetches.append(("fetch_rows", self.tokens, f"{self._start('a', left, rows)}, rows < M"))

    def _dense(self, index: int, right: Strided) -> None:
        plan, dtype, k_major = self.plan, TYPES[right.dtype][1], has_whole_vectors(right)
        if k_major:
            ring = self._ring("weights", dtype, plan.tile_n, plan.tile_k, swizzled=True)
            columns = f"gl.minimum(column + swapped.operand_rows({plan.tile_n}, {plan.tile_k}), N - 1)"
            self._fetches.append(("fetch_rows", ring, f"{self._start('b', right, columns)}, None"))
        else:
            ring = self._ring("weights", dtype, plan.tile_k, plan.tile_n, swizzled=True)
            start = self._start("b", right, "column")
            stride = self.parameters.stride(f"{ring}_stride", right.strides[2])
            self._fetches.append(("fetch_columns", ring, f"{start}, {stride}, N - column"))
        arguments = f"running{index}, {ring}.index(slot), {self.tokens}.index(slot), {k_major}"
        self.products.append(f"running{index} = swapped.multiply_dense({arguments})")

    def _packed(self, index: int, packed: Packed, right: Strided) -> None:
        plan, quantization = self.plan, packed.quantization
        words = BLOCK * plan.tile_k * quantization.bits // 16
        rings = [self._ring("code_ring", "gl.int16", plan.tile_n // BLOCK, words)]
        self._fetches.append(("fetch_codes", rings[0], self._place("codes", packed.codes, packed, right)))
        group = quantization.group if packed.scales.shape[-2] > 1 else None
        for stem, part in (("scale", packed.scales), ("zero", packed.zeros)):
            if part:
                rings.append(self._ring(f"{stem}_ring", TYPES[part.dtype][1], spans(packed, plan.tile_k), plan.tile_n))
                place = self._place(f"{stem}s", part, packed, right)
                self._fetches.append(("fetch_factors", rings[-1], f"{place}, {group}"))
        loaded, slots = self.parameters.fresh("loaded"), [f"{ring}.index(slot)" for ring in (self.tokens, *rings)]
        self.loads.append(f"{loaded} = swapped.load_packed({', '.join(slots)})")
        arguments = f"running{index}, {loaded}, {slots[0]}, {quantization.format!r}"
        self.products.append(f"running{index} = swapped.multiply_packed({arguments})")

    def _place(self, stem: str, part: Strided, packed: Packed, right: Strided) -> str:
        """Where the tile's first block of rows starts in one part of a weight, and what else a fetch needs."""
        blocks, stride = part.shape[-3], part.shape[-2] * part.shape[-1]
        skipped = (packed.first_expert * blocks + packed.first_row // BLOCK) * stride * part.dtype.itemsize
        shape = (right.shape[0] if right.strides[0] else 1, ceil_div(self.block.width, BLOCK), stride)
        seen = replace(part, shape=shape, strides=(blocks * stride, stride, 1), offset=part.offset + skipped)
        start = self._start(stem, seen, f"column // {BLOCK}")
        pitch = self.parameters.stride(f"{self.parameters.pointer(stem, _tidy(seen))}_stride1", stride)
        return f"{start}, {pitch}, N - column, {self.plan.tile_k}"


def _tidy(tensor: Strided) -> Strided:
    """A dimension of one entry may have any stride, which would hide the others' alignment."""
    return replace(tensor, strides=tuple(s * (n > 1) for s, n in zip(tensor.strides, tensor.shape, strict=True)))
