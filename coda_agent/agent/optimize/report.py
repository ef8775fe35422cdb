"""What `optimize` found, as data and in words."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from pydantic import BaseModel

from coda_agent.agent.optimize.contest import Candidate, Contest
from coda_agent.agent.optimize.survey import Step
from coda_agent.agent.optimize.timing import RIVAL, WITH, Cost
from coda_agent.graph.backend.origins import listed
from coda_agent.graph.library import PROGRAM_FILE, REWRITER
from coda_agent.runs.record import Ending

_WIDTH, _MOST_OPERATORS, _LONGEST_AUTHOR = 100, 6, 40


class RegionReport(BaseModel):
    """Times are for one occurrence: in PyTorch, under the rewriter's program, and under the one that is kept."""

    name: str
    key: str
    task: str
    solved: bool
    author: str | None
    program: str | None
    source: str | None
    passes: list[str]
    modules: list[str]
    counts: dict[str, int]
    shares: dict[str, float]
    measured: bool
    unfused_us: float
    before_us: float | None
    after_us: float | None
    ending: Ending | None

    @property
    def gain(self) -> float:
        return self.before_us / self.after_us if self.before_us and self.after_us else 1.0

    @staticmethod
    def of(contest: Contest, ending: Ending | None) -> "RegionReport":
        def us(candidate: Candidate | None) -> float | None:
            return candidate.verdict.time_us if candidate and candidate.verdict else None

        found, entry, winner = contest.listed.found, contest.listed.entry, contest.winner
        profile = winner.verdict.profiles[0] if winner and winner.verdict else None
        return RegionReport(
            name=entry.name,
            key=entry.key,
            task=str(entry.task),
            solved=winner is not None or contest.outdone,
            author=winner.author if winner else REWRITER if contest.outdone else None,
            program=str(entry.folder / PROGRAM_FILE) if winner else None,
            source=winner.source if winner else None,
            passes=list(dict.fromkeys(each.pass_name for _, each in found.uses)),
            modules=list(found.modules),
            counts=found.counts,
            shares=found.shares,
            measured=bool(profile and profile.measured),
            unfused_us=(profile and profile.baseline_us) or found.heaviest.unfused_us,
            before_us=us(contest.rewriters),
            after_us=us(winner),
            ending=ending,
        )


class Unfused(BaseModel):
    """The operators of one step that stay with PyTorch for one reason."""

    operators: list[str]
    modules: list[str]
    reason: str
    share: float


class StepReport(BaseModel):
    name: str
    measured: bool
    contenders: dict[str, Cost]
    unfused: list[Unfused]


def unfused_in(step: Step, overruled: Collection[str]) -> list[Unfused]:
    """The back end runs an author's program even for a region that it would leave. `overruled` has those keys."""
    by_reason: dict[str, list[tuple[Sequence[str], Sequence[str], float]]] = defaultdict(list)
    for each in step.explanation.left_out:
        by_reason[each.reason].append(([each.operator], each.modules, each.estimated_us))
    for region in step.explanation.regions:
        if region.reason and region.region.key not in overruled:
            by_reason[region.reason].append((region.operators, region.modules, region.count * region.unfused_us))
    found = []
    for reason, some in by_reason.items():
        operators, modules, times = zip(*sorted(some, key=lambda one: -one[2]), strict=True)
        names = [list(dict.fromkeys(name for names in each for name in names)) for each in (operators, modules)]
        found.append(Unfused(operators=names[0], modules=names[1], reason=reason, share=sum(times) / (step.us or 1)))
    return sorted(found, key=lambda one: -one.share)


class Report(BaseModel):
    """`device` is where programs were judged. `turns`, `tokens` and `cost` are the author's, over all calls."""

    library: str
    device: str
    regions: list[RegionReport]
    steps: list[StepReport]
    unmatched: list[str]
    notes: list[str]
    turns: int
    tokens: int
    cost: float | None

    def __str__(self) -> str:
        programs = [f"# {one.program}\n{one.source.rstrip()}" for one in self.regions if one.source]
        parts = [*programs, self._regions(), *("\n".join(self._step(step)) for step in self.steps)]
        return "\n\n".join([*parts, *["\n".join(map(_filled, self.notes))] * bool(self.notes), self._ending()])

    def _regions(self) -> str:
        if not self.regions:
            return "The model has no region: nothing in it can be fused into a matrix product."

        def row(one: RegionReport) -> list[str]:
            shares = (f"{one.counts[x]} x, {one.shares[x]:.0%}" if x in one.counts else "-" for x in names)
            times = ("-" if us is None else f"{us:,.1f}" for us in (one.unfused_us, one.before_us, one.after_us))
            return [one.name, *shares, *times, " ".join((one.author or "not solved").split())[:_LONGEST_AUTHOR]]

        names = [step.name for step in self.steps]
        how = f"measured on {self.device}" if self.device != "cpu" else "estimated for an H200, since there is no GPU"
        table = _table([["region", *names, "unfused", "before", "after", "author"], *map(row, self.regions)], last=True)
        legend = (
            "A step's column has the region's count, and its estimated share of that step. `before` is the rewriter's "
            f"program, and `after` the library's. Times are in us, {how}."
        )
        return "\n".join([*table, _filled(legend)])

    def _step(self, step: StepReport) -> Iterator[str]:
        def row(name: str, cost: Cost) -> list[str]:
            cells = [name, f"{cost.us / 1e3:,.3f}", f"{step.contenders[RIVAL].us / cost.us:.3f}x" if cost.us else "-"]
            return cells + ([f"{cost.spread:.1%}", f"{cost.peak_mib:,.0f}"] if step.measured else [])

        title = f"a step of {step.name}, {'measured' if step.measured else 'estimated'}"
        headings = [title, "ms", "speed-up", *["spread", "peak MiB"] * step.measured]
        yield from _table([headings, *(row(*each) for each in step.contenders.items())])
        if (ours := step.contenders[WITH].us) and round(step.contenders[RIVAL].us / ours, 3) < 1:
            verb = "is" if step.measured else "is estimated to be"
            yield _filled(
                f"With the library this step {verb} slower than under {RIVAL}, "
                "though on a GPU the back end leaves a region to Inductor if the rewriter's program for it is slower."
            )
        for one in step.unfused:
            what = ", ".join(one.operators[:_MOST_OPERATORS]) + " and more" * (len(one.operators) > _MOST_OPERATORS)
            yield _filled(f"unfused, {one.share:.0%}: {what}, in {listed(one.modules)}: {one.reason}.")

    def _ending(self) -> str:
        spent = f"{self.turns} turns, {self.tokens:,} tokens, " + (
            "cost unknown" if self.cost is None else f"${self.cost:.2f}"
        )
        solved = f"{sum(one.solved for one in self.regions)} of {len(self.regions)} regions solved"
        folder = shlex.quote(self.library)
        return (
            f"{solved}{f' ({spent})' * bool(self.turns)}: {self.library}\n"
            f"To write a program yourself, run `coda-agent start {folder}/regions/REGION/task.yaml --author NAME "
            f"--out {folder}/runs/NAME/REGION`, and then this command again."
        )


def _table(rows: Sequence[Sequence[str]], last: bool = False) -> list[str]:
    """The first column is text, and so is the `last` if that is given. The others are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    signs = ["<", *">" * (len(widths) - 2), "<" if last else ">"]
    return ["  ".join(f"{x:{sign}{n}}" for x, sign, n in zip(row, signs, widths, strict=True)).rstrip() for row in rows]


def _filled(text: str) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False)
