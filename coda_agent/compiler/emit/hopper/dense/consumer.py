"""Writes a warpgroup that multiplies what the ring holds, and then runs the epilogue."""

import itertools

import torch

from coda_agent.compiler.device import teams
from coda_agent.compiler.emit.epilogue import write_epilogue
from coda_agent.compiler.emit.hopper.dense.roles import Role
from coda_agent.compiler.emit.source import Code
from coda_agent.compiler.plan.workload import Loop


class Consumer(Role):
    def write(self) -> Code:
        plan, geometry, epilogue, code = self.plan, self.geometry, self.epilogue, Code()
        self.stages = write_epilogue(epilogue)
        turns = " + ".join(self.steps)
        code.add(f"FIRST_SHARE: gl.constexpr = {f'CONSUMER * {geometry.passes}' if plan.team > 1 else 0}")
        code.extend(epilogue.layouts)
        self.read_counts(code)
        code.add(f"turn = CONSUMER * ({turns})" if self.pingpong else "turn = 0")
        code.add("sent, finished = 0, 0")
        if geometry.members > 1:
            self.join_team(code)
        with self.each_tile(code, alternate=self.pingpong):
            code.add(f"top = row_tile * {plan.tile_m} + FIRST_SHARE * {plan.rows}")
            code.add(f"first_strip, row_end = column_tile * {geometry.chunks}, (batch + 1) * M")
            if geometry.buffers_inputs:
                code.add(f"taken = finished * {geometry.fetches}")
                ahead = min(plan.input_slots, geometry.fetches)
                with code.under("if rank == 0", when=self.split), code.under(f"for wanted in gl.static_range({ahead})"):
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
                code.add("finished += 1")
        if geometry.members > 1:
            with code.under("if meetings == 0"):  # with no tiles, it has yet to wipe its greetings
                code.add("teams.await_greetings(mail + member * PITCH, MEMBERS)")
        code.add("tma.store_wait(0)")
        return code

    def join_team(self, code: Code) -> None:
        members, consumers, stages = self.geometry.members, self.plan.consumer_count, self.epilogue.work.stages
        words = teams.MOST_MEMBERS.value + 2 * self.plan.rows * max(len(stage.identity) for stage in stages)
        mailboxes = self.parameters.pointer(
            "mail", self.epilogue.memory.allocate((self.grid, consumers, words), torch.int64)
        )
        for name, value in (("MEMBERS", members), ("PITCH", consumers * words), ("WORDS", words)):
            code.add(f"{name}: gl.constexpr = {value}")
        code.add("member, meetings = gl.program_id(0) % MEMBERS, 0")
        code.add(f"mail = {mailboxes} + (gl.program_id(0) - member) * PITCH + CONSUMER * WORDS")
        code.add("teams.greet(mail, member, MEMBERS, PITCH, WORDS)")

    def request_inputs(self, code: Code, wanted: str) -> None:
        """A consumer's own fetch of the inputs for its `wanted`th chunk of this tile, through passes and stages."""
        geometry, count = self.geometry, len(self.geometry.fetching)
        row = f"top + {wanted} // {count * geometry.chunks} * {self.plan.rows}"
        strip = f"first_strip + {wanted} % {geometry.chunks}"
        code.add(f"spare = (taken + {wanted}) % {self.plan.input_slots}")
        for place, nodes in enumerate(geometry.fetching.values()):
            with code.under(f"if {wanted} // {geometry.chunks} % {count} == {place}", when=count > 1):
                size = sum(geometry.tma_inputs[node].bytes for node in nodes)
                code.add(f"mbarrier.expect(arrivals.index(spare), {size})")
                for node in nodes:
                    source, memory = self.epilogue.source(node, row, strip), self.epilogue.input_names[node]
                    code.add(f"hopper.fetch({source}, arrivals.index(spare), {memory}, spare)", node.line)

    def begin_pass(self, code: Code, share: str) -> None:
        code.add(f"row = top + {share} * {self.plan.rows}")
        code.add("first_row = batch * M + row")
        code.add(f"row_part = (batch * row_tiles + row_tile) * {self.plan.sharers} + FIRST_SHARE + {share}")
        code.extend(self.stages[0].before)

    def multiply(self, code: Code) -> None:
        """Leaves `done`: the pieces of each pass in turn, each pass's by accumulator and then from left to right."""
        plan, geometry, started = self.plan, self.geometry, set[str]()

        def step(loop: Loop) -> None:
            follows, runs = bool(started), self.runs_in(loop)
            code.add("slot = hopper.take(ring[0], turn)")
            slots = [f"slot * {plan.sharers} + FIRST_SHARE + {share}" for share in range(geometry.passes)]
            lefts = "".join(f"hopper.left_operand(lefts, {slot}, {loop.left.suits_tma}), " for slot in slots)
            for at, run in runs:
                right = f"{geometry.rights_of(at)}, slot, {len(run) * geometry.pieces}, {loop.rights[run[0]].suits_tma}"
                sums = f"product{at}" if f"product{at}" in started else None
                code.add(f"product{at} = hopper.multiply(({lefts}), {right}, {sums})", self.block.line)
                started.add(f"product{at}")
            if follows:
                code.add(f"hopper.await_previous({len(runs)})")
                code.add(f"hopper.release(ring, turn - 1, {plan.multicast})")
            code.add("turn += 1")

        if self.pingpong:
            code.add("mbarrier.wait(order.index(CONSUMER), finished & 1)")
        for loop, steps in zip(self.loops, self.steps, strict=True):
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
        size = plan.tile_m * plan.tile_n * self.block.accumulator_count
        scratch = self.epilogue.memory.allocate((self.tile_count, others, size), torch.float32)
        sums = self.parameters.pointer("scratch", scratch)
        sums += f" + tile * {others * size} + CONSUMER * {size // plan.team}"
        with code.under("if rank > 0"):
            code.add(f"cluster.hand_over(done, {sums} + (rank - 1) * {size}, handed)")
        with code.under("else"):
            code.add(f"done = cluster.collect(done, {sums}, handed, {others}, {size})")
            self.each_pass(code)

    def each_pass(self, code: Code) -> None:
        geometry, plan, count = self.geometry, self.plan, self.block.accumulator_count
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
            for number in range(len(self.stages)):
                self.each_chunk(code, number)
            if geometry.passes > 1:
                code.add(f"mine = parts[{each}:]")
        if geometry.buffers_inputs:
            code.add("hopper.finish_reading()")

    def each_chunk(self, code: Code, number: int) -> None:
        geometry, stage = self.geometry, self.stages[number]
        if number:
            code.extend(stage.before)
        with code.under(f"for chunk in gl.static_range({geometry.chunks})"):
            code.add("strip = first_strip + chunk")
            code.extend(stage.prefetches)
            if number in geometry.fetching:
                (self.read_ring if self.plan.ring_inputs else self.read_own)(code, number)
            for index in range(0 if number else self.block.accumulator_count):
                code.add(f"acc{index} = mine[{index * geometry.chunks} + chunk]")
            code.extend(stage.body, stage.sends)
        code.extend(stage.after)

    def read_ring(self, code: Code, number: int) -> None:
        with code.under(f"if chunk % {self.geometry.chunks_per_slot} == 0"):
            code.add("slot = hopper.take(ring[0], turn)")
        code.extend(self.stages[number].landed)
        with code.under(f"if (chunk + 1) % {self.geometry.chunks_per_slot} == 0"):
            code.add("hopper.finish_reading()")
            code.add(f"hopper.release(ring, turn, {self.plan.multicast})")
            code.add("turn += 1")

    def read_own(self, code: Code, number: int) -> None:
        geometry = self.geometry
        earlier = list(geometry.fetching).index(number) * geometry.chunks
        current = f"share * {geometry.fetches // geometry.passes} + chunk" + f" + {earlier}" * bool(earlier)
        wanted = f"({current} + {self.plan.input_slots})"
        code.add(f"slot = hopper.take(arrivals, taken + {current})")
        code.extend(self.stages[number].landed)
        with code.under(f"if {wanted} < {geometry.fetches}"):
            code.add("hopper.finish_reading()")
            self.request_inputs(code, wanted)
