"""Whether a task can tell a right kernel from a wrong one."""

import ast
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from coda_agent.errors import InputError
from coda_agent.primitives.comparison import ORDINARY, algebra_limits
from coda_agent.tasks.arguments import DISTRIBUTIONS, draw
from coda_agent.tasks.code import TaskCodeError
from coda_agent.tasks.inputs import Argument, ScalarInput
from coda_agent.tasks.model import Task
from coda_agent.tasks.precision import exact_results
from coda_agent.tasks.shapes import small_shape
from coda_agent.tasks.sizes import Sizes, format_sizes
from coda_agent.tasks.traits import traits

_FP64_NOISE = 1e-11  # what is left where the algebra cancels to zero
_BASELINE_LIMIT = 0.05
_SEEDED = 'For dropout, add the input `seed: {type: "int64[]", values: seed}` and call `dropout(x, p, seed)`'


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str

    @property
    def fatal(self) -> bool:
        return self.kind in ("random", "constant", "baseline")


@dataclass(frozen=True)
class _Case:
    arguments: tuple[Argument, ...]
    outputs: tuple[torch.Tensor, ...]


def lint(task: Task) -> list[Finding]:
    """What is doubtful about a task, from running it at a small shape. Raises InputError if its code does."""
    sizes = small_shape(task)
    _run_at_timed_shapes(task, sizes)
    for varied in (False, True):
        if _is_random(task, draw(task, sizes, vary_scalars=varied)):
            cause = "gives different results for the same inputs" + " once its float arguments vary" * varied
            return [_finding(task, "random", f"{cause}, so no kernel can match it. {_SEEDED}")]
    draws = [draw(task, sizes, seed, name, vary_scalars=seed > 0) for seed, name in enumerate(DISTRIBUTIONS)]
    cases = [_Case(arguments, exact_results(task, arguments)) for arguments in draws]
    constant = [i for i in range(len(cases[0].outputs)) if _is_constant([case.outputs[i] for case in cases])]
    if len(constant) == len(cases[0].outputs):
        return [_finding(task, "constant", "gives the same result whatever its inputs, so a constant would pass")]
    count = len(cases[0].outputs) - len(traits(task).written)
    return [
        *(
            _finding(task, "constant_output", f"gives the same output {i} whatever its inputs")
            for i in constant
            if i < count
        ),
        *_identities(task, cases, count),
        *_unused_inputs(task, sizes, cases),
        *_in_its_own_dtype(task, sizes),
        *_attention(task),
    ]


def require_sound(task: Task) -> list[Finding]:
    """Raises InputError for a task that lint refuses. Returns its warnings."""
    findings = lint(task)
    if fatal := [finding.message for finding in findings if finding.fatal]:
        raise InputError("\n".join(fatal))
    return findings


def _finding(task: Task, kind: str, cause: str) -> Finding:
    return Finding(kind, str(task.code.error(cause)))


def _run_at_timed_shapes(task: Task, small: Sizes) -> None:
    try:
        task.code.outputs(*task.placeholders(small))
    except TaskCodeError:
        return  # it reads its inputs' values, which meta tensors lack
    for sizes in task.shapes:
        try:
            task.code.outputs(*task.placeholders(sizes))
        except TaskCodeError as error:
            raise TaskCodeError(f"{error} (at the timed shape {format_sizes(sizes)})") from error


def _is_random(task: Task, arguments: Sequence[Argument]) -> bool:
    results = []
    for seed in range(3):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            results.append(exact_results(task, arguments))
    return not all(_identical(results[0], other) for other in results[1:])


def _identical(left: Sequence[Argument], right: Sequence[Argument]) -> bool:
    pairs = ((torch.as_tensor(a), torch.as_tensor(b)) for a, b in zip(left, right, strict=True))
    return all(a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()) for a, b in pairs)


def _passes_for(candidate: torch.Tensor, expected: torch.Tensor) -> bool:
    if candidate.shape != expected.shape:
        return False
    got, want = candidate.double(), expected.double()
    return bool((((got - want).abs() <= algebra_limits(want) + _FP64_NOISE) | (got == want)).all())


