"""Compares a derivative with autograd on the forward program's meaning, at small sizes and on the CPU."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from coda_agent.compiler.runtime.derivative import Derivative
from coda_agent.errors import InputError, ProgramError
from coda_agent.graph.derivatives.sizes import Freedom
from coda_agent.primitives import Program, Syntax, meaning, parse, verify
from coda_agent.primitives.comparison import check_algebra
from coda_agent.primitives.differentiable import gradients
from coda_agent.primitives.ir import Described

_NOISE = 1e-12  # of fp64, in a gradient that is zero because its terms cancel
_ROUNDING, _FP32_ROUNDING = 3, 64  # times PyTorch's own error


def check(syntax: Syntax, derivative: Derivative, freedom: Freedom, dtypes: Sequence[Any]) -> str | None:
    """Why it is not to be trusted on arguments of these dtypes, or None."""
    try:
        shapes, forward = _small(syntax, freedom, dtypes)
        further = derivative.further_arguments(forward)
        backward = verify(parse(derivative.source), [*shapes, *further])
    except (ProgramError, InputError) as error:
        return f"it does not verify at other sizes: {error}"
    if [(x.dtype, x.shape) for x in backward.outputs] != [
        (shapes[at].dtype, shapes[at].shape) for at in derivative.gradients
    ]:
        return "a gradient has another shape or dtype than its input"
    for positive in (False, True):  # a root or a logarithm has no gradient at random signs
        generator = torch.Generator().manual_seed(0)
        arguments = [_drawn(at, x, forward, positive, generator) for at, x in enumerate(shapes)]
        upstream = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in further[len(derivative.saved) :]]

        def both(arguments: Sequence[Any], upstream: Sequence[Tensor], rounded: bool) -> Any:
            given = dict(zip(derivative.upstream, upstream, strict=True))
            theirs, saved = gradients(forward, arguments, derivative.gradients, given, derivative.saved)
            return meaning(backward, [*arguments, *saved, *upstream], rounded), theirs

        ours, exact = both(_widened(arguments), _widened(upstream), False)
        for at, (found, right, rounded, eager) in enumerate(
            zip(ours, exact, *both(arguments, upstream, True), strict=True)
        ):
            size, unit = _distance(torch.zeros_like(right), right), torch.finfo(eager.dtype).eps
            if report := check_algebra(found.where(right.isfinite(), right), right, _NOISE).report:
                return f"its gradient {at + 1} is not autograd's: {report}"
            usual = max(_distance(eager, right), unit * size / 2)
            if not _distance(rounded, right) <= (_FP32_ROUNDING if unit < 1e-6 else _ROUNDING) * usual + _NOISE:
                return f"its gradient {at + 1} rounds more than PyTorch does"
    return None


def _small(syntax: Syntax, freedom: Freedom, dtypes: Sequence[Any]) -> tuple[list[Any], Program]:
    """Each variable has a value of its own, which is not the one at which it was traced."""

    def at(values: dict[str, int]) -> tuple[list[Any], Program]:
        pairs = zip(freedom.at(values), dtypes, strict=True)
        shapes = [replace(x, dtype=dtype) if isinstance(x, Described) else x for x, dtype in pairs]
        return shapes, verify(syntax, shapes)

    for first in (4, 8):
        with contextlib.suppress(ProgramError):  # as where a top-k needs more elements
            return at({name: sympy.prime(rank) - 1 for rank, name in enumerate(freedom.primes, first)})
    return at(dict(freedom.primes))


def _drawn(at: int, argument: Any, forward: Program, positive: bool, generator: torch.Generator) -> Any:
    if not isinstance(argument, Described):
        return argument if isinstance(argument, int) else 0.3 + 0.05 * (at % 8)
    if not argument.dtype.is_floating_point:
        checks = [each for each in forward.checks if each.indices.buffer.argument == at]
        values = torch.randint(min((each.bound for each in checks), default=2), argument.shape, generator=generator)
        if (
            checks
            and values.numel() > 1
            and len(ignored := {each.ignore for each in checks}) == 1
            and None not in ignored
        ):
            values.view(-1)[0] = checks[0].ignore or 0
        return values.to(argument.dtype)
    depths = (t.right.shape[1] for block in forward.blocks for t in block.terms if t.right.buffer.argument == at)
    depth, values = max(depths, default=1), torch.randn(argument.shape, generator=generator)
    return ((values.abs() + 0.25) / depth if positive else values / math.sqrt(depth)).to(argument.dtype)


def _widened(values: Sequence[Any]) -> list[Any]:
    return [x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in values]


def _distance(values: Tensor, right: Tensor) -> float:
    """The rms difference, where there is a right value. It is NaN if one of `values` is."""
    return (values.double() - right).where(right.isfinite(), 0).square().mean().sqrt().item()
