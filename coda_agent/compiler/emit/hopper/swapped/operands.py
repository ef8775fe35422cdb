"""Source for the rings of one loop over K: how each operand is fetched, and how it is multiplied."""

from dataclasses import replace

import torch

from coda_agent.compiler.device.packing import BLOCK, LEVELS
from coda_agent.compiler.emit.source import TYPES, Code, Parameters, batch_of
from coda_agent.compiler.memory import Packed, Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.swapped.geometry import has_whole_vectors, spans
from coda_agent.compiler.plan.workload import Loop, Workload
from coda_agent.primitives.lanes import ceil_div


class Operands:
    """The kernel defines `rows`, `column`, and `batch` or `expert`. A product reads the ring's `slot`."""

    def __init__(self, work: Workload, plan: Plan, loop: Loop, parameters: Parameters, rows: str = "rows") -> None:
        self.block, self.experts, self.plan, self.parameters = work.block, work.experts, plan, parameters
        self.memory, self.rows = work.memory, rows
        self.setup = Code()  # before the loop
        self.rings = Code() if plan.fed else self.setup  # a producer shares them, and has the rest to itself
        self.tables = Code()  # before the loop too, where it multiplies
        self.ring_names: list[str] = []
        self.loads: list[str] = []  # in each step, from shared memory
        self.products: list[str] = []  # and then
        self._fetches: list[tuple[str, str, str]] = []  # a device function, its ring, and its other arguments
        ragged = loop.depth % plan.tile_k
        self.depth = parameters.size(parameters.fresh("K"), loop.depth, aligned=True) if ragged else "None"
        self.tokens = self._ring("tokens", TYPES[loop.left.dtype][1], plan.tile_m, plan.tile_k, swizzled=True)
        for index, right in loop.rights.items():
            if not (packed := loop.packed.get(index)):
                self._dense(index, right)
            elif packed.quantization.tabled:
                self._tabled(index, packed)
            else:
                (self._along_n if packed.along_n else self._packed)(index, packed, right)
        self._left(loop.left)

    def fetches(self, slot: str, step: str) -> list[str]:
        return [f"swapped.{name}({ring}, {slot}, {step}, {self.depth}, {rest})" for name, ring, rest in self._fetches]

    def _ring(self, stem: str, dtype: str, rows: int, columns: int, swizzled: bool = False) -> str:
        function = "operand_ring" if swizzled else "plain_ring"
        self.ring_names.append(name := self.parameters.fresh(stem))
        self.rings.add(f"{name} = swapped.{function}({dtype}, {self.plan.stages}, {rows}, {columns})")
        return name

    def _start(self, stem: str, tensor: Strided, rows: str | None) -> str:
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
        rows, sharers = self.rows, self.block.height // left.shape[1]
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

    def _along_n(self, index: int, packed: Packed, right: Strided) -> None:
        """The blocks that a tile needs of one strip of 64 rows are adjacent, and so are their factors."""
        plan, held, rings = self.plan, packed.quantization, []
        words, group = (
            BLOCK * BLOCK * held.bits // 16,
            self.parameters.add((packed, "group"), "group", "i32", held.group),
        )
        boxes = [("codes", packed.codes, torch.int16, plan.tile_n // BLOCK * words, f"column // {BLOCK} * {words}")]
        for stem, part in (("scales", packed.scales), ("zeros", packed.zeros)):
            if part:
                boxes.append(
                    (stem, part, part.dtype, spans(packed, plan.tile_n) * BLOCK, f"column // {group} * {BLOCK}")
                )
        for stem, part, dtype, width, first in boxes:
            height, pitch = part.shape[-3], part.shape[-2] * part.shape[-1] * part.dtype.itemsize // dtype.itemsize
            matrices = _matrices(part, dtype, (right.shape[0] if right.strides[0] else 1, height, pitch))
            matrices = replace(matrices, offset=packed.first_expert * height * pitch * dtype.itemsize)
            rings.append(self._ring(f"{stem}_ring", TYPES[dtype][1], plan.tile_k // BLOCK, width))
            self._fetch_box(stem, rings[-1], matrices, first, down=True)
        loaded, slots = self.parameters.fresh("loaded"), [f"{ring}.index(slot)" for ring in (self.tokens, *rings)]
        self.loads.append(f"{loaded} = swapped.load_along_n(len(running{index}), {held.format!r}, {', '.join(slots)})")
        arguments = f"running{index}, {loaded}, {slots[0]}, {held.format!r}, True"
        self.products.append(f"running{index} = swapped.multiply_packed({arguments})")

    def _tabled(self, index: int, packed: Packed) -> None:
        plan, along_n, first, (_, rows, depth) = self.plan, packed.along_n, packed.first_row, packed.shape
        levels = LEVELS[packed.quantization.format]
        height, width = (plan.tile_k, plan.tile_n) if along_n else (plan.tile_n, plan.tile_k)
        self.ring_names.append(codes := self.parameters.fresh("codes_ring"))
        self.rings.add(f"{codes} = swapped.tabled_ring({plan.stages}, {height}, {width // 8}, {along_n})")
        words = replace(_matrices(packed.codes, torch.int32, (1, rows - first, depth // 8)), offset=first * depth // 2)
        self._fetch_box("codes", codes, words, "column // 8" if along_n else "column", down=along_n)
        scales, spread = (
            self._ring("scales_ring", "gl.float32", width // BLOCK, height),
            self.memory.spread_scales(packed, BLOCK),
        )
        across, pitch = spread.shape
        spread = replace(spread, shape=(1, across, pitch - first), strides=(0, pitch, 1), offset=4 * first)
        self._fetch_box("scales", scales, spread, f"column // {BLOCK}" if along_n else "column", down=not along_n)
        slots = ", ".join(f"{ring}.index(slot)" for ring in (self.tokens, codes, scales))
        self.tables.add(f"{(level := self.parameters.fresh('level'))} = swapped.level_of_lane({levels})")
        arguments = f"running{index}, {slots}, {level}, {along_n}"
        self.products.append(f"running{index} = swapped.multiply_tabled({arguments})")

    def _fetch_box(self, stem: str, ring: str, matrices: Strided, first: str, down: bool) -> None:
        """The steps go `down` the tile's matrix from its column `first`, or else across it from that row."""
        parameters, (_, height, width) = self.parameters, matrices.shape
        start = self._start(stem, matrices, None)
        stride = parameters.stride(f"{ring}_stride", matrices.strides[1])
        rows, columns = parameters.size(f"{ring}_height", height), parameters.size(f"{ring}_width", width, aligned=True)
        self.setup.add(f"{start} += {first}{'' if down else f' * {stride}'}")
        sizes = f"{rows}, {columns} - {first}" if down else f"{rows} - {first}, {columns}"
        self._fetches.append(("fetch_box", ring, f"{start}, {stride}, {sizes}, {down}"))

    def _place(self, stem: str, part: Strided, packed: Packed, right: Strided) -> str:
        """Where the tile's first block of rows starts in one part of a weight, and what else a fetch needs."""
        blocks, stride = part.shape[-3], part.shape[-2] * part.shape[-1]
        skipped = (packed.first_expert * blocks + packed.first_row // BLOCK) * stride * part.dtype.itemsize
        shape = (right.shape[0] if right.strides[0] else 1, ceil_div(self.block.width, BLOCK), stride)
        seen = replace(part, shape=shape, strides=(blocks * stride, stride, 1), offset=part.offset + skipped)
        start = self._start(stem, seen, f"column // {BLOCK}")
        pitch = self.parameters.stride(f"{self.parameters.pointer(stem, _tidy(seen))}_stride1", stride)
        return f"{start}, {pitch}, N - column, {self.plan.tile_k}"


def _matrices(part: Strided, dtype: torch.dtype, shape: tuple[int, int, int]) -> Strided:
    return replace(part, dtype=dtype, shape=shape, strides=(shape[1] * shape[2], shape[2], 1))


def _tidy(tensor: Strided) -> Strided:
    """A dimension of one entry may have any stride, which would hide the others' alignment."""
    return replace(tensor, strides=tuple(s * (n > 1) for s, n in zip(tensor.strides, tensor.shape, strict=True)))
