"""The three checks that every output passes.

No one tolerance tells a dropped term from rounding, so algebra is checked in fp64 and rounding is measured against
PyTorch's own. docs/using/verdicts.md states the rule.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from coda_agent.primitives.mismatch import as_matrix, describe, rms

ALGEBRA_LIMIT = 1e-5
FP64_NOISE = 1e-13
ORDINARY = 8.0  # about the largest result that standard normal inputs give
ROUNDING_LIMITS = (3, 5)  # on the rms error, and on each element's
FP32_ROUNDING_LIMITS = (64, 256)
LOWERING_LIMIT = 0.15
LOWERING_ELEMENTS = 1000
NUDGE = 2**-15
PERTURBED_RUNS = 8
UNDERFLOW = torch.finfo(torch.float32).tiny  # fp32 arithmetic may give 0 for anything smaller
_SAMPLED = 4096
_LARGEST_TERM = 1e4


@dataclass(frozen=True)
class Expected:
    """One output of the reference, in fp64.

    `spread` is each element's rms error when PyTorch works in the task's dtype, and infinite where it overflows.
    `unit` is the unit roundoff, and 0 for integers. `indices` marks integers that must be right one by one.
    """

    exact: Tensor
    spread: Tensor
    unit: float
    indices: bool = False

    @cached_property
    def tiers(self) -> list["Tier"]:
        """The whole output and then, if some elements are huge, the others by themselves."""
        return [Tier(None, self.exact.numel(), 1.0), *_lower_tiers(self)]


@dataclass(frozen=True)
class Tier:
    """The elements up to some size. `margin` allows for the chance in a small sample."""

    members: Tensor | None
    count: int
    margin: float

    def only(self, values: Tensor, others: float = 0.0) -> Tensor:
        return values if self.members is None else values.where(self.members, others)

    def rms(self, values: Tensor) -> float:
        return rms(self.only(values)) * math.sqrt(values.numel() / max(1, self.count))


@dataclass(frozen=True)
class Reading:
    """An error as a share of its limit and, if that is more than 1, a report of the mismatch."""

    share: float
    report: str = ""


def roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def shaken(value: Any, reach: float, generator: torch.Generator) -> Any:
    """A float tensor in fp64, with each element moved by up to this share of itself. Anything else, as it is."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    return torch.empty_like(value, dtype=torch.float64).uniform_(1 - reach, 1 + reach, generator=generator).mul_(value)


def rounding_factors(unit: float) -> tuple[int, int]:
    return FP32_ROUNDING_LIMITS if unit == roundoff(torch.float32) else ROUNDING_LIMITS


def algebra_limits(right: Tensor) -> Tensor:
    """How far each element of an fp64 result may be off. A huge element, such as a mask's, widens only its own."""
    size = right.abs().nan_to_num_(0, 0)
    ordinary = size <= ORDINARY
    usual = torch.linalg.vector_norm(size * ordinary) / ordinary.sum().clamp(min=1).sqrt()
    # If the only ordinary elements are next to zero, they still have the fp64 noise of the terms that cancelled.
    noise = FP64_NOISE * size.max().clamp(max=_LARGEST_TERM) if size.numel() else 0.0
    return size.add_(usual).mul_(ALGEBRA_LIMIT).add_(noise)


def exact_limits(exact: Tensor, leeway: Tensor | float = 0.0) -> Tensor:
    """How far off the algebra check lets each element be."""
    return (
        algebra_limits(exact.double()).add_(leeway) if exact.is_floating_point() else torch.zeros_like(exact.double())
    )


def rounding_limits(expected: Expected) -> Tensor:
    """How far off the rounding check lets each element be."""
    if not expected.unit:
        return torch.zeros_like(expected.exact)
    floor, spread = _finite(expected.exact).abs_().mul_(expected.unit).clamp_(min=UNDERFLOW), _finite(expected.spread)
    each = rounding_factors(expected.unit)[1]
    limits = (
        tier.only(_local(tier.only(spread, tier.rms(spread))).clamp_(min=floor).mul_(each * tier.margin), math.inf)
        for tier in expected.tiers
    )
    return reduce(torch.minimum, limits).masked_fill_(expected.spread.isinf(), math.inf)


def check_algebra(got: Tensor, exact: Tensor, leeway: Tensor | float = 0.0) -> Reading:
    """`got` is the program's meaning and `exact` the reference, both with casts off."""
    got, want = got.double(), exact.double()
    return _each(got, want, deviation(got, want), exact_limits(exact, leeway))


def check_variation(got: Tensor, exact: Tensor) -> Reading:
    """The algebra check with one element subtracted from all, if they share an offset that would set their limits."""
    sample = exact.flatten()[:_SAMPLED]
    centre = sample.nanmedian().item()
    varying = (sample - centre).abs().nanmedian().item()
    if not 0 < 64 * varying < abs(centre):
        return Reading(0.0)
    limits = algebra_limits(exact - centre).add_(2 * ALGEBRA_LIMIT * varying + FP64_NOISE * abs(centre))
    return _each(got, exact, deviation(got - got.flatten()[(sample == centre).nonzero()[0, 0]], exact - centre), limits)


