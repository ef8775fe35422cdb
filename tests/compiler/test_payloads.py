"""Reductions with a payload, and ragged groups, on the inputs that are hard for them, on every back end."""

import math
from dataclasses import replace

import pytest
import torch

from coda_agent.compiler import Target, lower
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.compiler.plan import Plan, sharing
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments
from tests.compiler.cases import Case, assert_matches_meaning
from tests.compiler.plans import every_hopper_plan

H100 = Target.named("sm_90")
SOURCE = """
def kernel(a, w, given, other):
    with gemm(a, w.T) as acc:
        x, y = where(acc == 0, tile(given), 0), tile(other)
        out = {}
    return out
"""
SPECIAL = [-math.inf, math.inf, math.nan, 0.0, -0.0, 1e-45, -1e-45, 1.0, -1.0, torch.finfo(torch.float32).min]


@pytest.fixture(
    params=[
        pytest.param(("cpu", None, Plan("portable", 16, 64, 16, 32, 1)), id="interpreter"),
        pytest.param(("cuda", "portable", None), id="portable", marks=pytest.mark.gpu),
        pytest.param(("cuda", "hopper", None), id="hopper", marks=pytest.mark.hopper),
        pytest.param(
            ("cuda", "hopper", Plan("hopper", 128, 192, 64, 32, 3, consumers="cooperative")),
            id="dense",
            marks=pytest.mark.hopper,
        ),
    ]
)
def check(request):
    """Compares expressions in `x` and `y` with their meaning. They reach the epilogue exactly, in several tiles."""
    device, backend, plan = request.param

    def compare(expressions, x, y=None):
        operands = [torch.zeros(size, 16, dtype=torch.bfloat16) for size in x.shape]
        arguments = [tensor.to(device) for tensor in (*operands, x, x if y is None else y)]
        return assert_matches_meaning(SOURCE.format(expressions), arguments, backend, plan and {0: plan})

    return compare


def drawn_from(choices, *shape):
    return torch.tensor(choices)[torch.randint(len(choices), shape, generator=torch.Generator().manual_seed(0))]


def test_an_entropy_has_no_cancellation_and_leaves_out_minus_infinity(check):
    x = torch.randn(6, 500, generator=torch.Generator().manual_seed(0))
    x[0, :400], x[1], x[2], x[3, 7] = -math.inf, -math.inf, -1e9, math.nan
    x[4:] += 1e4
    x[5, 300] += 10
    check("row_entropy(x), row_sumexp(x), column_entropy(x), group_entropy(x, 128)", x)


def test_minus_infinity_hides_its_payload_across_whole_tiles(check):
    x, y = torch.randn(2, 5, 500, generator=torch.Generator().manual_seed(0))
    x[0, :400], x[1, 3:], x[2, ::2], x[3], x[4] = -math.inf, -math.inf, -math.inf, -math.inf, -1e9
    y = y.where(x.isfinite(), drawn_from([math.nan, math.inf, -math.inf], 5, 500))
    check("row_expectation(x, y), row_expectation(x, x) / 1e9, row_sumexp(x)", x, y)


def test_a_softmax_of_a_nan_or_an_infinity_is_nan_and_its_shared_maximum_is_right(check):
    x = torch.zeros(3, 500)
    x[0, 450], x[1, 7] = math.nan, math.inf
    check("row_expectation(x, y), row_sumexp(x), row_max(x), row_logsumexp(x)", x, torch.ones(3, 500))


@pytest.mark.parametrize(
    "rank", ["row_argmax(x), row_argmin(x), row_max(x)", "*row_topk(x, 3), *row_topk(x, 2, False)"]
)
def test_ties_and_special_values_rank_as_in_pytorch(check, rank):
    """Each of the first rows holds one value, and each of the others a few of a second one."""
    common, rare = torch.tensor(SPECIAL)[:, None], drawn_from(SPECIAL, 2 * len(SPECIAL), 1)
    mixed = common.repeat(2, 1).where(drawn_from([True] * 99 + [False], len(rare), 403), rare)
    check(rank, torch.cat([common.expand(-1, 403), mixed]))


def test_integers_are_ranked_exactly(check):
    x = drawn_from([-(2**63), 2**63 - 1, 2**63 - 2, 1 - 2**63, 2**40, 2**40 + 1, -1] + [0] * 99, 6, 203)
    x[0], x[1] = -(2**63), 2**63 - 1
    check("row_argmax(x), row_argmin(x), *row_topk(x, 2), *row_topk(x, 2, False)", x)


def test_a_block_can_use_its_own_positions_and_expectations(check):
    x = drawn_from([1.0, 2.0, 3.0], 5, 32)
    check("store(column_index() == row_argmax(x)), store(row_expectation(x, y) - row_max(x) + x, fp32)", x)


