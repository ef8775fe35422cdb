"""Tunes and times the corpus, as the evaluator does but in shorter races."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from coda_agent.bench import figures
from coda_agent.bench.estimate.corpus import corpus, verified
from coda_agent.bench.estimate.records import Launched, Problem, Subject, Timed, Timings, save
from coda_agent.compiler import Executable, lower, precompile
from coda_agent.compiler.runtime.cold import cold_sets
from coda_agent.compiler.runtime.timer import race
from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.evaluator.machine import Machine, find_machine
from coda_agent.evaluator.profile import time_launches
from coda_agent.tasks import draw, meta_arguments

BURST, LAUNCH_BURST, ROUNDS = 0.016, 0.003, 4
MOST_WORKERS = 16  # each has its own context on the GPU


def time_corpus(seed: int, machine: Machine, out: Path, report: Callable[[str], None]) -> Timings:
    """In a process for each core. They take turns at the GPU, and the timings are saved as they come."""
    subjects, problems = corpus(seed)
    timings = Timings(gpu=machine.name, versions=figures.versions(), subjects=subjects)
    figures.share_compilers()
    with ProcessPoolExecutor(min(figures.cores(), MOST_WORKERS), multiprocessing.get_context("spawn")) as pool:
        found = pool.map(_time_here, [subjects[problem.subject] for problem in problems], problems)
        for number, (problem, timed) in enumerate(zip(problems, found, strict=True), 1):
            timings.timed += timed
            save(timings, out / "timings.json.gz")
            report(f"{number} of {len(problems)}: {problem.subject} at {describe_sizes(problem.sizes)}")
    return timings


def _time_here(subject: Subject, problem: Problem) -> list[Timed]:
    return time_problem(subject, problem, find_machine())


def time_problem(subject: Subject, problem: Problem, machine: Machine) -> list[Timed]:
    """Compiling leaves the GPU to other processes."""
    assert machine.clock
    task, target, sizes = subject.task(problem.sizes), machine.target, problem.sizes
    programs, blanks = dict(zip(subject.programs, verified(subject, sizes), strict=True)), meta_arguments(task, sizes)
    for program in programs.values():
        precompile(program, blanks, target)
    with machine.lock.exclusive():
        arguments = draw(task, sizes, device=machine.device)
        tuned = {name: lower(program, arguments, target, tune=True) for name, program in programs.items()}
        sets = cold_sets(arguments, min(sum(launch.bytes for launch in each.launches) for each in tuned.values()))
        runs = {name: [partial(each.run, some, check=False) for some in sets] for name, each in tuned.items()}
        wholes = race(runs, machine.clock, BURST, ROUNDS)
        parts = {
            name: time_launches(each, sets, wholes[name].us, machine.clock, LAUNCH_BURST)
            for name, each in tuned.items()
        }
        del arguments, sets, runs  # so that the next holder of the lock has their memory
    untuned = {name: lower(program, blanks, target) for name, program in programs.items()}
    return [
        Timed(
            **dict(problem),
            program=name,
            us=round(wholes[name].us, 2),
            launches=_launched(each, parts[name]),
            untuned=None if untuned[name].plans == each.plans else _launched(untuned[name]),
        )
        for name, each in tuned.items()
    ]


def _launched(executable: Executable, times: list[float] | None = None) -> list[Launched]:
    found = []
    for index, (launch, used) in enumerate(zip(executable.launches, executable.resources(), strict=True)):
        us = round(times[index], 2) if times else None
        found.append(Launched(kind=launch.kind, block=launch.block, plan=launch.plan, resources=used, us=us))
    return found
