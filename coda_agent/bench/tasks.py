"""`bench tasks`: each task's program beside torch.compile, at a few numbers of tokens and at the task's own sizes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from coda_agent.agent.rewriter import candidates
from coda_agent.bench import session
from coda_agent.bench.figures import Row, Tables, share_compilers
from coda_agent.bench.pool import Blame, Job, run_jobs
from coda_agent.bench.record import Result
from coda_agent.compiler import Executable, lower, precompile
from coda_agent.compiler.runtime.cold import cold_sets
from coda_agent.compiler.runtime.timer import Run, race, steadied
from coda_agent.evaluator import cases
from coda_agent.evaluator.checks import check_kernels
from coda_agent.evaluator.machine import Machine, find_machine
from coda_agent.evaluator.rivals import Function, compile_rival
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.primitives import Argument, Program, parse, verify
from coda_agent.primitives.ir import View
from coda_agent.primitives.mainloops import RoutedProduct
from coda_agent.quantized.tensor import dequantized
from coda_agent.runs.replay import task_to_replay
from coda_agent.runs.storage import read_record
from coda_agent.tasks import Sizes, Task, builtin_solution, draw, is_builtin, load_task, meta_arguments, parse_task
from coda_agent.tasks.shapes import tokens_of, with_tokens
from coda_agent.tasks.sizes import format_sizes
from coda_agent.tasks.traits import traits

# Seconds of a burst. From LONG_FLOPS on a GPU reaches its power limit, and gets bursts as long as the evaluator's.
SHORT_BURST, LONG_BURST, LAUNCH_BURST, LONG_FLOPS = 0.01, 0.05, 0.002, 2**36
REWRITER, COMPILE, PRODUCTS = "rewriter", "torch.compile", "cuBLAS products"


@dataclass(frozen=True)
class Case:
    number: int
    name: str
    text: str  # of the task
    sizes: Sizes
    tokens: int
    sources: Mapping[str, str]  # by contender. A worker asks the rewriter for its own

    def __str__(self) -> str:
        return f"{self.name} at {format_sizes(self.sizes)}"


class Raced(Result):
    launches: list[Row]


def select(subjects: Sequence[str], counts: Sequence[int], trust: bool) -> list[Job[Case]]:
    """`subjects` are built-in tasks' names, tasks' files and runs' folders."""
    jobs: list[Job[Case]] = []
    for subject in subjects:
        if Path(subject).is_dir():
            record = read_record(Path(subject))
            task, best = task_to_replay(record, subject, trust), record.best and record.best.program
            sources, shapes = {"run": best} if best else {}, [*task.shapes]
            contenders = (*sources, REWRITER)
        else:
            task = load_task(subject)
            sources = {"built-in": builtin_solution(task.name)} if is_builtin(task) else {}
            shapes, contenders = [*(with_tokens(task, n) for n in counts), *task.shapes], tuple(sources or [REWRITER])
        for sizes in {format_sizes(sizes): sizes for sizes in shapes}.values():
            jobs.append(Job(Case(len(jobs), task.name, task.text, sizes, tokens_of(task, sizes), sources), contenders))
    return jobs


def measure(jobs: Sequence[Job[Case]], out: Path, seconds: float, report: Callable[[str], None]) -> Tables:
    start, late = time.monotonic(), Result(status="failed", note="the time limit came first")
    found = {job.case.number: (job.case, dict.fromkeys(job.contenders, late)) for job in jobs}
    arriving = run_jobs(jobs, _in_worker, session.hardware()[1], out / "workers.log", start + seconds)
    for count, (case, results) in enumerate(arriving, 1):
        found[case.number] = case, results
        times = ", ".join(f"{name} {result.us or result.note}" for name, result in results.items())
        report(f"[{count}/{len(jobs)}, {time.monotonic() - start:.0f} s] {case}: {times}")
    return tabulate(list(found.values()))


def tabulate(found: Sequence[tuple[Case, Mapping[str, Result]]]) -> Tables:
    tables: Tables = {"Microseconds for each launch": [], "Microseconds": [], "Speed-ups": [], "Not timed": []}
    launches, times, summary, untimed = tables.values()
    speedups: dict[str, list[tuple[float, Case]]] = {}
    for case, results in found:
        rival, products = (results[name].us if name in results else None for name in (COMPILE, PRODUCTS))
        own = {}
        for name, result in results.items():
            row: Row = {"task": case.name, "tokens": case.tokens, "program": name}
            if not result.us:
                untimed.append(row | {"status": result.status, "why": result.note})
            elif isinstance(result, Raced) and rival:
                own[name] = rival / result.us
                beside = {COMPILE: rival, "speed-up": own[name], PRODUCTS: products}
                times.append(row | {"us": result.us, **beside, "over products": products and result.us / products})
                launches += [row | launch for launch in result.launches]
        for name, speedup in (own | ({"the faster": max(own.values())} if own else {})).items():
            speedups.setdefault(name, []).append((speedup, case))
    if len(speedups) == 2:  # one program, which is then the faster too
        del speedups["the faster"]
    for name, pairs in speedups.items():
        mean, (worst, at) = geometric_mean(each for each, _ in pairs), min(pairs, key=lambda pair: pair[0])
        summary.append({"program": name, "cases": len(pairs), "geometric mean": mean, "worst": worst, "at": str(at)})
    return {title: rows for title, rows in tables.items() if rows}


