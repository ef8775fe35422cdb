"""A run on disk: a folder with `run.json` and, once a program is confirmed, `best.py`."""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import ValidationError

from coda_agent.errors import InputError, MachineError
from coda_agent.runs.record import FORMAT, Record
from coda_agent.text import read_text

RECORD_FILE = "run.json"
BEST_FILE = "best.py"
BACKWARD_FOLDER = "backward"  # inside a run's, with the run that solved its winner's backward pass


def read_record(path: Path) -> Record:
    """The record in a run's folder, or in the file itself. This runs none of its code and takes no lock."""
    file = path / RECORD_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"{path} is not a run: there is no {file}")
    text = read_text(file)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a run's record: {error}") from error
    found = data.get("format") if isinstance(data, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{file} is not a run's record: it names no format")
    if found > FORMAT:
        raise InputError(f"{file} has format {found}, and this version reads up to {FORMAT}; upgrade coda-agent")
    try:
        return Record.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top"
        raise InputError(f"{file} is damaged at {place}: {first['msg']}") from error


def find_runs(paths: Iterable[Path]) -> list[Path]:
    """The record of each run that is named, or that lies anywhere under a folder that is."""
    found: dict[Path, Path] = {}
    for path in paths:
        files = [path] if path.is_file() else sorted(path.rglob(RECORD_FILE))
        if not files:
            raise InputError(f"there is no run in {path}")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def default_folder(record: Record, parent: Path = Path("runs")) -> Path:
    name = re.sub(r"[^\w-]+", "_", record.task.name, flags=re.ASCII)[:60].strip("-_") or "task"
    return parent / f"{name}-{record.created:%Y%m%d-%H%M%S}-{record.id[:6]}"


class Journal:
    """A record that is kept only in memory."""

    def __init__(self, record: Record) -> None:
        self.record = record

    def save(self) -> None:
        pass


class Run(Journal):
    """The right to write one run, until it is closed."""

    def __init__(self, folder: Path, new: Record | None) -> None:
        self.folder = folder
        with ExitStack() as held:
            held.enter_context(sole_writer(folder, f"another process is writing the run in {folder}"))
            for name in (RECORD_FILE, BEST_FILE):
                if new and (folder / name).exists():
                    raise InputError(f"{folder} already holds a run ({name}): choose another folder, or resume it")
                held.callback(self._draft(name).unlink, missing_ok=True)
            super().__init__(new or read_record(folder))
            if new:
                self.save()
            self.close = held.pop_all().close

    @classmethod
    def create(cls, record: Record, folder: Path | None = None) -> Self:
        return cls(folder or default_folder(record), record)

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a run's folder")
        return cls(folder, None)

    def save(self) -> None:
        self._replace(RECORD_FILE, self.record.model_dump_json(indent=1) + "\n")
        best, file = self.record.best, self.folder / BEST_FILE
        if best and best.program and not (file.exists() and file.read_bytes() == best.program.encode()):
            self._replace(BEST_FILE, best.program)

    def reserve(self, room: int) -> None:
        """Claim space for the next save and `room` bytes more, so that a full disk shows before a reply is bought."""
        with _writing(self.folder), self._open_draft(RECORD_FILE) as file:
            os.posix_fallocate(file.fileno(), 0, (self.folder / RECORD_FILE).stat().st_size + room)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draft(self, name: str) -> Path:
        return self.folder / f".{name}.new"

    def _open_draft(self, name: str) -> BinaryIO:
        """Not truncated: that would give up the reserved space."""
        return os.fdopen(os.open(self._draft(name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b")

    def _replace(self, name: str, text: str) -> None:
        with _writing(self.folder):
            with self._open_draft(name) as file:
                file.write(text.encode())
                file.truncate()
                os.fsync(file.fileno())
            self._draft(name).replace(self.folder / name)


@contextmanager
def sole_writer(folder: Path, complaint: str) -> Iterator[None]:
    """Make the folder and lock it. The lock ends with the process, however that ends."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    with ExitStack() as held:
        held.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(complaint) from error
        yield


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{folder} cannot hold a run: a file is in the way") from error
    except OSError as error:
        raise MachineError(f"cannot write the run in {folder}: {error.strerror}") from error
