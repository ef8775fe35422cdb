"""What the Hopper kernel's producer and consumers must agree on: the tiles, the steps of K, and their order."""

from collections.abc import Iterator
from contextlib import contextmanager

from coda_agent.compiler.emit.hopper.dense.epilogue import TmaEpilogue
from coda_agent.compiler.emit.source import Code
from coda_agent.compiler.plan.dense.geometry import STEP
from coda_agent.compiler.plan.workload import Loop
from coda_agent.primitives.lanes import ceil_div


class Role:
    def __init__(self, epilogue: TmaEpilogue) -> None:
        self.epilogue, self.geometry, self.parameters = epilogue, epilogue.geometry, epilogue.parameters
        self.block, self.plan, self.loops = epilogue.block, epilogue.plan, epilogue.work.loops
        self.tile_count = self.block.batch * self.epilogue.row_tiles * self.epilogue.column_tiles
        self.pingpong, self.split = self.plan.consumers == "pingpong", self.plan.split_k > 1
        self.cluster = 2 if self.plan.multicast else self.plan.split_k
        together = self.cluster * self.geometry.members
        resident = epilogue.work.target.multiprocessors // together * together
        self.grid = self.tile_count * self.plan.split_k if self.split else min(self.tile_count, resident)
        self.parameters.size("M", self.block.height)
        self.parameters.size("tile_count", self.tile_count)
        self.parameters.size("row_tiles", self.epilogue.row_tiles)
        self.parameters.size("column_tiles", self.epilogue.column_tiles)
        self.parameters.size("group", self.plan.group)
        counts = [ceil_div(loop.depth, STEP) for loop in self.loops]
        self.steps = [self.parameters.size(f"steps{index}", count) for index, count in enumerate(counts)]

    def read_counts(self, code: Code) -> None:
        """The live tiles and steps take the place of the parameters that count them all."""
        block, plan, live = self.block, self.plan, self.epilogue.live
        if block.live_rows:
            together = 2 if plan.multicast else 1
            tiles = f"gl.cdiv({live(block.live_rows, 'M')}, {together * plan.tile_m})" + " * 2" * plan.multicast
            code.add(f"row_tiles = {tiles}", block.line)
            code.add("tile_count = row_tiles * column_tiles")
        if block.live_k:
            for loop, steps in zip(self.loops, self.steps, strict=True):
                depth = self.parameters.size(f"{steps}_k", loop.depth)
                code.add(f"{steps}_end = {live(block.live_k, depth)}", block.line)
                code.add(f"{steps} = gl.maximum(gl.cdiv({steps}_end, {STEP}), {plan.split_k})")  # no share is empty

    def first_k(self, steps: str) -> str:
        """Of `step`. The last ends at a live K, so the first may begin before the operands, where TMA reads zeros."""
        return f"{steps}_end + (step - {steps}) * {STEP}" if self.block.live_k else f"step * {STEP}"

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
        header = "if tile < tile_count" if self.split else f"for tile in range({first}, tile_count, {stride})"
        with code.under(header, when=not self.split or bool(self.block.live_rows)):
            place = f"hopper.locate(tile, row_tiles, column_tiles, group, {self.block.batch > 1})"
            if self.geometry.members > 1:
                place = f"teams.locate(tile, row_tiles, {self.geometry.members}, {self.block.batch > 1})"
            code.add(f"batch, row_tile, column_tile = {place}")
            yield

    def step_range(self, steps: str) -> tuple[str, str]:
        count = self.plan.split_k
        return (f"{steps} * rank // {count}", f"{steps} * (rank + 1) // {count}") if self.split else ("0", steps)

    def runs_in(self, loop: Loop) -> list[tuple[int, tuple[int, ...]]]:
        return [(at, run) for at, run in enumerate(self.geometry.runs) if run[0] in loop.rights]
