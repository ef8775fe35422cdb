"""Quantized weights in both directions: expanded by a launch of their own, or widened by the swapped kernel."""

import pytest
import torch

from coda_agent.compiler import Plan, Target, lower
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.primitives import parse, verify
from coda_agent.quantized import quantize
from coda_agent.quantized.expanding import DEQUANTIZE
from tests.compiler.cases import assert_matches_meaning, run_guarded

H100 = Target.named("sm_90")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = {
    "nf4": {"format": "nf4", "nested": True},
    "fp4": {"format": "fp4", "group": 128},
    "int4": {"format": "int4", "group": 32},
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8", "group": 128},
}
WITH_ADAPTER = "a @ w.T + u @ b.T"
TWO_GRADIENTS = "a @ w + c @ v + u @ b.T"


def program(products, names="a, w"):
    return f"def kernel({names}):\n    with gemm({products}) as acc:\n        y = store(acc)\n    return y"


def drawn(*shape, device="cpu", dtype=torch.bfloat16):
    if device == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) * torch.rand(*shape[:-1], 1, generator=generator)).to(device, dtype)


def swapped(tokens, columns, step, stages, warps, split_k=1, fed=False):
    return Plan("hopper", tokens, columns, step, columns, stages, warps=warps, split_k=split_k, swapped=True, fed=fed)


def assert_gives_the_weight(weight, along_n, plan=None):
    """The product with an identity has every entry's own bits."""
    value = weight.dequantize() if along_n else weight.dequantize().T
    arguments = [torch.eye(len(value), dtype=weight.dtype, device=weight.device), weight]
    verified = verify(parse(program("a, w" if along_n else "a, w.T")), arguments)
    executable = lower(verified, arguments, Target.of(weight.device), plans=plan and {0: plan})
    assert torch.equal(run_guarded(executable, arguments)[0], value)
    return executable


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_along_n_reads_every_code_exactly(kind):
    executable = assert_gives_the_weight(quantize(drawn(131, 141), **KINDS[kind]), along_n=True)
    assert executable.launches[0].kind == "expand"


@pytest.mark.parametrize(
    ("kind", "shape", "product"),
    [
        ("nf4", (200, 72), "a[:, :72], w[70:139].T"),
        ("nf4", (200, 72), "a[:, :40] @ w[:40] + a[:, 40:] @ w[168:]"),
        ("int4", (3, 70, 72), "a[:, :32], w[1, :, 8:40].T"),
        ("int8", (3, 70, 72), "a, w.flatten(0, 1)[::2].T"),
        ("fp8", (3, 72, 70), "a.expand(2, 5, 72), w[1:]"),
        ("int4", (3, 72, 70), "a, w, experts=ids"),
        ("int4", (72, 70), "a, w.expand(3, 72, 70), experts=ids"),
        ("nf4", (0, 72), "a, w.T"),
    ],
)
def test_any_view_of_a_weight_is_a_right_operand(kind, shape, product):
    assert_multiplies_by_a_view(kind, shape, product, "cpu")


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "shape", "product"),
    [("nf4", (200, 64), "a[:, :64], w[64:139].T"), ("int4", (4, 72, 70), "a, w[1:], experts=ids")],
)
def test_the_swapped_kernel_widens_a_run_of_rows_or_of_experts(kind, shape, product):
    assert assert_multiplies_by_a_view(kind, shape, product, "cuda").plans[0].swapped


def assert_multiplies_by_a_view(kind, shape, product, device):
    weight, ids = quantize(drawn(*shape, device=device), **KINDS[kind]), torch.tensor([2, 0, 2, 1, 0], device=device)
    return assert_matches_meaning(program(product, "a, w, ids"), [drawn(5, 72, device=device), weight, ids])


@pytest.mark.parametrize("kind", ["nf4", "int4"])
@pytest.mark.parametrize("product", ["a, w.T", "a, w"])
def test_few_rows_are_widened_on_chip_and_many_are_expanded_and_the_tuner_decides_between(kind, product):
    def plans(rows):
        arguments = [drawn(rows, 4096, device="meta"), quantize(drawn(4096, 4096, device="meta"), **KINDS[kind])]
        return candidate_plans(verify(parse(program(product)), arguments), arguments, H100)[0]

    assert all(plan.swapped and not plan.expanded for plan in plans(128))
    assert [plans(1024 if kind == "nf4" else 4096)[at].expanded for at in (0, -1)] == [False, True]
    assert [plans(8192)[at].expanded for at in (0, -1)] == [True, False]


