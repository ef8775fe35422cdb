"""Writes the Hopper kernel: one producer warp that feeds a ring by TMA, and one or two consumer warpgroups."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from coda_agent.compiler.hopper.geometry import STEP, Geometry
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
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from coda_agent.compiler.device import arithmetic, cluster, hopper, overlap, statistics, tiles
"""


def emit(block: Block, plan: Plan, memory: Memory, target: Target) -> tuple[Emitted, dict[Reduction, Partials]]:
    writer = _Writer(Geometry(block, plan, memory))
    consume, produce = writer.consumer(), writer.producer()
    names = [*writer.shared, *writer.own, *writer.parameters.names]
    consumed, produced = consume.mentions(names), produce.mentions(names)
    source = "\n\n".join(
        [
            IMPORTS,
            produce.as_function("@gluon.jit", "produce", produced),
            consume.as_function("@gluon.jit", "consume", [*consumed, "CONSUMER: gl.constexpr"]),
            writer.entry(consumed, produced).as_function("@gluon.jit", "kernel", writer.parameters.names),
        ]
    )
    resident = target.multiprocessors // writer.cluster * writer.cluster
    grid = writer.tile_count * plan.split_k if plan.split_k > 1 else min(writer.tile_count, resident)
    options = (("num_warps", 4), ("maxnreg", REGISTERS_AT_LAUNCH), ("launch_pdl", True))
    emitted = Emitted(source, tuple(writer.parameters.by_key.values()), grid, options, writer.epilogue.inferred)
    return emitted, writer.epilogue.partials


