"""Quantized operands, experts and `combine`: what they mean, and how their misuse is refused."""

import pytest
import torch

from coda_agent.errors import ProgramError
from coda_agent.primitives import meaning, parse, verify
from coda_agent.quantized import quantize

TOKENS, CHOICES, EXPERTS, N, K = 6, 2, 3, 24, 64


def arguments():
    torch.manual_seed(0)
    a, w, weights = torch.randn(TOKENS, K), torch.randn(EXPERTS, N, K), torch.rand(TOKENS, CHOICES)
    return [a, w, quantize(w, "int4", 32), torch.randint(EXPERTS, (TOKENS, CHOICES)), weights]


def verified(*lines):
    return verify(parse("\n    ".join(["def kernel(a, w, q, ids, weights):", *lines])), arguments())


def test_each_row_meets_its_own_experts_slice_and_combine_weighs_them():
    program = verified(
        "with gemm(a, q[:, 8:].mT, w[:, :16].mT, experts=ids) as (x, y):",
        "    rows = store(x - y)",
        "with combine(rows, weights) as mixed:",
        "    out = store(mixed)",
        "return out",
    )
    a, w, q, ids, weights = arguments()
    difference = q.dequantize().double()[:, 8:] - w.double()[:, :16]
    wanted = torch.einsum("tk,tjnk,tj->tn", a.double(), difference[ids], weights.double())
    torch.testing.assert_close(meaning(program, arguments())[0], wanted)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("gemm(q, a.T)", "`q` is a quantized weight"),
        ("tiles(q)", "`q` is a quantized weight"),
        ("gemm(a, w.mT, experts=weights)", "`experts` takes a tensor of ids"),
        ("gemm(a, w[0].T, experts=ids)", "a right operand is [E, K, N]"),
        ("gemm(a[1:], w.mT, experts=ids)", "the experts' ids are int64[6, 2]"),
        ("gemm(a, w.mT, w[1:].mT, experts=ids)", "one number of experts"),
        ("combine(a)", "`combine` takes floats of [T, k, N]"),
        ("combine(w, weights)", "takes floats of [3, 24]"),
    ],
)
def test_misuse_is_refused_with_its_cause(header, cause):
    with pytest.raises(ProgramError) as caught:
        verified(f"with {header} as t:", "    y = store(t)", "return y")
    assert cause in caught.value.cause
