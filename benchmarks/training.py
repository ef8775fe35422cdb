"""Training on coda_agent.nn, side by side with torch.compile and Liger.

    python benchmarks/training.py measure results.json [PART ...]
    python benchmarks/training.py report results.json docs/training.md

`measure` needs the `hf` extra and liger-kernel. With no GPU it runs at toy sizes. Each part has a process: they all
compile at once, and then take turns on the GPU. `report` rewrites the page's tables, and the plot beside it.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from training_report import report

Call = tuple[Any, ...]  # "module.function", then its arguments
Steps = dict[str, Call]  # by the name of the result


@dataclass(frozen=True)
class Part:
    programs: Call  # lists the kernels that it will need, which a pool of processes then compiles
    early: Steps  # while other parts compile
    alone: Steps = field(default_factory=dict)  # with the GPU to itself
    helpers: tuple[Call, ...] = ()  # in processes of their own, to fill the caches that `early` reads

    @property
    def waits_for_kernels(self) -> bool:
        """A part that times nothing does all its work early."""
        return not self.alone


def block(width: int) -> Part:
    return Part(
        ("block.programs", width),
        {f"prepare-{width}": ("block.prepare", width, "compile", "compile-concatenated")},
        {f"block-{width}": ("block.measure", width), f"errors-{width}": ("block.measure_errors", width)},
        (("block.prepare", width, "compile-concatenated"),),
    )


PARTS = {
    "block-2048": block(2048),
    "block-4096": block(4096),
    "step": Part(
        ("model.step_programs",),
        {"prepare-step": ("model.prepare_step",)},
        {"step": ("model.measure_step",), "loss": ("model.measure_loss",)},
        (("model.prepare_head",), ("model.prepare_liger",)),
    ),
    "small": Part(
        ("model.small_programs",),
        {"machine": ("common.machine",), "errors-small": ("model.model_errors",), "curve": ("model.measure_curve",)},
    ),
}


def call(name: str, *arguments: Any) -> Any:
    module, function = name.split(".")
    return getattr(import_module(f"training_{module}"), function)(*arguments)


def processes(count: int = 1) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


class Results:
    """Saved after every step. A step that fails is recorded, since the others are still worth having."""

    def __init__(self, path: Path) -> None:
        self.path, self.start, self.failed = path, time.monotonic(), False
        self.found: dict[str, Any] = {}

    def record(self, name: str, step: Callable[[], Any]) -> None:
        try:
            found = step()
        except Exception:
            found, self.failed = {"failed": traceback.format_exc()}, True
        if found is not None:
            self.found[name] = found
        print(f"{time.monotonic() - self.start:.0f} s, {name}: {json.dumps(_summary(found))}", flush=True)

    def save(self) -> None:
        self.path.write_text(json.dumps({**self.found, "seconds": time.monotonic() - self.start}, indent=1))


def measure(path: Path, parts: list[Part]) -> int:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the cores are all in use
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))  # or Inductor would move it
    results, compiler_count = Results(path), max(1, len(os.sched_getaffinity(0)) // 2)
    compilers, workers = processes(compiler_count), [processes() for _ in parts]

    def run(worker: ProcessPoolExecutor, steps: Steps) -> None:
        def take(step: Call) -> Any:
            found = worker.submit(call, *step).result()
            worker.submit(call, "common.release").result()
            return found

        for name, step in steps.items():
            results.record(name, partial(take, step))

    def prepare(part: Part, worker: ProcessPoolExecutor) -> None:
        programs = worker.submit(call, *part.programs).result()
        tuned = not part.waits_for_kernels
        compiling: list[Future[None]] = [compilers.submit(call, "common.build", *each, tuned) for each in programs]
        if part.waits_for_kernels:
            wait(compiling)
        run(worker, part.early)
        for future in compiling:
            future.result()

    def assist(helper: Call) -> None:
        with processes() as worker:
            worker.submit(call, *helper).result()

    for _ in range(compiler_count):  # they import while the parts list their kernels
        compilers.submit(call, "common.release")
    jobs = {part.programs: partial(prepare, part, worker) for part, worker in zip(parts, workers, strict=True)}
    jobs |= {helper: partial(assist, helper) for part in parts for helper in part.helpers}
    with ThreadPoolExecutor(len(jobs)) as threads:
        for name, job in jobs.items():
            threads.submit(results.record, " ".join(map(str, name)), job)
    compilers.shutdown(wait=False)
    results.save()
    for part, worker in zip(parts, workers, strict=True):
        for name, step in part.alone.items():
            run(worker, {name: step})
            results.save()
        worker.shutdown(wait=False)
    return int(results.failed)


def _summary(result: object) -> object:
    if not isinstance(result, dict):
        return float(f"{result:.4g}") if isinstance(result, float) else result
    bulky = ("bursts", "tensors", "fused", "unfused")
    return {key: _summary(value) for key, value in result.items() if key not in bulky}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    measuring, reporting = commands.add_parser("measure"), commands.add_parser("report")
    measuring.add_argument("results", type=Path)
    measuring.add_argument("parts", nargs="*", help=f"by default all of: {' '.join(PARTS)}")
    reporting.add_argument("results", type=Path, nargs="+", help="a later file's parts replace an earlier one's")
    reporting.add_argument("page", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "report":
        found = [item for path in arguments.results for item in json.loads(path.read_text()).items()]
        report(dict(found), arguments.page)
        return 0
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    return measure(arguments.results, [PARTS[name] for name in dict.fromkeys(arguments.parts or PARTS)])


if __name__ == "__main__":
    sys.exit(main())
