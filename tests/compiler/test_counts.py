"""Blocks whose live rows, or live K, are counted in memory."""

import math

import pytest
import torch

import coda_agent
from coda_agent.compiler import Target, lower
from coda_agent.compiler.emit.cublas import CUBLAS
from coda_agent.compiler.runtime import tuning
from coda_agent.errors import InputError, ProgramError
from coda_agent.primitives import parse, verify
from coda_agent.primitives.meaning import meaning
from tests.compiler.cases import run_guarded
from tests.compiler.plans import every_hopper_plan

ROWS = """
def kernel(a, w, count):
    with gemm(a, w.T, live_rows=count) as acc:
        y = store(acc)
        top = row_max(acc)
    with tiles(y, live_rows=count) as t:
        z = store(2 * t)
    return y, top, z
"""
WHOLE_ROWS = """
def kernel(a, w, count):
    with gemm(a, w.T, live_rows=count) as acc:
        y = store(acc - row_mean(acc))
    return y
"""
DEPTH = """
def kernel(a, w, count):
    with gemm(a, w.T, live_k=count) as acc:
        y = store(acc)
    return y
"""
PYTORCH = {
    ROWS: lambda y: (y, y.amax(1), 2 * y),
    WHOLE_ROWS: lambda y: (y - y.mean(1, keepdim=True),),
    DEPTH: lambda y: (y,),
}
H100 = Target.named("sm_90")
# The sizes at which the dense kernel has each kind of plan.
DENSE = {
    "pingpong": ((2200, 2312, 200), lambda plan: plan.consumers == "pingpong" and not plan.multicast),
    "multicast": ((4400, 2312, 200), lambda plan: plan.consumers == "cooperative" and plan.multicast),
    "pingpong multicast": ((4400, 2312, 200), lambda plan: plan.consumers == "pingpong" and plan.multicast),
    "split": ((264, 136, 4200), lambda plan: plan.split_k == 4),
}


def drawn(sizes, along_k=True, device="cpu", dtype=torch.bfloat16):
    """Small integers, whose sums are exact in any order."""
    (*outer, depth), generator = sizes, torch.Generator().manual_seed(0)
    operands = [torch.randint(-1, 2, (size, depth), generator=generator).to(device, dtype) for size in outer]
    return [
        *(x if along_k else x.T.contiguous().T for x in operands),
        torch.zeros((), dtype=torch.int64, device=device),
    ]


