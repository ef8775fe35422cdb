"""The verdicts of a replay on a GPU. They are kept beside the record, one file for each model of GPU."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from coda_agent.errors import InputError, MachineError
from coda_agent.runs.record import Judged, Record, digest
from coda_agent.text import read_text, replace_text

FILE_NAME = "replay-{}.json"


class Retiming(BaseModel):
    """`subject` is `subject_of` the record that was replayed: one that has gone on since needs another replay."""

    format: Literal[1] = 1
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    subject: str
    device: str
    versions: dict[str, str]
    turns: list[Judged]


def subject_of(record: Record) -> str:
    programs = [(turn.program, turn.confirmation is not None) for turn in record.turns]
    return digest(json.dumps([record.id, record.task.text, record.check_seed, programs]))


def save_retiming(retiming: Retiming, folder: Path) -> Path:
    file = folder / FILE_NAME.format(re.sub(r"[^a-z0-9]+", "-", retiming.device.lower()).strip("-"))
    try:
        replace_text(file, retiming.model_dump_json(indent=1) + "\n")
    except OSError as error:
        raise MachineError(f"cannot keep the timings in {folder}: {error.strerror}") from error
    return file


def read_retiming(file: Path, record: Record) -> Retiming:
    try:
        retiming = Retiming.model_validate_json(read_text(file))
    except ValidationError as error:
        raise InputError(f"{file} is damaged, or of a newer format: {error.errors()[0]['msg']}") from error
    if retiming.subject != subject_of(record) or len(retiming.turns) != len(record.turns):
        raise InputError(f"{file} is out of date: the run has changed since it was replayed")
    return retiming
