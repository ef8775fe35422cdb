"""Choices that are made by timing. Each is made once: the first process to store one decides it for all.

Two plans add in different orders, so only processes that make the same choices agree bit for bit. They do if they share
a folder of choices. No process ever waits for another's, so ranks cannot deadlock.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from coda_agent.compiler.runtime.executable import capturing
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.toolchain import cache
from coda_agent.errors import InputError, MachineError

FOLDER, TUNING = "CODA_AGENT_CHOICES", "CODA_AGENT_TUNING"
# Set while a compiled graph runs, and meets sizes that it was not compiled at.
in_step = ContextVar("in_step", default=False)


def tuning_is_on() -> bool:
    if (stated := os.environ.get(TUNING) or "on") not in ("on", "off"):
        raise InputError(f"{TUNING} must be on or off, not {stated!r}")
    return stated == "on"


def are_frozen() -> bool:
    return bool(os.environ.get(FOLDER)) or not tuning_is_on()


def may_time(device: torch.device) -> bool:
    return tuning_is_on() and not capturing(device) and not (in_step.get() and _may_be_warming_up(device))


def _may_be_warming_up(device: torch.device) -> bool:
    """A CUDA graph's trial run is on a stream of its own, and what is allocated then may stay in the graph's pool."""
    return device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)


def recall(key: object) -> str | None:
    """With tuning off, the cache is not read, since each machine's holds whatever it happened to time."""
    return cache.load(_path(key)) if os.environ.get(FOLDER) or tuning_is_on() else None


def settle(key: object, choice: str) -> str:
    """Stores a choice, unless another process has done so first. Gives the one that stands."""
    try:
        cache.store(path := _path(key), choice, keep=True)
    except MachineError as error:
        if folder := os.environ.get(FOLDER):
            advice = f"set {TUNING}=off to use the choices in it and add none"
            raise MachineError(f"cannot write to {folder}, which {FOLDER} names; {advice}") from error
        raise
    if cache.load(path) is None:  # the file that was there is damaged
        cache.store(path, choice)
    return cache.load(path) or choice


def untimed(key: object, default: str) -> str:
    """The choice to use without timing. In a frozen folder a default is a choice too, lest a later run time another."""
    return recall(key) or (settle(key, default) if os.environ.get(FOLDER) and tuning_is_on() else default)


@contextmanager
def alone(device: torch.device) -> Iterator[None]:
    """Has the GPU to itself. Queued work ends first: a collective may wait for a rank that wants another GPU's lock."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    with DeviceLock.of(device).exclusive():
        yield


def _path(key: object) -> Path:
    path = cache.entry("tuning", key, ".txt")
    return Path(folder, path.name).expanduser() if (folder := os.environ.get(FOLDER)) else path
