"""Writes the warp that feeds the ring by TMA."""

from coda_agent.compiler.emit.hopper.dense.roles import Role
from coda_agent.compiler.emit.source import Code, operand_box
from coda_agent.compiler.memory import Strided
from coda_agent.compiler.plan.dense.geometry import STEP
from coda_agent.compiler.plan.workload import Loop


class Producer(Role):
    def write(self) -> Code:
        plan, code = self.plan, Code()
        self.read_counts(code)
        code.add("turn = 0")
        with self.each_tile(code, alternate=False):
            code.add(f"row, column = row_tile * {plan.tile_m}, column_tile * {plan.tile_n}")
            for loop, steps in zip(self.loops, self.steps, strict=True):
                size = (plan.tile_m + plan.tile_n * len(loop.rights)) * STEP * 2
                with code.under(f"for step in range({', '.join(self.step_range(steps))})"):
                    code.add(f"slot, landed = hopper.claim(ring, turn, {size})")
                    left = self.operand("a", loop.left, "row", plan.tile_m, steps)
                    code.add(f"hopper.fetch({left}, landed, lefts, slot)")
                    self.fetch_rights(code, loop, steps)
                    code.add("turn += 1")
            if plan.ring_inputs and self.geometry.tma_inputs:
                self.fetch_ring_inputs(code)
        if plan.multicast:
            code.add("cluster.outlast_partner(ring, turn)")
        return code

    def fetch_rights(self, code: Code, loop: Loop, steps: str) -> None:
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
                source = self.operand("b", rights[index // each], f"column + {mine} * {width}", width, steps)
                box = f"landed, {geometry.rights_of(at)}, slot * {len(run) * each} + {index - index % each} + {mine}"
                with code.under(f"if (turn + {index}) % 2 == rank", when=paired and not halved):
                    code.add(f"{'cluster.fetch_for_pair' if paired else 'hopper.fetch'}({source}, {box})")

    def operand(self, stem: str, tensor: Strided, first: str, extent: int, steps: str) -> str:
        """A descriptor and coordinates for one step of an operand, [batch, M or N, K], in either major order."""
        stored, box, place = operand_box(tensor, first, extent, self.first_k(steps), STEP)
        return f"{self.parameters.descriptor(stem, stored, box)}, {place}"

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
