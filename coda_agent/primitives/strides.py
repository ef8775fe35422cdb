"""Where in its buffer a view's elements lie, even where no single stride for each dimension says it.

An index along a dimension is read as a number with several digits, each of which has a stride. The rows of
`gate[:, None].expand(B, T, D).reshape(B * T, D)` have two: `row // T` with a stride of D, and `row % T` with none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from coda_agent.primitives.ir import Buffer, Shape, View

MOST_WORK = 100_000  # of NumPy's search for a shared element, which can take exponential time


class Digit(NamedTuple):
    size: int
    stride: int


Digits = tuple[Digit, ...]  # the most significant first


@dataclass(frozen=True)
class _Dimension:
    size: int  # less than its digits allow, if a slice ended inside the first
    digits: Digits

    @property
    def whole(self) -> bool:
        return self.size == math.prod(digit.size for digit in self.digits)


def locate(view: View, strides: Shape) -> tuple[int, tuple[Digits, ...]] | None:
    """In a buffer with these strides, the offset of a view that is not empty, and the digits of each dimension.

    None if a slice or a reshape cuts across a digit.
    """
    offset = 0
    dimensions = [_dimension([Digit(int(n), stride)]) for n, stride in zip(view.buffer.shape, strides, strict=True)]
    for step, (first, *more) in view.steps:
        if step == "permute":
            dimensions = [dimensions[at] for at in first]
        elif step == "expand":
            dimensions = [_dimension([])] * (len(first) - len(dimensions)) + dimensions
            pairs = zip(dimensions, first, strict=True)
            dimensions = [old if old.size == size else _dimension([Digit(int(size), 0)]) for old, size in pairs]
        elif step == "select":
            chosen = dimensions.pop(first)
            offset += _offset(chosen.digits, range(chosen.size)[more[0]])
        elif step == "slice":
            indices = range(dimensions[first].size)[slice(*more)]
            offset += _offset(dimensions[first].digits, indices.start)
            if (sliced := _sliced(dimensions[first], indices)) is None:
                return None
            dimensions[first] = sliced
        elif (reshaped := _reshaped(dimensions, [int(size) for size in first])) is None:
            return None
        else:
            dimensions = reshaped
    return offset, tuple(dimension.digits for dimension in dimensions)


def _dimension(digits: Sequence[Digit], size: int | None = None) -> _Dimension:
    """With as few digits as will do."""
    fewest: list[Digit] = []
    for digit in (digit for digit in digits if digit.size > 1):
        merges = fewest and fewest[-1].stride == digit.size * digit.stride
        fewest.append(Digit(fewest.pop().size * digit.size, digit.stride) if merges else digit)
    return _Dimension(math.prod(digit.size for digit in digits) if size is None else size, tuple(fewest))


def _offset(digits: Digits, index: int) -> int:
    offset = 0
    for size, stride in reversed(digits):
        index, digit = divmod(index, size)
        offset += digit * stride
    return offset


def _sliced(dimension: _Dimension, indices: range) -> _Dimension | None:
    if len(indices) == 1:
        return _dimension([])
    first, *others = dimension.digits
    unit = math.prod(digit.size for digit in others)
    if indices.step % unit == 0:
        return _dimension([Digit(len(indices), first.stride * indices.step // unit)])
    if indices.step > 1 or indices.start % unit:
        return None
    if len(indices) <= unit:
        return _sliced(_dimension(others), range(len(indices)))
    return _dimension([Digit(-(-len(indices) // unit), first.stride), *others], len(indices))


def _reshaped(dimensions: Sequence[_Dimension], shape: Sequence[int]) -> list[_Dimension] | None:
    """Deals the digits out to the new dimensions, from the last."""
    waiting = [dimension for dimension in dimensions if dimension.size > 1]
    digits: list[Digit] = []
    dealt: list[_Dimension] = []
    for size in reversed(shape):
        if not digits and waiting and waiting[-1].size == size:
            dealt.insert(0, waiting.pop())
            continue
        while math.prod(digit.size for digit in digits) % size:
            if not waiting[-1].whole:
                return None
            digits = list(_dimension([*waiting.pop().digits, *digits]).digits)
        taken: list[Digit] = []
        while size > 1:
            last = digits.pop()
            if size % last.size and last.size % size:
                return None
            taken.insert(0, Digit(part := min(size, last.size), last.stride))
            digits += [Digit(last.size // part, last.stride * part)] * (part < last.size)
            size //= part
        dealt.insert(0, _dimension(taken))
    return dealt


def may_overlap(view: View, target: View) -> bool:
    """Whether a view may share an element with a store's target. False is certain."""
    if view.buffer is not target.buffer or 0 in view.shape or 0 in target.shape:
        return False
    # A target repeats no element, so after the steps that the two share they are views of a plain tensor.
    shared = tuple(ours for ours, _ in takewhile(lambda pair: eq(*pair), zip(view.steps, target.steps, strict=False)))
    base = View(view.buffer, (), shared).of(torch.empty(view.buffer.shape, device="meta"))
    buffer, strides = Buffer(tuple(base.shape), view.dtype), torch.empty(base.shape, device="meta").stride()

    def bounds(steps: tuple[Any, ...]) -> tuple[int, Region]:
        """A view lies within whatever its first few steps give."""
        if (found := locate(View(buffer, (), steps), strides)) is None:
            return bounds(steps[:-1])
        digits = [digit for each in found[1] for digit in each]
        return found[0], Region(tuple(size for size, _ in digits), tuple(stride for _, stride in digits), 1)

    (start, ours), (their_start, theirs) = (bounds(each.steps[len(shared) :]) for each in (view, target))
    try:
        return ours.meets(theirs, their_start - start, max_work=MOST_WORK)
    except np.exceptions.TooHardError:
        return True


class Region(NamedTuple):
    """The bytes of a tensor, counted from its first."""

    shape: Shape
    strides: Shape
    itemsize: int

    @property
    def span(self) -> int:
        return self.itemsize + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def meets(self, other: "Region", distance: int, **effort: Any) -> bool:
        """NumPy's answer is exact, even for slices that interleave."""
        return bool(np.shares_memory(self._at(0), other._at(distance), **effort))

    def _at(self, offset: int) -> np.ndarray:
        """An array that is never read, since there is no memory at its address."""
        layout = {"shape": self.shape, "strides": self.strides, "typestr": f"|V{self.itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=layout | {"data": (2**56 + offset, True)}))
