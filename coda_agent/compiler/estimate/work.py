"""What a block's launch has to do under a plan, as far as that is the same in every kernel."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from coda_agent.compiler.estimate.chip import CACHED_BYTES, Chip
from coda_agent.compiler.estimate.times import Cause, Time
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.dense.costs import MAPS, TileCosts, tile_costs
from coda_agent.compiler.plan.dense.tile_loop import GROUP_THREADS, INSTRUCTION_BYTES, code_bytes
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.schedule.machine import h100
from coda_agent.compiler.toolchain.binaries import Resources
from coda_agent.primitives.ir import Node, Tile, walk
from coda_agent.primitives.lanes import ceil_div

RIDGE = 200  # FLOP for each byte. Below that, a mainloop waits for its operands and not for the tensor cores.
COSTLY = 8  # instructions, for a map
NOMINAL = Plan("portable", 128, 128, 64, 128, 1)  # for counting what no plan changes


@dataclass(frozen=True)
class Element:
    """What the epilogue does for each element of a block."""

    alu: float
    sfu: float
    bytes: float

    @staticmethod
    def of(load: Workload) -> "Element":
        costs, count = tile_costs(load, NOMINAL), NOMINAL.tile_m * NOMINAL.tile_n
        return Element(costs.alu / count, costs.sfu / count, (costs.read_bytes + costs.store_bytes) / count)


@dataclass(frozen=True)
class Work:
    load: Workload
    plan: Plan
    bytes: int
    used: Resources | None  # if its kernel has been compiled

    def under(self, plan: Plan) -> "Work":
        """What `ptxas` made of the epilogue under one plan is the best guess for that kernel's others."""
        other = Work(self.load, plan, self.bytes, None)
        if not self.used or plan.kernel != self.plan.kernel:
            return other
        code_bytes = round(self.used.code_bytes * other._counted_code / max(self._counted_code, 1))
        return replace(other, used=replace(self.used, code_bytes=code_bytes))

    @cached_property
    def element(self) -> Element:
        return Element.of(self.load)

    @cached_property
    def costs(self) -> TileCosts:
        """The planner's count for one tile. It has none for the swapped kernel."""
        return tile_costs(self.load, self.plan)

    @cached_property
    def flops(self) -> int:
        return self.load.block.flops

    @property
    def mainloop(self) -> Cause:
        return "product" if self.flops > RIDGE * self.bytes else "bytes"

    @cached_property
    def spill_bytes(self) -> float:
        """Of one thread. Only an epilogue beside a product's accumulators is likely to be short of registers."""
        if self.used or self.plan.swapped or not self.flops:
            return self.used.spill_bytes if self.used else 0
        live, registers = self.costs.accumulator_registers + self.costs.working_registers, h100().registers
        return max(0, live - (registers.per_group - registers.reserved)) / GROUP_THREADS

    def costly_maps(self) -> list[Node]:
        """Those of whole tiles, the costliest first."""
        nodes = [node for node in walk(self.load.block.results) if isinstance(node.type, Tile) and node.type.by_row]
        costs = {node: sum(MAPS.get(node.op.name, ())) for node in nodes if node.width}
        return sorted((node for node in costs if costs[node] >= COSTLY), key=lambda node: -costs[node])

    def code_bytes(self, chip: Chip) -> float:
        return self.used.code_bytes if self.used else chip.code_growth * self._counted_code

    def memory(self, chip: Chip) -> Time:
        return {"bytes": (self.bytes - self._cached) / chip.bandwidth + self._cached / chip.cache_bandwidth}

    @cached_property
    def programs(self) -> float:
        """How many thread blocks have work to do. An expert's last tile is half empty, on average."""
        load, block, plan = self.load, self.load.block, self.plan
        row_tiles: float = block.batch * ceil_div(block.height, plan.tile_m)
        if load.experts:
            met = load.experts_met(block.rows)
            row_tiles = max(met, block.rows / plan.tile_m + met / 2)
        return row_tiles * load.column_tiles(plan) * plan.split_k

    @property
    def rounds(self) -> int:
        """How many of them the busiest multiprocessor runs."""
        return max(1, math.ceil(self.programs / self.load.target.multiprocessors))

    @cached_property
    def _counted_code(self) -> float:
        if self.plan.kernel == "dense":
            return code_bytes(self.costs, self.plan)
        each = self.plan.rows * self.plan.tile_n / (32 * self.plan.warps)
        return each * (self.element.alu + self.element.sfu) * INSTRUCTION_BYTES

    @cached_property
    def _cached(self) -> float:
        """The bytes that stay in the cache: those of the program's own buffers, if the launch moves few in all."""
        block = self.load.block
        views = {view.buffer: view for view in (*block.reads, *(store.target for store in block.stores))}
        own = sum(self.load.memory.find(view).bytes for buffer, view in views.items() if buffer.argument is None)
        return min(own, self.bytes) / (1 + (self.bytes / CACHED_BYTES) ** 4)
