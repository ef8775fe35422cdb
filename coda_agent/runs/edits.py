"""Signs that a run was changed after it was recorded. Finding them runs no code.

A digest shows a slip or a careless edit. It is no signature, which is why a replay also judges every program again.
"""

from collections.abc import Iterator
from pathlib import Path

from coda_agent.errors import InputError
from coda_agent.runs.record import Record, digest
from coda_agent.runs.storage import BEST_FILE
from coda_agent.runs.transcript import turn_names


def require_unedited(record: Record, path: Path) -> None:
    if edits := [*record_edits(record), *best_file_edits(record, path if path.is_dir() else path.parent)]:
        raise InputError(f"{path} has changed since it was checked: {edits[0]}")


def record_edits(record: Record) -> Iterator[str]:
    if digest(record.prompt.instructions) != record.prompt.digest:
        yield "the prompt was edited"
    for name, turn in zip(turn_names(record), record.turns, strict=True):
        if turn.reply_digest not in (None, digest(turn.reply.text)):
            yield f"{name}: the reply was edited"
        if turn.program_digest != (None if turn.program is None else digest(turn.program)):
            yield f"{name}: the program was edited"
        elif turn.program and " ".join(turn.program.split()) not in " ".join(turn.reply.text.split()):
            yield f"{name}: the program is not the one in the reply: one of them was edited"
    # A program is confirmed only when it beats the best so far, so the last to pass is the winner.
    confirmed = [index for index, turn in enumerate(record.turns) if turn.confirmation and turn.correct]
    if record.winner != max(confirmed, default=None):
        yield "the winner was edited: it is not the last program that was confirmed"


def best_file_edits(record: Record, folder: Path) -> Iterator[str]:
    """A record may travel without its `best.py`, but not with another."""
    file = folder / BEST_FILE
    if not file.is_file():
        return
    if record.best is None:
        yield f"{BEST_FILE} was added: the run found no correct program"
    elif file.read_bytes().splitlines() != (record.best.program or "").encode().splitlines():
        yield f"{BEST_FILE} was edited: it is not the winning program"
