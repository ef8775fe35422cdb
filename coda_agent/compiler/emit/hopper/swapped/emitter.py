"""Writes the swapped kernel: one small program for each tile and share of K, which feeds its own rings."""

from dataclasses import replace

import torch

from coda_agent.compiler.emit.epilogue import write_epilogue
from coda_agent.compiler.emit.hopper.epilogue import HopperEpilogue
from coda_agent.compiler.emit.hopper.swapped.operands import Operands
from coda_agent.compiler.emit.kernels import KernelKind
from coda_agent.compiler.emit.source import DEVICE_MODULES, GLUON_IMPORTS, Code
from coda_agent.compiler.layout.registers import Layout, row_major
from coda_agent.compiler.plan import REGISTERS_AT_LAUNCH, Plan
from coda_agent.compiler.plan.swapped import geometry
from coda_agent.compiler.plan.swapped.candidates import swapped_plans
from coda_agent.compiler.plan.workload import Loop, Workload
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.lanes import ceil_div
from coda_agent.primitives.mainloops import Product

VECTOR = 4  # adjacent columns that a thread has in the epilogue: 16 bytes of a staged product
PRODUCER_REGISTERS = 56  # what each of a producer's threads keeps of its share at launch


def emit(work: Workload, plan: Plan) -> Emitted:
    writer = _Writer(work, plan)
    code, parameters = writer.kernel(), writer.parameters
    imports = GLUON_IMPORTS.format("async_copy", ", ".join(code.mentions(DEVICE_MODULES)))
    pieces = [imports, *writer.roles, code.as_function("@gluon.jit", "kernel", parameters.names)]
    options = {"num_warps": plan.warps, "launch_pdl": True}
    if limit := REGISTERS_AT_LAUNCH if plan.fed else geometry.register_limit(work, plan):
        options["maxnreg"] = limit
    return parameters.emitted(pieces, writer.grid, writer.epilogue.inferred, **options)


SWAPPED = KernelKind(lambda block: isinstance(block.mainloop, Product), swapped_plans, emit, geometry.swapped_obstacle)


class _SlabEpilogue(HopperEpilogue):
    def anchor(self, rows: int, columns: int) -> Layout:
        return row_major(rows, columns, VECTOR, self.plan.warps)