class _Writer:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.block, self.plan = geometry, geometry.block, geometry.plan
        self.parameters = Parameters()
        self.epilogue = TmaEpilogue(geometry, self.parameters)
        self.tile_count = self.block.batch * self.epilogue.row_tiles * self.epilogue.column_tiles
        self.pingpong, self.split = self.plan.consumers == "pingpong", self.plan.split_k > 1
        self.cluster = 2 if self.plan.multicast else self.plan.split_k
        self.parameters.size("M", self.block.height)
        self.parameters.size("tile_count", self.tile_count)
        self.parameters.size("row_tiles", self.epilogue.row_tiles)
        self.parameters.size("column_tiles", self.epilogue.column_tiles)
        self.parameters.size("group", self.plan.group)
        self.steps = [
            self.parameters.size(f"steps{index}", ceil_div(loop.depth, STEP))
            for index, loop in enumerate(geometry.loops)
        ]
        self.shared, self.own = self.allocations()

    def allocations(self) -> tuple[dict[str, str], dict[str, str]]:
        """Shared memory by name: what the whole thread block uses, and what each consumer has to itself."""
        plan, geometry = self.plan, self.geometry
        dtype, own = TYPES[geometry.loops[0].left.dtype][1], {}
        shared = {"lefts": f"hopper.allocate({dtype}, {plan.stages * plan.sharers}, {plan.rows})"}
        for at, run in enumerate(geometry.runs):
            pieces = plan.stages * len(run) * geometry.pieces
            shared[f"rights{at}"] = f"hopper.allocate({dtype}, {pieces}, {geometry.piece_width})"
        releases = plan.team * (2 if plan.multicast else 1)
        shared["ring"] = f"hopper.barriers({plan.stages}, 1), hopper.barriers({plan.stages}, {releases})"
        if self.pingpong:
            shared["order"] = "hopper.barriers(2, 1)"
        if self.split:
            shared["handed"] = f"hopper.barriers(1, {(plan.split_k - 1) * plan.team})"
        if geometry.staging_row_bytes:
            shape = f"{plan.staging}, {plan.rows}, {geometry.staging_row_bytes // 2}"
            own["staging"] = f"hopper.allocate({dtype}, {shape})"
        if plan.input_slots and geometry.tma_inputs:
            own["arrivals"] = f"hopper.barriers({plan.input_slots}, 1)"
            for node, item in geometry.tma_inputs.items():
                shape = f"{plan.input_slots}, {plan.rows}, {item.lanes}, {self.epilogue.swizzle(node)}"
                own[self.epilogue.input_names[node]] = f"hopper.allocate({TYPES[item.tensor.dtype][1]}, {shape})"
        return shared, own

    def entry(self, consumed: list[str], produced: list[str]) -> Code:
        plan, code = self.plan, Code()
        for name, allocation in self.shared.items():
            code.add(f"{name} = {allocation}")
        for name, allocation in self.own.items():
            code.add(f"{name} = ({', '.join([allocation] * plan.consumer_count)},)")
        if self.pingpong:
            code.add("hopper.first_to_go(order)")
        code.add(f"cluster.start({self.cluster})")
        code.add("overlap.wait_for_previous()")
        code.add("overlap.admit_next()")
        code.add("gl.warp_specialize([")
        for consumer in range(plan.consumer_count):
            arguments = ", ".join(f"{name}[{consumer}]" if name in self.own else name for name in consumed)
            code.add(f"    (consume, ({arguments}, gl.constexpr({consumer}))),")
        code.add(f"    (produce, ({', '.join(produced)})),")
        workers = plan.consumer_count - 1  # the first consumer is the kernel's own four warps
        code.add(f"], {[4] * workers + [1]}, {[plan.registers[0]] * workers + [plan.registers[1]]})")
        return code

    @contextmanager
    def each_tile(self, code: Code, alternate: bool) -> Iterator[None]:
        """Walking the tiles: the producer and the consumers must agree on it, and on nothing else about the grid."""
        first, stride = "gl.program_id(0)", "gl.num_programs(0)"
        if alternate:
            first, stride = f"{first} + CONSUMER * {stride}", f"2 * {stride}"
        if self.cluster > 1:
            code.add(f"rank = gl.program_id(0) % {self.cluster}")
        if self.split:
            code.add(f"tile = {first} // {self.cluster}")
        with nullcontext() if self.split else code.under(f"for tile in range({first}, tile_count, {stride})"):
            place = f"hopper.locate(tile, row_tiles, column_tiles, group, {self.block.batch > 1})"
            code.add(f"batch, row_tile, column_tile = {place}")
            yield

    def step_range(self, steps: str) -> tuple[str, str]:
        count = self.plan.split_k
        return (f"{steps} * rank // {count}", f"{steps} * (rank + 1) // {count}") if self.split else ("0", steps)

    def runs_in(self, loop: Loop) -> list[tuple[int, tuple[int, ...]]]:
        return [(at, run) for at, run in enumerate(self.geometry.runs) if run[0] in loop.rights]

    def producer(self) -> Code:
        plan, code = self.plan, Code()
        code.add("turn = 0")
        with self.each_tile(code, alternate=False):
            code.add(f"row, column = row_tile * {plan.tile_m}, column_tile * {plan.tile_n}")
            for loop, steps in zip(self.geometry.loops, self.steps, strict=True):
                size = (plan.tile_m + plan.tile_n * len(loop.rights)) * STEP * 2
                with code.under(f"for step in range({', '.join(self.step_range(steps))})"):
                    code.add(f"slot, landed = hopper.claim(ring, turn, {size})")
                    code.add(f"hopper.fetch({self.operand('a', loop.left, 'row', plan.tile_m)}, landed, lefts, slot)")
                    self.fetch_rights(code, loop)
                    code.add("turn += 1")
            if plan.ring_inputs and self.geometry.tma_inputs:
                self.fetch_ring_inputs(code)
        if plan.multicast:
            code.add("cluster.outlast_partner(ring, turn)")
        return code

    def fetch_rights(self, code: Code, loop: Loop) -> None:
        """Under multicast a pair's two producers take half of the boxes each."""
        geometry, paired = self.geometry, self.plan.multicast
        for at, run in self.runs_in(loop):
            rights = [loop.rights[accumulator] for accumulator in run]
            # An odd number of pieces is halved, unless that would cut an N-major one's swizzled rows.
            odd = len(run) * geometry.pieces % 2 == 1
            halved = paired and odd and (rights[0].suits_tma or geometry.piece_width > STEP)
            width = geometry.piece_width // 2 if halved else geometry.piece_width
            each = self.plan.tile_n // width
            for index in range(0, len(run) * each, 2 if halved else 1):
                mine = f"({index % each} + rank)" if halved else index % each
                source = self.operand("b", rights[index // each], f"column + {mine} * {width}", width)
                box = f"landed, rights{at}, slot * {len(run) * each} + {index - index % each} + {mine}"
                with code.under(f"if (turn + {index}) % 2 == rank") if paired and not halved else nullcontext():
                    code.add(f"{'cluster.fetch_for_pair' if paired else 'hopper.fetch'}({source}, {box})")

    def operand(self, stem: str, tensor: Strided, first: str, extent: int) -> str:
        """A descriptor and coordinates for one step of an operand, [batch, M or N, K], in either major order."""
        batch = "batch" if tensor.shape[0] > 1 and tensor.strides[0] else "0"
        if tensor.suits_tma:
            return f"{self.parameters.descriptor(stem, tensor, (extent, STEP))}, {batch}, {first}, step * {STEP}"
        descriptor = self.parameters.descriptor(stem, tensor.transposed(), (STEP, extent))
        return f"{descriptor}, {batch}, step * {STEP}, {first}"

    def fetch_ring_inputs(self, code: Code) -> None:
        geometry, plan = self.geometry, self.plan
        with code.under(f"for chunk in gl.static_range({geometry.chunks})"):
            with code.under(f"if chunk % {geometry.chunks_per_slot} == 0"):
                size = geometry.input_bytes * plan.sharers * geometry.chunks_per_slot
                code.add(f"slot, landed = hopper.claim(ring, turn, {size})")
                code.add("turn += 1")
            with code.under(f"for share in gl.static_range({plan.sharers})"):
                row, strip = f"row + share * {plan.rows}", f"column_tile * {geometry.chunks} + chunk"
                for node, item in geometry.tma_inputs.items():
                    source = self.epilogue.source(node, row, strip)
                    code.add(f"hopper.fetch({source}, landed, rights0, {geometry.ring_box(item, 'share')})", node.line)

    def consumer(self) -> Code:
        plan, geometry, epilogue, code = self.plan, self.geometry, self.epilogue, Code()
        epilogue.emit()
        turns = " + ".join(self.steps)
        code.add(f"FIRST_SHARE: gl.constexpr = {f'CONSUMER * {geometry.passes}' if plan.team > 1 else 0}")
        code.extend(epilogue.layouts)
        code.add(f"turn = CONSUMER * ({turns})" if self.pingpong else "turn = 0")
        code.add("sent, taken, phase = 0, 0, 0")
        with self.each_tile(code, alternate=self.pingpong):
            code.add(f"top = row_tile * {plan.tile_m} + FIRST_SHARE * {plan.rows}")
            code.add(f"first_strip, row_end = column_tile * {geometry.chunks}, (batch + 1) * M")
            if "arrivals" in self.own:
                ahead = min(plan.input_slots, geometry.passes * geometry.chunks)
                with (
                    code.under("if rank == 0") if self.split else nullcontext(),
                    code.under(f"for wanted in gl.static_range({ahead})"),
                ):
                    self.request_inputs(code, "wanted")
            if geometry.passes == 1:  # its loads then arrive during the product
                self.begin_pass(code, "0")
            self.multiply(code)
            if self.pingpong:
                code.add(f"turn += {turns}  # the other consumer's")
            if self.split:
                self.add_up_shares(code)
            else:
                self.each_pass(code)
        code.add("tma.store_wait(0)")
        return code

    def request_inputs(self, code: Code, wanted: str) -> None:
        """A consumer's own fetch of the inputs for its `wanted`th chunk of this tile."""
        geometry = self.geometry
        row, strip = (
            f"top + {wanted} // {geometry.chunks} * {self.plan.rows}",
            f"first_strip + {wanted} % {geometry.chunks}",
        )
        code.add(f"spare = (taken + {wanted}) % {self.plan.input_slots}")
        code.add(f"mbarrier.expect(arrivals.index(spare), {geometry.input_bytes})")
        for node in geometry.tma_inputs:
            source, memory = self.epilogue.source(node, row, strip), self.epilogue.input_names[node]
            code.add(f"hopper.fetch({source}, arrivals.index(spare), {memory}, spare)", node.line)

    def begin_pass(self, code: Code, share: str) -> None:
        code.add(f"row = top + {share} * {self.plan.rows}")
        code.add("first_row = batch * M + row")
        code.add(f"row_part = (batch * row_tiles + row_tile) * {self.plan.sharers} + FIRST_SHARE + {share}")
        code.extend(self.epilogue.before)

    def multiply(self, code: Code) -> None:
        """Leaves `done`: the pieces of each pass in turn, each pass's by accumulator and then from left to right."""
        plan, geometry, started = self.plan, self.geometry, set[str]()

        def step(loop: Loop) -> None:
            follows, runs = bool(started), self.runs_in(loop)
            code.add("slot = hopper.take(ring[0], turn)")
            slots = [f"slot * {plan.sharers} + FIRST_SHARE + {share}" for share in range(geometry.passes)]
            lefts = "".join(f"hopper.left_operand(lefts, {slot}, {loop.left.suits_tma}), " for slot in slots)
            for at, run in runs:
                right = f"rights{at}, slot, {len(run) * geometry.pieces}, {loop.rights[run[0]].suits_tma}"
                sums = f"product{at}" if f"product{at}" in started else None
                code.add(f"product{at} = hopper.multiply(({lefts}), {right}, {sums})", self.block.line)
                started.add(f"product{at}")
            if follows:
                code.add(f"hopper.await_previous({len(runs)})")
                code.add(f"hopper.release(ring, turn - 1, {plan.multicast})")
            code.add("turn += 1")

        if self.pingpong:
            code.add("mbarrier.wait(order.index(CONSUMER), phase)")
            code.add("phase ^= 1")
        for loop, steps in zip(geometry.loops, self.steps, strict=True):
            first, last = self.step_range(steps)
            if any(f"product{at}" not in started for at, _ in self.runs_in(loop)):
                step(loop)
                first += " + 1"
            with code.under(f"for _ in range({first}, {last})"):
                step(loop)
        if self.pingpong:
            code.add("mbarrier.arrive(order.index(1 - CONSUMER))")
        each = len(geometry.runs[0]) * geometry.pieces
        passes = itertools.product(range(geometry.passes), range(len(geometry.runs)))
        products = " + ".join(f"product{at}[{share * each} : {(share + 1) * each}]" for share, at in passes)
        code.add(f"done = hopper.await_all({products})")
        code.add(f"hopper.release(ring, turn - 1, {plan.multicast})")

    def add_up_shares(self, code: Code) -> None:
        """The cluster's first thread block runs the epilogue, on the sum of every block's share of K."""
        plan, others = self.plan, self.plan.split_k - 1
        size = plan.tile_m * plan.tile_n * len(self.block.accumulators)
        scratch = self.geometry.memory.allocate((self.tile_count, others, size), torch.float32)
        sums = (
            f"{self.parameters.pointer('scratch', scratch)} + tile * {others * size} + CONSUMER * {size // plan.team}"
        )
        with code.under("if rank > 0"):
            code.add(f"cluster.hand_over(done, {sums} + (rank - 1) * {size}, handed)")
        with code.under("else"):
            code.add(f"done = cluster.collect(done, {sums}, handed, {others}, {size})")
            self.each_pass(code)

    def each_pass(self, code: Code) -> None:
        geometry, plan, epilogue, count = self.geometry, self.plan, self.epilogue, len(self.block.accumulators)
        code.add(f"parts = hopper.all_chunks(done, {plan.chunk})")
        each = count * geometry.chunks
        code.add(f"mine = parts[:{each}]")
        # The count arrives as a parameter, or LLVM would unroll the loop again.
        passes = f"range({self.parameters.size('passes', 2)})" if plan.rolled else f"gl.static_range({geometry.passes})"
        with code.under(f"for share in {passes}"):
            if plan.rolled:
                code.add("first_strip = hopper.opaque(first_strip)")
            if geometry.passes > 1:
                self.begin_pass(code, "share")
            with code.under(f"for chunk in gl.static_range({geometry.chunks})"):
                code.add("strip = first_strip + chunk")
                code.extend(epilogue.prefetches)
                if geometry.tma_inputs:
                    (self.read_ring if plan.ring_inputs else self.read_own)(code)
                for index in range(count):
                    part = f"mine[{index * geometry.chunks} + chunk]"
                    code.add(f"acc{index} = {part}")
                code.extend(epilogue.body)
                code.extend(epilogue.sends)
            code.extend(epilogue.after)
            if geometry.passes > 1:
                code.add(f"mine = parts[{each}:]")
        if "arrivals" in self.own:
            code.add("hopper.finish_reading()")
            code.add(f"taken += {geometry.passes * geometry.chunks}")

    def read_ring(self, code: Code) -> None:
        with code.under(f"if chunk % {self.geometry.chunks_per_slot} == 0"):
            code.add("slot = hopper.take(ring[0], turn)")
        code.extend(self.epilogue.landed)
        with code.under(f"if (chunk + 1) % {self.geometry.chunks_per_slot} == 0"):
            code.add("hopper.finish_reading()")
            code.add(f"hopper.release(ring, turn, {self.plan.multicast})")
            code.add("turn += 1")

    def read_own(self, code: Code) -> None:
        geometry = self.geometry
        current = f"share * {geometry.chunks} + chunk"
        wanted = f"({current} + {self.plan.input_slots})"
        code.add(f"slot = hopper.take(arrivals, taken + {current})")
        code.extend(self.epilogue.landed)
        with code.under(f"if {wanted} < {geometry.passes * geometry.chunks}"):
            code.add("hopper.finish_reading()")
            self.request_inputs(code, wanted)
