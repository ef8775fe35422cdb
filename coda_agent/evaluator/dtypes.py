"""Tries a winner in the float dtypes that its task does not declare. What it stores may overflow or round in those."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

import torch

from coda_agent.errors import InputError, ProgramError
from coda_agent.evaluator.checks import Rejected, check_meaning, check_precision, check_signature, results_of
from coda_agent.evaluator.probing import check_probes
from coda_agent.evaluator.suite import Suite
from coda_agent.primitives import Program, Syntax, verify
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.tasks import Sizes, Task, TensorInput, meta_arguments
from coda_agent.tasks.shapes import accepts, small_shape

_FLOATS = [dtype for dtype in DTYPE_NAMES if dtype.is_floating_point]


def right_dtypes(
    syntax: Syntax, task: Task, seed: int, device: torch.device, report: Callable[[], None]
) -> dict[str, tuple[str, ...]]:
    """For each float input, the dtypes in which the program is right. Only its meaning runs, so nothing compiles.

    The inputs of the working dtype change together. If the program is still right, the other floats follow them.
    """
    right = [task]
    for dtype in _FLOATS:
        for changed in ([task.dtype], _FLOATS):
            other = _retyped(task, changed, dtype)
            if all(other.declared != known.declared for known in right):
                # A reference that refuses these dtypes would set off a long search for a shape that it takes.
                if not accepts(other, small_shape(task)) or not _is_right(syntax, Suite(other, seed), device, report):
                    break
                right.append(other)
    found = {(x.name, x.dtype) for each in right for x in each.inputs if isinstance(x, TensorInput)}
    names = {x.name: tuple(DTYPE_NAMES[dtype] for dtype in _FLOATS if (x.name, dtype) in found) for x in task.inputs}
    return {name: dtypes for name, dtypes in names.items() if dtypes}


def _retyped(task: Task, changed: Collection[torch.dtype], dtype: torch.dtype) -> Task:
    declared = (
        replace(x, dtype=dtype) if isinstance(x, TensorInput) and x.dtype in changed else x for x in task.declared
    )
    return replace(task, declared=tuple(declared))


def _is_right(syntax: Syntax, suite: Suite, device: torch.device, report: Callable[[], None]) -> bool:
    @cache
    def verified(*sizes: tuple[str, int]) -> Program:
        return verify(syntax, meta_arguments(suite.task, dict(sizes)))

    def program_at(sizes: Sizes) -> Program:
        report()
        return verified(*sizes.items())

    try:
        for case in suite.small:
            check_signature(program := program_at(case.sizes), case)
            if not case.overflows:
                check_meaning(program, case)
                check_precision(program, case, results_of(program, case, rounded=True, dtype=torch.float32))
        check_probes(suite.probes, program_at, device)
    except (Rejected, ProgramError, InputError):  # the last if the reference itself does not take these dtypes
        return False
    return True
