"""A bench's results, format 1. Every later version must open it: add fields only with defaults, and rename none."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from coda_agent.bench.cases import Case
from coda_agent.errors import InputError
from coda_agent.text import read_text


class _Value(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Result(_Value):
    """One contender in one case. Only a contender that passed the check has a time."""

    status: Literal["timed", "missing", "unsupported", "failed", "skipped"]
    us: PositiveFloat | None = None  # the median over the rounds
    spread: NonNegativeFloat | None = None  # the interquartile range, as a share of the median
    setting: str = ""  # what tuning chose
    note: str = ""  # why there is no time, or how its work differs

    @model_validator(mode="after")
    def _timed_has_time(self) -> "Result":
        if {self.us is not None, self.spread is not None} != {self.status == "timed"}:
            raise ValueError("`us` and `spread` are given when the status is `timed`, and only then")
        return self


class Row(_Value):
    case: Case
    results: dict[str, Result] = {}  # empty if the run ended first

    @property
    def times(self) -> dict[str, float]:
        return {name: result.us for name, result in self.results.items() if result.us}


class Record(_Value):
    format: Literal[1] = 1
    gpu: str
    versions: dict[str, str]
    burst_ms: float
    rounds: int
    seconds: float = 0.0  # that the run took
    rows: list[Row]

    @property
    def groups(self) -> dict[str, list[Row]]:
        """The rows of each list."""
        names = dict.fromkeys(row.case.group for row in self.rows)
        return {name: [row for row in self.rows if row.case.group == name] for name in names}

    @property
    def method(self) -> str:
        return f"{self.gpu}, bf16; medians of {self.rounds} interleaved bursts of {self.burst_ms:g} ms"


def read(path: Path) -> Record:
    try:
        return Record.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise InputError(f"{path} is not the JSON of a bench: {place}: {first['msg']}") from error
