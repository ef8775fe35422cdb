"""Which of a region's programs the library keeps. Programs are compared only by verdicts from one kind of device."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from coda_agent.agent.extract import fingerprint
from coda_agent.agent.optimize.survey import Listed
from coda_agent.agent.step import NOISE
from coda_agent.errors import CodaError, InputError
from coda_agent.evaluator import Verdict
from coda_agent.evaluator.verdict import CHECKER_VERSION
from coda_agent.graph.backend.rival import program_us
from coda_agent.graph.library import REWRITER, Entry
from coda_agent.graph.search import MARGIN
from coda_agent.primitives import parse, verify
from coda_agent.runs.record import Record
from coda_agent.runs.storage import RECORD_FILE, read_record
from coda_agent.tasks import Task, meta_arguments, parse_task

_LAUNCHES_US = 10  # at tiny sizes, two good programs differ by a launch or two
Runs = Sequence[tuple[Path, Record]]


@dataclass(frozen=True)
class Candidate:
    source: str
    author: str
    verdict: Verdict | None = None  # its last word on this device, if it has been judged there
    timed: bool = False  # on any device

    @property
    def is_right(self) -> bool:
        return self.verdict is not None and self.verdict.confirmed

    def beats(self, other: "Candidate") -> bool:
        """Timings are from different runs, so both must say so: its time, and its speed-up over its baseline."""
        assert self.verdict and other.verdict
        faster = (self.verdict.time_us or 0) * NOISE < (other.verdict.time_us or 0)
        return faster and (self.verdict.speedup or 0) >= (other.verdict.speedup or 0)


@dataclass(frozen=True)
class Contest:
    listed: Listed
    kept: Candidate | None
    rewriters: Candidate | None
    others: Sequence[Candidate]
    outdone: bool = False  # the rewriter solved the task, but the back end's own program is faster

    @property
    def candidates(self) -> list[Candidate]:
        """Each must beat those before it."""
        return [one for one in (self.kept, self.rewriters, *self.others) if one]

    @property
    def winner(self) -> Candidate | None:
        """The library's own stays until it is known to be wrong or slower. An estimate does not outrank a time."""
        if (kept := self.kept) and (kept.verdict is None or (kept.is_right and self._was_timed(kept.verdict))):
            return kept
        best = None
        for one in filter(self._may_win, self.candidates):
            best = one if best is None or one.beats(best) else best
        return best

    def _was_timed(self, verdict: Verdict) -> bool:
        entry = self.listed.entry
        return entry.timed_on is not None and entry.author != REWRITER and not verdict.measured

    def _may_win(self, one: Candidate) -> bool:
        """An author's program must also beat what the back end does with no library, since it will always be run."""
        if not (one.verdict and one.is_right) or one is self.kept or one is self.rewriters:
            return one.is_right
        if self.kept and one.timed and not one.verdict.measured:  # its timing did not put it in the library
            return False
        without = self.listed.found.heaviest
        if not without.source and (one.verdict.speedup or 1) < 1:  # the region is left to Inductor
            return False
        with suppress(CodaError):  # the rewriter has a program for every region, even if it has none for the task
            return bool(self.rewriters) or program_us(one.source, without.arguments) * NOISE < without.estimated_us
        return False


def runs_in(folders: Iterable[Path], damaged: dict[Path, str]) -> Runs:
    """This runs none of their code."""
    runs = []
    for file in sorted({file.resolve() for folder in folders for file in folder.rglob(RECORD_FILE)}):
        try:
            runs.append((file.parent, read_record(file)))
        except InputError as error:
            damaged[file] = f"A run is left out: {error}"
    return sorted(runs, key=lambda run: run[1].created.timestamp())


def contest(
    listed: Listed, runs: Runs, rewriting: Path, retrials: Path, strays: Sequence[Entry], device: str
) -> Contest:
    """`rewriting` is the folder of the rewriter's run. The runs under `retrials` only judge others' programs again."""
    task, entry = listed.task, listed.entry
    runs = [(folder, record) for folder, record in runs if record.task.name == task.name]
    records = [record for _, record in runs if _is_of(record, task)]
    verdicts, turns = dict(_verdicts(records, device)), (turn for record in records for turn in record.turns)
    timed = {fingerprint(turn.program) for turn in turns if turn.program and turn.outcome and turn.outcome.measured}

    def candidate(source: str, author: str) -> Candidate:
        return Candidate(source.rstrip() + "\n", author, verdicts.get(key := fingerprint(source)), key in timed)

    rewriters, others, outdone = None, [], False
    for folder, record in runs:
        if (best := record.best) and best.program:
            if folder == rewriting.resolve():
                outdone = not _is_as_good(best.program, listed)
                rewriters = None if outdone else candidate(best.program, REWRITER)
            elif best.by != REWRITER and not folder.is_relative_to(retrials.resolve()):
                others.append(candidate(best.program, record.author.label))
    for stray in strays:
        if stray.author and stray.author != REWRITER and (source := _fitted(stray, task)):
            others.append(candidate(source, stray.author))
    kept = candidate(entry.source, entry.author) if entry.source and entry.author else None
    return Contest(listed, kept, rewriters, others, outdone)


def _is_as_good(source: str, listed: Listed) -> bool:
    """The rewriter may do better for the region, whose widths it knows, than for the task. Authors must beat that."""
    without = listed.found.heaviest
    with suppress(CodaError):
        return program_us(source, without.arguments) <= without.estimated_us * (1 + MARGIN) + _LAUNCHES_US
    return False


def _is_of(record: Record, task: Task) -> bool:
    with suppress(InputError):
        return record.task.text == task.text or parse_task(record.task.text, task.name).digest == task.digest
    return False


def _verdicts(records: Iterable[Record], device: str) -> Iterator[tuple[str, Verdict]]:
    for turn in (turn for record in records for turn in record.turns):
        verdict = turn.outcome
        if turn.program and verdict and (verdict.device, verdict.checker) == (device, CHECKER_VERSION):  # noqa: SIM102
            if verdict.confirmed or (verdict.failure and not verdict.failure.ours):
                yield fingerprint(turn.program), verdict


def _fitted(stray: Entry, task: Task) -> str | None:
    """The program of an entry whose key matches nothing, if it takes this task's arguments in any order.

    A new PyTorch may spell the same region in other operators. Whether it is the same is for the checker to say.
    """
    source, names = stray.source or "", [entry.name for entry in task.inputs]
    tree = parse(source).tree
    kernel = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "kernel")
    arguments = meta_arguments(task, task.shapes[0])
    if (own := [one.arg for one in kernel.args.args]) != names and sorted(own) == sorted(names):
        kernel.args.args.sort(key=lambda one: names.index(one.arg))
        source = ast.unparse(tree)
    with suppress(CodaError):
        outputs = verify(parse(source), arguments).outputs
        if [tuple(x.shape) for x in outputs] == [x.shape for x in task.reference(*arguments)]:
            return source
    return None
