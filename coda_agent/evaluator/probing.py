"""Checks a program on the probes, with its PyTorch meaning alone, and follows up the branches that they miss."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from coda_agent.errors import GuardError, ProgramError
from coda_agent.evaluator.branches import LARGEST_LOGIT, Branches
from coda_agent.evaluator.checks import (
    ARITHMETIC_LOSES,
    Rejected,
    check_meaning,
    check_precision,
    refusal,
    reject,
    results_of,
    unflipped,
)
from coda_agent.evaluator.probes import Probe, Probes
from coda_agent.primitives import Program
from coda_agent.primitives.comparison import FP64_NOISE, ORDINARY, Reading, deviation, roundoff
from coda_agent.primitives.mismatch import describe, rms
from coda_agent.tasks import Sizes

_FP64_EXP_OVERFLOWS = 709
_FP32_NOISE = 2.0**-20  # what a few roundings leave of ordinary numbers that should cancel
_UNEVEN = (
    "With like inputs this cancels in PyTorch. The program rounds one side and not the other: "
    "give both the same `cast`, or store in fp32."
)


def check_probes(probes: Probes, program_at: Callable[[Sizes], Program], device: torch.device) -> list[str]:
    """Raises `Rejected`, or returns notes on what no probe reached. Large probes run on `device`, and are not kept."""
    ours, theirs = Branches(), Branches()

    def check(some: Iterable[Probe], until: Callable[[], bool] = lambda: False) -> None:
        for probe in (replace(probe, device=device) if probes.large else probe for probe in some):
            if until():
                return
            if not probe.usable:
                continue
            try:
                program = program_at(probe.sizes)
            except GuardError as error:
                raise refusal(error, probe) from None
            except ProgramError:
                continue  # the language has limits, such as a head's width, that these sizes may be beyond
            ours.add(_check(program, probe))
            theirs.add(probe.watched.branches)

    program, inputs = program_at(probes.usual[0].sizes), probes.usual[0].task.inputs
    operands = {view.buffer.argument for block in program.blocks for view in block.mainloop.operands}
    check(probes.usual)
    check(probes.unread({inputs[index].name for index in operands if index is not None}))
    if ours.thresholds or theirs.thresholds or ours.one_way or theirs.one_way:
        check(probes.at_constants(ours.thresholds | theirs.thresholds, ours.constants))
        check(probes.further(ours.thresholds | theirs.thresholds), lambda: not (ours.one_way or theirs.one_way))
        check(probes.not_finite(), lambda: not theirs.one_way)
    return [
        f"No input took {', '.join(branches.one_way)} of {owner} both ways, so one way is unchecked."
        for owner, branches in (("the task's reference", theirs), ("the program", ours))
        if branches.one_way
    ]


def _check(program: Program, probe: Probe) -> Branches:
    branches = Branches()
    try:
        check_meaning(program, probe, branches.meet_node)
    except Rejected as wrong:
        # The algebra may be right, in an unstable form.
        if wrong.failure.kind == "algebra" and probe.watched.largest_product > _FP64_EXP_OVERFLOWS:
            _check_finite(program, probe)
        raise
    if probe.kind == "alike":
        _check_alike(program, probe)
    if probe.kind != "scalar" and probe.watched.largest_product <= LARGEST_LOGIT:
        _check_range(program, probe)
    return branches


def _check_finite(program: Program, probe: Probe) -> None:
    pairs = enumerate(zip(results_of(program, probe), probe.exact, strict=True))
    lost = {at: (got, want, want.isfinite() & ~got.isfinite()) for at, (got, want) in pairs}
    if found := {at: describe(*each) for at, each in lost.items() if each[2].any()}:
        reject("rounding", probe, found, ARITHMETIC_LOSES)


def _check_range(program: Program, probe: Probe) -> None:
    """In fp32, the program loses no result outright that PyTorch keeps. Finer limits do not hold at such extremes."""

    def losses(results: Sequence[Tensor]) -> dict[int, Reading]:
        found = dict.fromkeys(range(len(results)), Reading(0.0))
        for index, got in enumerate(results):
            want = probe.exact[index].double()
            error, size = deviation(got, want), want.abs()
            # A mask's huge values, rightly copied, must not set the scale.
            copied = (size > 64 * max(ORDINARY, probe.watched.largest_product)) & (error < size / 64)
            counted = want.isfinite() & ~copied
            error, size = error.where(counted, 0), size.where(counted, 0)
            if rms(error) > (limit := rms(size) / 2 + _FP32_NOISE * max(1.0, probe.watched.largest_product)):
                own = deviation(probe.plain[index], want).maximum(probe.spread[index]).where(counted, 0)
                if own.isinf().any():  # PyTorch's overflow excuses only the elements that it spoils
                    error, own = (x.where(own <= size / 4, 0) for x in (error, own))
                    error.masked_fill_(size > 0.99 * torch.finfo(probe.plain[index].dtype).max, 0)
                if rms(error) > max(limit, 4 * rms(own)):
                    found[index] = Reading(math.inf, describe(got.double(), want, error > size / 2))
        return found

    check_precision(program, probe, results_of(program, probe, rounded=True, dtype=torch.float32), losses)


def _check_alike(program: Program, probe: Probe) -> None:
    """Where PyTorch's roundings cancel because the inputs are equal, the program's must cancel too."""
    results = unflipped(program, probe, results_of(program, probe, rounded=True))
    noise = FP64_NOISE * max(1.0, probe.watched.largest_product)
    found = {}
    for index, (got, together, apart) in enumerate(zip(results, probe.spread_together, probe.spread, strict=True)):
        want = probe.exact[index].double()
        cancels = (together < apart / 64) & apart.isfinite()
        error = deviation(got, want).where(cancels, 0)
        # A store in fp32 is as good as none, and in an fp32 task that is as coarse as PyTorch's own rounding.
        share = 64 if probe.task.dtype == torch.float32 else 1 / 16
        last_bits = 8 * roundoff(probe.plain[index].dtype) * rms(want.where(cancels, 0))
        limit = share * rms(apart.where(cancels, 0)) + last_bits + noise
        if rms(error) > limit:
            found[index] = describe(got.double(), want, error > limit)
    if found:
        reject("rounding", probe, found, _UNEVEN)