def _differs(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """By more than rounding. A huge value that the two share, such as a mask's, does not hide the rest."""
    right = ours.double().masked_fill((ours == theirs) & (ours.double().abs() > ORDINARY), 0)
    error = (ours.double() - theirs.double()).masked_fill(ours == theirs, 0)
    return bool(error.norm() > _BASELINE_LIMIT * right.norm())


def _is_constant(results: list[torch.Tensor]) -> bool:
    finite = [result for result in results if (result < math.inf).all()]  # the checker skips the others
    return len(finite) > 1 and all(_passes_for(finite[0], result) for result in finite[1:])


def _identities(task: Task, cases: list[_Case], count: int) -> Iterator[Finding]:
    for index, entry in enumerate(task.inputs):
        for i in range(count):
            if all(_passes_for(torch.as_tensor(case.arguments[index]), case.outputs[i]) for case in cases):
                yield _finding(task, "identity", f"returns the input `{entry.name}` unchanged as output {i}")


def _unused_inputs(task: Task, sizes: Sizes, cases: list[_Case]) -> Iterator[Finding]:
    if task.backward:
        return  # it takes all the forward inputs, whether or not the gradients need them
    zeros = [x.name for x in task.declared if isinstance(x, ScalarInput) and isinstance(x.value, int) and not x.value]
    hint = f". The integer `{zeros[0]}` never varies: write 0.0 for a float, which does" if zeros else ""
    others = draw(task, sizes, seed=len(cases), distribution="shifted", vary_scalars=True)
    for index, entry in enumerate(task.declared):
        if _identical([others[index]], [cases[0].arguments[index]]) or isinstance(entry, ScalarInput):
            used = _is_named(task, index)  # it may have no other valid value to try
        else:
            used = any(_changes(task, case, index, others[index]) for case in cases)
        if not used and index not in traits(task).written:
            yield _finding(task, "unused", f"does not depend on the input `{entry.name}`, so it is unused{hint}")


def _is_named(task: Task, index: int) -> bool:
    names = {node.id for node in ast.walk(task.code.definition) if isinstance(node, ast.Name)}
    return index >= len(task.code.parameters) or task.code.parameters[index] in names


def _changes(task: Task, case: _Case, index: int, value: Argument) -> bool:
    with suppress(TaskCodeError):  # a reference that refuses the new value has read it
        return not _identical(
            exact_results(task, (*case.arguments[:index], value, *case.arguments[index + 1 :])), case.outputs
        )
    return True


class _Scores(TorchFunctionMode):
    """Counts the scores that PyTorch's fused attention computes and never stores."""

    count = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = dict(zip(("query", "key", "value", "width", "num_heads"), args, strict=False)) | kwargs
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.count += given["query"].shape[:-1].numel() * given["key"].shape[-2]
        elif func is torch.nn.functional.multi_head_attention_forward:  # the sequence comes first
            self.count += given["query"].shape[:-1].numel() * given["num_heads"] * given["key"].shape[0]
        return func(*args, **kwargs)


def _attention(task: Task) -> Iterator[Finding]:
    arguments = task.placeholders(task.shapes[0])
    with _Scores() as scores, suppress(TaskCodeError):  # it reads its inputs' values
        task.code.outputs(*arguments)
    if scores.count:
        cause = (
            f"calls attention, which the language cannot fuse. A program must write out all {scores.count:,} scores, "
            "and will be slower than PyTorch's fused attention. `coda-agent optimize` leaves attention to PyTorch, "
            "and makes tasks of the work around it"
        )
        yield _finding(task, "attention", cause)


def _in_its_own_dtype(task: Task, sizes: Sizes) -> Iterator[Finding]:
    outputs = task.reference(*draw(task, sizes))
    for i, output in enumerate(outputs):
        if not (output.double() < math.inf).all():  # -inf is a mask
            cause = f"gives an output {i} that is not finite on ordinary inputs; do some need `values: positive`?"
            yield _finding(task, "not_finite", cause)
    for index in traits(task).written:
        yield _finding(task, "mutation", f"writes to its input `{task.inputs[index].name}`, so a program must too")
    if task.baseline:
        rival = task.baseline.outputs(*draw(task, sizes))
        if [x.shape for x in rival] != [x.shape for x in outputs] or any(map(_differs, outputs, rival)):
            yield Finding("baseline", str(task.baseline.error("does not compute what the reference does")))