def check_rounding(got: Tensor, expected: Expected, each: bool = True) -> Reading:
    """Without `each`, only the rms error counts."""
    got, exact, overall = got.double(), expected.exact, rounding_factors(expected.unit)[0]
    error = deviation(got, exact).masked_fill_(expected.spread.isinf(), 0)

    def readings() -> Iterator[Reading]:
        if each and (expected.unit or expected.indices):  # any other integer may be a code that rounding moves by one
            yield _each(got, exact, error, rounding_limits(expected))
        for tier in expected.tiers:
            yield _overall(got, exact, error, tier, overall * _usual_error(expected, tier), "the reference")

    return _first_failure(readings())


def check_lowering(
    got: Tensor, rounded: Tensor, expected: Expected, nudged: Tensor | None = None, margin: float = 1
) -> Reading:
    """`rounded` is the program's meaning, rounded at its stores: a faithful kernel differs in a few last bits.

    Down a chain of blocks, each bit that flips in a store flips more in the next. `nudged` measures that: it is the
    same meaning from inputs that are off by no more than a tensor core's sums are, and no kernel need be closer.
    Among indices, all that counts is how many differ.
    """

    def distance(values: Tensor) -> Tensor:
        apart = deviation(values, rounded).masked_fill_(expected.spread.isinf(), 0)
        return apart.sign_() if expected.indices else apart

    def reading(tier: Tier) -> Reading:
        chained = 0.0 if nudged is None else margin * tier.rms(_finite(distance(nudged)))
        limit = chained if expected.indices else max(LOWERING_LIMIT * _usual_error(expected, tier), chained)
        return _overall(got.double(), rounded.double(), distance(got), tier, limit, "the program's meaning")

    least = min(LOWERING_ELEMENTS, got.numel())  # among fewer, one flipped bit is over the limit
    return _first_failure(reading(tier) for tier in expected.tiers if tier.count >= least)


def lowering_applies(output: Tensor) -> bool:
    return output.dtype in (torch.bfloat16, torch.float16) and output.numel() >= LOWERING_ELEMENTS


def deviation(got: Tensor, want: Tensor) -> Tensor:
    """The absolute difference: 0 where both hold the same infinity or NaN, and infinite where only one does."""
    got, want = got.double(), want.double()
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)


def _each(got: Tensor, want: Tensor, error: Tensor, limits: Tensor) -> Reading:
    wrong = error > limits
    share = (error / limits).nan_to_num_(0, math.inf).max().item() if error.numel() else 0.0
    return Reading(share, describe(got, want, wrong) if wrong.any() else "")


def _overall(got: Tensor, want: Tensor, error: Tensor, tier: Tier, limit: float, source: str) -> Reading:
    size, limit = tier.rms(error), limit * tier.margin
    if size <= limit:
        return Reading(size and size / limit)
    summary = f"it differs from {source} by {size:.3g} rms, and {limit:.3g} is allowed"
    return Reading(size / limit if limit else math.inf, f"{summary}\n{describe(got, want, tier.only(error) > limit)}")


def _first_failure(readings: Iterator[Reading]) -> Reading:
    closest = 0.0
    for reading in readings:
        if reading.report:
            return reading
        closest = max(closest, reading.share)
    return Reading(closest)


def _lower_tiers(expected: Expected) -> Iterator[Tier]:
    """The elements up to 8, 512, 32768 and so on, wherever all the others are over 8 times as large as that."""
    if not expected.unit or not expected.exact.numel():
        return
    # An element that is small only because huge terms cancelled is as uncertain as those terms.
    size = torch.maximum(expected.exact.abs(), expected.spread / (4 * expected.unit)).nan_to_num_(math.inf, math.inf)
    ceiling, largest, counted = ORDINARY, size.nan_to_num(0, 0).max().item(), 0
    while 8 * ceiling < largest:
        members = size <= ceiling
        if counted < (count := int(members.sum())) == int((size <= 8 * ceiling).sum()):
            yield Tier(members, count, 1 + 3 / count)
            counted = count
        ceiling *= 64


def _usual_error(expected: Expected, tier: Tier) -> float:
    return max(tier.rms(_finite(expected.spread)), expected.unit * tier.rms(_finite(expected.exact)), UNDERFLOW)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _local(spread: Tensor) -> Tensor:
    """Eight runs estimate one element's error poorly, so its row's and its column's count too; a vector's, overall."""
    matrix = as_matrix(spread)
    if min(matrix.shape) <= 1:
        return spread.clamp(min=rms(spread))
    rows, columns = (matrix.norm(dim=axis, keepdim=True) / math.sqrt(matrix.shape[axis]) for axis in (1, 0))
    return torch.maximum(matrix, rows).clamp_(min=columns).reshape(spread.shape)
