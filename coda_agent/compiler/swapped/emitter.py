"""Writes the swapped kernel: one small program for each tile and share of K, which feeds its own rings."""

import os
from dataclasses import dataclass, replace

from coda_agent.compiler.hopper.epilogue import HopperEpilogue
from coda_agent.compiler.layout.packing import BLOCK
from coda_agent.compiler.layout.registers import Layout, row_major
from coda_agent.compiler.memory import Memory, Packed, Strided
from coda_agent.compiler.partials import Partials
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.products import Loop, loops_of
from coda_agent.compiler.source import TYPES, Code, Emitted, Parameters, ceil_div
from coda_agent.compiler.swapped.geometry import has_whole_vectors, slab_rows, spans
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block, Reduction

import torch

KNOBS = dict(fence=True, lag=0, admit="late", maxnreg=0, pdl=True, warm=0)

IMPORTS = """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from coda_agent.compiler.device import {}
"""
MODULES = ("arithmetic", "folds", "hopper", "overlap", "slabs", "statistics", "swapped", "tiles")


@dataclass(frozen=True)
class _SlabPlan(Plan):
    @property
    def rows(self) -> int:
        return slab_rows(self)


class _SlabEpilogue(HopperEpilogue):
    def anchor(self, rows: int, columns: int) -> Layout:
        return row_major(rows, columns, 4, self.plan.warps)


def emit(block: Block, plan: Plan, memory: Memory, target: Target) -> tuple[Emitted, dict[Reduction, Partials]]:
    writer = _Writer(block, _SlabPlan(**vars(plan)), memory)
    code, epilogue, parameters = writer.kernel(), writer.epilogue, writer.parameters
    imports = IMPORTS.format(", ".join(code.mentions(MODULES)))
    source = imports + "\n\n" + code.as_function("@gluon.jit", "kernel", parameters.names)
    options = (("num_warps", plan.warps), ("launch_pdl", KNOBS["pdl"]))
    if KNOBS["maxnreg"]:
        options += (("maxnreg", KNOBS["maxnreg"]),)
    return Emitted(source, tuple(parameters.by_key.values()), writer.grid, options, epilogue.inferred), epilogue.partials


@dataclass(frozen=True)
class _Step:
    """One operand's part in a step of K, as source."""

    fetches: list[str]
    load: str = ""
    multiply: str = ""


