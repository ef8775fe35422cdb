"""Runs the loop on every region's task, and keeps the winners. All that it knows is on the disk, so it resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from coda_agent import __version__
from coda_agent.agent.author import Progress, Request, Terms
from coda_agent.agent.authors import DEFAULT_AUTHOR
from coda_agent.agent.extract import fingerprint
from coda_agent.agent.optimize.contest import Contest, contest, runs_in
from coda_agent.agent.optimize.survey import Listed
from coda_agent.agent.prompt import fenced
from coda_agent.agent.stopping import Clock, Stop
from coda_agent.agent.suite import plan, sweep
from coda_agent.agent.suite.jobs import Job, folder_name
from coda_agent.agent.suite.places import Evaluate
from coda_agent.evaluator.verdict import CHECKER_VERSION
from coda_agent.graph.library import Entry, Library
from coda_agent.runs.record import Credit, Reply, Settings, digest
from coda_agent.text import replace_text

RUNS_FOLDER = "runs"
_AT_ONCE = 4  # as many tasks as an evaluator keeps warm


@dataclass(frozen=True)
class Wishes:
    """`settings` are each region's, but that their limits on cost, tokens and time are for all together."""

    author: str = DEFAULT_AUTHOR
    settings: Settings = field(default_factory=Settings)
    max_turns: int | None = None
    at_once: int | None = None
    other_runs: Sequence[Path] = ()


@dataclass(frozen=True)
class _Given:
    """An author that has one program, which was written earlier or elsewhere."""

    source: str
    credit = Credit(kind="outside", name="library")
    terms = Terms(free=True)

    def reply(self, request: Request) -> Reply:
        return Reply(text=fenced(self.source))


class Search:
    def __init__(self, regions: Sequence[Listed], library: Library, wishes: Wishes, device: str) -> None:
        """`device` names the kind that programs are judged on. Raises InputError for an author that cannot be made."""
        self.regions, self.library, self.wishes, self.device = list(regions), library, wishes, device
        self.runs = library.folder / RUNS_FOLDER
        self.damaged: dict[Path, str] = {}
        self.timed_out = False
        # What costs nothing is done again on another device, and by a new release.
        self._judged = self.runs / "judged" / folder_name(device, digest(f"{device} {__version__} {CHECKER_VERSION}"))
        tasks, settings = [one.task for one in regions], wishes.settings.model_copy(update={"max_time": None})
        paid = wishes.author != DEFAULT_AUTHOR
        self.rewriting = plan(tasks, [DEFAULT_AUTHOR], 1, Settings() if paid else settings, self._judged)
        self.asking = plan(tasks, [wishes.author], 1, settings, self.runs) if paid else []

    @property
    def strays(self) -> list[Entry]:
        """The entries whose regions this model lacks."""
        keys = {one.entry.key for one in self.regions}
        return [entry for entry in self.library.entries if entry.key not in keys and entry.source]

    def run(self, evaluate: Evaluate, progress: Progress) -> list[Contest]:
        wishes, settings = self.wishes, self.wishes.settings
        limits = {"max_cost": settings.max_cost, "max_tokens": settings.max_tokens, "max_turns": wishes.max_turns}
        # Under a limit, regions go one at a time, so that it is spent where there is most to win.
        at_once = wishes.at_once or _AT_ONCE
        asked_at_once = at_once if wishes.at_once or {*limits.values(), settings.max_time} == {None} else 1
        if not self.runs.exists():  # one that is there may hold the user's own runs
            replace_text(self.runs / ".gitignore", "*\n")
        for job in self.asking:
            job.read()
        try:
            with Clock(settings.max_time or float("inf")).enforced():
                progress("judging the rewriter's programs")
                sweep(self.rewriting, evaluate, at_once=at_once, progress=progress)
                if retrials := self._retrials():
                    progress("judging programs that were written earlier or elsewhere")
                    sweep(retrials, evaluate, at_once=at_once, progress=progress)
                if self.asking:
                    gains = {one.listed.task: _to_win(one) for one in self._keep(progress)}
                    self.asking.sort(key=lambda job: -gains[job.task])
                    progress(f"asking {self.asking[0].author.credit.label}")
                    sweep(self.asking, evaluate, at_once=asked_at_once, progress=progress, **limits)  # type: ignore[arg-type]
        except Stop:
            self.timed_out = True
        finally:
            contests = self._keep(progress)
        return contests

    def _contests(self) -> list[Contest]:
        runs = runs_in([self.runs, *self.wishes.other_runs], self.damaged)
        return [
            contest(listed, runs, job.folder, self._judged.parent, self.strays, self.device)
            for listed, job in zip(self.regions, self.rewriting, strict=True)
        ]

    def _retrials(self) -> list[Job]:
        jobs: dict[Path, Job] = {}
        for one in self._contests():
            for source in (candidate.source for candidate in one.candidates if candidate.verdict is None):
                task = one.listed.task
                folder = self._judged / "again" / folder_name(task.name, task.digest) / digest(fingerprint(source))[:8]
                jobs[folder] = Job(task, _Given(source), Settings(turns=1), len(jobs) + 1, folder)
        return list(jobs.values())

    def _keep(self, progress: Progress) -> list[Contest]:
        contests = self._contests()
        for index, one in enumerate(contests):
            if not ((winner := one.winner) and winner.verdict):
                continue
            entry, timed_on = one.listed.entry, winner.verdict.device if winner.verdict.measured else None
            if winner is not one.kept:
                wrong = ", since the one that was there fails its check" if one.kept and not one.kept.is_right else ""
                progress(f"{entry.name}: keeping the program of {winner.author}{wrong}")
            if winner is not one.kept or (timed_on and not entry.timed_on):
                entry = self.library.keep(entry, winner.source, winner.author, timed_on)
                self.regions[index] = replace(one.listed, entry=entry)
                contests[index] = replace(
                    one, listed=self.regions[index], kept=replace(winner, author=entry.author or "")
                )
        return contests


def _to_win(one: Contest) -> float:
    """How much shorter the steps would be, if the region ran at the hardware's limit."""
    found, verdict = one.listed.found, one.winner and one.winner.verdict
    spare = verdict.profiles[0].time_us - verdict.profiles[0].limit_us if verdict else found.heaviest.estimated_us
    return spare * sum(found.counts.values())
