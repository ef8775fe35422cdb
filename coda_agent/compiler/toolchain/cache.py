"""The disk cache. Entries are named by hash and appear whole or not at all, so any number of processes may share it."""

import hashlib
import os
from pathlib import Path

from coda_agent.errors import MachineError
from coda_agent.text import replace_text


def cache_dir() -> Path:
    if chosen := os.environ.get("CODA_AGENT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "coda-agent").absolute()


def entry(folder: str, key: object, suffix: str) -> Path:
    return cache_dir() / folder / (digest(repr(key).encode()) + suffix)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def read(path: Path) -> bytes:
    """A file that cannot be read is as good as empty."""
    try:
        return path.read_bytes()
    except OSError:
        return b""


def write(path: Path, text: str, keep: bool = False) -> None:
    try:
        replace_text(path, text, keep)
    except OSError as error:
        advice = "set CODA_AGENT_CACHE to a folder that you can write to"
        raise MachineError(f"cannot write to the cache at {path.parent}: {error.strerror}; {advice}") from error


def store(path: Path, text: str, keep: bool = False) -> None:
    write(path, f"{digest(text.encode())}\n{text}", keep)


def load(path: Path) -> str | None:
    """What `store` put there; or None if it is absent or damaged, and has to be made again."""
    expected, _, content = read(path).partition(b"\n")
    return content.decode() if digest(content).encode() == expected else None
