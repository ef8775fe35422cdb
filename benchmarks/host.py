"""Host time of calls from plain Python, and of the first call at a new token count: python benchmarks/host.py.

Problems are small and bursts short, so that the GPU's queue never fills. Each figure is a median, in microseconds for
each block. A new token count is in the class of one already seen, and the last column counts what it compiled.
"""

import itertools
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

from coda_agent import nn
from coda_agent.agent import new_record
from coda_agent.agent.step import outside_author
from coda_agent.compiler import Kernel
from coda_agent.nn import ops
from coda_agent.runs.export import Solved, module_source
from coda_agent.tasks import builtin_solution, draw, load_task

DEVICE = "cuda"
TARGET_US = 40
TOKENS, NEW_TOKENS = 256, (129, 160, 200, 255, 248)
BURSTS, CALLS = 15, 20
WIDTH = 512
SIZES = {"N": WIDTH, "K": WIDTH, "D": WIDTH, "H": WIDTH, "V": WIDTH, "E": 8, "k": 2}


@dataclass(frozen=True)
class Case:
    name: str
    blocks: int
    call: Callable[..., Any]
    arguments: Callable[[int], Sequence[Any]]  # for a number of tokens
    new_indices: bool = False  # every call gets labels or experts that it has not seen


def drawn(name: str, requires_grad: bool = False) -> Callable[[int], Sequence[Any]]:
    task = load_task(name)

    def arguments(tokens: int) -> Sequence[Any]:
        found = draw(task, {size: SIZES.get(size, tokens) for size in task.shapes[0]}, device=DEVICE)
        return [x.requires_grad_() for x in found] if requires_grad else found  # type: ignore[union-attr]

    return arguments


def exported(name: str, *others: str) -> Callable[..., Any]:
    tasks = [load_task(each) for each in (name, *others)]
    runs = [Solved(t.name, new_record(t, outside_author("benchmark")), t, builtin_solution(t.name)) for t in tasks]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "module.py"
        path.write_text(module_source(*runs))
        return runpy.run_path(str(path))[name]


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def cases() -> Iterator[Case]:
    for name, blocks in {"gemm_swiglu": 1, "gemm_residual_rmsnorm": 1, "gemm_int4": 1}.items():
        yield Case(f"Kernel: {name}", blocks, Kernel(builtin_solution(name)), drawn(name))
    for name, blocks in {"gemm_cross_entropy": 1, "moe_int4": 3}.items():
        kernel = Kernel(builtin_solution(name))
        yield Case(f"Kernel: {name}", blocks, kernel, drawn(name))
        yield Case("    with new indices each call", blocks, kernel, drawn(name), new_indices=True)
    name = "gemm_residual_rmsnorm"
    yield Case(f"exported: {name}", 1, exported(name), drawn(name))
    name = "mlp_bias_gelu"
    yield Case(f"exported: {name}, with autograd", 2, exported(name, f"{name}_backward"), drawn(name, True))
    matrix, gain = randn(WIDTH, WIDTH), randn(WIDTH)
    yield Case(
        "nn: the op residual_begin_norm",
        1,
        ops.residual_begin_norm,
        lambda tokens: (randn(1, tokens, WIDTH), matrix, None, randn(1, tokens, WIDTH), gain, 1e-6),
    )
    weights = nn.AfterAttention(*map(torch.nn.Parameter, (matrix, gain, matrix, matrix, matrix)))
    yield Case(
        "nn: after_attention, with autograd",
        3,
        nn.after_attention,
        lambda tokens: (randn(1, tokens, WIDTH), randn(1, tokens, WIDTH), weights),
    )


def microseconds(call: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for arguments in calls:
        call(*arguments)
    return (time.perf_counter() - start) / len(calls) * 1e6


def burst(case: Case, arguments: Sequence[Any]) -> list[Sequence[Any]]:
    def renewed(x: Any) -> Any:
        return x.clone() if case.new_indices and torch.is_tensor(x) and not x.is_floating_point() else x

    return [[renewed(x) for x in arguments] for _ in range(CALLS)]


def report(case: Case) -> None:
    arguments = case.arguments(TOKENS)
    case.call(*arguments)
    steady = statistics.median(microseconds(case.call, burst(case, arguments)) for _ in range(BURSTS)) / case.blocks
    line = f"{case.name:44} {case.blocks:6} {steady:7.1f} {'ok' if steady <= TARGET_US else 'OVER':4}"
    if not case.new_indices:
        with mock.patch.object(triton, "compile", wraps=triton.compile) as compiling:
            first = statistics.median(microseconds(case.call, [case.arguments(tokens)]) for tokens in NEW_TOKENS)
        line += f" {first / case.blocks:15,.0f} {compiling.call_count:8}"
    print(line, flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'':44} blocks  a call      new token count compiled")
    product = Case("torch.mm", 1, torch.mm, lambda tokens: (randn(tokens, WIDTH), randn(WIDTH, WIDTH)))
    for case in itertools.chain([product], cases()):
        report(case)
