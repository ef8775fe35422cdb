"""A model's distinct regions and their shares of its steps, and the library's entry for each."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from coda_agent.agent.author import Progress
from coda_agent.agent.optimize.subject import Mode, Subject
from coda_agent.errors import CompilerError
from coda_agent.graph.backend.explanation import Explained, Explanation, LeftOut
from coda_agent.graph.backend.origins import listed
from coda_agent.graph.library import Entry, Library
from coda_agent.tasks import Task, load_task
from coda_agent.tasks.catalog import task_name
from coda_agent.tasks.guards import guards
from coda_agent.tasks.importer import from_region

_MODULES_IN_A_NAME = 3
_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class Step:
    mode: Mode
    explanation: Explanation

    @property
    def rest_us(self) -> float:
        return sum(each.estimated_us for each in self.explanation.left_out)

    @property
    def us(self) -> float:
        """Its estimate with no library."""
        return self.rest_us + sum(map(_us, self.explanation.regions))


@dataclass
class Found:
    """A region, with its occurrences in each step. `modes` are all that were captured."""

    modes: Sequence[Mode]
    uses: list[tuple[Step, Explained]] = field(default_factory=list)

    @property
    def heaviest(self) -> Explained:
        return max((each for _, each in self.uses), key=lambda each: each.count * each.unfused_us)

    @property
    def key(self) -> str:
        return self.heaviest.region.key

    @property
    def modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, each in self.uses for name in each.modules))

    @property
    def passes(self) -> list[str]:
        """Those that always have it. The back end warns if one of these does not."""
        met = {step.mode for step, _ in self.uses}
        sometimes = {mode.gradients for mode in self.modes if mode not in met}
        return list(dict.fromkeys(each.pass_name for step, each in self.uses if step.mode.gradients not in sometimes))

    @property
    def counts(self) -> dict[str, int]:
        return self._by_step([each.count for _, each in self.uses])

    @property
    def shares(self) -> dict[str, float]:
        return self._by_step([_us(each) / step.us for step, each in self.uses])

    def _by_step(self, numbers: Sequence[_Number]) -> dict[str, _Number]:
        totals: dict[str, _Number] = {}
        for (step, _), number in zip(self.uses, numbers, strict=True):
            if not step.mode.variant:
                totals[step.mode.name] = totals.get(step.mode.name, 0) + number
        return totals


@dataclass(frozen=True)
class Listed:
    found: Found
    entry: Entry
    task: Task


def steps_of(subject: Subject, modes: Iterable[Mode], progress: Progress) -> list[Step]:
    steps = []
    for mode in modes:
        progress(f"capturing {subject.name}: {mode.name}")
        regions: list[Explained] = []
        left_out: list[LeftOut] = []
        notes: list[str] = []
        for part, calls in subject.explained(mode):
            regions += [replace(each, count=each.count * calls) for each in part.regions]
            left_out += [replace(x, count=x.count * calls, estimated_us=x.estimated_us * calls) for x in part.left_out]
            notes += part.notes
        steps.append(Step(mode, Explanation(tuple(regions), tuple(left_out), tuple(notes))))
    return steps


def regions_of(steps: Sequence[Step]) -> list[Found]:
    """Those with the most time first."""
    found: dict[str, Found] = {}
    for step in steps:
        for each in step.explanation.regions:
            found.setdefault(each.region.key, Found([one.mode for one in steps])).uses.append((step, each))
    return sorted(found.values(), key=lambda one: -sum(_us(x) for step, x in one.uses if not step.mode.variant))


def enter(found: Found, library: Library, model: str) -> Listed:
    """A task that is there already stays, with any edits, unless it is timed at other sizes."""
    known = next((entry for entry in library.entries if entry.key == found.key), None)
    name, sizes = known.name if known else _name(found), found.heaviest.sizes
    task = load_task(known.task) if known and known.task.exists() else None
    if not (task and any(all(shape.get(x) == max(n, 2) for x, n in sizes.items()) for shape in task.shapes)):
        about = f"Part of the {found.heaviest.pass_name} pass of {model}, from {listed(found.modules)}."
        try:
            task = from_region(found.heaviest.region, sizes, task_name(name), about)
        except Exception as error:
            raise CompilerError(f"{name} is left to the rewriter, since it makes no task: {error!r}") from error
    passes = list(dict.fromkeys([*(known.passes if known else ()), *found.passes]))
    return Listed(found, library.describe(name, found.key, passes, task.text, guards(task)), task)


def _name(found: Found) -> str:
    """Such as `o_proj_norm_forward_3fa2c1`."""
    modules = [one for one in found.modules if not any(other.startswith(f"{one}.") for other in found.modules)]
    named = [one for one in modules if re.search(r"[A-Za-z]\w*$", one)] or modules  # rather than numbered
    innermost = (word for module in named for word in re.findall(r"[A-Za-z]\w*", module)[-1:])
    words = list(dict.fromkeys(innermost))[:_MODULES_IN_A_NAME]
    return task_name(f"{'_'.join(words)[:60]}_{found.heaviest.pass_name}_{found.key[:6]}")


def _us(each: Explained) -> float:
    return each.count * (each.estimated_us if each.source else each.unfused_us)
