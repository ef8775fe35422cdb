"""Reading many runs. Whatever is left out, or in doubt, is named."""

from collections.abc import Iterable
from pathlib import Path

from coda_agent.errors import InputError
from coda_agent.runs.edits import record_edits
from coda_agent.runs.retiming import FILE_NAME, read_retiming
from coda_agent.runs.score.samples import Sample
from coda_agent.runs.storage import BACKWARD_FOLDER, RECORD_FILE, find_runs, read_record


def collect(paths: Iterable[Path]) -> tuple[list[Sample], list[str]]:
    """Each run once, and notices. Raises InputError if one of the paths has no record that can be read."""
    notices: list[str] = []
    by_file: dict[Path, Sample] = {}
    for path in paths:
        found = set(every := find_runs([path]))
        # Each winner has a backward task of its own, so those runs have nothing to be compared with.
        files = [x for x in every if x.parent.name != BACKWARD_FOLDER or x.parent.parent / RECORD_FILE not in found]
        notices += [f"left out: {file.parent}, the backward pass of a winner" for file in every if file not in files]
        if not (runs := {file.resolve(): run for file in files if (run := _read(file, notices))}):
            raise InputError("\n".join(notices[-len(files) :]))
        by_file |= runs
    in_order = sorted(by_file.values(), key=lambda run: (len(run.record.turns), run.record.solved, len(run.replays)))
    furthest = {run.record.id: run for run in in_order}
    if copies := len(by_file) - len(furthest):
        notices.append(f"{copies:,} of the {len(by_file):,} records are copies: a run counts once")
    return list(furthest.values()), list(dict.fromkeys(notices))


def _read(file: Path, notices: list[str]) -> Sample | None:
    try:
        record, replays = read_record(file), []
    except InputError as error:
        notices.append(f"left out: {error}")
        return None
    if edit := next(record_edits(record), None):
        notices.append(f"{file} is counted as it stands, but {edit}")
    for replay in sorted(file.parent.glob(FILE_NAME.format("*"))):
        try:
            replays.append(read_retiming(replay, record).turns)
        except InputError as error:
            notices.append(f"left out: {error}")
    return Sample(file.parent, record, record.turns, replays)
