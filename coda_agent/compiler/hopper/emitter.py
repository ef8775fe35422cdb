"""Writes the Hopper kernel: one producer warp that feeds a ring by TMA, and one or two consumer warpgroups."""

from collections.abc import Iterator
from contextlib import contextmanager

from coda_agent.compiler.hopper.geometry import STEP, Geometry, Piece
from coda_agent.compiler.hopper.traffic import TmaEpilogue
from coda_agent.compiler.memory import Memory, Strided
from coda_agent.compiler.partials import Partials
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.products import Loop
from coda_agent.compiler.source import TYPES, Code, Emitted, Parameters, ceil_div
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block, Reduction

# An even share among three warpgroups. The producer then gives most of its own to the consumers.
REGISTERS_AT_LAUNCH = 168

IMPORTS = """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from coda_agent.compiler.device import arithmetic, hopper, statistics, tiles
"""


def emit(block: Block, plan: Plan, memory: Memory, target: Target) -> tuple[Emitted, dict[Reduction, Partials]]:
    writer = _Writer(Geometry(block, plan, memory))
    functions = {"produce": writer.producer(), "consume": writer.consumer()}
    parameters = writer.parameters
    shared = ["ring", "order", "lefts", *(f"rights{index}" for index in range(len(writer.geometry.pieces))), "staging"]
    arguments = {name: code.mentions([*shared, *parameters.names]) for name, code in functions.items()}
    source = "\n\n".join(
        [
            IMPORTS,
            functions["produce"].as_function("@gluon.jit", "produce", arguments["produce"]),
            functions["consume"].as_function(
                "@gluon.jit", "consume", [*arguments["consume"], "CONSUMER: gl.constexpr"]
            ),
            writer.entry(arguments).as_function("@gluon.jit", "kernel", parameters.names),
        ]
    )
    grid = min(writer.tile_count, target.multiprocessors)
    options = ("num_warps", 4), ("maxnreg", REGISTERS_AT_LAUNCH)
    emitted = Emitted(source, tuple(parameters.by_key.values()), grid, options, writer.epilogue.inferred)
    return emitted, writer.epilogue.partials