def assert_live_part_is_right(source, arguments, run):
    """At each count, with NaN wherever the operands are not live."""
    a, w, count = arguments
    size = a.shape[source is DEPTH]
    for number in (-3, 1, 128, size // 2 + 1, size - 1, 2**32):
        left, right, live = a.clone(), w.clone(), min(max(number, 0), size)
        if source is DEPTH:
            left[:, live:], right[:, live:], rows = math.nan, math.nan, len(a)
            product = a[:, :live].float() @ w[:, :live].float().T
        else:
            left[live:], rows = math.nan, live
            product = a[:live].float() @ w.float().T
        for found, wanted in zip(run([left, right, count + number]), PYTORCH[source](product), strict=True):
            torch.testing.assert_close(found[:rows].float(), wanted, rtol=2**-8, atol=1e-5)


def lowered(source, arguments, backend=None, plans=None, target=None):
    return lower(
        verify(parse(source), arguments), arguments, target or Target.of(arguments[0].device), backend, plans=plans
    )


@pytest.mark.parametrize("source", PYTORCH, ids=["rows", "whole rows", "k"])
def test_the_meaning_is_that_of_the_live_part(source):
    arguments = drawn((150, 8, 150))
    assert_live_part_is_right(source, arguments, lambda given: meaning(verify(parse(source), given), given))


def test_rows_that_are_not_live_mean_nothing():
    a, w, count = drawn((4, 8, 8))
    outputs = meaning(verify(parse(ROWS), [a, w, count]), [a, w, count + 3])
    assert all(output[3].isnan().all() and not output[:3].isnan().any() for output in outputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("source", "along_k"),
    [(ROWS, True), (WHOLE_ROWS, True), (DEPTH, True), (DEPTH, False)],
    ids=["rows", "whole rows", "along k", "across k"],
)
def test_the_portable_kernel_computes_the_live_part(source, along_k, device):
    sizes = (2200, 2312, 200) if device == "cuda" else (16, 16, 200) if source is DEPTH else (200, 136, 16)
    executable = lowered(source, arguments := drawn(sizes, along_k, device), "portable")
    assert_live_part_is_right(source, arguments, lambda given: run_guarded(executable, given))


def test_tiles_past_the_count_are_never_written():
    a, w, count = drawn((400, 16, 16))
    y, _, z = run_guarded(lowered(ROWS, [a, w, count]), [a, w, count + 100])
    assert y[128:].isnan().all() and not y[:100].isnan().any() and not z[:100].isnan().any()


def dense(source, kind, device):
    sizes, suits = DENSE[kind]
    arguments = drawn(sizes, source is not DEPTH, device)
    plan = next(filter(suits, every_hopper_plan(source, arguments)[0]))
    return arguments, lowered(source, arguments, plans={0: plan}, target=H100)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("source", "kind"),
    [*((source, kind) for source in (ROWS, DEPTH) for kind in DENSE), (WHOLE_ROWS, "pingpong")],
    ids=lambda value: {ROWS: "rows", WHOLE_ROWS: "whole rows", DEPTH: "k"}.get(value, value),
)
def test_the_dense_kernel_computes_the_live_part(source, kind):
    arguments, executable = dense(source, kind, "cuda")
    assert_live_part_is_right(source, arguments, lambda given: run_guarded(executable, given))


@pytest.mark.parametrize(("source", "kind"), [(ROWS, "split"), (DEPTH, "multicast")], ids=["rows", "k"])
def test_the_dense_kernel_compiles_with_a_count(source, kind):
    _, executable = dense(source, kind, "cpu")
    assert executable.launches[0].plan.kernel == "dense"
    assert "tiles.live(" in executable.launches[0].source


def test_a_live_k_along_contiguous_rows_goes_to_the_portable_back_end_and_never_to_cublas():
    (launch,) = lowered(DEPTH, drawn((64, 64, 64)), target=H100).launches
    assert (launch.backend, launch.reason) == ("portable", "it has `live_k`, and an operand is contiguous along K")
    assert not CUBLAS.takes(launch.part)


def test_plans_are_timed_with_everything_live():
    arguments = drawn((8, 8, 8))
    a, _, count = tuning._all_live(verify(parse(ROWS), arguments), arguments)
    assert a is arguments[0] and count > len(a) and arguments[2] == 0


@pytest.mark.parametrize(
    ("header", "result", "message"),
    [
        ("gemm(a, w.T, live_rows=3)", "store(t)", "a count is an integer tensor of one element"),
        ("tiles(a, live_rows=w[0, 0])", "store(t)", "a count is an integer tensor of one element"),
        ("gemm(a, w.T, live_k=count.expand(2))", "store(t)", "a count is an integer tensor of one element"),
        ("gemm(a[None], w.T[None], live_k=count)", "store(t)", r"a plain \[K, N\] matrix"),
        ("tiles(a, live_rows=count)", "column_sum(t)", "cannot reduce its columns"),
    ],
)
def test_a_misused_count_is_named(header, result, message):
    source = f"def kernel(a, w, count):\n    with {header} as t:\n        y = {result}\n    return y"
    with pytest.raises(ProgramError, match=message):
        verify(parse(source), drawn((8, 8, 8)))


@pytest.mark.filterwarnings("error::coda_agent.compiler.runtime.gradients.GradientWarning")
def test_a_program_with_a_count_refuses_to_give_a_gradient(tmp_path):
    (path := tmp_path / "program.py").write_text(DEPTH)
    a, w, count = drawn((8, 8, 8))
    with pytest.raises(InputError, match="no gradient"):
        coda_agent.load(path)(a.requires_grad_(), w, count).sum().backward()
