"""The corpus and its timings, as they are saved. They hold all that fitting and scoring need, without a GPU."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, ValidationError

from coda_agent.compiler import Plan, Resources
from coda_agent.errors import InputError
from coda_agent.tasks import Task, load_task, parse_task


class Subject(BaseModel):
    """Programs that compute one thing. Subjects that are alike have one `family`, which is held out as a whole."""

    family: str
    inputs: str | dict[str, Any]  # a built-in task's name, or inputs as a task declares them
    programs: dict[str, str]
    held_out: bool = False

    def task(self, sizes: dict[str, int]) -> Task:
        """To draw arguments from. Nothing is checked against its reference."""
        if isinstance(self.inputs, str):
            return load_task(self.inputs)
        reference = "def reference(*inputs): return inputs[0]"
        return parse_task(
            json.dumps({"name": "corpus", "inputs": self.inputs, "reference": reference, "shapes": [sizes]})
        )


class Problem(BaseModel):
    subject: str
    sizes: dict[str, int]


class Launched(BaseModel):
    kind: str
    block: int | None = None
    plan: Plan | None = None
    resources: Resources | None = None
    us: float | None = None


class Timed(Problem):
    """`untuned` has the launches that an author with no GPU is told of, where they are not those that were timed."""

    program: str
    us: PositiveFloat
    launches: list[Launched]
    untuned: list[Launched] | None = None


class Timings(BaseModel):
    gpu: str
    versions: dict[str, str]
    subjects: dict[str, Subject]
    timed: list[Timed] = []


def save(timings: Timings, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(timings.model_dump_json(exclude_defaults=True).encode(), mtime=0))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def read(path: Path) -> Timings:
    try:
        return Timings.model_validate_json(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValidationError) as error:
        raise InputError(f"{path} does not hold the timings that `bench estimate` saves") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
