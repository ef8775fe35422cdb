"""Worker processes, in which kernels compile side by side. Much of that is Python, so threads would take turns.

One new process imports Triton, and forks the workers. It imports no PyTorch, and so is ready several times sooner than
Inductor's workers are. A worker only fills the disk cache. If one fails, whoever needs the result makes it, and reports
the error.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from coda_agent.compiler.toolchain import cache, hooks

PATIENCE = 120  # seconds in which no job ends, or none arrives. The workers are then given up, or they leave
MOST_WORKERS = 32


class _Server:
    """The process that holds the workers. It ends when our end of the connection is closed."""

    def __init__(self, first: Callable[[], object]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.numbers: dict[Hashable, int] = {}  # of every job that it has been given
        self.pending: set[int] = set()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection.send((count(), first, _settings()))


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.first: Callable[[], object] | None = None
        self.server: _Server | None = None


_state = _State()
os.register_at_fork(after_in_child=lambda: _State.__init__(_state))


def count() -> int:
    """One core is left for this process, which goes on planning. If that comes to one worker, there are none."""
    return int(os.environ.get("TORCHINDUCTOR_COMPILE_THREADS") or min(MOST_WORKERS, len(os.sched_getaffinity(0)) - 1))


def start(first: Callable[[], object]) -> None:
    """Only a caller that has much to compile asks for them. `first` is called once, before they are forked."""
    if count() > 1:
        with _state.lock, suppress(OSError):
            _state.first = first
            _server(first)


def are_started() -> bool:
    return _state.first is not None


def begin(work: Callable[..., object], *arguments: Hashable) -> None:
    """Once for each call, and only if the workers were started."""
    if _state.first:
        with _state.lock, suppress(OSError):
            if (key := (work, arguments, cache.cache_dir())) not in (server := _server(_state.first)).numbers:
                server.connection.send((number := len(server.numbers), _settings(), work, arguments))
                server.numbers[key] = number
                server.pending.add(number)


def finish(work: Callable[..., object], calls: Iterable[tuple[Hashable, ...]]) -> None:
    """Waits for those of the calls that were begun."""
    with _state.lock:
        if not ((server := _state.server) and server.pending):
            return
        wanted = {server.numbers.get((work, arguments, cache.cache_dir())) for arguments in calls}
        with suppress(OSError, EOFError):
            while server.connection.poll(PATIENCE if wanted & server.pending else 0):
                server.pending.discard(server.connection.recv())
        if wanted & server.pending:  # they have failed, and this process goes on alone
            server.connection.close()
            _state.first = _state.server = None


def _server(first: Callable[[], object]) -> _Server:
    if not _state.server or _state.server.process.poll() is not None:
        _state.server = _Server(first)
    return _state.server


def _settings() -> tuple[Any, ...]:
    """All that decides where a kernel is kept, and how it is compiled."""
    return os.environ | {"CODA_AGENT_CACHE": str(cache.cache_dir())}, hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS


def _call(settings: tuple[Any, ...], work: Callable[..., object], arguments: tuple[Hashable, ...]) -> None:
    environment, hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS = settings
    os.environ.clear()
    os.environ.update(environment)
    work(*arguments)


def _end_with_the_server() -> None:
    """A worker that outlived it would wait for ever, and hold its connection open."""

    def watch() -> None:
        if server := multiprocessing.parent_process():
            server.join()
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _serve(connection: Connection) -> None:
    workers, first, settings = connection.recv()
    _call(settings, first, ())
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _end_with_the_server)
    jobs, lock = dict[Future[None], int](), threading.Lock()

    def report(job: Future[None]) -> None:
        with lock:
            connection.send(jobs.pop(job))

    while (arrived := connection.poll(PATIENCE)) or jobs:
        if arrived:
            number, *call = connection.recv()
            jobs[job := pool.submit(_call, *call)] = number
            job.add_done_callback(report)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # itself, its workers and their assemblers
