"""A block's quantized weights, written out as plain ones for the length of that block.

That costs a pass over each weight, and lets any kernel take any view of any format.
"""

from dataclasses import replace
from typing import NamedTuple

from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import Block, Buffer, Term
from coda_agent.primitives.mainloops import Product

# From so many rows, expanding may beat the swapped kernel; and from so many it is likely to.
SOME_ROWS, MANY_ROWS = 512, 2048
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
    return not widening or not (work.experts or (widening[0].swapped and _rows(work) < SOME_ROWS))


def shortlist(work: Workload, widening: list[Plan], expanded: list[Plan]) -> list[Plan]:
    """Likeliest first."""
    if not widening:
        return expanded
    if _rows(work) < (MANY_ROWS if widening[0].swapped else MANY_FOR_GATHERS):
        return [*widening, *expanded[:2]]
    return [*expanded, *[plan for plan in widening if plan.fed][:1]]


def _rows(work: Workload) -> int:
    """That share a weight."""
    shared = all(work.memory.find(right).strides[0] == 0 for right in work.weights)
    return work.size_class * (work.block.batch if shared else 1)
