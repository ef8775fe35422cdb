"""Times an exported op, forward and backward together, beside its reference. This runs the task's code."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.runtime.timer import Clock, race
from coda_agent.evaluator.machine import find_machine
from coda_agent.runs.backward import require_backward_task
from coda_agent.runs.derivatives import usual_request
from coda_agent.tasks import Sizes, Task, draw

Step = Callable[[], tuple[Tensor, ...]]

SECONDS, BURST = 4.0, 0.1


@dataclass(frozen=True)
class Measurement:
    """`peak_bytes` counts what one forward and backward pass allocates, beyond its inputs."""

    us: float
    peak_bytes: int


def with_gradients(task: Task, source: str) -> Task:
    """A forward task as a backward one, with the gradients that its winner usually gives."""
    require_backward_task(task)
    return replace(task, gradients=tuple(task.declared[at].name for at in usual_request(task, source).gradients))


def steps(function: Callable[..., Any], task: Task, sizes: Sizes, device: str) -> dict[str, Step]:
    """For `function` and its rivals, a call that gives the backward task's gradients, from the same inputs."""
    drawn: tuple[Any, ...] = draw(task, sizes, device=device)
    upstream = drawn[len(task.declared) + len(task.saved) :]

    def step(forward: Callable[..., Any]) -> tuple[Tensor, ...]:
        inputs = {entry.name: x for entry, x in zip(task.declared, drawn, strict=False)}
        leaves = {name: inputs[name].detach().requires_grad_() for name in task.gradients}
        outputs = forward(*(inputs | leaves).values())
        live = [(y, d) for y, d in zip(outputs, upstream, strict=True) if y.requires_grad]
        return torch.autograd.grad([y for y, _ in live], list(leaves.values()), [d for _, d in live], allow_unused=True)

    reference = partial(_unsaved, task.code.function, task)
    return {
        "exported": partial(step, partial(_unsaved, function, task)),
        "eager": partial(step, reference),
        "torch.compile": partial(step, torch.compile(reference, dynamic=False)),
    }


def _unsaved(forward: Callable[..., Any], task: Task, *arguments: Any) -> list[Tensor]:
    """Only the outputs that get a gradient, so that the compiler is free to keep what it likes."""
    outputs = forward(*arguments)
    outputs = outputs if isinstance(outputs, tuple | list) else (outputs,)
    return [y for index, y in enumerate(outputs) if index not in task.saved and y.is_floating_point()]


def measure(function: Callable[..., Any], task: Task, sizes: Sizes) -> dict[str, Measurement]:
    """On the current GPU. Calls are timed as a training loop makes them, without CUDA graphs."""
    torch.compiler.reset()  # past its limit of recompiles, Dynamo would run the reference eagerly
    machine = find_machine("cuda")
    with machine.lock.exclusive():
        runs = steps(function, task, sizes, "cuda")
        timings = race(runs, Clock(machine.device), BURST, seconds=SECONDS, ungraphed=runs)
        return {name: Measurement(timings[name].us, _peak_bytes(run)) for name, run in runs.items()}


def _peak_bytes(run: Step) -> int:
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - start