class _Writer:
    def __init__(self, work: Workload, plan: Plan) -> None:
        self.work, self.block, self.plan, self.code = work, work.block, plan, Code()
        self.epilogue = _SlabEpilogue(work, plan)
        self.parameters, self.route = self.epilogue.parameters, self.epilogue.route
        self.grid = self.block.batch * self.epilogue.row_tiles * self.epilogue.column_tiles * plan.split_k
        self.accumulators = range(self.block.accumulator_count)
        self.roles: list[str] = []  # the producer's function and the consumers', if the plan has those
        self.every_slab = work.reduces_columns  # even one with no rows then has partials to write

    def kernel(self) -> Code:
        self.parameters.size("M", self.block.height)
        self.parameters.size("N", self.block.width, aligned=True)
        self.locate()
        for index in self.accumulators:
            self.code.add(f"product{index} = swapped.zeros({self.plan.tile_m}, {self.plan.tile_n})", self.block.line)
        for number, loop in enumerate(self.work.loops):
            self.multiply(number, loop)
        self.code.add("overlap.admit_next()")
        self.each_slab()
        return self.code

    def locate(self) -> None:
        """Defines the tile, the `size` of it that has rows, and which `rows` those are."""
        plan, code, parameters, route = self.plan, self.code, self.parameters, self.route
        parameters.size("row_tiles", self.epilogue.row_tiles)
        parameters.size("column_tiles", self.epilogue.column_tiles)
        # A division takes as long as a step, so the general order is only for blocks that need it.
        place = f"tiles.locate(tile, row_tiles, column_tiles, {plan.group})"
        if route:
            place = "0, tile // column_tiles, tile % column_tiles"
        elif self.block.batch == 1 and self.epilogue.row_tiles <= plan.group:
            place = "0, 0, tile" if self.epilogue.row_tiles == 1 else "0, tile % row_tiles, tile // row_tiles"
        code.add(f"tile, share = gl.program_id(0) // {plan.split_k}, gl.program_id(0) % {plan.split_k}")
        code.add(f"batch, row_tile, column_tile = {place}")
        code.add(f"row, column = row_tile * {plan.tile_m}, column_tile * {plan.tile_n}")
        rows = f"row + swapped.operand_rows({plan.tile_m}, {plan.tile_k})"
        code.add("overlap.wait_for_previous()")
        if not route:
            code.add(f"size, rows = gl.minimum(M - row, {plan.tile_m}), {rows}")
            return
        code.add(f"size = gl.load({parameters.pointer('sizes', route.sizes)} + row_tile)")
        code.add(f"expert = gl.load({parameters.pointer('experts', route.experts)} + row_tile)")
        code.add(f"rows = gl.load({parameters.pointer('rows_of_route', route.rows)} + {rows})")
        if not self.every_slab:
            with code.under("if size == 0"):
                code.add("return")

    def multiply(self, number: int, loop: Loop) -> None:
        plan, code = geometry.plan_for(self.work, self.plan, loop), self.code
        steps = self.parameters.size(f"steps{number}", ceil_div(loop.depth, plan.tile_k))
        if plan.fed:
            return self.fed_steps(loop, steps)
        code.add(f"first, last = {steps} * share // {plan.split_k}, {steps} * (share + 1) // {plan.split_k}")
        # If a path with no steps reached the last wait, ptxas would serialize every product.
        with code.under("if (first < last) & (size > 0)" if self.route and self.every_slab else "if first < last"):
            self.each_step(plan, loop)

    def each_step(self, plan: Plan, loop: Loop) -> None:
        code, rows = self.code, "rows"
        if plan != self.plan:
            code.add(f"{(rows := 'brief_rows')} = row + swapped.operand_rows({plan.tile_m}, {plan.tile_k})")
        operands = Operands(self.work, plan, loop, self.parameters, rows)
        # Where a step's products stay in flight, it is the slot before theirs that is free to fill.
        in_flight = geometry.keeps_products_in_flight(loop, plan)
        lead, free = (plan.stages - 1, "spare") if in_flight else (plan.stages, "slot")

        def fetch(slot: str, step: str) -> None:
            with code.under(f"if {step} < last"):
                for line in operands.fetches(slot, step):
                    code.add(line)
            code.add("async_copy.commit_group()")

        code.extend(operands.setup, operands.tables)
        with code.under(f"for slot in range({lead})"):
            fetch("slot", "first + slot")
        for index in loop.rights:
            code.add(f"running{index} = swapped.start(product{index})")
        code.add(f"slot, spare = 0, {plan.stages - 1}")
        with code.under("for step in range(first, last)"):
            code.add(f"swapped.await_step({lead - 1})")
            for line in (*operands.loads, *operands.products):
                code.add(line, self.block.line)
            code.add(f"swapped.release({geometry.operand_count(loop, plan) if in_flight else 0})")
            fetch(free, f"step + {lead}")
            code.add(f"slot, spare = gl.where(slot == {plan.stages - 1}, 0, slot + 1), slot")
        for index in loop.rights:
            code.add(f"product{index} = swapped.finish(running{index})")
        code.add("swapped.drain()")

    def fed_steps(self, loop: Loop, steps: str) -> None:
        """A producer fills the rings, so that the consumers only widen and multiply, each warpgroup at its own pace."""
        plan, code, produce, consume = self.plan, self.code, Code(), Code()
        operands = Operands(self.work, plan, loop, self.parameters)
        step = "step"
        if plan.split_k > 1:
            code.add(f"first = {steps} * share // {plan.split_k}")
            code.add(f"count = {steps} * (share + 1) // {plan.split_k} - first")
            steps, step = "count", "first + step"
            if not self.roles:
                produce.add("slabs.stay_away()")
        produce.extend(operands.setup)
        consume.extend(operands.tables)
        with produce.under(f"for step in range({steps})"):
            for line in ("slot = swapped.claim(ring, step)", *operands.fetches("slot", step)):
                produce.add(line)
            produce.add("swapped.announce(ring, slot)")
        consume.add(f"gl.assume({steps} > 0)")
        for index in loop.rights:
            consume.add(f"running{index} = swapped.start(product{index})")
        with consume.under(f"for step in range({steps})"):
            consume.add("slot = swapped.take(ring, step)")
            for line in (*operands.loads, *operands.products):
                consume.add(line, self.block.line)
            # wgmma reads a register operand until it ends, so a step with only one would overwrite it.
            count = geometry.operand_count(loop, plan)
            consume.add(f"swapped.give_back(ring, slot, {count if count > 1 else 0})")
        consume.add(f"return ({''.join(f'swapped.finish(running{index}), ' for index in loop.rights)})")

        products = [f"product{index}" for index in loop.rights]
        names = [
            "ring",
            *operands.ring_names,
            *products,
            "batch",
            "row",
            "column",
            "first",
            "count",
            *self.parameters.names,
        ]
        calls = []
        suffix = len(self.roles) // 2 or ""
        for name, body in ((f"consume{suffix}", consume), (f"produce{suffix}", produce)):
            self.roles.append(body.as_function("@gluon.jit", name, body.mentions(names)))
            calls.append(f"({name}, ({', '.join(body.mentions(names))}))")
        code.extend(operands.rings)
        # A slot is full once TMA and each of the producer's 128 threads have arrived.
        code.add(f"ring = hopper.barriers({plan.stages}, 129), hopper.barriers({plan.stages}, {plan.warps})")
        code.add(f"{', '.join(products)}, = gl.warp_specialize([{', '.join(calls)}], [4], [{PRODUCER_REGISTERS}])")
        code.add("swapped.retire(ring)")

    def each_slab(self) -> None:
        plan, code, epilogue = self.plan, self.code, self.epilogue
        slab = epilogue.declare(epilogue.anchor(plan.rows, plan.chunk))
        write_epilogue(epilogue)
        code.extend(epilogue.layouts)
        loads = self.stage(slab) if plan.split_k == 1 else self.hand_over(slab)
        code.add("row_end, strip = (batch + 1) * M, column_tile")
        count = plan.sharers if self.every_slab else f"gl.cdiv(size, {plan.rows})"
        with code.under(f"for slab in range(share, {count}, {plan.split_k})"):
            code.add(f"first_row = batch * M + row + slab * {plan.rows}")
            code.add(f"row_part = (batch * row_tiles + row_tile) * {plan.sharers} + slab")
            code.extend(epilogue.before)
            for index, load in enumerate(loads):
                code.add(f"acc{index} = {load}")
            code.extend(epilogue.body, epilogue.after)

    def stage(self, layout: str) -> list[str]:
        """Leaves the products in shared memory, and gives source that loads a slab of each."""
        for index in self.accumulators:
            self.code.add(f"staged{index} = slabs.stage(product{index}, {self.plan.rows})")
        return [f"staged{index}.index(slab).load({layout})" for index in self.accumulators]

    def hand_over(self, layout: str) -> list[str]:
        """Leaves this share of the products in global memory, and gives source that adds up a slab of each."""
        plan, code = self.plan, self.code
        each = plan.tile_m * plan.tile_n
        pitch = each * len(self.accumulators)
        # With no stride, it does not count among the bytes that the block must move.
        scratch = replace(self.work.memory.allocate((self.grid * pitch,), torch.float32), strides=(0,))
        code.add(f"sums = {self.parameters.pointer('scratch', scratch)} + tile.to(gl.int64) * {plan.split_k * pitch}")
        for index in self.accumulators:
            code.add(f"slabs.hand_over(product{index}, sums + share * {pitch} + {index * each}, size)")
        code.add(f"slabs.meet({plan.split_k})")
        slab = f"slab * {plan.rows}, size, ({plan.rows}, {plan.tile_n}), {layout}, {plan.split_k}, {pitch}"
        return [f"slabs.add_shares(sums + {index * each}, {slab})" for index in self.accumulators]
