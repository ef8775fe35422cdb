"""How a block is to run. A plan is plain data: it changes a kernel's speed, and never what it computes."""

from dataclasses import dataclass, replace
from typing import Literal

Backend = Literal["hopper", "portable", "cublas"]
Consumers = Literal["single", "cooperative", "pingpong"]
WGMMA_ROWS = 64
# An even share among three warpgroups. A producer then gives most of its own to the consumers.
REGISTERS_AT_LAUNCH = 168


@dataclass(frozen=True)
class Plan:
    backend: Backend
    tile_m: int
    tile_n: int  # of each accumulator
    tile_k: int  # 0 where there is no product
    chunk: int  # the epilogue takes this many columns at a time, which bounds its live registers
    stages: int  # the depth of the operands' ring
    group: int = 8  # rows of tiles that are walked together
    warps: int = 4
    # Hopper only. Two warpgroups share each tile's rows (cooperative), or take tiles in turn (pingpong).
    consumers: Consumers = "single"
    ring_inputs: bool = False  # the epilogue's tile inputs ride the operands' ring
    prefetch: bool = False  # its other inputs are loaded a chunk early, the first before the product
    registers: tuple[int, int] = (232, 40)  # for each thread of a consumer, and of the producer
    split_k: int = 1  # this many workers share each tile's K
    swapped: bool = False  # the right operand is wgmma's A, and the block's rows are its narrow side
    input_slots: int = 0  # each consumer fetches tile inputs by TMA itself, this many chunks ahead
    multicast: bool = False  # two thread blocks, one above the other, share their loads of the right operands
    rolled: bool = False  # a consumer's two runs of the epilogue are a loop, which halves its code
    # Where a block that uses its own row statistics is split: the plan of all that follows its first stage.
    rest: "Plan | None" = None
    fed: bool = False  # the swapped kernel has one more warpgroup, which fills its rings
    # With no product: so many programs on each multiprocessor take tiles of whole rows in turn, and each leaves one
    # partial for a column. With 0, each tile has a program.
    sweepers: int = 0
    expanded: bool = False  # launches before it write its quantized weights as plain ones, which it then reads

    @property
    def kernel(self) -> str:
        """The kind of kernel that it is for, as `lowering.KERNELS` names it."""
        return self.backend if self.backend != "hopper" else "swapped" if self.swapped else "dense"

    @property
    def team(self) -> int:
        """How many consumers share one tile."""
        return 2 if self.consumers == "cooperative" else 1

    @property
    def consumer_count(self) -> int:
        return 1 if self.consumers == "single" else 2

    @property
    def rows(self) -> int:
        """The rows that one run of the epilogue covers."""
        if self.swapped:  # at most 32 registers for a value and its shares of K, and some rows for each worker
            most = 1024 * self.warps // self.tile_n // min(self.split_k, 4)
            return max(8, min(self.tile_m // self.split_k, most))
        return WGMMA_ROWS if self.backend == "hopper" else self.tile_m // self.team

    @property
    def sharers(self) -> int:
        """How many runs of the epilogue share one tile."""
        return self.tile_m // self.rows

    def __str__(self) -> str:
        if self.expanded:
            return f"{replace(self, expanded=False)}, on expanded weights"
        if self.backend == "cublas":
            return "tiles of cuBLAS's own choice"
        if not self.tile_k:
            return f"{self.tile_m}x{self.tile_n} tiles, {self.warps} warps{', in sweeps' * bool(self.sweepers)}"
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k} tiles, {self.stages} stages"
        if self.backend == "portable":
            return f"{tile}, {self.warps} warps"
        inputs = ", inputs by ring" * self.ring_inputs + ", prefetch" * self.prefetch
        inputs += f", inputs by TMA {self.input_slots} ahead" * bool(self.input_slots)
        sharing = ", multicast" * self.multicast + f", K split in {self.split_k}" * (self.split_k > 1)
        if self.swapped:
            return f"{tile}, swapped operands, {self.warps} warps{' and a producer' * self.fed}{sharing}"
        return f"{tile}, {self.consumers}, chunks of {self.chunk}{inputs}{sharing}"