def _in_worker(job: Job[Case], blame: Blame) -> dict[str, Result]:
    share_compilers()
    return race_case(job, blame, find_machine("cuda"))


def race_case(job: Job[Case], blame: Blame, machine: Machine) -> dict[str, Result]:
    """It has the GPU alone, except while it compiles."""
    task, sizes, clock = parse_task(job.case.text, job.case.name), job.case.sizes, machine.clock
    results, programs, blank = dict(job.settled), {}, meta_arguments(task, sizes)
    assert clock
    for name in (name for name in job.contenders if name not in job.settled):
        blame(name)
        try:
            programs[name] = verify(parse(job.case.sources.get(name) or candidates(task)[0]), blank)
            precompile(programs[name], blank, machine.target)
        except CannotRewrite as error:
            results[name] = Result(status="unsupported", note=str(error))
    blame(None)
    if not programs:
        return results
    traits(task)  # the check needs them, and they take a while on the CPU
    with machine.lock.exclusive():
        arguments, executables = draw(task, sizes, device=machine.device), {}
        plain = dequantized(arguments)
        for name, program in programs.items():
            blame(name)
            executables[name] = lower(program, arguments, machine.target, tune=True)
            _check(executables[name], job.case.sources.get(name), task, sizes, machine)
        blame(None)
        rivals, ungraphed = _rivals(task, plain, machine)
        read = min(sum(launch.bytes for launch in each.launches) for each in executables.values())
        sets, theirs = cold_sets(arguments, read), cold_sets(plain, read)
        runs: dict[str, Sequence[Run]] = {name: [partial(f, *each) for each in theirs] for name, f in rivals.items()}
        runs |= {name: [partial(ours.run, each, check=False) for each in sets] for name, ours in executables.items()}
        if operands := list(_operands(next(iter(programs.values())), plain, machine.device)):
            runs[PRODUCTS] = [partial(_multiply, each) for each in cold_sets(operands)]
        flops = max(sum(launch.flops for launch in each.launches) for each in executables.values())
        timings = race(runs, clock, LONG_BURST if flops >= LONG_FLOPS else SHORT_BURST, ungraphed=ungraphed)
        timings = steadied(timings) if len(timings) > 2 else timings
        timings[COMPILE] = min((timings.pop(name) for name in rivals), key=lambda timing: timing.us)
        for name, timing in timings.items():
            results[name] = Result(status="timed", us=round(timing.us, 3), spread=timing.spread)
            if name in executables:
                launches = _launches(executables[name], sets, timing.us, machine)
                results[name] = Raced(**results[name].model_dump(), launches=launches)
    return results


def _check(executable: Executable, source: str | None, task: Task, sizes: Sizes, machine: Machine) -> None:
    """As the evaluator does. Where the reference in fp64 does not fit, the same plans get half as many tokens."""
    while True:
        try:
            check_kernels(executable, cases.Case(task, sizes, 0, device=machine.device))
            return
        except torch.OutOfMemoryError:
            if sizes == (fewer := with_tokens(task, tokens_of(task, sizes) // 2, sizes)):
                raise
        sizes, blank = fewer, meta_arguments(task, fewer)
        program = verify(parse(source or candidates(task)[0]), blank)
        executable = lower(program, blank, machine.target, plans=executable.plans)


def _rivals(task: Task, plain: Sequence[Argument], machine: Machine) -> tuple[dict[str, Function], list[str]]:
    """The reference and any baseline, compiled, and the ungraphed ones. Those race only if no other can."""
    rivals, clock = task.rivals(plain), machine.clock
    assert clock
    graphable = {name: f for name, f in rivals.items() if not clock.waits_for_device(partial(f, *plain))}
    with machine.lock.lent():
        compiled = {name: compile_rival(f, plain, machine.lock) for name, f in (graphable or rivals).items()}
    return compiled, [] if graphable else list(rivals)


def _operands(program: Program, plain: Sequence[Argument], device: torch.device) -> Iterator[torch.Tensor]:
    """The left and the right one of each product in turn. A program with experts has no plain products."""

    def value(view: View) -> torch.Tensor:
        buffer = view.buffer
        if buffer.argument is None:
            return view.of(torch.randn(buffer.shape, dtype=buffer.dtype, device=device)).squeeze(0)
        return view.of(torch.as_tensor(plain[buffer.argument])).squeeze(0)

    if not any(isinstance(block.mainloop, RoutedProduct) for block in program.blocks):
        yield from (value(view) for block in program.blocks for term in block.terms for view in (term.left, term.right))


def _multiply(operands: Sequence[Argument]) -> list[torch.Tensor]:
    return [torch.as_tensor(left) @ right for left, right in zip(operands[::2], operands[1::2], strict=True)]


def _launches(executable: Executable, sets: Sequence[Sequence[Argument]], us: float, machine: Machine) -> list[Row]:
    assert machine.clock
    times = [us]
    if len(executable.launches) > 1:
        alone = {str(index): runs for index, runs in enumerate(executable.turns(sets))}
        times = [timing.us for timing in race(alone, machine.clock, LAUNCH_BURST, calls=1 + 3 // len(sets)).values()]
    return [
        {"launch": launch.name, "us": round(time, 3), "back end": launch.backend, "plan": str(launch.plan or "")}
        for launch, time in zip(executable.launches, times, strict=False)
    ]
