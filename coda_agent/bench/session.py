"""A whole bench: plans the jobs, runs them, and saves each result as it arrives."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from coda_agent.bench import files, table
from coda_agent.bench.cases import DISTRIBUTIONS, Case, contenders_of, in_running_order
from coda_agent.bench.figures import cores, share_compilers, versions
from coda_agent.bench.pool import Blame, Job, run_jobs
from coda_agent.bench.record import Record, Result, Row
from coda_agent.errors import MachineError

_BYTES_FOR_A_WORKER = 5 * 10**9
# The shares of a time limit by which the first and the last case must start, to include max-autotune.
_ON_TIME = (0.15, 0.75)


def run(
    cases: Sequence[Case],
    contenders: Sequence[str],
    out: Path,
    *,
    burst_ms: float,
    rounds: int,
    seconds: float | None,
    workers: int | None,
    report: Callable[[str], None],
) -> Record:
    start, limit = time.monotonic(), seconds or math.inf
    installed = versions(*DISTRIBUTIONS.values())
    jobs = [_job(case, contenders, installed) for case in in_running_order(cases)]
    gpu, most_workers = hardware()
    rows = [Row(case=case) for case in cases]
    record = Record(gpu=gpu, versions=installed, burst_ms=burst_ms, rounds=rounds, rows=rows)
    files.save(record, out)
    timely = paced(jobs, lambda: (time.monotonic() - start) / limit)
    measure = functools.partial(_measure, burst_ms / 1000, rounds)
    arriving = run_jobs(timely, measure, workers or most_workers, out / "workers.log", start + limit)
    for count, (case, results) in enumerate(arriving, 1):
        row = record.rows[cases.index(case)] = Row(case=case, results=results)
        record.seconds = round(time.monotonic() - start, 1)
        files.save(record, out)
        report(f"[{count}/{len(cases)}, {record.seconds:.0f} s] {table.progress(row)}")
    return record


def paced(jobs: Sequence[Job[Case]], spent: Callable[[], float]) -> Iterator[Job[Case]]:
    """While a run is behind its time limit, cases go without max-autotune, which costs as much as all the others."""
    first, last = _ON_TIME
    skipped = {"max-autotune": Result(status="skipped", note="the run was behind its time limit")}
    for index, job in enumerate(jobs):
        late = spent() > first + (last - first) * index / len(jobs)
        yield replace(job, settled=job.settled | skipped) if late and "max-autotune" in job.contenders else job


def _job(case: Case, chosen: Sequence[str], installed: dict[str, str]) -> Job[Case]:
    contenders = contenders_of(case, chosen)
    absent = {name: package for name, package in DISTRIBUTIONS.items() if package not in installed}
    missing = {name: Result(status="missing", note=f"{absent[name]} is not installed") for name in absent}
    return Job(case, contenders, {name: missing[name] for name in contenders if name in missing})


def hardware() -> tuple[str, int]:
    """The GPU's name, and how many workers its memory and this machine's cores can take."""
    import torch

    if not torch.cuda.is_available():
        raise MachineError("bench needs a CUDA GPU, and PyTorch sees none; --from FILE shows earlier results")
    chip = torch.cuda.get_device_properties(0)
    return chip.name, max(1, min(cores(), chip.total_memory // _BYTES_FOR_A_WORKER))


def _measure(burst: float, rounds: int, job: Job[Case], blame: Blame) -> dict[str, Result]:
    """Runs in a worker."""
    share_compilers()  # before Inductor is imported
    from coda_agent.bench.measure import measure
    from coda_agent.evaluator.machine import find_machine

    return measure(job, blame, find_machine("cuda"), burst, rounds)
