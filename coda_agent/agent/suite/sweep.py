"""Running a suite's jobs side by side, each through the ordinary loop."""

import math
import threading
from collections.abc import Sequence
from functools import partial, reduce
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

from coda_agent.agent.author import Progress
from coda_agent.agent.budget import Amount, Purse, require_price
from coda_agent.agent.loop import solve
from coda_agent.agent.stopping import Stop
from coda_agent.agent.suite.jobs import Job
from coda_agent.agent.suite.places import Evaluate
from coda_agent.errors import InputError, MachineError
from coda_agent.evaluator import Verdict
from coda_agent.runs.record import Ending
from coda_agent.runs.storage import RECORD_FILE

# After one of these, every other request to the same author would fail too.
_AUTHOR_IS_OUT = ("quota", "rejected")


def sweep(
    jobs: Sequence[Job],
    evaluate: Evaluate,
    *,
    at_once: int = 8,
    max_cost: float | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    progress: Progress = lambda line: None,
) -> int:
    """Do what is missing of the jobs, in order. Returns how many were done before. Limits count earlier calls too."""
    for job in jobs:
        job.read()
    shared = _Sweep(evaluate, _purse(jobs, max_cost, max_tokens, max_turns), progress)
    missing = [job for job in jobs if not job.done]
    before = len(jobs) - len(missing)
    progress(f"{len(jobs)} runs: {before} done before, {len(missing)} to do")
    try:
        with ThreadPool(min(at_once, len(missing) or 1)) as pool:  # unlike an executor, it does not hold up Ctrl-C
            for number, job in enumerate(pool.imap_unordered(shared.attempt, missing), before + 1):
                if not shared.failures:  # after one, this only waits for the replies under way, which are paid for
                    progress(f"[{number}/{len(jobs)}] {job}: {job.standing}")
    finally:
        shared.halted.set()
    if shared.failures:
        raise shared.failures[0]
    return before


def _purse(jobs: Sequence[Job], max_cost: float | None, *others: int | None) -> Purse | None:
    if max_cost is not None:
        if not 0 <= max_cost < math.inf:
            raise InputError(f"--max-cost {max_cost} is not a number of dollars")
        for job in jobs:
            require_price(job.author, job.settings)
    limits = Amount(*(math.inf if limit is None else limit for limit in (max_cost, *others)))
    used = (Amount.used_by(job.record) for job in jobs if job.record)
    return Purse(*reduce(Amount.less, used, limits)) if min(limits) < math.inf else None


class _Sweep:
    def __init__(self, evaluate: Evaluate, purse: Purse | None, progress: Progress) -> None:
        self._evaluate, self._purse, self._progress = evaluate, purse, progress
        self.halted = threading.Event()
        self.failures: list[BaseException] = []
        self._authors_out: dict[str, Ending] = {}
        self._devices: set[str] = set()

    def attempt(self, job: Job) -> Job:
        job.ending = self._authors_out.get(job.author.credit.label)
        if not job.ending and not self.halted.is_set():
            try:
                self._solve(job)
            except BaseException as error:
                self.failures.append(error)
                self.halted.set()
        return job

    def _solve(self, job: Job) -> None:
        judge = SimpleNamespace(submit=partial(self._judge, job, False), confirm=partial(self._judge, job, True))
        with job.open() as run:
            job.record = solve(run, job.author, judge, purse=self._purse, progress=partial(self._report, job))
            job.ending = job.record.ending
            if job.ending and job.ending.reason in _AUTHOR_IS_OUT:
                self._authors_out[job.author.credit.label] = job.ending
            if not job.record.turns and not job.done:  # nothing was tried, so it must not be scored a failure
                (job.folder / RECORD_FILE).unlink()
                job.record = None

    def _report(self, job: Job, line: str) -> None:
        """The loop reports before each request, so this is also where a halted suite stops spending."""
        self._check()
        self._progress(f"{job}: {line}")

    def _judge(self, job: Job, confirm: bool, source: str) -> Verdict:
        self._check()
        try:
            verdict = self._evaluate(job.task, source, confirm)
        except InputError as error:
            raise Stop("error", str(error)) from error  # the task's own code failed: that stops no other task
        finally:
            self._check()  # an evaluator that was closed under a program says nothing true of it
        if verdict.correct:
            self._devices.add(verdict.device)
        if len(self._devices) > 1:
            devices = " and on ".join(sorted(self._devices))
            raise MachineError(f"times taken on {devices} cannot be compared: give a suite one model of GPU")
        return verdict

    def _check(self) -> None:
        if self.halted.is_set():
            raise Stop("interrupted", "the suite was stopped")
