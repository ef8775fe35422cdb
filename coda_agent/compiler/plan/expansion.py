"""A block's quantized weights, written out as plain ones for the length of that block.

That costs a pass over each weight, and lets any kernel take any view of any format.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import Block, Buffer, Term
from coda_agent.primitives.mainloops import Product

# From so many rows, expanding may beat the swapped kernel; and from so many it is likely to.
SOME_ROWS, MANY_ROWS = 512, 2048
UNTABLED = 4  # times as many, for the formats that are quicker to widen on chip and slower to expand
ACTIVATIONS = 4  # of a block's own size, which unfused operators would hold and it does not
MANY_FOR_GATHERS = 256  # the portable kernel is slow to widen


class Expansion(NamedTuple):
    block: Block
    plain: dict[Buffer, Buffer]  # for each quantized weight


def expansion(block: Block) -> Expansion:
    assert isinstance(block.mainloop, Product)
    weights = [term.right.buffer for term in block.terms if term.right.buffer.quantization]
    plain = {weight: Buffer(weight.shape, weight.dtype) for weight in weights}

    def reading_plain(term: Term) -> Term:
        return replace(term, right=replace(term.right, buffer=plain.get(term.right.buffer, term.right.buffer)))

    sums = tuple(tuple(map(reading_plain, terms)) for terms in block.mainloop.sums)
    return Expansion(replace(block, mainloop=replace(block.mainloop, sums=sums)), plain)


def may_expand(work: Workload, widening: list[Plan]) -> bool:
    """Whether that is worth timing against these plans. Experts are many, and each has few of the rows."""
    if not widening or work.experts:
        return not widening
    return not widening[0].swapped or (_rows(work) >= SOME_ROWS * _slowness(work) and _is_affordable(work))


def shortlist(work: Workload, widening: list[Plan], expanded: list[Plan]) -> list[Plan]:
    """Likeliest first."""
    if widening and _rows(work) < (MANY_ROWS * _slowness(work) if widening[0].swapped else MANY_FOR_GATHERS):
        return [*widening, *expanded[:2]]
    return [*expanded, *[plan for plan in widening if plan.fed][:1]]


def _rows(work: Workload) -> int:
    """That share a weight."""
    shared = all(work.memory.find(right).strides[0] == 0 for right in work.weights)
    return work.size_class * (work.block.batch if shared else 1)


def _slowness(work: Workload) -> int:
    return 1 if all(weight and weight.quantization.tabled for weight in work.weights.values()) else UNTABLED


def _is_affordable(work: Workload) -> bool:
    """Unfused products dequantize one weight at a time. The others must fit in the memory that fusing saves."""
    shapes = sorted((buffer.shape for buffer in {right.buffer for right in work.weights}), key=math.prod)
    return sum(map(math.prod, shapes[:-1])) <= ACTIVATIONS * work.block.batch * work.fewest_rows * max(shapes[-1])