class _Writer:
    def __init__(self, block: Block, plan: Plan, memory: Memory) -> None:
        self.block, self.plan, self.memory = block, plan, memory
        self.code, self.parameters = Code(), Parameters()
        self.epilogue = _SlabEpilogue(block, plan, memory, self.parameters)
        self.route = self.epilogue.route
        self.grid = block.batch * self.epilogue.row_tiles * self.epilogue.column_tiles * plan.split_k
        self.accumulators = range(len(block.accumulators))
        # A column's reduction leaves a partial for every slab, even one with no rows.
        self.every_slab = any(reduction.axis == "column" for reduction in block.reductions)

    def kernel(self) -> Code:
        plan, code = self.plan, self.code
        self.parameters.size("M", self.block.height)
        self.parameters.size("N", self.block.width, aligned=True)
        self.locate()
        for index in self.accumulators:
            code.add(f"product{index} = swapped.zeros({plan.tile_m}, {plan.tile_n})", self.block.line)
        for index, loop in enumerate(loops_of(self.block, self.memory)):
            self.multiply(index, loop)
        if KNOBS["admit"] == "late":
            code.add("overlap.admit_next()")
        self.each_slab()
        return code

    def locate(self) -> None:
        plan, code, parameters = self.plan, self.code, self.parameters
        for name in ("row_tiles", "column_tiles"):
            parameters.size(name, getattr(self.epilogue, name))
        code.add(f"tile, share = gl.program_id(0) // {plan.split_k}, gl.program_id(0) % {plan.split_k}")
        if self.route:
            code.add("batch, row_tile, column_tile = 0, tile // column_tiles, tile % column_tiles")
        elif self.block.batch == self.epilogue.row_tiles == 1:
            code.add("batch, row_tile, column_tile = 0, 0, tile")
        else:
            code.add(f"batch, row_tile, column_tile = tiles.locate(tile, row_tiles, column_tiles, {plan.group})")
        code.add(f"row, column = row_tile * {plan.tile_m}, column_tile * {plan.tile_n}")
        if self.route:
            self.wait()
        if not self.route:
            code.add(f"size = gl.minimum(M - row, {plan.tile_m})")
        else:
            code.add(f"size = gl.load({parameters.pointer('sizes', self.route.sizes)} + row_tile)")
            code.add(f"expert = gl.load({parameters.pointer('experts', self.route.experts)} + row_tile)")
        code.add(f"rows = row + swapped.operand_rows({plan.tile_m}, {plan.tile_k})")
        if self.route:
            code.add(f"rows = gl.load({parameters.pointer('rows_of_route', self.route.rows)} + rows)")
            if not self.every_slab:
                with code.under("if size == 0"):
                    code.add("return")

    def wait(self) -> None:
        self.code.add("overlap.wait_for_previous()")
        if KNOBS["admit"] == "early":
            self.code.add("overlap.admit_next()")

    def multiply(self, number: int, loop: Loop) -> None:
        plan, code, lag = self.plan, self.code, KNOBS["lag"]
        steps = self.parameters.size(f"steps{number}", ceil_div(loop.depth, plan.tile_k))
        depth = self.parameters.size(f"K{number}", loop.depth, aligned=True) if loop.depth % plan.tile_k else "None"
        tokens = self.ring("tokens", f"operand_ring({TYPES[loop.left.dtype][1]}", plan.tile_m, plan.tile_k)
        parts = [
            self.packed(index, loop.packed[index], right, tokens, depth)
            if index in loop.packed
            else self.dense(index, right, tokens, depth)
            for index, right in loop.rights.items()
        ]
        parts.append(self.left(loop.left, tokens, depth))
        code.add(f"first, last = {steps} * share // {plan.split_k}, {steps} * (share + 1) // {plan.split_k}")
        if self.route and self.every_slab:
            code.add("last = gl.where(size == 0, first, last)")

        if not self.route and not number:
            if KNOBS["warm"]:
                with code.under(f"for ahead in range(first, gl.minimum(first + {KNOBS['warm']}, last))"):
                    for line in (line for part in parts[:-1] for line in part.fetches):
                        code.add(line.replace("free", "None"))
            self.wait()

        def fetch() -> None:
            with code.under("if ahead < last"):
                for line in (line for part in parts for line in part.fetches):
                    code.add(line)
            code.add("async_copy.commit_group()")

        lead = plan.stages - lag
        with code.under("for ahead in range(first, first + %d)" % lead):
            code.add("free = ahead - first")
            fetch()
        for index in loop.rights:
            code.add(f"running{index} = swapped.start(product{index})")
        code.add(f"slot, spare = 0, {plan.stages - 1}")
        with code.under("for step in range(first, last)"):
            code.add(f"swapped.await_step({lead - 1}, {KNOBS['fence']})")
            for line in filter(None, [*(part.load for part in parts), *(part.multiply for part in parts)]):
                code.add(line, self.block.line)
            groups = len(loop.rights) * plan.tile_n // (16 * plan.warps)
            code.add(f"swapped.release({0 if not lag else 1 if loop.packed else groups})")
            code.add(f"ahead, free = step + {lead}, {'spare' if lag else 'slot'}")
            fetch()
            code.add(f"slot, spare = gl.where(slot == {plan.stages - 1}, 0, slot + 1), slot")
        for index in loop.rights:
            code.add(f"product{index} = swapped.finish(running{index})")
        code.add("swapped.drain()")

    def ring(self, stem: str, call: str, rows: int, columns: int) -> str:
        name = self.parameters.fresh(stem)
        self.code.add(f"{name} = swapped.{call}, {self.plan.stages}, {rows}, {columns})")
        return name

    def define(self, stem: str, expression: str) -> str:
        name = self.parameters.fresh(stem)
        self.code.add(f"{name} = {expression}")
        return name

    def matrix(self, tensor: Strided) -> str | None:
        """Which of a right operand's matrices this tile takes."""
        return None if tensor.shape[0] == 1 or not tensor.strides[0] else "expert" if self.route else "batch"

    def left(self, left: Strided, ring: str, depth: str) -> _Step:
        rows = "rows"
        if self.route and left.shape[1] != self.block.rows:
            rows = f"rows // {self.parameters.add((left, 'sharers'), 'sharers', 'i32', self.block.rows // left.shape[1])}"
        batch = "batch" if self.block.batch > 1 else None
        starts = self.define("starts", self.parameters.address("a", _tidy(left), batch, f"({rows})", None))
        return _Step([f"swapped.fetch_rows({ring}, free, {starts}, rows < M, ahead, {depth})"])

    def dense(self, index: int, right: Strided, tokens: str, depth: str) -> _Step:
        plan, parameters, k_major = self.plan, self.parameters, has_whole_vectors(right)
        shape = (plan.tile_n, plan.tile_k) if k_major else (plan.tile_k, plan.tile_n)
        ring = self.ring("weights", f"operand_ring({TYPES[right.dtype][1]}", *shape)
        if k_major:
            columns = f"gl.minimum(column + swapped.operand_rows({plan.tile_n}, {plan.tile_k}), N - 1)"
            starts = self.define("starts", parameters.address("b", _tidy(right), self.matrix(right), columns, None))
            fetch = f"swapped.fetch_rows({ring}, free, {starts}, None, ahead, {depth})"
        else:
            start = self.define("start", parameters.address("b", _tidy(right), self.matrix(right), "column", None))
            stride = parameters.stride(f"{start}_stride", right.strides[2])
            fetch = f"swapped.fetch_columns({ring}, free, {start}, {stride}, N - column, ahead, {depth})"
        operands = f"{ring}.index(slot), {tokens}.index(slot)"
        return _Step([fetch], multiply=f"running{index} = swapped.multiply_dense(running{index}, {operands}, {k_major})")

    def packed(self, index: int, packed: Packed, right: Strided, tokens: str, depth: str) -> _Step:
        plan, parameters, quantization = self.plan, self.parameters, packed.quantization
        fetches, slots = [], []
        for stem, part in (("codes", packed.codes), ("scales", packed.scales), ("zeros", packed.zeros)):
            if not part:
                slots.append("None")
                continue
            blocks, stride = part.shape[-3], part.shape[-2] * part.shape[-1]
            skipped = (packed.first_expert * blocks + packed.first_row // BLOCK) * stride * part.dtype.itemsize
            shape = (right.shape[0], ceil_div(self.block.width, BLOCK), stride)
            part = replace(part, shape=shape, strides=(blocks * stride, stride, 1), offset=part.offset + skipped)
            if not right.strides[0]:
                part = replace(part, shape=(1, *shape[1:]))
            start = self.define("start", parameters.address(stem, part, self.matrix(part), f"column // {BLOCK}", None))
            where = f"{start}, {parameters.pointer(stem, part)}_stride1, N - column, ahead, {depth}, {plan.tile_k}"
            if stem == "codes":
                words = BLOCK * plan.tile_k * quantization.bits // 16
                ring = self.ring(f"{stem}_ring", "plain_ring(gl.int16", plan.tile_n // BLOCK, words)
                fetches.append(f"swapped.fetch_codes({ring}, free, {where})")
            else:
                dtype, group = TYPES[part.dtype][1], quantization.group if packed.scales.shape[-2] > 1 else None
                ring = self.ring(f"{stem}_ring", f"plain_ring({dtype}", spans(packed, plan.tile_k), plan.tile_n)
                fetches.append(f"swapped.fetch_factors({ring}, free, {where}, {group})")
            slots.append(f"{ring}.index(slot)")
        loaded = parameters.fresh("loaded")
        arguments = f"running{index}, {loaded}, {tokens}.index(slot), {quantization.format!r}"
        load = f"{loaded} = swapped.load_packed({', '.join(slots)}, {tokens}.index(slot))"
        return _Step(fetches, load, f"running{index} = swapped.multiply_packed({arguments})")

    def each_slab(self) -> None:
        plan, code, epilogue = self.plan, self.code, self.epilogue
        epilogue.emit()
        count, each = plan.tile_m // plan.rows, plan.tile_m * plan.tile_n
        pitch = each * len(self.accumulators)
        code.add(f"TILE: gl.constexpr = slabs.layout({plan.tile_n}, 4, {plan.warps})")
        code.extend(epilogue.layouts)
        if plan.split_k == 1:
            for index in self.accumulators:
                code.add(f"staged{index} = slabs.stage(product{index}, {plan.rows})")
        else:
            # With no stride, it does not count among the bytes that the block must move.
            scratch = replace(self.memory.allocate((self.grid * pitch,), torch.float32), strides=(0,))
            code.add(f"sums = {self.parameters.pointer('scratch', scratch)} + tile.to(gl.int64) * {plan.split_k * pitch}")
            for index in self.accumulators:
                code.add(f"slabs.hand_over(product{index}, sums + share * {pitch} + {index * each}, size)")
            code.add(f"slabs.meet({plan.split_k})")
        code.add("row_end, strip = (batch + 1) * M, column_tile")
        end = count if self.every_slab else f"gl.cdiv(size, {plan.rows})"
        with code.under(f"for slab in range(share, {end}, {plan.split_k})"):
            code.add(f"first_row = batch * M + row + slab * {plan.rows}")
            code.add(f"row_part = (batch * row_tiles + row_tile) * {count} + slab")
            code.extend(epilogue.before)
            for index in self.accumulators:
                shares = f"({plan.rows}, {plan.tile_n}), TILE, {plan.split_k}, {pitch}"
                added = f"slabs.add_shares(sums + {index * each}, slab * {plan.rows}, size, {shares})"
                code.add(f"acc{index} = {added if plan.split_k > 1 else f'staged{index}.index(slab).load(TILE)'}")
            code.extend(epilogue.body)
            code.extend(epilogue.after)


def _tidy(tensor: Strided) -> Strided:
    """A dimension of one entry may have any stride, which would hide the others' alignment."""
    return replace(tensor, strides=tuple(s * (n > 1) for s, n in zip(tensor.strides, tensor.shape, strict=True)))
