"""A winner's derivatives, at all the sizes that its task declares. None of the task's code runs."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from coda_agent.compiler.runtime.derivative import Derivative, NoDerivative
from coda_agent.errors import GuardError
from coda_agent.graph.derivatives import derive, tables
from coda_agent.primitives import parse, verify
from coda_agent.primitives.differentiable import result_views
from coda_agent.primitives.ir import Described
from coda_agent.primitives.saving import worth_saving
from coda_agent.primitives.sizes import named
from coda_agent.primitives.verifier import check_assertions
from coda_agent.tasks import Task, TensorInput

_FLOATS = (torch.bfloat16, torch.float32, torch.float16)


def usual_request(task: Task, source: str) -> Derivative:
    """A derivative that has no program yet. It leaves out quantized weights, and tables such as RoPE's."""
    program = verify(parse(source), task.placeholders(task.shapes[0]))
    wanted = tuple(at for at in task.differentiable if at not in tables(program))
    upstream = tuple(at for at, view in enumerate(result_views(program)) if view.dtype.is_floating_point)
    return Derivative(wanted, tuple(worth_saving(program)), upstream, "", "")


def derived(
    task: Task, source: str, request: Derivative, dtypes: Sequence[Any] = (), others: Collection[Sequence[Any]] = ()
) -> Derivative:
    """For arguments of these `dtypes`, or else of the declared ones, and for any `others` that it suits."""
    values, arguments = task.bind(task.shapes[0]), _arguments(task, dtypes or _declared(task))
    return derive(source, arguments, request.gradients, request.upstream, request.saved, values, list(others))


def every_derivative(task: Task, source: str, guards: str) -> tuple[list[Derivative], str | None]:
    """Enough of them for the dtypes that the winner's `guards` allow. If there is none, also the reason."""
    request, found = usual_request(task, source), []
    if not (request.gradients and request.upstream):
        return [], None
    declared = _declared(task)
    variants = dict.fromkeys(
        tuple(new if old == task.dtype else old for old in declared) for new in (task.dtype, *_FLOATS)
    )
    pending = [dtypes for dtypes in variants if _allows(guards, _arguments(task, dtypes))]
    while pending:
        dtypes, *pending = pending
        try:
            found.append(derived(task, source, request, dtypes, pending))
        except NoDerivative as error:
            if not found:
                return [], str(error)
        pending = [dtypes for dtypes in pending if not _allows(found[-1].guards, _arguments(task, dtypes))]
    if (every := task.differentiable) != request.gradients:
        with suppress(NoDerivative):
            found.append(derived(task, source, replace(request, gradients=every)))
    return found, None


def _declared(task: Task) -> tuple[Any, ...]:
    return tuple(x.dtype if isinstance(x, TensorInput) else None for x in task.declared)


def _arguments(task: Task, dtypes: Sequence[Any]) -> list[Any]:
    """Described, with the task's formulas."""
    sizes = task.bind(task.shapes[0])

    def argument(entry: Any, dtype: Any) -> Any:
        if isinstance(entry, TensorInput):
            return Described(dtype, tuple(size.symbolic_at(sizes) for size in entry.shape))
        return named(entry.name, entry.value) if isinstance(entry.value, int) else entry.value

    return list(map(argument, task.declared, dtypes))


def _allows(guards: str, arguments: Sequence[Any]) -> bool:
    try:
        check_assertions(parse(guards), arguments)
    except GuardError:
        return False
    return True
