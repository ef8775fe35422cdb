"""Finds which of a region's dimensions are one and the same, and so which of its sizes can be variables.

Values cannot tell: a sequence may be as long as the model is wide. So each dimension is a product of *factors*, and
each operator says which of its tensors' dimensions must agree.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from coda_agent.graph.nodes import CannotRewrite
from coda_agent.primitives.sizes import symbol


@dataclass(eq=False)
class Factor:
    """`size` is an int, or a formula in the graph's symbols. A factor that has `parts` has given way to those."""

    size: Any
    parts: "Sequence[Factor]" = ()


def leaves(factors: Iterable[Factor]) -> list[Factor]:
    found, pending = [], list(factors)[::-1]
    while pending:
        factor = pending.pop()
        if factor.parts:
            pending += reversed(factor.parts)
        elif factor.size != 1:
            found.append(factor)
    return found


class Axes:
    """The dimensions in `tokens` become variables, and so do those that are symbolic. The `pinned` ones may not."""

    def __init__(self) -> None:
        self.shapes: list[Sequence[Factor]] = []
        self.tokens: list[Factor] = []
        self.pinned: list[Factor] = []

    def new(self, sizes: Sequence[Any]) -> list[Factor]:
        self.shapes.append(shape := list(map(Factor, sizes)))
        return shape

    def reshape(self, one: Sequence[Factor], other: Sequence[Factor]) -> None:
        """Both hold the same elements in the same order."""
        left, right = list(one), list(other)
        while (left := leaves(left)) and (right := leaves(right)):
            a, b = left[-1], right[-1]
            if a is b:
                del left[-1], right[-1]
            elif (rest := _quotient(a.size, b.size)) is not None:
                a.parts = (Factor(rest), b)
            elif (rest := _quotient(b.size, a.size)) is not None:
                b.parts = (Factor(rest), a)
            else:  # as from [6, 4] to [4, 6], which holds at those sizes alone
                ours, theirs = [left.pop()], [right.pop()]
                while (left or right) and _quotient(_product(ours), _product(theirs)) != 1:
                    if not right or (left and _is_less(_product(ours), _product(theirs))):
                        ours.append(left.pop())
                    else:
                        theirs.append(right.pop())
                self.pinned += ours + theirs

    def broadcast(self, shapes: Sequence[Sequence[Factor]]) -> None:
        """The shapes line up from the right. Sizes that differ, as a slice's and its tensor's do, are pinned."""
        for column in itertools.zip_longest(*map(reversed, shapes)):
            present = [factor for factor in column if factor and factor.size != 1]
            if any(factor.size != present[0].size for factor in present):
                self.pinned += present
                continue
            for factor in present[1:]:
                self.reshape([factor], present[:1])

    def variables(self, given: Sequence[Sequence[Factor]]) -> tuple[dict[Factor, Any], dict[sympy.Symbol, Any]]:
        """What each factor that varies becomes, and each variable's size in the graph. `given` are the arguments.

        Factors that always stand side by side, as sequences and their positions may, are one variable.
        """
        shapes, pinned = list(map(leaves, self.shapes)), set(leaves(self.pinned))
        symbolic = {factor for shape in shapes for factor in shape if not isinstance(factor.size, int)}
        if symbolic & pinned:
            raise CannotRewrite("the rewriter needs a size to be fixed that is dynamic")
        tokens = set(leaves(self.tokens)) - pinned
        free = list(dict.fromkeys(f for shape in given for f in leaves(shape) if f in symbolic or f in tokens))
        if not symbolic.issubset(free):
            raise CannotRewrite("the rewriter needs a size that no argument's shape gives")
        pairs = {pair for shape in shapes for pair in itertools.pairwise([None, *shape, None])}
        sizes = {factor: factor.size for factor in free}
        joined = {a: b for a, b in pairs if a in sizes and b in sizes}
        joined = {a: b for a, b in joined.items() if all((x is a) == (y is b) for x, y in pairs)}
        for factor in joined:
            last = factor
            while last in joined:
                last = joined[last]
            sizes[last] *= sizes.pop(factor)
        names = {1: ["M"], 2: ["B", "T"]}.get(len(sizes)) or [f"M{at}" for at in range(len(sizes))]
        named = dict(zip(sizes, map(symbol, names), strict=True))
        return dict.fromkeys(joined, 1) | named, {named[factor]: size for factor, size in sizes.items()}


def _product(factors: Iterable[Factor]) -> Any:
    return math.prod(factor.size for factor in factors)


def _is_less(a: Any, b: Any) -> bool:
    return isinstance(a, int) and (not isinstance(b, int) or a < b)


@functools.lru_cache(1 << 12)
def _quotient(a: Any, b: Any) -> Any:
    """None unless `b` divides `a` at all sizes."""
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    above, below = sympy.fraction(sympy.cancel(sympy.sympify(a) / b))
    if below != 1 or not all(number.is_Integer for number in above.as_coefficients_dict().values()):
        return None
    return int(above) if above.is_number else above
