"""Says how far off an output is, where, and in what way, because that is what lets an author patch it."""

import math

import torch
from torch import Tensor

_EXPLAINED = 0.05  # a pattern is named when it leaves less than this share of the error
_FITTED_ROWS = 2048


def rms(values: Tensor) -> float:
    return torch.linalg.vector_norm(values).item() / math.sqrt(max(1, values.numel()))


def as_matrix(values: Tensor) -> Tensor:
    """Rows are all the leading dimensions. A vector is one row."""
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1] if values.ndim else 1)


def describe(got: Tensor, want: Tensor, wrong: Tensor) -> str:
    """`got` and `want` are fp64, and `wrong` marks at least one element."""
    distance = (got - want).abs().nan_to_num_(math.inf, math.inf).masked_fill_(~wrong, -1)
    worst = tuple(int(index) for index in torch.unravel_index(distance.argmax().cpu(), got.shape or (1,)))[: got.ndim]
    values = f"{got[worst].item():.7g} where {want[worst].item():.7g} is right"
    if got.numel() == 1:
        return f"it is {values}"
    count = int(wrong.sum())
    lines = [f"{count:,} of {got.numel():,} elements are off; the worst, at {list(worst)}, is {values}"]
    lines += filter(None, [_where(as_matrix(wrong)), _how(as_matrix(got), as_matrix(want), as_matrix(wrong))])
    return "\n".join(lines)


def _where(wrong: Tensor) -> str:
    if 1 in wrong.shape:
        places = [_span(wrong.flatten(), "elements")]
    else:
        places = [_span(wrong.any(1), "rows"), _span(wrong.any(0), "columns")]
    return f"only in {' and '.join(filter(None, places))}" if any(places) else ""


def _span(marked: Tensor, noun: str) -> str:
    """A name for the marked positions, if they form a pattern."""
    total, where = len(marked), marked.nonzero().flatten().tolist()
    first, last = where[0], where[-1]
    if len(where) > 0.9 * total:
        return ""
    if len(where) <= 3:
        return f"{noun} {where} of {total}"
    if len(where) == last - first + 1:
        return f"{'the last ' * (last == total - 1)}{noun} {first} to {last} of {total}"
    if len({index % 2 for index in where}) == 1 and len(where) > total / 4:
        return f"{'odd' if first % 2 else 'even'} {noun}"
    run = next(length for length, index in enumerate(where) if index != first + length)
    period = where[run] - first
    if first < period and where == [index for index in range(first, total) if (index - first) % period < run]:
        return f"{noun} {first}{f' to {first + run - 1}' * (run > 1)} of every {period}"
    return ""


def _how(got: Tensor, want: Tensor, wrong: Tensor) -> str:
    if lost := int((wrong & ~got.isfinite()).sum()):
        return f"{lost:,} of them are NaN or infinite"
    if not got.masked_fill(~wrong, 0).any():
        return "they are all zero"
    rows = wrong.any(1).nonzero().flatten()[:_FITTED_ROWS]
    # Right values that dwarf the wrong ones, such as a mask's, would decide the fit.
    counted = wrong[rows] | (want[rows].abs() <= 8 * want[wrong].abs().max())
    got, want = got[rows].where(counted, 0), want[rows].where(counted, 0)
    error = got - want
    patterns: list[tuple[str, tuple[int, ...]]] = [("the same everywhere", (0, 1))]
    if min(error.shape) >= 4:
        patterns += [("one number a row", (1,)), ("one number a column", (0,))]
    for name, axes in patterns:
        factor = ((got * want).sum(axes, keepdim=True) / want.square().sum(axes, keepdim=True)).nan_to_num(1)
        if rms(got - factor * want) < _EXPLAINED * rms(error):
            return f"they are the right values times a factor that is {name}: {_extent(factor)}"
        offset = error.mean(axes, keepdim=True)
        if rms(error - offset) < _EXPLAINED * rms(error):
            return f"they are the right values plus a term that is {name}: {_extent(offset)}"
    relative = rms(error) / (rms(want) or math.nan)
    return f"the rms error is {relative:.2g} of the right values' rms" if math.isfinite(relative) else ""


def _extent(values: Tensor) -> str:
    least, most = f"{values.min().item():.6g}", f"{values.max().item():.6g}"
    return least if least == most else f"{least} to {most}"
