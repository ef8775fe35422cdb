"""The folder that a bench writes."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coda_agent.bench import plot, table
from coda_agent.bench.cases import LISTS
from coda_agent.bench.record import Record
from coda_agent.bench.summary import summarize
from coda_agent.errors import InputError
from coda_agent.text import replace_text


def as_json(record: Record) -> dict[str, Any]:
    return record.model_dump(mode="json") | {"summary": [asdict(comparison) for comparison in summarize(record)]}


def save(record: Record, folder: Path) -> None:
    """No plot of an earlier run is left."""
    texts: dict[str, str | None] = {
        "bench.json": json.dumps(as_json(record), indent=1) + "\n",
        "bench.md": table.render(record),
    }
    texts |= {f"{group}.svg": plot.render(record, record.groups.get(group, [])) for group in (*LISTS, "custom")}
    write(folder, texts)


def write(folder: Path, texts: Mapping[str, str | None]) -> None:
    """Each file appears whole, so a run may be killed at any time. One with no text is removed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if text is None:
                (folder / name).unlink(missing_ok=True)
            else:
                replace_text(folder / name, text)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
