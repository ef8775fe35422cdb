"""Fits the estimate's constants to timings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

from coda_agent.bench.estimate.records import Launched, Subject, Timed, Timings
from coda_agent.compiler.estimate import Estimate
from coda_agent.compiler.estimate.chip import H200, Chip
from coda_agent.compiler.estimate.sketch import TARGET
from coda_agent.compiler.lowering import lower_with
from coda_agent.primitives import Argument, Program, parse, verify
from coda_agent.tasks import meta_arguments

STEPS, NUDGE, DAMPING = 6, 1e-3, 0.3
USUAL_ERROR = 0.1  # of a time's logarithm. A larger one counts as its size, and not as its square.


@dataclass
class Sample:
    """A timed program, with its estimates. One is None where the compiler now makes other launches."""

    subject: Subject
    timed: Timed
    arguments: Sequence[Argument]
    program: Program

    @cached_property
    def as_timed(self) -> Estimate | None:
        return self._estimate(self.timed.launches, tuned=True)

    @cached_property
    def compiled(self) -> Estimate | None:
        """As in a verdict with no GPU: under untuned plans, with the spills that `ptxas` reported."""
        return self._estimate(self.timed.untuned or self.timed.launches, tuned=False)

    @cached_property
    def uncompiled(self) -> Estimate:
        """As the rewriter ranks it."""
        return Estimate.uncompiled(self.program, self.arguments)

    def _estimate(self, launches: Sequence[Launched], tuned: bool) -> Estimate | None:
        plans = {each.block: each.plan for each in reversed(launches) if each.block is not None and each.plan}
        lowered = lower_with(self.program, self.arguments, TARGET, plans)
        if [launch.kind for launch in lowered.launches] != [launch.kind for launch in launches]:
            return None
        return Estimate.of(lowered, self.arguments, [launch.resources for launch in launches], tuned)


def samples(timings: Timings) -> Iterator[Sample]:
    for timed in timings.timed:
        subject = timings.subjects[timed.subject]
        arguments = meta_arguments(subject.task(timed.sizes), timed.sizes)
        yield Sample(subject, timed, arguments, verify(parse(subject.programs[timed.program]), arguments))


def fit(some: Sequence[Sample], start: Chip = H200) -> Chip:
    """By Gauss-Newton steps on the logarithms of constants and of times: each program's, and each launch's."""
    targets: list[tuple[Callable[[Chip], float], float, float]] = []  # an estimate, the time, and a weight
    for sample in some:
        if sample.as_timed and sample.compiled:
            alone = list(zip(sample.as_timed.launches, sample.timed.launches, strict=True))
            targets += [(Estimate([counted]).us, launch.us, 0.5 / len(alone)) for counted, launch in alone if launch.us]
            targets += [(sample.compiled.us, sample.timed.us, 1), (sample.uncompiled.us, sample.timed.us, 0.5)]

    def errors(logs: np.ndarray) -> np.ndarray:
        chip = Chip(*np.exp(logs).tolist())
        return np.array([math.log(estimate(chip) / us) for estimate, us, _ in targets])

    logs, shares = np.log(astuple(start)), np.array([share for *_, share in targets])
    for _ in range(STEPS if targets else 0):
        now, unit = errors(logs), np.eye(len(logs))
        slopes = np.array([errors(logs + NUDGE * axis) - now for axis in unit]) / NUDGE
        weighted = slopes * shares / np.maximum(1, abs(now) / USUAL_ERROR)
        logs -= np.linalg.solve(weighted @ slopes.T + DAMPING * unit, weighted @ now)
    return Chip(*(float(f"{value:.3g}") for value in np.exp(logs)))
