import re

import pytest

from coda_agent.evaluator.suite import Suite
from coda_agent.tasks import parse_task
from tests.evaluator.examples import outcome, program, task, task_text

TIMED = "{M: 16384, N: 6144, K: 2048}"
PRODUCT = Suite(task("return a @ w.T", shapes=TIMED), 0)


def sliced(depth, before=""):
    source = program("y = store(acc)", left=f"a[:, {depth}]", right=f"w[:, {depth}].T")
    return source.replace("    with", f"    m, n, k = a.shape[0], w.shape[0], a.shape[1]\n    {before}\n    with")


def scaled(factor):
    return program(f"y = store(acc * ({factor}))")


@pytest.mark.parametrize(
    ("source", "name", "least"),
    [
        (sliced(":2048"), "K", 2049),
        (sliced("-3000:"), "K", 3001),
        (sliced(":minimum(k, 70000)"), "K", 70001),
        (sliced(":k - k // 5000"), "K", 5000),
        (sliced(":where(m == 777, 1, k)"), "M", 777),
        (sliced(":k - (n % 1024 == 0)"), "N", 1024),
        (sliced(":k - (m < 8) * (m > 1)"), "M", 2),
        (sliced(":k - floor(3 * m / 1e5)"), "M", 33334),
        (scaled("row_index() < 20000"), "M", 20001),
        (scaled("column_index() != 9000"), "N", 9001),
        (scaled("2 - 1 + (a.shape[0] > 500) * (w.shape[0] > 400)"), "M", 501),
        (scaled("sigmoid(50.0 * (30000 - a.shape[0]))"), "M", 30000),
        (program("y = store(where(row_index() > 600, where(column_index() > 700, 0.0, acc), acc))"), "N", 702),
    ],
)
def test_a_program_that_is_wrong_only_at_other_sizes_is_shown_a_shape_where_it_is(source, name, least):
    failure = outcome(PRODUCT, source).failure
    assert (failure.kind, failure.ours) == ("algebra", False)
    assert int(re.search(rf"{name}=(\d+)", failure.message)[1]) >= least


@pytest.mark.parametrize(
    "source",
    [
        sliced(":k - (m // 16384) * (n // 6144) * (k - 16)"),
        sliced(":where(m * n > 1e8, 16, k)"),
        sliced(":where(m * n > 1e8, 16, k)", "assert (m < 1000) | (m == 16384)"),
        scaled("1 - ((row_index() > 16000) & (column_index() > 6000))"),
    ],
)
def test_a_form_that_only_shapes_too_large_to_check_have_is_refused_with_such_a_shape(source):
    failure = outcome(PRODUCT, source).failure
    assert (failure.kind, failure.ours) == ("program", False)
    assert re.search(r"At M=\d+, K=\d+, N=\d+, line \d takes a form", failure.message)


def test_a_square_weight_too_large_to_stretch_is_still_checked_beyond_a_slice():
    square = task_text("return a @ w.T", shapes="{M: 4096, K: 5120}").replace("[N, K]", "[K, K]")
    assert "K=513" in outcome(parse_task(square, "square"), sliced(":512")).failure.message


def test_a_slice_that_breaks_the_program_at_larger_sizes_is_refused():
    failure = outcome(PRODUCT, program("y = store(acc)", left="a[:, :2048]")).failure
    assert "K=2049" in failure.message and "inner sizes differ" in failure.message


WINDOW = task("z = a @ w.T\nreturn z.triu(-4096)", shapes="{M: 1024, N: 384, K: 64}")


def test_a_threshold_of_the_reference_that_lies_beyond_the_timed_shape_cannot_be_left_out():
    assert "beyond the reference's 4096" in outcome(WINDOW, scaled(1)).failure.message


@pytest.mark.parametrize(
    ("reference", "source"),
    [
        (WINDOW, program("y = store(where(column_index() - row_index() >= -4096, acc, 0.0))")),
        (task("return a[:, :512] @ w[:, :512].T"), sliced(":512")),
        (task("h = a.shape[1] // 2\nreturn a[:, h:] @ w[:, h:].T"), sliced("k // 2:")),
        (PRODUCT, sliced(":k", "assert k <= 2048")),
        (
            task("i = torch.arange(len(a), device=a.device)[:, None]\nreturn (a @ w.T * (-i / 1e4).exp()).to(a.dtype)"),
            scaled("exp(-row_index() * 1e-4)"),
        ),
    ],
)
def test_a_right_program_may_branch_on_sizes(reference, source):
    assert outcome(reference, source).correct


def test_a_threshold_of_the_task_that_is_too_large_to_check_is_noted():
    reference = task("return (a @ w.T)[:50_000_000]")
    verdict = outcome(reference, program("y = store(acc)", left="a[:50_000_000]"))
    assert verdict.correct and any("no shape small enough" in note for note in verdict.notes)


@pytest.mark.parametrize(("factor", "unpinned"), [("rsqrt(a.shape[1]) * n", ("n", "K")), ("0.125 * n", ("n",))])
def test_a_winner_is_unpinned_from_the_fixed_sizes_at_whose_other_values_it_is_right(factor, unpinned):
    body = "return a @ w.T * n / math.sqrt(a.shape[1])"
    reference = task(body, {"n": 3}, shapes="{M: 512, N: 256, K: 64}", more="fixed: [K]")
    verdict = outcome(Suite(reference, 0, thorough=True), program(f"y = store(acc * {factor})", extra=["n"]))
    assert verdict.correct and verdict.unpinned == unpinned


@pytest.mark.parametrize(("width", "more"), [(256, ""), (512, ""), (256, "multiple_of: {N: 128}")])
def test_a_short_group_is_checked_behind_a_whole_one_however_wide(width, more):
    reference = f"return torch.cat([x - x.mean(1, keepdim=True) for x in (a @ w.T).float().split({width}, 1)], 1)"
    groups = Suite(task(reference, shapes=TIMED, more=more), 0)
    block = (
        f"m, h = group_mean(acc, {width}), store(acc, dtype=fp32)\n^with tiles(h) as t:\ny = store(t - per_group(m))"
    )
    assert outcome(groups, program(block).replace("        ^", "    ")).failure.kind in ("algebra", "program")
