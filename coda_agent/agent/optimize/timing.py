"""A whole step, under torch.compile and on our kernels: measured on a GPU, and estimated without one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils._pytree import tree_leaves

from coda_agent.agent.author import Progress
from coda_agent.agent.optimize.subject import Mode, Subject, sharing_parameters
from coda_agent.agent.optimize.survey import Step
from coda_agent.compiler.runtime.timer import race
from coda_agent.evaluator.machine import Machine
from coda_agent.graph.backend.explanation import Explained
from coda_agent.tasks.importer.kernelbench import Problem

RIVAL, WITHOUT, WITH = "torch.compile", "no library", "library"
_BURST, _ROUNDS = 0.15, 15
_NO_LIMIT = {"recompile_limit": 256, "accumulated_recompile_limit": 1024}  # the contenders share their code


class Cost(BaseModel):
    """`spread` is the interquartile range of the rounds, as a share of the median. `peak_mib` omits the weights."""

    us: float
    spread: float | None = None
    peak_mib: float | None = None


def estimated(step: Step, gains: Mapping[str, float]) -> dict[str, Cost]:
    """`gains` has, by its key, the speed-up over the rewriter's of each region that has an author's program."""

    def with_library(each: Explained) -> float:
        fused = each.source or each.region.key in gains
        return each.estimated_us / gains.get(each.region.key, 1) if fused else each.unfused_us

    def total(us: Callable[[Explained], float]) -> Cost:
        return Cost(us=step.rest_us + sum(each.count * us(each) for each in step.explanation.regions))

    return {RIVAL: total(lambda each: each.unfused_us), WITHOUT: Cost(us=step.us), WITH: total(with_library)}


def measured(
    subject: Subject, modes: Sequence[Mode], libraries: Mapping[str, Path | None], machine: Machine, progress: Progress
) -> dict[Mode, dict[str, Cost]]:
    assert machine.clock
    problem = subject.whole()
    ways = {RIVAL: subject.with_inductor}
    ways |= {name: partial(subject.with_our_kernels, library=library) for name, library in libraries.items()}
    models = {name: sharing_parameters(problem.model) for name in ways}
    calls = {name: way(models[name]) for name, way in ways.items()}
    costs = {}
    for mode in modes:
        steps = {name: _Stepper(calls[name], models[name], problem, mode, subject.autocast) for name in ways}
        with torch._dynamo.config.patch(_NO_LIMIT):
            for name, step in steps.items():
                progress(f"compiling a step of {mode.name}: {name}")
                step()
            progress(f"timing a step of {mode.name}")
            with machine.lock.exclusive():
                timings = race(steps, machine.clock, _BURST, _ROUNDS, ungraphed=steps)
                costs[mode] = {
                    name: Cost(us=timing.us, spread=timing.spread, peak_mib=peak_mib(steps[name]))
                    for name, timing in timings.items()
                }
    return costs


class _Stepper:
    """The forward pass, and the backward pass from a fixed gradient of each output that takes one."""

    def __init__(self, call: Any, model: Any, problem: Problem, mode: Mode, autocast: torch.dtype | None) -> None:
        self.call, self.model, self.problem, self.mode, self.autocast = call, model, problem, mode, autocast
        self.upstream: list[Tensor] = []

    def __call__(self) -> None:
        with self.mode.entered(self.model, self.autocast):
            results = tree_leaves(self.call(*self.problem.args, **self.problem.kwargs))
        if outputs := [x for x in results if isinstance(x, Tensor) and x.grad_fn]:
            self.upstream = self.upstream or [torch.randn_like(x) for x in outputs]
            torch.autograd.backward(outputs, self.upstream)
            self.model.zero_grad()


def peak_mib(step: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) >> 20