@pytest.mark.parametrize(("width", "span"), [(1, 16), (47, 128), (300, 16), (301, 7), (610, 259), (520, 2**40)])
def test_groups_of_any_width_count_only_their_own_columns(check, width, span):
    x = drawn_from([-1.0, -2.0, -4.0], 3, width)
    check(", ".join(f"group_{name}(x, {span})" for name in ("mean", "var", "argmax")), x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pass_over_narrow_rows_finishes_its_own_lists(device):
    source = """
def kernel(x):
    with tiles(x) as t:
        (best, where), peak, (_, least) = row_topk(t, 3), row_max(t), row_topk(t, 1, False)
    return 2 * best, peak, where, least"""
    assert len(assert_matches_meaning(source, [torch.randn(2, 150, 12, device=device)]).launches) == 1


IN_TURN = Case(
    "a: half[M, K]; w: half[N, K]; c: half[M, 136]; d: half[136, N]",
    """
    with gemm(a @ w.T, c @ d) as (p, q):
        out = store(p - q), row_logsumexp(q), row_expectation(p, p - q)
    return out
    """,
)


@pytest.mark.hopper
@pytest.mark.parametrize("multicast", [False, True])
@pytest.mark.parametrize(("consumers", "columns"), [("cooperative", 192), ("cooperative", 128), ("pingpong", 96)])
def test_products_that_take_turns_share_the_ring(consumers, columns, multicast):
    arguments = IN_TURN.arguments({"M": 2312, "N": 4104, "K": 328}, device="cuda")
    (plans,) = every_hopper_plan(IN_TURN.source, arguments)
    plan = next(plan for plan in plans if (plan.consumers, plan.tile_m, plan.tile_n) == (consumers, 128, columns))
    assert_matches_meaning(IN_TURN.source, arguments, plans={0: replace(plan, multicast=multicast)})


def lowered(source, *arguments):
    program = verify(parse(source), arguments)
    plans = [plans[0] for plans in candidate_plans(program, arguments, H100)]
    return lower_with(program, arguments, H100, dict(enumerate(plans)))


def test_a_wide_group_leaves_few_partials_whatever_its_width():
    source = "def kernel(a, w):\n    with gemm(a, w.T) as z:\n        peaks = group_max(z, 1030)\n    return peaks"
    a, w = (torch.empty(rows, 128, dtype=torch.bfloat16, device="meta") for rows in (1024, 10300))
    assert max(math.prod(shape) for shape, _ in lowered(source, a, w).allocations) < 1024 * 10300 / 16


def test_no_rows_and_no_columns_give_what_pytorch_does():
    source = "def kernel(x):\n    return {}"
    assert_matches_meaning(source.format("row_argmax(x), *row_topk(x, 2), group_mean(x, 4)"), [torch.ones(0, 5)])
    assert_matches_meaning(source.format("row_expectation(x, x), row_sumexp(x), group_sum(x, 4)"), [torch.ones(3, 0)])


@pytest.mark.gpu
def test_a_position_past_2_to_the_24_is_exact():
    x = torch.zeros(2, 2**24 + 99, device="cuda")
    x[0, 2**24 + 1], x[1, 2**24 + 77 :] = 1, 1
    assert_matches_meaning("def kernel(x):\n    return row_argmax(x), *row_topk(x, 2)", [x])


def test_statistics_of_one_value_share_an_exponential():
    expressions = (
        "row_max(x), row_sumexp(x), row_expectation(x, y), row_logsumexp(x), row_expectation(x, x), row_min(x)"
    )
    (block,) = verify(parse(SOURCE.format(expressions)), [torch.ones(2, 2)] * 4).blocks
    costs = list(sharing.instructions(block.reductions))
    assert sorted(reduction.statistic.name for reduction, _, _ in costs) == ["expectation", "expectation", "min"]
    assert sum(sfu for _, _, sfu in costs) == 1


def test_a_routers_indices_are_finished_with_its_values():
    task = load_task("router_topk")
    launches = lowered(builtin_solution(task.name), *meta_arguments(task, task.shapes[0])).launches
    assert [launch.kind for launch in launches] == ["gemm", "vector", "tiles"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemm_entropy", "gemm_kl", "gemm_argmax"])
def test_a_statistic_of_a_vocabulary_has_the_widest_tile_and_neither_spills_nor_serializes(name):
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[0])
    executable = lower(verify(parse(builtin_solution(name)), arguments), arguments, H100)
    assert [launch.kind for launch in executable.launches] == ["gemm", "vector"]
    assert executable.launches[0].plan.tile_n >= 192
    assert [(each.spill_bytes, each.serialized_wgmma) for each in executable.resources()] == [(0, False)] * 2
