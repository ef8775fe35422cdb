"""What reductions with a payload, and groups that do not divide a row, mean."""

import math

import pytest
import torch

from coda_agent.errors import ProgramError
from coda_agent.primitives import meaning, parse, verify


def results(expressions, *arguments):
    """Of expressions in a block over `t`, which is the first argument's tile."""
    names = ", ".join("xyz"[: len(arguments)])
    source = f"def kernel({names}):\n    with tiles(x) as t:\n        out = {expressions}\n    return out"
    return meaning(verify(parse(source), arguments), arguments)


def test_an_expectation_leaves_out_whatever_stands_beside_minus_infinity():
    logits = torch.tensor([[0.0, -math.inf, math.log(3)]])
    (found,) = results("row_expectation(t, tile(y))", logits, torch.tensor([[4.0, math.nan, 8.0]]))
    assert found.item() == pytest.approx(7)


def test_a_sum_of_exponentials_counts_the_elements_of_a_masked_row():
    assert results("row_sumexp(t)", torch.full((1, 5), -1e9))[0].item() == 5


def test_the_first_of_equal_elements_wins_and_a_nan_beats_any_number():
    x = torch.tensor([[-0.0, 0.0, -1.0, -1.0], [math.inf, math.nan, -math.inf, math.nan]])
    largest, least, (_, top), (_, bottom) = (
        *results("row_argmax(t), row_argmin(t)", x),
        results("row_topk(t, 3)", x),
        results("row_topk(t, 3, largest=False)", x),
    )
    assert (largest.tolist(), least.tolist()) == ([0, 1], [2, 1])
    assert (top.tolist(), bottom.tolist()) == ([[0, 1, 2], [1, 3, 0]], [[2, 3, 0], [2, 0, 1]])


def test_a_short_last_group_has_its_own_count():
    x = torch.randn(3, 300)
    means, variances = results("group_mean(t, 128), group_var(t, 128, correction=1)", x)
    groups = x.double().split(128, 1)
    torch.testing.assert_close(means, torch.stack([group.mean(1) for group in groups], 1))
    torch.testing.assert_close(variances, torch.stack([group.var(1) for group in groups], 1))


@pytest.mark.parametrize("width", [2, 46, 94, 300])
def test_per_group_covers_any_value_that_has_so_many_groups(width):
    x, scales = torch.randn(3, width), torch.randn(3, -(-width // 256))
    (found,) = results("store(pairs(t)[0] * (1 + per_group(y, 128)))", x, scales)
    wanted = x.double()[:, ::2] * (1 + scales.double()).repeat_interleave(128, 1)[:, : width // 2]
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize(
    ("expression", "width", "cause"),
    [
        ("row_topk(t, 4)", 3, "a top 4 needs 4 or more elements, but a row has 3"),
        ("group_topk(t, 8, 4)", 10, "the last group has 2"),
        ("row_topk(t, 17)", 40, "at most 16"),
        ("row_topk(t, 2, 0.5)", 4, "True or False"),
        ("row_argmax(t)", 0, "argmax needs 1 or more elements, but a row has 0"),
        ("row_expectation(t, pairs(t)[0])", 8, "has 4 columns, but meets a value of 8"),
        ("store(interleave(group_sum(t, 8), group_max(t, 8)))", 10, "the last group is short"),
    ],
)
def test_a_reduction_that_cannot_be_says_why(expression, width, cause):
    with pytest.raises(ProgramError, match=cause):
        results(expression, torch.ones(2, width))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("row_sum(2 * s)", lambda s: (2 * s).sum(1)),
        ("column_max(s)", lambda s: s.amax(0)),
        ("group_mean(s, 2) + 1", lambda s: s.view(3, 2, 2).mean(2) + 1),
        ("row_expectation(s, -s)", lambda s: (s.softmax(1) * -s).sum(1)),
        ("row_topk(s.T, 2)[1]", lambda s: s.T.topk(2).indices),
    ],
)
def test_a_reduction_between_blocks_is_a_block_of_its_own(expression, expected):
    x = torch.randn(3, 4, 5)
    source = f"def kernel(x):\n    with tiles(x) as t:\n        s = row_sum(t)\n    return {expression}"
    program = verify(parse(source), [x])
    assert program.passes == 2
    torch.testing.assert_close(meaning(program, [x])[0], expected(x.double().sum(2)))


def test_a_reduction_of_a_tile_whose_block_has_ended_is_refused():
    source = "def kernel(x):\n    with tiles(x) as t:\n        y = store(t)\n    return row_sum(t)"
    with pytest.raises(ProgramError, match="`t` lived on chip, in a block that has ended"):
        verify(parse(source), [torch.ones(3, 4)])
