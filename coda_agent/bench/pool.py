"""Runs cases in worker processes, and outlives any contender that takes its process down."""

import math
import multiprocessing
import os
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Generic, TypeVar

from coda_agent.bench.record import Result
from coda_agent.errors import one_line

_SECONDS_TO_LEAVE = 3

Case = TypeVar("Case")


@dataclass(frozen=True)
class Job(Generic[Case]):
    case: Case
    contenders: tuple[str, ...]
    settled: dict[str, Result] = field(default_factory=dict)  # those of them that are not to be run


Blame = Callable[[str | None], None]  # says which contender is about to run, in case the process does not survive it
Measure = Callable[[Job[Case], Blame], dict[str, Result]]


def run_jobs(
    jobs: Iterable[Job[Case]],
    measure: Measure[Case],
    workers: int,
    log: Path,
    deadline: float = math.inf,
    cutoff: float = math.inf,
) -> Iterator[tuple[Case, dict[str, Result]]]:
    """Results as they arrive, until `time.monotonic()` passes the deadline. A job is drawn only when it can start.

    From the `cutoff` on, a job that is still at one of its contenders is dropped, so that none waits for it.
    Whatever the workers print goes to `log`.
    """
    log.write_text("")
    waiting, retries = iter(jobs), deque[Job[Case]]()
    idle: list[_Worker] = []
    busy: dict[Connection, _Worker] = {}
    try:
        while (left := deadline - time.monotonic()) > 0:
            if (spare := cutoff - time.monotonic()) <= 0:
                waiting, retries = iter(()), deque()
                for late in [worker for worker in busy.values() if worker.blamed]:
                    late.process.kill()
                    busy.pop(late.pipe).stop()
            while len(busy) < workers and (job := retries.popleft() if retries else next(waiting, None)):
                worker = idle.pop() if idle else _Worker(measure, log)
                busy[worker.pipe] = worker
                worker.begin(job)
            if not busy:
                return
            for pipe in wait(list(busy), min(left, spare if spare > 0 else left, 60)):
                assert isinstance(pipe, Connection)
                worker, job = busy[pipe], busy[pipe].job
                kind, value = worker.receive()
                if kind == "blame":
                    worker.blamed = value
                    continue
                del busy[pipe]
                if kind == "done":
                    idle.append(worker)
                    yield job.case, value
                    continue
                worker.stop()
                failure = Result(status="failed", note=value)
                if worker.blamed:
                    retries.append(replace(job, settled=job.settled | {worker.blamed: failure}))
                else:
                    yield job.case, dict.fromkeys(job.contenders, failure) | job.settled
    finally:
        # All are told before any is awaited, since each takes a while to leave the GPU.
        for worker in busy.values():
            worker.process.kill()
        for worker in idle:
            worker.pipe.close()
        for worker in (*idle, *busy.values()):
            worker.stop()


class _Worker:
    def __init__(self, measure: Measure[Any], log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(measure, theirs, log), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, job: Job[Any]) -> None:
        self.job, self.blamed = job, None
        self.pipe.send(job)

    def receive(self) -> tuple[str, Any]:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self.process.join()
            return "died", f"its process ended with status {self.process.exitcode}"

    def stop(self) -> None:
        self.pipe.close()
        self.process.join(_SECONDS_TO_LEAVE)
        self.process.kill()
        self.process.join()


def _serve(measure: Measure[Any], pipe: Connection, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    with suppress(EOFError, BrokenPipeError):
        while True:
            job = pipe.recv()
            try:
                pipe.send(("done", measure(job, lambda name: pipe.send(("blame", name)))))
            except Exception as error:
                traceback.print_exc()
                pipe.send(("died", one_line(error)))
                return
