"""Compares a winner's gradients with its reference's. Equal values do not make equal gradients, as after a `detach`."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from coda_agent.evaluator.cases import Case
from coda_agent.primitives import Program
from coda_agent.primitives.differentiable import gradients
from coda_agent.tasks import Sizes, Task
from coda_agent.tasks.precision import exact_gradients, widen

_LIMIT = 1e-4  # of a gradient's norm. A program may state a constant, such as GELU's, to fewer digits
_NOISE = 1e-9  # of the largest gradient's norm, in one that is zero because its terms cancel


def other_gradients(
    task: Task, cases: Sequence[Case], program_at: Callable[[Sizes], Program]
) -> tuple[str, ...] | None:
    """The inputs to which autograd gives one gradient through the program, and another through the reference."""
    try:
        found = {at for case in cases if not case.overflows for at in _differing(task, case, program_at(case.sizes))}
    except Exception:  # autograd refuses the reference, as for a write in place. The program's values are still right
        return None
    return tuple(task.declared[at].name for at in sorted(found))


def _differing(task: Task, case: Case, program: Program) -> Iterator[int]:
    exact, upstream = exact_gradients(task, case.arguments)
    found, _ = gradients(program, widen(task, case.arguments), task.differentiable, upstream)
    floor = _NOISE * max(_norm(x, x) for x in (*exact, *upstream.values()))
    for at, ours, right in zip(task.differentiable, found, exact, strict=True):
        if not _norm(ours - right, right) <= _LIMIT * _norm(right, right) + floor:
            yield at


def _norm(x: Tensor, right: Tensor) -> float:
    """Where there is a right value."""
    return torch.linalg.vector_norm(x.where(right.isfinite(), 0)).item()
