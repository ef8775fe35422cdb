"""`bench host`: the time that Python spends on a call. Problems are small, so that the GPU's queue never fills."""

import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from coda_agent import nn
from coda_agent.agent.step import new_record, outside_author
from coda_agent.bench.check import Expected, Wrong
from coda_agent.bench.contenders import as_they_are
from coda_agent.bench.figures import Row, Tables, fill_caches
from coda_agent.compiler import Kernel
from coda_agent.compiler.runtime.timer import Clock, Run, race
from coda_agent.evaluator.machine import Machine
from coda_agent.runs.export import Solved, module_source
from coda_agent.tasks import Task, builtin_solution, draw, load_task, parse_task

WIDTH, TOKENS, NEW_TOKENS = 512, 256, (129, 160, 200, 255, 248)  # these are all in one size class
# The first calls after a pause are slower, so a round is long, and many calls go before the first.
ROUNDS, CALLS, WARM_UP = 25, 200, 3000

_AFTER_ATTENTION = """
name: after_attention
inputs:
  attended: bf16[1, T, D]
  stream: bf16[1, T, D]
  out: &matrix {type: "bf16[D, D]", values: weight}
  gain: bf16[D]
  gate: *matrix
  up: *matrix
  down: *matrix
reference: |
  def reference(attended, stream, out, gain, gate, up, down):
      hidden = stream + attended @ out.T
      normed = F.rms_norm(hidden, gain.shape, gain, 1e-6)
      return hidden + (F.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
shapes:
  - {T: 256, D: 512}
"""
Subject = tuple[Task, Callable[..., Any]]  # what is called, and the task that gives its arguments and right results


class HostClock(Clock):
    def seconds(self, run: Run, repeats: int) -> float:
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return time.perf_counter() - start


def _loaded(name: str) -> Subject:
    return load_task(name), Kernel(builtin_solution(name))


def _exported(*names: str) -> Subject:
    tasks = [load_task(name) for name in names]
    forward, *backward = [
        Solved(t.name, new_record(t, outside_author("bench")), t, builtin_solution(t.name)) for t in tasks
    ]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "module.py")).write_text(module_source(forward, next(iter(backward), None)))
        return tasks[0], runpy.run_path(str(path))[names[0]]


def _after_attention() -> Subject:
    task = parse_task(_AFTER_ATTENTION, "after_attention")
    return task, lambda attended, stream, *weights: nn.after_attention(attended, stream, nn.AfterAttention(*weights))


# Each row's number of blocks, and how to build it.
CASES: dict[str, tuple[int, Callable[[], Subject]]] = {
    "gemm_swiglu": (1, partial(_loaded, "gemm_swiglu")),
    "gemm_residual_rmsnorm": (1, partial(_loaded, "gemm_residual_rmsnorm")),
    "gemm_int4": (1, partial(_loaded, "gemm_int4")),
    "gemm_cross_entropy": (1, partial(_loaded, "gemm_cross_entropy")),
    "moe_int4": (3, partial(_loaded, "moe_int4")),
    "gemm_residual_rmsnorm, exported": (1, partial(_exported, "gemm_residual_rmsnorm")),
    "mlp_bias_gelu, exported, with autograd": (2, partial(_exported, "mlp_bias_gelu", "mlp_bias_gelu_backward")),
    "nn.after_attention, with autograd": (3, _after_attention),
}


def measure(machine: Machine) -> Tables:
    fill_caches([partial(_compile, name, machine.device) for name in CASES])
    clock, (x, w) = HostClock(machine.device), torch.randn(2, WIDTH, WIDTH, device=machine.device).bfloat16()
    with machine.lock.exclusive():
        rows = [_row(name, clock) for name in CASES]
        yardstick: Row = {"call": "torch.mm", "us": _steady(partial(torch.mm, x, w), clock)}
    return {f"Host time for each block, at {TOKENS} tokens": [*rows, dict.fromkeys(rows[0]) | yardstick]}


def _arguments(name: str, task: Task, tokens: int, device: torch.device) -> Sequence[Any]:
    sizes = dict.fromkeys(task.shapes[0], WIDTH) | {"M": tokens, "T": tokens, "E": 8, "k": 2}
    drawn: Sequence[Any] = draw(task, {size: sizes[size] for size in task.shapes[0]}, device=device)
    return [x.requires_grad_() for x in drawn] if name.endswith("autograd") else drawn


def _compile(name: str, device: torch.device) -> None:
    task, call = CASES[name][1]()
    call(*_arguments(name, task, TOKENS, device))


def _row(name: str, clock: HostClock) -> Row:
    blocks, (task, call) = CASES[name][0], CASES[name][1]()
    arguments = _arguments(name, task, TOKENS, clock.device)
    try:
        Expected(task, arguments).require(as_they_are(call(*arguments)))
    except Wrong as error:
        raise Wrong(f"{name} is wrong: {error}") from None
    firsts = [partial(call, *_arguments(name, task, tokens, clock.device)) for tokens in NEW_TOKENS]
    return {
        "call": name,
        "blocks": blocks,
        "us": _steady(partial(call, *arguments), clock) / blocks,
        "ms at a new token count": 1e3 * statistics.median(clock.seconds(first, 1) for first in firsts) / blocks,
    }


def _steady(run: Run, clock: HostClock) -> float:
    clock.seconds(run, WARM_UP)
    (timing,) = race({"": run}, clock, burst=1, rounds=ROUNDS, calls=CALLS, most_replays=1, ungraphed=[""]).values()
    return timing.us
