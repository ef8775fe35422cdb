"""A Python branch on a size or a scalar gives one program that is right on both sides."""

import pytest

from coda_agent.agent.rewriter import CannotRewrite, candidates
from coda_agent.errors import GuardError
from tests.graph.cases import Case
from tests.graph.test_candidates import assert_all_are_right, blocks
from tests.graph.test_variables import SIZES, Z, assert_right_with

ON_A_FLOAT = {
    "a cap": (1, Z + "return s * torch.tanh(z / s) if s > 0 else z"),
    "a scale on the operand": (1, "if s != 1.0:\n    x = x * s\nreturn F.gelu(x @ w.T)"),
    "unlike before and after the product": (1, "s * torch.tanh((x / s) @ w.T) if s > 0 else x @ w.T"),
    "before a softmax": (1, Z + "if s:\n    z = z / s\nreturn z.softmax(-1)"),
    "undefined at the declared value": (1, Z + "return z * math.sqrt(s - 1) if s > 1 else z"),
    "nested": (1, Z + "if s > 0:\n    z = z.relu() if s < 1 else z * s\nreturn z + 1 if s <= 0 else z"),
}


@pytest.mark.parametrize("name", ON_A_FLOAT)
def test_both_sides_of_a_branch_on_a_float_share_one_product(name):
    count, body = ON_A_FLOAT[name]
    task = Case(count, "x; w; s: 0.5", body).task()
    sources = candidates(task)
    assert blocks(task, sources[0]) == count
    for source in sources:
        assert source.count("w.T") == 1
        for value in (-1.0, 0.0, 0.3, 1.0, 4.0):
            assert_right_with(task, source, SIZES, value)


@pytest.mark.parametrize(
    "body",
    [
        Z + "return z - z.mean(0) if len(x) > 1 else z",
        "x @ w.T * (x.shape[1] ** -0.5 if x.shape[1] > 1024 else 1.0)",
        "F.silu(w @ x[0])[None] if len(x) == 1 else F.silu(x @ w.T)",
    ],
    ids=["rows", "beyond the timed size", "a shortcut that cannot be joined"],
)
def test_a_branch_on_a_size_is_right_on_both_sides(body):
    task = Case(1, "x; w", body).task()
    source = candidates(task)[0]
    assert_right_with(task, source, SIZES)
    assert_right_with(task, source, SIZES | {"M": 1, "K": 1025})


def test_a_backward_task_has_the_gradient_of_each_side():
    task = Case(2, "x; w; s: 0.0", Z + "return s * torch.tanh(z / s) if s > 0 else z", "gradients: [x]").task()
    assert_all_are_right(task, candidates(task))


def test_a_side_on_which_the_reference_raises_is_asserted_away():
    task = Case(1, "x; w; s: 0.5", "if s > 0:\n    assert s < 2\n    x = x * s\nreturn x @ w.T").task()
    source = candidates(task)[0]
    for value in (-3.0, 1.5):
        assert_right_with(task, source, SIZES, value)
    with pytest.raises(GuardError):
        assert_right_with(task, source, SIZES, 2.0)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (Z + "return z.sort().values if s == 0 else z / s", "`s == 0.0`.*`sort`"),
        (Z + "return z if s > 0 else z.float()", "`s <= 0.0`.*shapes or dtypes"),
        (Z + "return z if len(x) > 100 else z.sum(0)", "`M <= 100`.*shapes or dtypes"),
        (Z + "return z[:, :64] / z[:, :64].shape[1]", "slice holds only where `N >= 64`"),
        pytest.param(Z + "while s < 100:\n    s *= 2\nreturn z", "at most 64 paths", marks=pytest.mark.slow),
    ],
)
def test_sides_that_cannot_be_joined_are_refused_with_the_condition_and_the_cause(body, cause):
    with pytest.raises(CannotRewrite, match=cause):
        candidates(Case(1, "x; w; s: 0.5", body).task())
