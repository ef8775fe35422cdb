"""A block as planners and emitters see it: with its operands in memory, its loops over K, and its target."""

from dataclasses import dataclass, field
from functools import cached_property

import torch

from coda_agent.compiler.device.teams import MOST_MEMBERS
from coda_agent.compiler.memory import Memory, Packed, Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.stages import Stage, stages_of
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Block, Buffer, View
from coda_agent.primitives.lanes import ceil_div, padded, place
from coda_agent.primitives.mainloops import Product, RoutedProduct
from coda_agent.primitives.rows import statistics_in

# A copy in aligned rows pays for its launch from this many products, and for its traffic if each element is in so many.
LEAST_PRODUCTS, LEAST_USES = 2**24, 64


@dataclass(frozen=True)
class Loop:
    """The terms that share a left operand, which is then loaded once."""

    left: Strided  # [batch, M, K]
    rights: dict[int, Strided]  # by accumulator: [batch or experts, N, K]
    packed: dict[int, Packed] = field(default_factory=dict)  # the quantized ones, whose `rights` give only a shape

    @property
    def depth(self) -> int:
        return self.left.shape[2]

    @property
    def operands(self) -> list[Strided]:
        return [self.left, *self.rights.values()]


class Workload:
    def __init__(self, block: Block, memory: Memory, target: Target) -> None:
        self.block, self.memory, self.target, self.placement = block, memory, target, place(block)
        # The number of rows that the block is planned and tuned for, so that a similar number needs neither again.
        self.size_class = padded(max(block.height, 1))
        self.fewest_rows = self.size_class // 2 + 1  # of that class
        self.experts = expert_count(block)
        self.vectors: list[Buffer] = []  # those that its own kernel is to finish
        self.reduces_columns = any(reduction.axis == "column" for reduction in block.reductions)
        self.whole_rows = bool(statistics_in(block.results))  # it uses its own row statistics

    @cached_property
    def loops(self) -> list[Loop]:
        memory, mainloop, realign, loops = self.memory, self.block.mainloop, self._worth_realigning(), list[Loop]()
        for index, terms in enumerate(mainloop.sums if isinstance(mainloop, Product) else ()):
            for term in terms:
                left, right = memory.find(term.left), memory.find(term.right).transposed()
                if realign:
                    left, right = memory.aligned(left), memory.aligned(right)
                shared = next((loop for loop in loops if loop.left == left and index not in loop.rights), None)
                if not shared:
                    loops.append(shared := Loop(left, {}))
                shared.rights[index] = right
                if weight := self.weights.get(term.right):
                    shared.packed[index] = weight
        return loops

    @cached_property
    def weights(self) -> dict[View, Packed | None]:
        """The quantized right operands. No kernel can widen one that is None."""
        rights = [term.right for term in self.block.terms if term.right.buffer.quantization]
        return {right: self.memory.packed(right, shared=not self.experts) for right in rights}

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.block)

    @property
    def operands_suit_tma(self) -> bool:
        return all(operand.is_aligned_operand for loop in self.loops for operand in loop.operands)

    @property
    def boxes_can_end_at_k(self) -> bool:
        """Steps end at a live K if the first begins before the operands, where TMA reads zeros.

        Along a contiguous dimension, a box cannot begin just anywhere.
        """
        return not self.block.live_k or not any(each.suits_tma for loop in self.loops for each in loop.operands)

    def tile_count(self, tile_m: int, tile_n: int, height: int = 0) -> int:
        """By default at the full height of the size class."""
        return self.block.batch * ceil_div(height or self.size_class, tile_m) * ceil_div(self.block.width, tile_n)

    def column_tiles(self, plan: Plan) -> int:
        return ceil_div(self.block.width, self.placement.accumulator.columns(plan.tile_n))

    def holds_rows(self, plan: Plan) -> bool:
        """Whether the plan has whole rows on chip, if the block needs that: in one tile, or else in one team."""
        if plan.sweepers and (self.column_tiles(plan) > 1 or not self.reduces_columns):
            return False
        if not self.whole_rows:
            return True
        if plan.kernel == "dense":
            # Members wait for one another, so a team must fit beside whatever else runs. They share 32-bit fields.
            most = min(MOST_MEMBERS.value, self.target.multiprocessors // 4)
            plain = all(each.statistic.takes == "float" for stage in self.stages for each in stage.shared)
            return self.column_tiles(plan) <= (most if plain else 1) and plan.split_k == 1
        return plan.kernel == "portable" and self.column_tiles(plan) <= 1 and plan.chunk == plan.tile_n

    def experts_met(self, rows: int) -> float:
        """How many experts get a row, on average, if each row's is drawn evenly."""
        return self.experts * (1 - (1 - 1 / self.experts) ** rows)

    def with_hinted_tile(self, plans: list[Plan]) -> list[Plan]:
        """An author's hint gives the width of one accumulator, or else of all together."""
        tile, count = self.block.hints.tile, self.block.accumulator_count
        exact = [plan for plan in plans if (plan.tile_m, plan.tile_n) == tile]
        return exact or [plan for plan in plans if (plan.tile_m, plan.tile_n * count) == tile]

    def hopper_obstacle(self, most_columns: int) -> str:
        """Why no Hopper kernel whose tiles hold `most_columns` can take it, however its operands lie; or ""."""
        block, placement = self.block, self.placement
        if reason := target_obstacle(self.target):
            return reason
        if {term.left.dtype for term in block.terms} not in ({torch.bfloat16}, {torch.float16}):
            return "its operands are not all bf16 or all fp16"
        if not block.rows or any(0 in term.right.shape for term in block.terms):
            return "an operand is empty"
        if not self.boxes_can_end_at_k:
            return "it has `live_k`, and an operand is contiguous along K"
        if placement.accumulator.period > 1:
            return "its heads or groups are not a power of two wide"
        if placement.least_chunk * block.accumulator_count > most_columns:
            return f"one head or group of each accumulator comes to more than {most_columns} columns"
        return ""

    def _worth_realigning(self) -> bool:
        """Neither TMA nor `cp.async` reads unaligned rows, and a mainloop without them is several times slower."""
        block, terms = self.block, self.block.terms
        # Rows count as their size class, so that one class has one kernel.
        sizes = {term.left: self.size_class * term.left.shape[2] for term in terms}
        sizes |= {term.right: block.width * term.left.shape[2] for term in terms}
        if self.experts or block.quantized or any(view.dtype.itemsize != 2 or 0 in view.shape for view in sizes):
            return False
        products = sum(self.size_class * block.width * term.left.shape[2] for term in terms)
        copied = sum(size for view, size in sizes.items() if not self.memory.find(view).is_aligned_operand)
        return block.batch * products >= LEAST_PRODUCTS and products >= LEAST_USES * copied


def expert_count(block: Block) -> int:
    """0 unless the block's rows are routed."""
    return block.mainloop.expert_count if isinstance(block.mainloop, RoutedProduct) else 0


def target_obstacle(target: Target) -> str:
    """Why no Hopper kernel can run there, or "" if they can."""
    if target.interpreted:
        return "the CPU runs Triton's interpreter"
    return "" if (target.backend, target.arch) == ("cuda", 90) else f"{target.name} is not a Hopper GPU"