def test_two_weights_are_expanded_together_only_where_the_activations_are_as_large():
    def may_expand(rows):
        source, arguments = sums("nf4", TWO_GRADIENTS, rows, 8192, "meta")
        return any(plan.expanded for plan in candidate_plans(verify(parse(source), arguments), arguments, H100)[0])

    assert (may_expand(2048), may_expand(4096)) == (False, True)


def test_only_the_rows_that_a_block_reads_are_expanded():
    arguments = [drawn(8192, 1024, device="meta"), quantize(drawn(4096, 1024, device="meta"), "nf4")]

    def programs(product):
        verified = verify(parse(program(product)), arguments)
        plan = candidate_plans(verified, arguments, H100)[0][0]
        return lower_with(verified, arguments, H100, {0: plan}).launches[0].work.grid

    assert 4 * programs("a, w[1024:2048].T") == programs("a, w.T")


def sums(kind, product, rows, size, device):
    weights = [quantize(drawn(size, size, device=device) * sign, **KINDS[kind]) for sign in (1, -0.5)]
    lefts = [drawn(rows, size, device=device) * sign for sign in (1, -2)]
    adapter = drawn(rows, 16, device=device), drawn(size, 16, device=device)
    return program(product, "a, c, w, v, u, b"), [*lefts, *weights, *adapter]


@pytest.mark.parametrize(("kind", "product"), [("nf4", WITH_ADAPTER), ("nf4", TWO_GRADIENTS), ("int4", "a, w")])
def test_a_producer_feeds_a_split_sum_of_products_that_neither_spills_nor_serializes(kind, product):
    source, arguments = sums(kind, product, 256, 8192, "meta")
    verified = verify(parse(source), arguments)
    plan = next(plan for plan in candidate_plans(verified, arguments, H100)[0] if plan.fed and plan.split_k == 2)
    resources = lower(verified, arguments, H100, plans={0: plan}).resources()[-1]
    assert (resources.spill_bytes, resources.serialized_wgmma) == (0, False)


ON_CHIP = [
    ("nf4", swapped(16, 256, 64, 4, 4)),
    ("fp4", swapped(32, 64, 256, 3, 4, split_k=2)),
    ("nf4", swapped(256, 128, 128, 3, 8, split_k=2, fed=True)),
    ("int4", swapped(128, 256, 64, 4, 8, fed=True)),
    ("int8", swapped(64, 128, 128, 4, 4)),
    ("fp8", swapped(8, 256, 64, 4, 4)),
]


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "plan", "along_n"),
    [*((*each, True) for each in ON_CHIP), *((*each, False) for each in ON_CHIP[:3])],
    ids=str,
)
def test_the_swapped_kernel_widens_every_code_exactly_in_both_directions(kind, plan, along_n):
    dtype = torch.float16 if kind == "fp4" else torch.bfloat16
    assert_gives_the_weight(quantize(drawn(840, 704, device="cuda", dtype=dtype), **KINDS[kind]), along_n, plan)


@pytest.mark.hopper
@pytest.mark.parametrize("product", [WITH_ADAPTER, TWO_GRADIENTS])
def test_an_adapters_term_and_a_second_weight_join_a_sum_that_a_producer_feeds(product):
    assert_matches_meaning(*sums("nf4", product, 300, 1088, "cuda"), plans={0: ON_CHIP[2][1]})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["nf4", "int4"])
def test_the_op_gives_the_value_of_parts_that_are_not_aligned(kind, device):
    weight = quantize(drawn(131, 141, device=device), **KINDS[kind])
    parts = [torch.cat([part.new_zeros(1), part.flatten()])[1:].view(part.shape) for part in weight.parts()]
    assert torch.equal(
        DEQUANTIZE(parts, weight.shape, kind, weight.quantization.group, weight.dtype), weight.dequantize()
    )
