"""The library, format 1: a folder of plain files that holds the best known program for each region of a model.

Every later version must open it: add files and keys only where their absence has a meaning, and rename none.
Reading it runs no Python. Programs and guards are parsed, and a task is not read at all.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from coda_agent.documents import MAX_CHARACTERS, read_document
from coda_agent.errors import GuardError, InputError, MachineError, ProgramError
from coda_agent.primitives import Argument, parse
from coda_agent.primitives.ir import Described
from coda_agent.primitives.verifier import check_assertions
from coda_agent.text import printable, read_text, replace_text

FORMAT = 1
LIBRARY_FILE, REGIONS_FOLDER = "library.yaml", "regions"
REGION_FILE, TASK_FILE, GUARDS_FILE, PROGRAM_FILE = "region.yaml", "task.yaml", "guards.py", "program.py"

REWRITER = "rewriter"  # as an author
_CREDIT = re.compile(r"\A# author: (.*)\n(?:# timed on: (.*)\n)?")


class Keyed(Protocol):
    """A region, as far as finding it needs."""

    @property
    def key(self) -> str: ...


@dataclass(frozen=True)
class Entry:
    """One region's folder. `passes` are those that always have it. It has no `source` until its task is solved."""

    folder: Path
    key: str
    passes: tuple[str, ...]
    guards: str
    source: str | None = None
    author: str | None = None
    timed_on: str | None = None  # the GPU on which its program won, unless that was by an estimate

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def task(self) -> Path:
        return self.folder / TASK_FILE

    def admits(self, arguments: Sequence[Argument | Described]) -> bool:
        try:
            check_assertions(parse(self.guards), arguments)
        except (GuardError, InputError):
            return False
        return True


class Library:
    def __init__(self, folder: Path, entries: Sequence[Entry]) -> None:
        self.folder = folder
        self._entries = {entry.name: entry for entry in entries}

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """Raises InputError, naming the file, if the folder is no library, is damaged, or has a newer format."""
        folder = Path(folder).expanduser()
        if not (file := folder / LIBRARY_FILE).exists():
            raise InputError(f"{folder} is not a library: there is no {file}. `coda-agent optimize` makes one")
        stated = read_document(_read(file), str(file)).mapping(required=["format"])["format"]
        if (found := stated.integer(least=1)) > FORMAT:
            raise InputError(f"{file} has format {found}, and this version reads up to {FORMAT}; upgrade coda-agent")
        return cls(folder, [_entry(file.parent) for file in sorted(folder.glob(f"{REGIONS_FOLDER}/*/{REGION_FILE}"))])

    @classmethod
    def create(cls, folder: Path) -> Self:
        """The library in the folder, which is an empty one if there was none."""
        if not (folder / LIBRARY_FILE).exists():
            _write(folder / LIBRARY_FILE, f"# A library of kernels, made by `coda-agent optimize`.\nformat: {FORMAT}\n")
        return cls.open(folder)

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries.values())

    @property
    def digest(self) -> str:
        """Changes whenever what would run does."""
        return hashlib.sha256(ascii([(one.key, one.guards, one.source) for one in self.entries]).encode()).hexdigest()

    def entry(self, region: Keyed, arguments: Sequence[Argument | Described] | None = None) -> Entry | None:
        """The entry that has the region's key and a program. Given the region's `arguments`, its guards hold too."""
        solved = (entry for entry in self.entries if entry.key == region.key and entry.source)
        return next((entry for entry in solved if arguments is None or entry.admits(arguments)), None)

    def program(self, region: Keyed, arguments: Sequence[Argument | Described] | None = None) -> str | None:
        entry = self.entry(region, arguments)
        return entry.source if entry else None

    def describe(self, name: str, key: str, passes: Sequence[str], task: str, guards: str) -> Entry:
        """Add an entry, or restate one and keep its program. A new one exists only once its last file does."""
        folder = self.folder / REGIONS_FOLDER / name
        _write(folder / TASK_FILE, task)
        _write(folder / GUARDS_FILE, guards)
        _write(folder / REGION_FILE, f"key: {json.dumps(key)}\npasses: [{', '.join(passes)}]\n")
        return self._read_again(folder)

    def keep(self, entry: Entry, source: str, author: str, timed_on: str | None = None) -> Entry:
        """A program and its credit are one file, and the guards follow from the task alone, so no two can disagree."""
        credit = f"# author: {' '.join(printable(author).splitlines())}\n" + f"# timed on: {timed_on}\n" * bool(
            timed_on
        )
        _write(entry.folder / PROGRAM_FILE, f"{credit}{source.rstrip()}\n")
        return self._read_again(entry.folder)

    def _read_again(self, folder: Path) -> Entry:
        self._entries[folder.name] = _entry(folder)
        return self._entries[folder.name]


def _entry(folder: Path) -> Entry:
    file = folder / REGION_FILE
    stated = read_document(_read(file), str(file)).mapping(required=["key", "passes"])
    key, passes = stated["key"].text(), tuple(one.text() for one in stated["passes"].items())
    guards = _program(folder / GUARDS_FILE)
    if not (folder / PROGRAM_FILE).exists():
        return Entry(folder, key, passes, guards)
    text = _program(folder / PROGRAM_FILE)
    credit = _CREDIT.match(text)
    return Entry(folder, key, passes, guards, _CREDIT.sub("", text), *(credit.groups() if credit else ["unknown"]))


def _program(file: Path) -> str:
    try:
        parse(source := _read(file))
    except ProgramError as error:
        raise InputError(f"{file}:{error.line or 1}: {error.cause}") from None
    return source


def _read(file: Path) -> str:
    if file.is_file() and (size := file.stat().st_size) > 4 * MAX_CHARACTERS:  # too long in any script
        raise InputError(
            f"{file}: a library's file may have {MAX_CHARACTERS:,} characters, and this has {size:,} bytes"
        )
    return read_text(file)


def _write(file: Path, text: str) -> None:
    try:
        replace_text(file, text)
    except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"cannot write {file}: a file or a folder is in the way") from error
    except OSError as error:
        raise MachineError(f"cannot write {file}: {error.strerror}") from error
