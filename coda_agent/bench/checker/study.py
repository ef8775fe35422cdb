"""Judges the mutants, and the right programs on several seeds, and counts the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from coda_agent.bench.checker.hidden import hidden_mistakes
from coda_agent.bench.checker.mutations import KernelMutant, kernel_mutants, program_mutants
from coda_agent.bench.figures import Row, Tables
from coda_agent.compiler import Executable, Target, lower
from coda_agent.errors import ProgramError
from coda_agent.evaluator.cases import same_bits
from coda_agent.evaluator.checks import Rejected, run_guarded
from coda_agent.evaluator.machine import find_machine
from coda_agent.evaluator.suite import Suite
from coda_agent.evaluator.trial import Trial
from coda_agent.primitives import Argument, parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments


@dataclass(frozen=True)
class Outcome:
    """A `harmless` mutant is a kernel that changes no bit of any result."""

    kind: str
    change: str
    rejected: bool
    harmless: bool = False


class Study:
    def __init__(self, suite: Suite, source: str) -> None:
        self.suite, self.source = suite, source

    def try_program(self, kind: str, change: str, source: str) -> Outcome | None:
        """None for a mutant that is outside the language, since the verifier alone refuses that."""
        try:
            verify(parse(source), meta_arguments(self.suite.task, self.suite.task.shapes[0]))
        except ProgramError:
            return None
        return Outcome(kind, f"{self.suite.task.name}: {change}", _rejects(self._trial(source).check))

    def try_kernels(self) -> Iterator[Outcome]:
        for mutant in kernel_mutants(self._executable(self.suite.ragged[0].arguments)):
            rejected = _rejects(partial(self._trial(self.source).check_interpreted, mutant.apply))
            change = f"{self.suite.task.name}: place {mutant.place + 1} of {mutant.launch}"
            yield Outcome(mutant.kind, change, rejected, not rejected and self._changes_nothing(mutant))

    def try_original(self) -> Outcome:
        change = f"{self.suite.task.name}, seed {self.suite.seed}"
        return Outcome("a right program", change, _rejects(self._trial(self.source).check))

    def _changes_nothing(self, mutant: KernelMutant) -> bool:
        runs = ((self._executable(case.arguments), case) for case in (*self.suite.small, *self.suite.ragged))
        pairs = ((run_guarded(kernels, case), run_guarded(mutant.apply(kernels), case)) for kernels, case in runs)
        return all(all(map(same_bits, *pair)) for pair in pairs)

    def _executable(self, arguments: Sequence[Argument]) -> Executable:
        return lower(verify(parse(self.source), arguments), arguments, Target.of("cpu"))

    def _trial(self, source: str) -> Trial:
        return Trial(source, self.suite, find_machine("cpu"))


def measure(names: Sequence[str], seeds: int, report: Callable[[str], None]) -> Tables:
    """`names` are built-in tasks."""
    programs, originals = [], []
    kernels: list[Outcome] = []
    for name in names:
        report(name)
        studies = [Study(Suite(load_task(name), seed), builtin_solution(name)) for seed in range(seeds)]
        originals += [study.try_original() for study in studies]
        programs += [studies[0].try_program(*mutant) for mutant in program_mutants(studies[0].source)]
        kernels += studies[0].try_kernels()
    for kind, task, right, wrong in hidden_mistakes():
        studies = [Study(Suite(task, seed), right) for seed in range(seeds)]
        originals += [study.try_original() for study in studies]
        programs += [studies[0].try_program(kind, change, source) for change, source in wrong.items()]
    valid = [outcome for outcome in programs if outcome]
    misjudged = [x for x in valid + kernels if not (x.rejected or x.harmless)] + [x for x in originals if x.rejected]
    tables = {"Mistakes in programs": _counts(valid), "Faults in generated kernels": _counts(kernels)}
    tables["Right programs"] = [
        {"seeds": seeds, "verdicts": len(originals), "rejected": sum(x.rejected for x in originals)}
    ]
    return tables | ({"Misjudged": [{"kind": x.kind, "which": x.change} for x in misjudged]} if misjudged else {})


def _rejects(check: Callable[[], None]) -> bool:
    try:
        check()
    except Rejected:
        return True
    return False


def _counts(outcomes: Sequence[Outcome]) -> list[Row]:
    kinds = {kind: [x for x in outcomes if x.kind == kind] for kind in sorted({x.kind for x in outcomes})}
    return [
        {
            "kind": kind,
            "mutants": len(some),
            "rejected": sum(x.rejected for x in some),
            "change no bit": sum(x.harmless for x in some),
        }
        for kind, some in (kinds | {"all": list(outcomes)}).items()
    ]
