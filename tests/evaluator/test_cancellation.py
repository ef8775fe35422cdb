"""Digits that a program's own arithmetic loses are its author's concern, unless PyTorch loses them too."""

import pytest
import torch

from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_kernels
from tests.evaluator.examples import outcome, program, task
from tests.evaluator.test_decisions import Kernels

SHAPE = "{M: 128, N: 128, K: 128}"
C, MASK = {"c": "bf16[M, N]"}, {"mask": "bool[M, N]"}
TWO_LOGSUMEXPS = "p = row_logsumexp(acc + 1e-5 * tile(c))\nq = row_logsumexp(acc)\n^y = p - q"
THE_DIFFERENCE = "torch.log1p((z.softmax(1) * torch.expm1(1e-5 * c.float())).sum(1))"
SOFTMAX = (
    "x = where(tile(mask), {}, acc)\n{}\n^with gemm(a, w.T) as acc:\nx = where(tile(mask), {}, acc)\ny = store({})"
)


def pair(reference, block, extra=None, dtype="bf16"):
    """A line of the block that starts with ^ is outside it."""
    whole = task(f"z = (a @ w.T).float()\nreturn {reference}", extra, dtype, SHAPE, "multiple_of: {N: 2}")
    return whole, program(block, "y", extra or ()).replace("        ^", "    ")


@pytest.mark.parametrize(
    ("reference", "block", "extra", "line", "step"),
    [
        (THE_DIFFERENCE, TWO_LOGSUMEXPS, C, 5, "subtraction"),
        ("torch.expm1(z / 4096).to(a.dtype)", "e = exp(acc / 4096)\ny = store(e + -1.0)", None, 4, "addition"),
        ("z.sum(1)", "x = acc + (1 - column_index() % 2 * 2) * 1e6\ny = row_sum(x)", None, 4, "sum"),
        ("torch.log1p(z * z)", "x = 1 + acc * acc\ny = store(log(x), dtype=fp32)", None, 4, "logarithm"),
    ],
)
def test_the_step_that_cancels_is_named(reference, block, extra, line, step):
    failure = outcome(*pair(reference, block, extra)).failure
    assert (failure.kind, failure.ours, failure.line) == ("rounding", False, line)
    assert f"cancellation at line {line}: the {step}" in failure.message


@pytest.mark.parametrize(
    ("reference", "block", "extra"),
    [
        ("(z + 1e-5 * c.float()).logsumexp(1) - z.logsumexp(1)", TWO_LOGSUMEXPS, C),
        ("(1 - torch.cos(z)).to(a.dtype)", "y = store(1 - cos(acc))", None),
        ("torch.tanh(z / 4).to(a.dtype)", "y = store(2 * sigmoid(acc / 2) - 1)", None),
        ("torch.exp(z / 8).to(a.dtype)", "y = store(exp(acc / 80000) ** 10000.0)", None),
        ("-(z.softmax(1) * z.log_softmax(1)).sum(1)", "y = row_logsumexp(acc) - row_expectation(acc, acc)", None),
    ],
    ids=["two logsumexps", "in a block", "within bf16's rounding", "magnified within it", "entropy"],
)
def test_a_program_that_loses_no_more_than_pytorch_is_accepted(reference, block, extra):
    assert outcome(*pair(reference, block, extra)).failure is None


def test_a_divergence_from_three_statistics_is_accepted_in_fp32():
    reference = "F.kl_div(c.log_softmax(1), z.log_softmax(1), reduction='none', log_target=True).sum(1)"
    block = "s = tile(c)\ne, p, q = row_expectation(acc, acc - s), row_logsumexp(acc), row_logsumexp(s)\n^y = e - p + q"
    assert outcome(*pair(reference, block, {"c": "fp32[M, N]"}, "fp32")).failure is None


def test_cancellation_does_not_excuse_a_faulty_kernel():
    whole, source = pair("(z + 1e-5 * c.float()).logsumexp(1) - z.logsumexp(1)", TWO_LOGSUMEXPS, C)
    case = Case(whole, {"M": 40, "N": 60, "K": 20}, seed=0)
    assert check_kernels(Kernels(case, source, edit=lambda y: [y + 1e-6]), case)
    with pytest.raises(Rejected) as raised:
        check_kernels(Kernels(case, source, edit=lambda y: [y + 1e-4]), case)
    assert raised.value.failure.ours


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_a_softmax_must_be_right_on_a_row_that_is_all_masked(fill):
    def verdict(statistics, stored):
        block = SOFTMAX.format(fill, statistics, fill, stored)
        return outcome(*pair(f"z.masked_fill(mask, {fill}).softmax(1).to(a.dtype)", block, MASK))

    assert verdict("m, s = row_max(x), row_sumexp(x)", "exp(x - per_row(m)) / per_row(s)").failure is None
    failure = verdict("total = row_logsumexp(x)", "exp(x - per_row(total))").failure
    assert (failure.line, failure.ours) == (7, False)
    assert "masks that are all True" in failure.message and "`exp(x - m) / s`" in failure.message


def test_a_program_may_not_lose_a_result_whose_leading_digit_pytorch_keeps():
    reference = "torch.special.entr((z + mask * -1e9).softmax(1)).sum(1)"
    block = "x = acc + where(tile(mask), -1e9, 0.0)\ny = row_logsumexp(x) - row_expectation(x, x)"
    failure = outcome(*pair(reference, block, MASK)).failure
    assert "masks that are all True" in failure.message and not failure.ours
