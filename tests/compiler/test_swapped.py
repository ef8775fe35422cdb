"""The Hopper kernel with swapped operands. The cases of test_primitives.py reach it too, under its first plan."""

import pytest
import torch

from coda_agent.compiler import Target, lower, swapped
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.primitives import parse, verify
from coda_agent.primitives.lanes import place
from coda_agent.quantized import from_codes
from tests.compiler.cases import CASES, WEIGHT_CASES, assert_matches_meaning

ALL_CASES = CASES | WEIGHT_CASES
H100 = Target.named("sm_90")
SIZES = {"M": 86, "N": 392, "K": 1096}  # no tile divides any of them, and K outlasts a ring
DTYPES = [torch.bfloat16, torch.float16]
# Tokens, columns, step, stages, shares of K, warps.
TILINGS = [(8, 64, 128, 3, 8, 4), (16, 256, 64, 2, 1, 4), (32, 128, 256, 2, 2, 8), (128, 64, 64, 4, 4, 4)]
WEIGHTS = ["k_major", "n_major", "int4", "int4_in_small_groups", "int8", "fp8", "quantized_with_adapter"]


def tiled(tiling, block):
    tokens, columns, step, stages, shares, warps = tiling
    columns = max(min(columns, 256 // 2 ** (len(block.accumulators) - 1)), place(block).least_chunk, 16 * warps)
    return Plan("hopper", tokens, columns, step, columns, stages, warps=warps, split_k=shares, swapped=True)


def check(source, arguments, tiling):
    """Every block that the kernel can take runs on it."""
    blocks = enumerate(verify(parse(source), arguments).blocks)
    plans = {at: tiled(tiling, block) for at, block in blocks if not swapped.obstacle(block, Memory(arguments), H100)}
    if not plans:
        pytest.skip("no block suits the swapped kernel")
    return assert_matches_meaning(source, arguments, plans=plans)


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", range(len(TILINGS)))
@pytest.mark.parametrize("name", [*WEIGHTS, "quantized_batches", "int4_experts", "experts_with_any_epilogue"])
def test_every_tiling_computes_the_meaning(name, tiling):
    case = ALL_CASES[name]
    check(case.source, case.arguments(SIZES, DTYPES[tiling % 2], "cuda"), TILINGS[tiling])


@pytest.mark.hopper
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.on_hopper and name not in WEIGHTS])
def test_every_epilogue_computes_the_meaning(name):
    case, turn = ALL_CASES[name], list(CASES).index(name)
    check(case.source, case.arguments(SIZES, DTYPES[turn // 2 % 2], "cuda"), TILINGS[turn % 2])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_every_code_is_widened_exactly(format, dtype):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16 if format == "int4" else 256, (128, 256), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(16, (128, 16), dtype=torch.uint8, generator=generator) if format == "int4" else None
    if format == "fp8":
        codes = codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn)  # its two NaNs
    scales = torch.randn(128, 16, generator=generator).to(dtype)
    codes = codes.view(torch.int8) if format == "int8" else codes
    weight = from_codes(codes, scales, zeros, format=format, group=16).to("cuda")
    arguments = [torch.eye(256, dtype=dtype, device="cuda"), weight]
    (product,) = check(ALL_CASES["int4"].source, arguments, TILINGS[1]).run(arguments)
    assert torch.equal(product, weight.dequantize().T)


@pytest.mark.hopper
@pytest.mark.parametrize("depth", [8, 320, 8192])
def test_a_split_k_repeats_bit_for_bit_even_with_more_shares_than_steps(depth):
    case = ALL_CASES["int4"]
    arguments = case.arguments({"M": 5, "N": 4099, "K": depth}, device="cuda")
    executable = check(case.source, arguments, TILINGS[0])
    first, *others = (executable.run(arguments)[0] for _ in range(50))
    assert all(torch.equal(first, other) for other in others)
