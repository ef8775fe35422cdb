"""One case, in a worker: every contender is built, checked and tuned, and then they race."""

import functools
import importlib
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from coda_agent.bench.cases import Case
from coda_agent.bench.check import Expected
from coda_agent.bench.contenders import MODULES, Entrant, Setup, Unsupported
from coda_agent.bench.lending import lend_while_compiling
from coda_agent.bench.pool import Blame, Job
from coda_agent.bench.record import Result
from coda_agent.compiler.runtime.timer import Run, Timing, Uncapturable, race, steadied
from coda_agent.errors import one_line
from coda_agent.evaluator.machine import Machine
from coda_agent.tasks import draw, load_task

# A graph holds enough calls that launching it takes the host less time than the GPU needs to run it.
_FLOPS_IN_A_GRAPH, _MOST_CALLS = 2**38, 32
_TUNING_BURST, _TUNING_ROUNDS = 0.02, 5  # what our own tuner spends on a plan

Before = TypeVar("Before")
After = TypeVar("After")


def measure(job: Job[Case], blame: Blame, machine: Machine, burst: float, rounds: int) -> dict[str, Result]:
    trial = _Trial(job, blame, machine)
    torch.compiler.reset()  # Dynamo compiles one function for only a few shapes
    lend_while_compiling(machine.lock)
    builders = trial.each(dict.fromkeys(job.contenders), _builder)
    task = load_task(job.case.kernel)
    with machine.lock.exclusive(), torch.no_grad():
        arguments = draw(task, job.case.sizes, device=machine.device)
        setup = Setup(job.case, task, arguments, machine.target, machine.lock)
        entrants = trial.each(builders, lambda name, build: _warmed(build(name, setup)))
        entrants = trial.each(entrants, functools.partial(_checked, Expected(task, arguments)))
        settings = trial.each(entrants, lambda _, entrant: trial.fastest(entrant.runs, min(burst, _TUNING_BURST)))
        runs = {name: entrants[name].runs[setting] for name, setting in settings.items()}
        try:
            timings = trial.race(runs, burst, rounds)
        except Uncapturable as error:
            blame(error.name)
            raise
    for name, timing in timings.items():
        us, spread, note = round(timing.us, 3), round(timing.spread, 5), entrants[name].note
        trial.results[name] = Result(status="timed", us=us, spread=spread, setting=settings[name], note=note)
    return {name: trial.results[name] for name in job.contenders}


class _Trial:
    def __init__(self, job: Job[Case], blame: Blame, machine: Machine) -> None:
        self.results = dict(job.settled)
        self._blame, self._machine = blame, machine
        self._calls = max(1, min(_FLOPS_IN_A_GRAPH // (2 * job.case.m * job.case.n * job.case.k), _MOST_CALLS))

    def each(self, values: Mapping[str, Before], step: Callable[[str, Before], After]) -> dict[str, After]:
        """The step's result for each contender that is still in the running, and survives it."""
        survivors = {}
        for name in (name for name in values if name not in self.results):
            self._blame(name)
            try:
                survivors[name] = step(name, values[name])
            except Unsupported as reason:
                self.results[name] = Result(status="unsupported", note=str(reason))
            except Uncapturable:
                raise
            except Exception as error:
                traceback.print_exc()
                self.results[name] = Result(status="failed", note=one_line(error))
            if self._machine.device.type == "cuda":
                torch.cuda.synchronize()  # raises if a kernel has broken the context, and only a new process may go on
        self._blame(None)
        return survivors

    def fastest(self, runs: Mapping[str, Run], burst: float) -> str:
        if len(runs) == 1:
            return next(iter(runs))
        timings = self.race(runs, burst, _TUNING_ROUNDS)
        return min(timings, key=lambda setting: timings[setting].us)

    def race(self, runs: Mapping[str, Run], burst: float, rounds: int) -> dict[str, Timing]:
        """The time of one call of each."""
        assert self._machine.clock
        return steadied(race(runs, self._machine.clock, burst, rounds, calls=self._calls))


def _builder(name: str, _: None) -> Callable[[str, Setup], Entrant]:
    """Importing a peer takes seconds, so it comes before the lock."""
    return importlib.import_module(f"coda_agent.bench.contenders.{MODULES[name]}").enter


def _warmed(entrant: Entrant) -> Entrant:
    """A first call compiles and tunes."""
    return _keeping(entrant, lambda run: run())


def _checked(expected: Expected, _: str, entrant: Entrant) -> Entrant:
    outputs = entrant.outputs
    return _keeping(entrant, lambda run: expected.require(outputs(run()))) if outputs else entrant


def _keeping(entrant: Entrant, test: Callable[[Run], object]) -> Entrant:
    """The entrant with the settings that pass. A library's own tuner also passes over those that do not."""
    runs, errors = {}, []
    for setting, run in entrant.runs.items():
        try:
            test(run)
            runs[setting] = run
        except Exception as error:
            errors.append(error)
    if not runs:
        raise errors[0]
    return replace(entrant, runs=runs)
