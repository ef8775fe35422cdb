import math

import pytest
import torch

from coda_agent.primitives.comparison import (
    Expected,
    check_algebra,
    check_lowering,
    check_rounding,
    lowering_applies,
    roundoff,
)
from coda_agent.primitives.mismatch import describe

U = 2**-8


def values(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def moved(tensor, index, by):
    tensor = tensor.clone()
    tensor[index] += by
    return tensor


def level(spread, unit=U, shape=(40, 50)):
    return Expected(torch.ones(shape, dtype=torch.float64), torch.full(shape, spread, dtype=torch.float64), unit)


def test_zero_is_right_only_for_what_fp32_cannot_hold():
    def report(right):
        exact = torch.full((4, 4), right, dtype=torch.float64)
        return check_rounding(torch.zeros(4, 4), Expected(exact, torch.zeros_like(exact), U)).report

    assert not report(1e-300)
    assert report(1e-35)


def test_roundoffs_are_those_of_the_formats():
    assert [roundoff(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)] == [2**-8, 2**-11, 2**-24]


@pytest.mark.parametrize(("scale", "limit"), [(1e-12, 2e-17), (1.0, 2e-5), (1e12, 1e7)])
def test_algebra_holds_every_element_to_its_limit_at_any_scale(scale, limit):
    want = torch.full((30, 30), scale, dtype=torch.float64)
    assert not check_algebra(moved(want, (29, 29), 0.95 * limit), want).report
    assert "[29, 29]" in check_algebra(moved(want, (29, 29), 1.05 * limit), want).report


def test_a_lone_small_element_may_have_the_fp64_noise_of_the_large_ones():
    want = moved(torch.full((30,), 100.0, dtype=torch.float64), 0, -100)
    assert not check_algebra(moved(want, 0, 1e-14), want).report
    assert check_algebra(moved(want, 0, 1e-10), want).report


def test_a_huge_element_widens_no_other_elements_limit():
    want = moved(torch.ones(30, 30, dtype=torch.float64), (0, 0), 1e9)
    assert "[29, 29]" in check_algebra(moved(want, (29, 29), 2.1e-5), want).report


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan])
def test_a_value_that_is_not_finite_matches_only_itself(special):
    finite = values(9)
    want = moved(finite, 3, special)
    assert not check_algebra(want, want).report
    assert check_algebra(finite, want).report
    assert check_algebra(want, finite).report
    assert check_algebra(moved(want, 4, 0.1), want).report


def test_integers_must_match_exactly_however_large():
    want = torch.full((5,), 10**9)
    assert check_algebra(moved(want, 2, 1), want).report


@pytest.mark.parametrize(("unit", "overall", "each"), [(U, 3, 5), (2**-24, 64, 256)])
def test_rounding_limits_the_rms_and_each_element(unit, overall, each):
    expected = level(0.01, unit)
    for share in (0.99, 1.01):
        everywhere = check_rounding(expected.exact + share * overall * 0.01, expected)
        once = check_rounding(moved(expected.exact, (7, 9), share * each * 0.01), expected)
        assert bool(everywhere.report) == bool(once.report) == (share > 1)
        assert (everywhere.share, once.share) == pytest.approx((share, share))


def test_rounding_allows_a_roundoff_where_pytorch_was_exact():
    expected = level(0.0)
    assert not check_rounding(expected.exact * (1 + 2.9 * U), expected).report
    assert check_rounding(expected.exact * (1 + 3.1 * U), expected).report


def test_an_element_may_err_as_its_row_or_column_does_but_not_as_others_do():
    expected = level(0.0)
    expected.spread[3, 1:], expected.spread[1:, 8] = 0.1, 0.1
    assert not check_rounding(moved(expected.exact, (3, 0), 0.4), expected).report
    assert not check_rounding(moved(expected.exact, (0, 8), 0.4), expected).report
    assert check_rounding(moved(expected.exact, (0, 0), 0.4), expected).report


@pytest.mark.parametrize("shape", [(100,), (100, 1)])
def test_a_vector_uses_its_overall_spread(shape):
    expected = level(0.0, shape=shape)
    expected.spread[1:] = 0.1
    assert not check_rounding(moved(expected.exact, 0, 0.4), expected).report


def test_an_unwritten_element_fails_unless_pytorch_overflows_there():
    expected = level(0.01)
    got = moved(expected.exact, (1, 1), math.nan)
    assert "NaN" in check_rounding(got, expected).report
    expected.spread[1, 1] = math.inf
    assert not check_rounding(got, expected).report
    assert check_rounding(moved(got, (1, 2), 1.0), expected).report


def test_lowering_limits_the_distance_from_the_rounded_meaning():
    expected = level(0.01)
    rounded = expected.exact + 0.01
    assert not check_lowering(rounded + 0.0014, rounded, expected).report
    assert check_lowering(rounded + 0.0016, rounded, expected).report
    assert not check_lowering(rounded + 0.0016, rounded, expected, nudged=rounded - 0.002).report
    assert check_lowering(rounded + 0.0021, rounded, expected, nudged=rounded - 0.002).report


def test_lowering_applies_to_large_16_bit_outputs():
    assert lowering_applies(torch.empty(1000, dtype=torch.float16))
    assert not lowering_applies(torch.empty(999, dtype=torch.bfloat16))
    assert not lowering_applies(torch.empty(1000))


COLUMNS, ROWS = torch.arange(200), torch.arange(70)[:, None]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x + (COLUMNS >= 128) * x.flip(0), "the last columns 128 to 199 of 200"),
        (lambda x: x + (COLUMNS % 2) * x.flip(0), "odd columns"),
        (lambda x: x + (COLUMNS % 50 >= 25) * x.flip(0), "columns 25 to 49 of every 50"),
        (lambda x: x + (ROWS == 69) * x.flip(1), "rows [69] of 70"),
        (lambda x: x * 1.02, "factor that is the same everywhere: 1.02"),
        (lambda x: x * (2 + ROWS), "factor that is one number a row: 2 to 71"),
        (lambda x: x * (2 + COLUMNS), "factor that is one number a column"),
        (lambda x: x + 1 + COLUMNS, "term that is one number a column"),
        (lambda x: x * 0, "all zero"),
        (lambda x: x / (ROWS > 0), "200 of them are NaN or infinite"),
    ],
)
def test_a_report_names_the_pattern(spoil, words):
    want = values(70, 200)
    got = spoil(want)
    assert words in describe(got, want, got != want)


def test_a_report_on_a_scalar_gives_both_values():
    assert "is 2 where 3 is right" in check_algebra(torch.tensor(2.0), torch.tensor(3.0)).report
