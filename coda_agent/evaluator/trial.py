"""One program's way through the stages, cheapest first. A stage that fails raises."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

from coda_agent.compiler import Executable, Plan, Target, lower
from coda_agent.errors import InputError, ProgramError
from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import (
    Rejected,
    Shares,
    check_kernels,
    check_meaning,
    check_signature,
    check_sums,
    check_ties,
    largest_tensor,
)
from coda_agent.evaluator.dtypes import right_dtypes
from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.evaluator.forms import Forms
from coda_agent.evaluator.gradients import other_gradients
from coda_agent.evaluator.machine import Machine
from coda_agent.evaluator.probing import check_probes
from coda_agent.evaluator.profile import estimate
from coda_agent.evaluator.suite import Suite
from coda_agent.evaluator.verdict import Failure, Profile, Stage, Verdict
from coda_agent.primitives import Program, Syntax, parse, verify
from coda_agent.tasks import Sizes, meta_arguments

Report = Callable[[dict[str, Any]], None]

_FEW_ELEMENTS = 1 << 21
_CPU_ELEMENTS = 1 << 25
_ABSURD_ELEMENTS = 1 << 30


class Trial:
    """With no GPU, kernels are checked in the interpreter, and compiled for a GPU only to be sized up."""

    def __init__(
        self, source: str, suite: Suite, machine: Machine, backend: str | None = None, report: Report = lambda _: None
    ) -> None:
        self._source, self._suite, self._task, self._machine = source, suite, suite.task, machine
        self._backend, self._report = backend, report
        self._stage: Stage = "parse"
        self._passes: int | None = None
        self._programs: dict[str, Program] = {}
        self._cases = 0
        self._closest: Shares = {}
        self._profiles: list[Profile] = []
        self._notes: list[str] = []
        self._unpinned: tuple[str, ...] | None = None
        self._dtypes: dict[str, tuple[str, ...]] | None = None
        self._other_gradients: tuple[str, ...] | None = None

    def run(self) -> None:
        self.check()
        for sizes in self._task.shapes:
            self._step("compile")
            executable = self._lower(sizes, self._machine.target, self._backend)
            self._profiles.append(self._estimate(sizes, executable))
        self._step("timing")

    def check(self) -> None:
        """All that decides whether the program is correct."""
        self._screen()
        stretched = self._suite.stretched
        self._check_algebra(case for case in stretched if largest_tensor(self._program(case.sizes)) <= _CPU_ELEMENTS)
        self.check_interpreted()

    def check_interpreted(self, edit: Callable[[Executable], Executable] = lambda kernels: kernels) -> None:
        """The kernels' checks. `edit` can plant a fault, to see whether they find it."""
        for case in (*self._suite.small, *self._suite.ragged):
            self._check_kernels(edit(self._lower(case.sizes, Target.of(case.device))), case)
        for case in self._suite.probes.tied(self._suite.ragged[0].sizes):
            check_ties(edit(self._lower(case.sizes, Target.of(case.device))), case)
        for case in (*self._suite.probes.offset(), *self._suite.probes.deep()):
            with suppress(ProgramError):  # the language has limits, such as a head's width, that it may be beyond
                self._verified(case.sizes)
                check_sums(edit(self._lower(case.sizes, Target.of(case.device))), case)

    def verdict(self, failure: Failure | None) -> Verdict:
        return Verdict(
            **self._progress(),
            correct=failure is None,
            failure=failure,
            profiles=() if failure else tuple(self._profiles),
            notes=tuple(dict.fromkeys(self._notes)),
            confirmed=self._suite.thorough and failure is None,
            unpinned=None if failure else self._unpinned,
            dtypes=None if failure else self._dtypes,
            other_gradients=None if failure else self._other_gradients,
            closest={check: float(f"{share:.3g}") for check, share in self._closest.items()},
        )

    @cached_property
    def _syntax(self) -> Syntax:
        self._step("parse")
        syntax = parse(self._source)
        self._step("verify")
        return syntax

    def _screen(self) -> None:
        """The stages that need neither a compiler nor a GPU."""
        self._passes = max(self._program(sizes).passes for sizes in self._task.shapes)
        self._step("algebra")
        sizes = self._suite.small[0].sizes
        # It would take the worker down, and that would pass for our fault.
        if (count := largest_tensor(self._program(sizes))) > _ABSURD_ELEMENTS:
            raise Rejected("program", f"At {describe_sizes(sizes)} the program makes a tensor of {count:,} elements.")
        self._check_algebra(self._suite.small)
        self._check_algebra(self._suite.ragged)
        self._check_forms()
        self._check_probes()
        for case in self._suite.tall:
            with suppress(ProgramError):  # the language has limits that so many rows may be beyond
                if largest_tensor(self._verified(case.sizes)) <= _FEW_ELEMENTS:
                    self._check_algebra([case])

    def _check_probes(self) -> None:
        def program_at(sizes: Sizes) -> Program:
            self._step("algebra")
            return self._verified(sizes)

        with self._machine.lock.shared() if self._suite.probes.large else nullcontext():
            self._notes += check_probes(self._suite.probes, program_at, self._machine.device)
            if self._suite.thorough:
                report = partial(self._step, "algebra")
                self._dtypes = right_dtypes(self._syntax, self._task, self._suite.seed, self._machine.device, report)
        if self._suite.thorough and self._task.differentiable and not self._task.gradients:
            self._other_gradients = other_gradients(self._task, self._suite.small, program_at)

    def _check_forms(self) -> None:
        checked = [case.sizes for case in (*self._suite.small, *self._suite.ragged)]
        forms = Forms(self._syntax, self._task, self._suite.seed, checked)
        self._notes += forms.check()
        self._unpinned = forms.unpinned() if self._suite.thorough else None

    def _check_algebra(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._step("algebra")
            program = self._program(case.sizes)
            check_signature(program, case)
            if not case.overflows_fp64:
                self._record(check_meaning(program, case))

    def _check_kernels(self, executable: Executable, case: Case) -> None:
        self._step("kernel")
        if case.overflows:
            self._notes.append(f"PyTorch itself gives inf or NaN on {case.activations}, so that case was skipped.")
        else:
            self._record(check_kernels(executable, case))
            self._cases += 1

    def _estimate(self, sizes: Sizes, executable: Executable) -> Profile:
        arguments, machine = meta_arguments(self._task, sizes), self._machine
        return estimate(executable, sizes, arguments, machine.roofline, tuned=machine.clock is not None)

    def _lower(
        self, sizes: Sizes, target: Target, backend: str | None = None, plans: Mapping[int, Plan] | None = None
    ) -> Executable:
        """For contiguous arguments, which is how every case is drawn."""
        program, arguments = self._program(sizes), meta_arguments(self._task, sizes)
        with unsupported_is_rejected():
            return lower(program, arguments, target, backend, plans=plans)

    def _program(self, sizes: Sizes) -> Program:
        try:
            return self._verified(sizes)
        except ProgramError as error:
            if not self._programs:
                raise
            place = describe_sizes(sizes)
            advice = f"That is at {place}. A program must suit every size, so take sizes from `x.shape`."
            raise Rejected("program", f"{error}\n{advice}", line=error.line or None) from None

    def _verified(self, sizes: Sizes) -> Program:
        if (place := describe_sizes(sizes)) not in self._programs:
            self._programs[place] = verify(self._syntax, meta_arguments(self._task, sizes))
        return self._programs[place]

    def _record(self, shares: Shares) -> None:
        self._closest |= {check: max(share, self._closest.get(check, 0.0)) for check, share in shares.items()}

    def _step(self, stage: Stage) -> None:
        self._stage = stage
        self._report(self._progress())

    def _progress(self) -> dict[str, Any]:
        return {
            "stage": self._stage,
            "passes": self._passes,
            "cases": self._cases,
            "seeds": [self._suite.seed],
            "device": self._machine.name,
        }


@contextmanager
def unsupported_is_rejected() -> Iterator[None]:
    """What the compiler calls bad input is here one candidate's doing, and must not end the run."""
    try:
        yield
    except InputError as error:
        raise Rejected("program", str(error)) from None