class _Writer:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.block, self.plan = geometry, geometry.block, geometry.plan
        self.parameters = Parameters()
        self.epilogue = TmaEpilogue(geometry, self.parameters)
        self.tile_count = self.block.batch * self.epilogue.row_tiles * self.epilogue.column_tiles
        self.pingpong = self.plan.consumers == "pingpong"
        self.parameters.size("M", self.block.height)
        self.parameters.size("tile_count", self.tile_count)
        self.parameters.size("row_tiles", self.epilogue.row_tiles)
        self.parameters.size("column_tiles", self.epilogue.column_tiles)
        self.steps = [
            self.parameters.size(f"steps{index}", ceil_div(loop.depth, STEP))
            for index, loop in enumerate(geometry.loops)
        ]

    def entry(self, arguments: dict[str, list[str]]) -> Code:
        plan, geometry, code = self.plan, self.geometry, Code()
        dtype = TYPES[geometry.loops[0].left.dtype][1]
        code.add(f"lefts = hopper.allocate({dtype}, {plan.stages}, {plan.tile_m})")
        for index, piece in enumerate(geometry.pieces):
            code.add(f"rights{index} = hopper.allocate({dtype}, {plan.stages}, {piece.columns})")
        if geometry.staging_bytes:
            shape = f"{2 * plan.consumer_count}, {plan.rows}, {geometry.staging_row_bytes // 2}"
            code.add(f"staging = hopper.allocate({dtype}, {shape})")
        code.add(f"ring = hopper.barriers({plan.stages}, 1), hopper.barriers({plan.stages}, {plan.sharers})")
        if self.pingpong:
            code.add("order = hopper.barriers(2, 1)")
            code.add("hopper.first_to_go(order)")
        code.add("gl.warp_specialize([")
        for consumer in range(plan.consumer_count):
            code.add(f"    (consume, ({', '.join(arguments['consume'])}, gl.constexpr({consumer}))),")
        code.add(f"    (produce, ({', '.join(arguments['produce'])})),")
        workers = plan.consumer_count - 1  # the first consumer is the kernel's own four warps
        code.add(f"], {[4] * workers + [1]}, {[plan.registers[0]] * workers + [plan.registers[1]]})")
        return code

    @contextmanager
    def each_tile(self, code: Code, alternate: bool) -> Iterator[None]:
        """Walking the tiles: the producer and the consumers must agree on it, and on nothing else about the grid."""
        first, stride = "gl.program_id(0)", "gl.num_programs(0)"
        if alternate:
            first, stride = f"{first} + CONSUMER * {stride}", f"2 * {stride}"
        with code.under(f"for tile in range({first}, tile_count, {stride})"):
            code.add(f"batch, row_tile, column_tile = tiles.locate(tile, row_tiles, column_tiles, {self.plan.group})")
            yield

    def pieces_in(self, loop: Loop) -> list[tuple[int, Piece]]:
        return [(at, piece) for at, piece in enumerate(self.geometry.pieces) if piece.accumulators[0] in loop.rights]

    def producer(self) -> Code:
        plan, code = self.plan, Code()
        code.add("turn = 0")
        with self.each_tile(code, alternate=False):
            code.add(f"row, column = row_tile * {plan.tile_m}, column_tile * {plan.tile_n}")
            for loop, steps in zip(self.geometry.loops, self.steps, strict=True):
                pieces = self.pieces_in(loop)
                size = (plan.tile_m + sum(piece.columns for _, piece in pieces)) * STEP * 2
                with code.under(f"for step in range({steps})"):
                    code.add(f"slot, landed = hopper.claim(ring, turn, {size})")
                    code.add(f"hopper.fetch({self.operand('a', loop.left, 'row', plan.tile_m)}, landed, lefts, slot)")
                    for at, piece in pieces:
                        for part, index in enumerate(piece.accumulators):
                            source = self.operand("b", loop.rights[index], f"column + {piece.offset}", piece.width)
                            code.add(
                                f"hopper.fetch({source}, landed, rights{at}, slot * {len(piece.accumulators)} + {part})"
                            )
                    code.add("turn += 1")
            if self.geometry.ring_inputs:
                self.fetch_inputs(code)
        return code

    def operand(self, stem: str, tensor: Strided, first: str, extent: int) -> str:
        """A descriptor and coordinates for one step of an operand, [batch, M or N, K], in either major order."""
        batch = "batch" if tensor.shape[0] > 1 and tensor.strides[0] else "0"
        if tensor.suits_tma:
            return f"{self.parameters.descriptor(stem, tensor, (extent, STEP))}, {batch}, {first}, step * {STEP}"
        return (
            f"{self.parameters.descriptor(stem, tensor.transposed(), (STEP, extent))}, {batch}, step * {STEP}, {first}"
        )

    def fetch_inputs(self, code: Code) -> None:
        geometry, plan = self.geometry, self.plan
        with code.under(f"for chunk in gl.static_range({geometry.chunks})"):
            with code.under(f"if chunk % {geometry.chunks_per_slot} == 0"):
                code.add(
                    f"slot, landed = hopper.claim(ring, turn, {geometry.chunk_input_bytes * geometry.chunks_per_slot})"
                )
                code.add("turn += 1")
            with code.under(f"for share in gl.static_range({plan.sharers})"):
                for node, item in geometry.ring_inputs.items():
                    descriptor = self.parameters.descriptor("in", item.tensor, (plan.rows, item.lanes))
                    place = (
                        f"batch, row + share * {plan.rows}, (column_tile * {geometry.chunks} + chunk) * {item.lanes}"
                    )
                    index = geometry.input_box(item, "chunk", "share")
                    code.add(f"hopper.fetch({descriptor}, {place}, landed, rights0, {index})", node.line)

    def consumer(self) -> Code:
        plan, epilogue, code = self.plan, self.epilogue, Code()
        epilogue.emit()
        turns = " + ".join(self.steps)
        code.add("TILE: gl.constexpr = hopper.accumulator_layout(8)")
        code.add(f"SHARE: gl.constexpr = {'CONSUMER' if plan.sharers > 1 else 0}")
        code.extend(epilogue.layouts)
        code.add(f"turn = CONSUMER * ({turns})" if self.pingpong else "turn = 0")
        code.add("sent = 0")
        if self.pingpong:
            code.add("phase = 0")
        with self.each_tile(code, alternate=self.pingpong):
            code.add(f"row = row_tile * {plan.tile_m} + SHARE * {plan.rows}")
            code.add("first_row, row_end = batch * M + row, (batch + 1) * M")
            code.add(f"row_part = (batch * row_tiles + row_tile) * {plan.sharers} + SHARE")
            code.add(f"first_strip = column_tile * {self.geometry.chunks}")
            code.extend(epilogue.before)
            self.multiply(code)
            if self.pingpong:
                code.add(f"turn += {turns}  # the other consumer's")
            self.each_chunk(code)
            code.extend(epilogue.after)
        code.add("tma.store_wait(0)")
        return code

    def multiply(self, code: Code) -> None:
        plan, started = self.plan, set[int]()

        def step(loop: Loop) -> None:
            follows, pieces = bool(started), self.pieces_in(loop)
            code.add("slot = hopper.take(ring, turn)")
            left = f"hopper.left_operand(lefts, slot * {plan.sharers} + SHARE, {plan.rows}, {loop.left.suits_tma})"
            for at, piece in pieces:
                right = f"hopper.right_operand(rights{at}, slot, {loop.rights[piece.accumulators[0]].suits_tma})"
                more = f"warpgroup_mma({left}, {right}, product{at}, is_async=True)"
                code.add(
                    f"product{at} = {more if at in started else f'hopper.first_product({left}, {right})'}",
                    self.block.line,
                )
                started.add(at)
            if follows:
                code.add(f"hopper.release_previous(ring, turn, {len(pieces)})")
            code.add("turn += 1")

        if self.pingpong:
            code.add("mbarrier.wait(order.index(CONSUMER), phase)")
            code.add("phase ^= 1")
        for loop, steps in zip(self.geometry.loops, self.steps, strict=True):
            # An accumulator's first product overwrites it, which saves zeroing its registers.
            opens = any(at not in started for at, _ in self.pieces_in(loop))
            if opens:
                step(loop)
            with code.under(f"for _ in range({int(opens)}, {steps})"):
                step(loop)
        if self.pingpong:
            code.add("mbarrier.arrive(order.index(1 - CONSUMER))")
        count = len(self.geometry.pieces)
        products = ", ".join(f"product{at}" for at in range(count))
        code.add(f"{', '.join(f'done{at}' for at in range(count))} = warpgroup_mma_wait(0, ({products},))")
        code.add("hopper.release(ring, turn - 1)")

    def each_chunk(self, code: Code) -> None:
        geometry, plan, epilogue = self.geometry, self.plan, self.epilogue
        chunks: list[list[str]] = [[] for _ in self.block.accumulators]
        for at, piece in enumerate(geometry.pieces):
            code.add(f"parts{at} = hopper.chunks(done{at}, {plan.chunk})")
            each = piece.width // plan.chunk
            for part, index in enumerate(piece.accumulators):
                chunks[index] += [f"parts{at}[{part * each + chunk}]" for chunk in range(each)]
        for index, names in enumerate(chunks):
            code.add(f"chunks{index} = ({', '.join(names)},)")
        with code.under(f"for chunk in gl.static_range({geometry.chunks})"):
            code.add("strip = first_strip + chunk")
            code.extend(epilogue.prefetches)
            if geometry.ring_inputs:
                with code.under(f"if chunk % {geometry.chunks_per_slot} == 0"):
                    code.add("slot = hopper.take(ring, turn)")
                code.extend(epilogue.ring_reads)
                with code.under(f"if (chunk + 1) % {geometry.chunks_per_slot} == 0"):
                    code.add("hopper.release_after_reading(ring, turn)")
                    code.add("turn += 1")
            for index in range(len(chunks)):
                code.add(f"acc{index} = gl.convert_layout(chunks{index}[chunk], TILE, assert_trivial=True)")
            code.extend(epilogue.body)
            code.extend(epilogue.sends)
