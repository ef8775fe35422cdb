"""Inductor's worker processes, in which kernels compile side by side. Much of that is Python, so threads take turns.

A worker only fills the disk cache. If one fails, whoever needs the result makes it, and reports the error.
"""

import os
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from coda_agent.compiler.toolchain import cache, hooks

PATIENCE = 300  # seconds

_jobs: dict[Hashable, Future[None]] = {}
os.register_at_fork(after_in_child=_jobs.clear)


def start(first: Callable[[], object]) -> None:
    """They take seconds to start, so only a caller that has much to compile asks for them. Each then calls `first`."""
    from torch._inductor.async_compile import get_compile_threads

    for worker in range(get_compile_threads()):
        _submit((first, worker), first)


def are_started() -> bool:
    return bool(_jobs)


def begin(work: Callable[..., object], *arguments: Hashable) -> None:
    """Once for each call, and only if the workers were started."""
    if are_started():
        _submit(_key(work, arguments), work, *arguments)


def finish(work: Callable[..., object], calls: Iterable[tuple[Hashable, ...]]) -> None:
    """Waits for those of the calls that were begun."""
    wait([job for arguments in calls if (job := _jobs.get(_key(work, arguments))) and not job.done()], PATIENCE)


def _key(work: Callable[..., object], arguments: tuple[Hashable, ...]) -> Hashable:
    return work, arguments, cache.cache_dir()


def _submit(key: Hashable, work: Callable[..., object], *arguments: Hashable) -> None:
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    if key not in _jobs and get_compile_threads() > 1:
        chosen = str(cache.cache_dir()), hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS
        with suppress(RuntimeError, OSError):  # the pool is closed, or this process may have no children
            _jobs[key] = AsyncCompile.process_pool().submit(_in_a_worker, chosen, work, *arguments)


def _in_a_worker(chosen: tuple[Any, ...], work: Callable[..., object], *arguments: Hashable) -> None:
    """`chosen` has its parent's caches and assembler."""
    os.environ["CODA_AGENT_CACHE"], hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS = chosen
    work(*arguments)
