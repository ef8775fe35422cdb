"""Judging a recorded run again. No stored verdict is believed, and no author is called."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from coda_agent.errors import InputError
from coda_agent.evaluator import Evaluator, Verdict
from coda_agent.runs.edits import best_file_edits, record_edits
from coda_agent.runs.record import Record, Turn, installed_versions
from coda_agent.runs.retiming import Judged, Retiming, save_retiming, subject_of
from coda_agent.runs.storage import read_record
from coda_agent.runs.transcript import Exchange, exchanges
from coda_agent.text import read_text

if TYPE_CHECKING:
    from coda_agent.tasks import Task


@dataclass(frozen=True)
class Replay:
    """`kept` is the file that holds the new verdicts, if they are from a GPU and nothing was edited."""

    turns: tuple[Judged, ...]
    differences: tuple[str, ...]
    solved: bool
    kept: Path | None


def record_to_replay(file: Path) -> Record:
    """Other readers refuse a record whose winner did not pass. To a replay, that is an edit like any other."""
    try:
        return read_record(file)
    except InputError:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            data = json.loads(read_text(file))
            record = Record.model_validate_json(json.dumps(data | {"winner": None}))
            return record.model_copy(update={"winner": range(len(record.turns)).index(data["winner"])})
        raise


def task_to_replay(record: Record, origin: str, trust: bool) -> Task:
    """The record's task, if its code may run. None of it runs here."""
    from coda_agent.runs.backward import as_we_write_it
    from coda_agent.tasks import builtin_names, load_task, parse_task

    recorded = parse_task(record.task.text, f"{origin} (its task)")
    # The digest is worked out here, and what then runs is our own file, so a record gains nothing by a claim.
    if recorded.name in builtin_names() and (ours := load_task(recorded.name)).digest == recorded.digest:
        return ours
    if backward := as_we_write_it(recorded):
        return backward
    if not trust:
        raise InputError(
            f"the task of {origin} is not a built-in one, and replaying it runs the Python code in it:\n\n"
            f"{record.task.text.rstrip()}\n\nIf you trust that code, add --trust."
        )
    return recorded


def replay(
    record: Record, folder: Path, evaluator: Evaluator, show: Callable[[Exchange, Judged], None] = lambda *_: None
) -> Replay:
    """`evaluator` has the record's task and `check_seed`. The record itself is never written."""
    edits = [*record_edits(record), *best_file_edits(record, folder)]
    if (evaluator.task.name, evaluator.task.digest) != (record.task.name, record.task.digest):
        edits.append("the task was edited")
    turns: list[Judged] = []
    changes: list[str] = []
    for exchange, judged in zip(exchanges(record), _judge_again(record, evaluator), strict=True):
        show(exchange, judged)
        turns.append(judged)
        changes += (f"{exchange.name}: {change}" for change in _changes(exchange.turn, judged))
    winner = None if record.winner is None else turns[record.winner].confirmation
    kept = None if edits else _keep(record, turns, folder)
    return Replay(tuple(turns), (*edits, *changes), bool(winner and winner.correct), kept)


def _judge_again(record: Record, evaluator: Evaluator) -> Iterator[Judged]:
    submit = cache(evaluator.submit)
    unconfirmed: dict[int | None, Verdict] = {}
    for index, turn in enumerate(record.turns):
        if turn.program is None:
            yield Judged()
            continue
        # As in the loop: a repeat of a program that failed the full check has that failure for its verdict.
        verdict = unconfirmed.get(turn.repeats) or submit(turn.program)
        confirmation = evaluator.confirm(turn.program) if turn.confirmation and verdict.correct else None
        if confirmation and not confirmation.correct:
            unconfirmed[index] = confirmation
        yield Judged(verdict=verdict, confirmation=confirmation)


def _changes(turn: Turn, judged: Judged) -> Iterator[str]:
    if turn.feedback is None and turn.verdict is None:  # the run stopped before it judged this turn
        return
    # A worker that died said nothing about the program. It is no excuse for a wrong one, though.
    if turn.verdict and turn.verdict.cut_short and judged.verdict and judged.verdict.correct:
        return
    if (then := _outcome(turn.verdict)) != (now := _outcome(judged.verdict)):
        yield f"the outcome changed: recorded as {then}, and now {now}{_why(turn.verdict, judged.verdict)}"
    elif (then := _outcome(turn.confirmation)) != (now := _outcome(judged.confirmation)):
        why = _why(turn.confirmation, judged.confirmation)
        yield f"the outcome of the full check changed: recorded as {then}, and now {now}{why}"


def _why(then: Verdict | None, now: Verdict | None) -> str:
    lines = []
    if then and now and then.checker != now.checker:
        lines.append(f"Version {then.checker} of the checker judged it then, and version {now.checker} does now.")
    if now and now.failure:
        lines.append(f"It now fails: {now.failure.message}")
    elif then and then.failure:
        lines.append(f"It no longer fails as recorded: {then.failure.message}")
    return indent("".join(f"\n{line}" for line in lines), "    ")


def _outcome(verdict: Verdict | None) -> str:
    """All of a verdict that should be the same on any machine."""
    if verdict is None:
        return "not judged"
    facts: list[str] = [verdict.failure.kind] if verdict.failure else []
    if verdict.passes is not None:
        facts.append(f"{verdict.passes} block{'' if verdict.passes == 1 else 's'}")
    return f"{'correct' if verdict.correct else 'not correct'} ({', '.join(facts)})"


def _keep(record: Record, turns: list[Judged], folder: Path) -> Path | None:
    gpu = next((turn.verdict.device for turn in turns if turn.verdict and turn.verdict.device != "cpu"), None)
    if gpu is None:
        return None
    retiming = Retiming(subject=subject_of(record), device=gpu, versions=installed_versions(), turns=turns)
    return save_retiming(retiming, folder)
