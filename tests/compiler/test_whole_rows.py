"""Blocks that use their own row statistics: on chip, in a team, and split."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from coda_agent.compiler import Kernel, Target, lower
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan.dense.candidates import feasible_plans
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import meaning, parse, verify
from tests.compiler.cases import Case, assert_matches_meaning, epilogue

SM_90 = Target.named("sm_90")
PRODUCTS = {
    "rms_norm_then_residual": epilogue(
        "y = store(tile(x) + acc * rsqrt(row_mean(acc * acc) + 1e-6) * per_column(g))",
        "return y",
        inputs="x: half[M, N]; g: half[N]",
    ),
    "residual_then_layer_norm": epilogue(
        "h = acc + per_column(b) + tile(x)",
        "mean, rstd = row_mean(h), rsqrt(row_var(h) + 1e-5)",
        "y = store((h - mean) * per_row(rstd) * per_column(g) + per_column(b))",
        "return y, mean, rstd",
        inputs="x: half[M, N]; g: half[N]; b: half[N]",
    ),
    "three_stages": epilogue(
        "e = exp(acc - row_max(acc))",
        "p = e / row_sum(e)",
        "y, total, spread = store(p + tile(x)), column_sum(p), row_sum(p * tile(x))",
        "return y, total, spread",
        inputs="x: half[M, N]",
    ),
    "norm_backward_in_place": epilogue(
        "n = tile(x) * per_row(r)",
        "store(acc, into=x)",
        "y = store(acc - n * per_row((row_mean(acc * n) * r)[:, None]))",
        "return y, x",
        inputs="x: half[M, N]; r: fp32[M]",
    ),
    "pairs_and_groups": epilogue(
        "even, odd = pairs(acc)",
        "y, peaks = store(silu(even) * odd / row_max(abs(odd))), store(group_max(acc, 8) - row_mean(acc))",
        "return y, peaks",
        multiple=16,
    ),
    "two_accumulators": Case(
        "a: half[M, K]; w: half[N, K]; v: half[N, K]",
        """
        with gemm(a, w.T, v.T) as (gate, up):
            y = store(exp(gate - row_logsumexp(gate)) * up + row_sum(up * up))
        return y
        """,
    ),
    "batched": Case(
        "a: half[3, M // 3, K]; w: half[3, N, K]",
        "with gemm(a, w.mT) as acc:\n    y = store(acc - row_max(acc))\nreturn y",
    ),
}
OTHERS = {
    "tiles": Case(
        "x: half[2, M // 2, N]; g: half[N]",
        """
        with tiles(x) as t:
            n = (t - row_mean(t)) * rsqrt(row_var(t) + 1e-5)
            y, total = store(n * per_column(g)), column_sum(n * t)
        return y, total
        """,
    ),
    "statistics_of_columns": Case(
        "x: half[M, N]",
        """
        with tiles(x) as t:
            n = t - row_mean(t)
            spread, total, place = column_var(n), column_logsumexp(n), column_argmax(n)
        return spread, total, place
        """,
    ),
    "padded_heads": epilogue("y = store(acc * group_mean(acc, 24) - row_sum(acc))", "return y", multiple=24),
    "quantized": Case(
        "a: half[M, K]; w: half[N, K] as int8",
        "with gemm(a, w.T) as acc:\n    y = store(acc - row_mean(acc))\nreturn y",
    ),
    "experts": Case(
        "a: half[M, K]; w: half[3, N, K]; ids: int32[M, 2] below 3",
        """
        with gemm(a, w.mT, experts=ids) as acc:
            y = store(acc - row_mean(acc), dtype=fp32)
        with combine(y) as mixed:
            out = store(mixed / row_max(abs(mixed)))
        return out
        """,
    ),
}
CASES = PRODUCTS | OTHERS


def drafted(name, sizes, choice=0):
    arguments = CASES[name].arguments(sizes, device="meta")
    program = verify(parse(CASES[name].source), arguments)
    plans = [some[choice] for some in candidate_plans(program, arguments, SM_90)]
    return lower_with(program, arguments, SM_90, dict(enumerate(plans)))


def test_the_meaning_is_pytorchs_layer_norm():
    case = CASES["residual_then_layer_norm"]
    arguments = case.arguments({"M": 5, "N": 12, "K": 7}, torch.float32)
    a, w, x, g, b = (argument.double() for argument in arguments)
    y, *_ = meaning(verify(parse(case.source), arguments), arguments)
    torch.testing.assert_close(y, F.layer_norm(a @ w.T + b + x, (12,), g, b))


@pytest.mark.parametrize("width", [47, 139], ids=["on chip", "split"])
@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_computes_the_meaning(name, width):
    dtype = torch.float16 if name == "quantized" else torch.float32
    arguments = CASES[name].arguments({"M": 131, "N": width, "K": 24}, dtype)
    executable = assert_matches_meaning(CASES[name].source, arguments)
    assert bool(executable.plans[0].rest) == (width > 128 and "gemm" in CASES[name].source)


@pytest.mark.parametrize("name", ["tiles", "three_stages", "norm_backward_in_place"])
def test_rows_too_wide_for_any_tile_take_a_pass_for_each_stage(name):
    arguments = CASES[name].arguments({"M": 2, "N": 16390, "K": 1}, torch.float32)
    executable = assert_matches_meaning(CASES[name].source, arguments)
    assert sum(launch.part is not None for launch in executable.launches) == (3 if name == "three_stages" else 2)


@pytest.mark.parametrize("width", [128, 1000, 4096, 8192])
def test_a_norm_of_a_product_is_one_launch(width):
    (launch,) = drafted("rms_norm_then_residual", {"M": 8192, "N": width, "K": 1024}).launches
    assert launch.plan.kernel == "dense"


@pytest.mark.parametrize("sizes", [{"M": 8192, "N": 8200}, {"M": 24, "N": 4096}], ids=["too wide", "too few rows"])
def test_elsewhere_the_block_is_split(sizes):
    lowered = drafted("rms_norm_then_residual", {**sizes, "K": 4096})
    assert [launch.kind for launch in lowered.launches] == ["gemm", "tiles"]


def test_a_value_that_the_program_rounds_crosses_a_split_in_16_bits():
    case = epilogue(
        "h = cast(acc, bf16) + tile(x)", "y = store(h / row_sum(h * h))", "return y", inputs="x: half[M, N]"
    )
    executable = assert_matches_meaning(case.source, case.arguments({"M": 5, "N": 139, "K": 1}))
    assert [dtype for shape, dtype in executable.allocations if shape == (5, 139)] == [torch.bfloat16] * 2


def test_a_plan_for_narrower_rows_is_not_used():
    narrow = drafted("tiles", {"M": 512, "N": 256}).plans
    arguments = CASES["tiles"].arguments({"M": 512, "N": 1024}, device="meta")
    ((plan, *_),) = candidate_plans(verify(parse(CASES["tiles"].source), arguments), arguments, SM_90, fixed=narrow)
    assert plan.tile_n == 1024


def test_each_part_of_a_split_block_gets_a_plan_that_holds_its_groups():
    lines = "y, z = store(group_max(acc, first)), store(group_max(acc, rest) - row_sum(acc))", "return y, z"
    case = epilogue(*lines, inputs="first: 8; rest: 256")
    kernel, (a, w, *_) = Kernel(case.source), case.arguments({"M": 5, "N": 512, "K": 8}, torch.float32)
    for widths in ((8, 256), (256, 8)):
        expected = meaning(verify(parse(case.source), [a, w, *widths]), [a, w, *widths], dtype=torch.float32)
        torch.testing.assert_close(kernel(a, w, *widths), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "result",
    [
        "store(t * (row_sum(t) * r))",
        "store(t * (row_sum(t) * r[0]))",
        "store(t - row_max(t)), rsqrt(row_var(t))",
        "store(t + table(x, row_argmax(t) // 8))",
        "store(t - pick(t, cast(row_argmin(t), int32)))",
    ],
)
def test_arithmetic_on_the_own_statistics_of_a_pass_takes_no_other_launch(result):
    case = Case("x: half[M, N]; r: fp32[M]", f"with tiles(x) as t:\n    y = {result}\nreturn y")
    executable = assert_matches_meaning(case.source, case.arguments({"M": 5, "N": 40, "K": 1}, torch.float32))
    assert [launch.kind for launch in executable.launches] == ["tiles"]


def test_an_index_from_the_blocks_own_statistic_is_checked():
    kernel = Kernel("def kernel(x):\n    with tiles(x) as t:\n        y = pick(t, row_argmax(t) + 1)\n    return y")
    with pytest.raises(IndexError, match="index 4 is out of range"):
        kernel(torch.eye(4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["three_stages", "norm_backward_in_place", "tiles"])
def test_it_compiles_with_no_gpu(name):
    arguments = CASES[name].arguments({"M": 4096, "N": 776, "K": 328}, device="meta")
    executable = lower(verify(parse(CASES[name].source), arguments), arguments, SM_90)
    assert not executable.plans[0].rest
    assert all(kernel.asm["cubin"] for kernel in executable.compiled())


@pytest.mark.gpu
@pytest.mark.parametrize("width", [100, 1000, 16500])
@pytest.mark.parametrize("name", CASES)
def test_the_portable_back_end_computes_the_meaning(name, width):
    arguments = CASES[name].arguments({"M": 261, "N": width, "K": 72}, device="cuda")
    assert_matches_meaning(CASES[name].source, arguments, "portable")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["tiles", "statistics_of_columns"])
def test_a_sweep_over_many_tiles_computes_the_meaning(name):
    assert_matches_meaning(CASES[name].source, CASES[name].arguments({"M": 9002, "N": 776}, device="cuda"))


@pytest.mark.hopper
@pytest.mark.parametrize("consumers", ["single", "cooperative", "pingpong"])
@pytest.mark.parametrize("width", [56, 760, 2040])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_team_computes_the_meaning(name, width, consumers):
    # There are several rows of tiles for each team, so that each mailbox is used again.
    arguments = CASES[name].arguments({"M": 40_009 * 56 // max(width // 8, 56), "N": width, "K": 200}, device="cuda")
    (block,) = verify(parse(CASES[name].source), arguments).blocks
    plans = [plan for plan in feasible_plans(Workload(block, Memory(arguments), SM_90)) if plan.consumers == consumers]
    if not plans:
        pytest.skip("no such tile is wide enough")
    plan = replace(plans[0], stages=min(plans[0].stages, 3))
    assert not assert_matches_meaning(CASES[name].source, arguments, plans={0: plan}).plans[0].rest


@pytest.mark.hopper
@pytest.mark.parametrize(
    "sizes", [{"M": 2309, "N": 4096}, {"M": 1029, "N": 8184}, {"M": 389, "N": 8200}, {"M": 24, "N": 2048}], ids=str
)
@pytest.mark.parametrize("name", ["residual_then_layer_norm", "three_stages", "quantized", "experts"])
def test_the_widest_team_and_a_split_compute_the_meaning(name, sizes):
    assert_matches_meaning(CASES[name].source, CASES[name].arguments({**sizes, "K": 2048}, device="cuda"))
