"""A trial on a GPU, where the kernels that are checked are the very ones that are timed.

Whatever measures, or needs much memory, has the GPU alone. Compiling leaves it to others.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from coda_agent.compiler import Executable, Plan, lower, precompile
from coda_agent.compiler.lowering import candidate_plans
from coda_agent.errors import InputError
from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_sums, check_ties
from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.evaluator.machine import Machine
from coda_agent.evaluator.profile import floor_us, measure
from coda_agent.evaluator.rivals import Rivals
from coda_agent.evaluator.suite import Suite
from coda_agent.evaluator.trial import Report, Trial, unsupported_is_rejected
from coda_agent.primitives.lanes import place
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import Sizes, draw, meta_arguments
from coda_agent.tasks.sizes import SizeError


class TimedTrial(Trial):
    def __init__(
        self, source: str, suite: Suite, machine: Machine, backend: str | None, report: Report, rivals: Rivals
    ) -> None:
        super().__init__(source, suite, machine, backend, report)
        self._rivals, self._portable = rivals, "portable" if backend == "portable" else None

    def run(self) -> None:
        self._screen()
        if self._suite.thorough:  # odd sizes reach other kernels than the timed ones, and users have odd sizes
            self._check_on_device(replace(case, device=self._machine.device) for case in self._suite.ragged)
        for sizes in self._task.shapes:
            executable = self._tune(sizes)
            with self._machine.lock.exclusive():
                self._check_timed_shape(sizes, executable)
            self._check_edges(sizes, executable)
            self._time(sizes, executable)

    def _tune(self, sizes: Sizes) -> Executable:
        machine, program = self._machine, self._program(sizes)
        self._step("compile")
        with unsupported_is_rejected():
            precompile(program, meta_arguments(self._task, sizes), machine.target, self._backend)
        with machine.lock.exclusive():
            self._step("compile")
            arguments = draw(self._task, sizes, self._suite.seed, device=machine.device)
            return lower(program, arguments, machine.target, self._backend, tune=True)

    def _check_timed_shape(self, timed: Sizes, executable: Executable) -> None:
        too_large = f"The fp64 reference at {describe_sizes(timed)} does not fit in this GPU's memory"
        if self._check_if_it_fits(timed, executable):
            return
        with suppress(InputError, SizeError):  # the reference may need a size that halving loses
            for sizes in self._suite.halved(timed):
                if self._check_if_it_fits(sizes, self._lower(sizes, self._machine.target, plans=executable.plans)):
                    self._notes.append(f"{too_large}, so the same plans were checked at {describe_sizes(sizes)}.")
                    return
        raise Rejected("memory", f"{too_large}.", ours=True)

    def _check_if_it_fits(self, sizes: Sizes, executable: Executable) -> bool:
        case = Case(self._task, sizes, self._suite.seed, device=self._machine.device)
        try:
            self._check_algebra([case])
            self._check_kernels(executable, case)
        except torch.OutOfMemoryError:
            return False
        return True

    def _check_edges(self, timed: Sizes, executable: Executable) -> None:
        """The timed plans on every distribution, at a shape where their last tiles are partly empty."""
        sizes = next((sizes for sizes in self._suite.aligned(timed) if self._suits(executable, sizes)), None)
        if sizes is None:
            self._notes.append(f"No ragged shape suits the plans at {describe_sizes(timed)}, so others met the edges.")
            self._check_on_device(self._suite.every_distribution(self._suite.ragged[0].sizes, self._machine.device))
        else:
            self._check_on_device(self._suite.every_distribution(sizes, self._machine.device), executable.plans)
            with self._machine.lock.shared():
                for check, probes in ((check_sums, self._suite.probes.offset), (check_ties, self._suite.probes.tied)):
                    for case in probes(sizes, self._machine.device):
                        check(self._lower(sizes, self._machine.target, self._portable, executable.plans), case)

    def _suits(self, timed: Executable, sizes: Sizes) -> bool:
        """Whether the timed plans can run as they are at these sizes. The compiler would replace one that cannot."""
        program, arguments = self._program(sizes), meta_arguments(self._task, sizes)
        ours, theirs = ([place(block).least_chunk for block in each.blocks] for each in (program, timed.program))
        if ours != theirs:
            return False
        offer = partial(candidate_plans, program, arguments, self._machine.target, self._portable)
        offered, kept = offer(), offer(timed.plans)
        return all(
            kept[index] == [plan] and plan.kernel in ("cublas", *(each.kernel for each in offered[index]))
            for index, plan in timed.plans.items()
        )

    def _check_on_device(self, cases: Iterable[Case], plans: Mapping[int, Plan] | None = None) -> None:
        for case in cases:
            self._step("compile")
            executable = self._lower(case.sizes, self._machine.target, self._portable, plans)
            with self._machine.lock.shared():
                self._check_kernels(executable, case)

    def _time(self, sizes: Sizes, executable: Executable) -> None:
        machine = self._machine
        self._step("timing")
        profile = self._estimate(sizes, executable)
        with machine.lock.shared():
            arguments = draw(self._task, sizes, self._suite.seed, device=machine.device)
            plain = dequantized(arguments)
        rivals, notes = self._rivals.at(sizes, plain)
        with machine.lock.exclusive():
            self._step("timing")
            profile, doubts = measure(
                profile, executable, arguments, rivals, plain, machine, self._suite.thorough, self._rivals.uncapturable
            )
        self._notes += [*notes, *doubts]
        if any(tensor.quantized for tensor in self._task.tensors):
            self._notes.append("The baselines multiply by weights that were dequantized beforehand, off the clock.")
        if profile.time_us < (floor := floor_us(executable, machine.roofline)):
            message = f"{profile.time_us:,.1f} us at {describe_sizes(sizes)} is under the roofline, {floor:,.1f} us."
            raise Rejected("timing", message, ours=True)
        self._profiles.append(profile)
