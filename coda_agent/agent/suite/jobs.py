"""The runs of a suite. Each has one folder, which follows from what it is, so the disk alone says what is missing."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from coda_agent.agent.author import Author, terms_of
from coda_agent.agent.authors import PROVIDERS, make_author
from coda_agent.agent.step import new_record, task_of, without_keys
from coda_agent.errors import InputError
from coda_agent.runs.record import Ending, Record, Settings, digest
from coda_agent.runs.storage import RECORD_FILE, Run, read_record
from coda_agent.tasks import Task

# These may change from one call to the next. Any other setting makes another experiment.
_LIMITS = {"turns", "max_cost", "max_tokens", "max_time"}  # each is also the name of the ending that it causes
_CHANGEABLE = {*_LIMITS, "base_url", "price"}


@dataclass
class Job:
    """`record` is None while the run has got no reply. `ending` says why the suite last left it."""

    task: Task
    author: Author
    settings: Settings
    sample: int
    folder: Path
    record: Record | None = None
    ending: Ending | None = None

    def __str__(self) -> str:
        return f"{self.task.name} #{self.sample} by {self.author.credit.label}"

    def read(self) -> None:
        """Take in what its folder holds. Raises InputError if that is another run than this one."""
        if not (self.folder / RECORD_FILE).exists():
            return
        record = read_record(self.folder)
        same_task = record.task.text == self.task.text or task_of(record).digest == self.task.digest
        if record.author != self.author.credit or record.check_seed or not same_task:
            raise InputError(f"{self.folder} holds another run than {self}: move it, or choose another --out")
        then, now = (settings.model_dump(exclude=_CHANGEABLE) for settings in (record.settings, self.settings))
        if changed := [f"--{name.replace('_', '-')}" for name in now if then[name] != now[name]]:
            raise InputError(f"{self.folder} was run with another {changed[0]}: give the same, or choose another --out")
        self.record, self.ending = record, record.ending

    def open(self) -> Run:
        if not self.record:
            return Run.create(new_record(self.task, self.author.credit, self.settings), self.folder)
        run = Run.open(self.folder)
        run.record.settings = without_keys(self.settings)
        return run

    @property
    def solved(self) -> bool:
        return self.record is not None and self.record.solved

    @property
    def done(self) -> bool:
        """Not if it was stopped short, nor if the limit that ended it has changed."""
        if not (self.record and self.ending) or self.record.stopped_short:
            return False
        limit = self.ending.reason
        return limit not in _LIMITS or getattr(self.record.settings, limit) == getattr(self.settings, limit)

    @property
    def standing(self) -> str:
        if self.done and self.solved:
            return "solved"
        return f"{'not solved' if self.done else 'unfinished'}: {self.ending and self.ending.detail}"

    def summary(self) -> dict[str, object]:
        return {
            "task": self.task.name,
            "author": self.author.credit.label,
            "sample": self.sample,
            "run": self.record and str(self.folder),
            "done": self.done,
            "solved": self.solved,
            "ending": self.ending and self.ending.model_dump(),
        }


def plan(tasks: Iterable[Task], specs: Sequence[str], samples: int, settings: Settings, out: Path) -> list[Job]:
    """Task by task, so that a suite that is cut short leaves every author with the same tasks. It sends nothing."""
    providers = {spec.partition(":")[0] for spec in specs} & PROVIDERS
    if settings.base_url and len(providers) > 1:
        raise InputError(
            f"--base-url would be sent the requests, and the keys, of {' and '.join(sorted(providers))} alike: "
            "run the suite once for each, with the same --out"
        )
    jobs = {}
    for task in tasks:
        _ = task.inputs  # a backward task finds them by tracing, which threads must not do side by side
        authors = [make_author(spec, task, settings) for spec in specs]
        for sample in range(1, samples + 1):
            for author in authors:
                own = Settings(turns=settings.turns) if terms_of(author).free else settings
                label = author.credit.label
                folder = out / folder_name(label, digest(label)) / folder_name(task.name, task.digest) / str(sample)
                jobs[folder] = Job(task, author, own, sample, folder)
    return list(jobs.values())


def folder_name(text: str, identity: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9_.]+', '-', text)[:60].strip('-.')}-{identity[:8]}"
