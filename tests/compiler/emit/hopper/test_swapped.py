"""The Hopper kernel with swapped operands. The cases of test_primitives.py reach it too, under its first plan."""

import pytest
import torch

from coda_agent.compiler import Target, lower
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.swapped.candidates import swapped_plans, with_producer
from coda_agent.compiler.plan.swapped.geometry import swapped_obstacle
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import parse, verify
from coda_agent.primitives.lanes import place
from coda_agent.quantized import from_codes, quantize
from tests.compiler.cases import CASES, WEIGHT_CASES, assert_matches_meaning

ALL_CASES = CASES | WEIGHT_CASES
H100 = Target.named("sm_90")
SIZES = {"M": 86, "N": 392, "K": 1096}  # no tile divides any of them, and K outlasts a ring
DTYPES = [torch.bfloat16, torch.float16]
# Tokens, columns, step, stages, shares of K, warps.
TILINGS = [(8, 64, 128, 3, 8, 4), (16, 256, 64, 2, 1, 4), (32, 128, 256, 2, 2, 8), (128, 64, 64, 5, 4, 4)]
TILINGS += [(64, 128, 64, 6, 1, 8), (128, 256, 64, 4, 1, 8)]
WEIGHTS = ["k_major", "n_major", "int4", "int4_in_small_groups", "int8", "fp8", "quantized_with_adapter"]

UNSUITED = ["m_major", "both_transposed", "no_product", "combined"]
EPILOGUES = [name for name, case in CASES.items() if case.on_hopper and name not in (*WEIGHTS, *UNSUITED)]


def tiled(tiling, block):
    tokens, columns, step, stages, shares, warps = tiling
    columns = max(min(columns, 256 // 2 ** (block.accumulator_count - 1)), place(block).least_chunk, 16 * warps)
    return Plan("hopper", tokens, columns, step, columns, stages, warps=warps, split_k=shares, swapped=True)


def check(source, arguments, tiling):
    """Every block that the kernel can take runs on it."""
    blocks = enumerate(verify(parse(source), arguments).blocks)
    plans = {
        at: tiled(tiling, block)
        for at, block in blocks
        if not swapped_obstacle(Workload(block, Memory(arguments), H100))
    }
    assert plans
    return assert_matches_meaning(source, arguments, plans=plans)


def candidates(source, arguments):
    return candidate_plans(verify(parse(source), arguments), arguments, H100)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def expert_layer(tokens):
    weights = [quantize(meta(256, *shape), "int4", 64) for shape in ((512, 7168), (7168, 256))]
    return [meta(tokens, 7168), *weights, meta(tokens, 8, dtype=torch.int32), meta(tokens, 8)]


def test_the_4_bit_expert_layer_compiles_to_four_launches_that_neither_spill_nor_serialize():
    source, arguments = ALL_CASES["int4_experts"].source, expert_layer(16)
    executable = lower(verify(parse(source), arguments), arguments, H100)
    assert [launch.kind for launch in executable.launches] == ["route", "gemm", "gemm", "combine"]
    for launch, resources in zip(executable.launches[1:3], executable.resources()[1:3], strict=True):
        assert launch.plan.swapped
        assert (resources.spill_bytes, resources.serialized_wgmma) == (0, False)
        assert resources.registers <= 128  # or fewer than four programs would share a multiprocessor


def test_fp32_scales_compile_without_spills():
    codes, scales = meta(4096, 4096, dtype=torch.float8_e4m3fn), meta(32, 32, dtype=torch.float32)
    weight = from_codes(codes, scales, format="fp8", dtype=torch.bfloat16)
    arguments = [meta(16, 4096), weight]
    executable = lower(verify(parse(ALL_CASES["fp8"].source), arguments), arguments, H100)
    (resources,) = executable.resources()
    assert executable.launches[0].plan.swapped
    assert (resources.spill_bytes, resources.serialized_wgmma) == (0, False)


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", range(len(TILINGS)))
def test_every_tiling_takes_fp32_scales(tiling):
    tokens, weight = ALL_CASES["k_major"].arguments(SIZES, device="cuda")
    codes, scales = weight.T.to(torch.float8_e4m3fn), torch.rand(4, 9, device="cuda")
    weight = from_codes(codes, scales, format="fp8", dtype=torch.bfloat16)
    check(ALL_CASES["fp8"].source, [tokens, weight], TILINGS[tiling])


@pytest.mark.parametrize("tokens", [1, 300, 5000])
def test_an_expert_layers_blocks_share_one_route_under_any_of_their_plans(tokens):
    up, down, _ = candidates(ALL_CASES["int4_experts"].source, expert_layer(tokens))
    assert len({plan.tile_m for plan in (*up, *down)}) == 1


def test_few_tokens_swap_the_operands_and_split_k_only_where_tiles_are_few():
    source = ALL_CASES["int4"].source
    (narrow,), (wide,) = (candidates(source, [meta(3, 4096), meta(width, 4096)]) for width in (576, 50257))
    assert narrow[0].swapped and narrow[0].split_k > 1
    assert wide[0].swapped and wide[0].split_k == 1


@pytest.mark.parametrize("tokens", [(5, 8), (17, 32), (513, 1024)])
def test_a_similar_number_of_tokens_needs_no_other_kernel(tokens):
    source, weight = ALL_CASES["int4"].source, quantize(meta(896, 4864), "int4")

    def kernel(arguments):
        plan = candidates(source, arguments)[0][0]
        (launch,) = lower_with(verify(parse(source), arguments), arguments, H100, {0: plan}).launches
        return launch.source, [(each.type, each.divisibility) for each in launch.work.parameters]

    assert kernel([meta(tokens[0], 4864), weight]) == kernel([meta(tokens[1], 4864), weight])


@pytest.mark.parametrize(("count", "span"), [(8, 64), (5, 16), (3, 128), (2, 256)])
@pytest.mark.parametrize("quantized", [False, True])
def test_the_widest_blocks_that_it_takes_have_a_plan(count, span, quantized):
    names = [f"acc{index}" for index in range(count)]
    source = f"""
def kernel(a, w):
    with gemm(a, {", ".join(["w.T"] * count)}) as ({", ".join(names)}):
        y = store(group_sum({" + ".join(names)}, {span}))
    return y
"""
    arguments = [meta(4096, 512), quantize(meta(512, 512), "int4", 16) if quantized else meta(512, 512)]
    (block,) = verify(parse(source), arguments).blocks
    assert not swapped_obstacle(Workload(block, Memory(arguments), H100))
    assert swapped_plans(Workload(block, Memory(arguments), H100))


def test_a_step_with_one_register_operand_waits_for_its_product():
    """Otherwise the next step would overwrite weights that the tensor core is still reading."""
    source, arguments = ALL_CASES["int4"].source, [meta(128, 1024), quantize(meta(512, 1024), "int4")]
    program = verify(parse(source), arguments)
    one, two = (tiled((64, 128, step, 6, 1, 8), program.blocks[0]) for step in (64, 128))
    assert "swapped.release(0)" in lower_with(program, arguments, H100, {0: one}).launches[0].source
    assert "swapped.release(2)" in lower_with(program, arguments, H100, {0: two}).launches[0].source


@pytest.mark.hopper
@pytest.mark.parametrize("tiling", range(len(TILINGS)))
@pytest.mark.parametrize("name", [*WEIGHTS, "quantized_batches", "int4_experts", "experts_with_any_epilogue"])
def test_every_tiling_computes_the_meaning(name, tiling):
    case = ALL_CASES[name]
    check(case.source, case.arguments(SIZES, DTYPES[tiling % 2], "cuda"), TILINGS[tiling])


def fed_plans(source, arguments, which=0):
    """With the tallest tile, or with the widest."""
    (block,) = verify(parse(source), arguments).blocks
    plans = with_producer(Workload(block, Memory(arguments), H100))
    return {0: next(plan for plan in plans if (plan.tile_m, plan.tile_n) == ((256, 128), (128, 256))[which])}


def test_consumers_that_a_producer_feeds_never_wait_for_each_other_between_steps():
    source, arguments = ALL_CASES["int4"].source, [meta(1000, 4096), quantize(meta(8192, 4096), "int4")]
    executable = lower(verify(parse(source), arguments), arguments, H100, plans=fed_plans(source, arguments))
    (resources,), ptx = executable.resources(), executable.compiled()[0].asm["ptx"]
    assert executable.plans[0].fed and (resources.spill_bytes, resources.serialized_wgmma) == (0, False)
    start = ptx.rindex("mbarrier.try_wait", 0, ptx.index("wgmma.mma_async"))
    assert "bar.sync" not in ptx[start : ptx.index("mbarrier.arrive", start)]


@pytest.mark.hopper
@pytest.mark.parametrize("depth", [40, 1096])
@pytest.mark.parametrize("name", ["int4", "int4_in_small_groups", "int8", "fp8", "quantized_batches"])
@pytest.mark.parametrize("which", [0, -1], ids=["tall", "wide"])
def test_a_plan_with_a_producer_computes_the_meaning_and_repeats(name, depth, which):
    case = ALL_CASES[name]
    arguments = case.arguments(SIZES | {"M": 300, "K": depth}, DTYPES[depth < 64], "cuda")
    executable = assert_matches_meaning(case.source, arguments, plans=fed_plans(case.source, arguments, which))
    assert executable.plans[0].fed
    first, *others = (executable.run(arguments)[0] for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.hopper
@pytest.mark.parametrize("name", EPILOGUES)
def test_every_epilogue_computes_the_meaning(name):
    case, turn = ALL_CASES[name], list(CASES).index(name)
    check(case.source, case.arguments(SIZES, DTYPES[turn // 2 % 2], "cuda"), TILINGS[turn % 2])


@pytest.mark.hopper
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("fp32_scales", [False, True])
def test_every_code_is_widened_exactly(format, dtype, fp32_scales):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16 if format == "int4" else 256, (128, 256), dtype=torch.uint8, generator=generator)
    zeros = torch.randint(16, (128, 16), dtype=torch.uint8, generator=generator) if format == "int4" else None
    if format == "fp8":
        codes = codes.where(codes % 128 != 127, 0).view(torch.float8_e4m3fn)  # its two NaNs
    scales = torch.randn(128, 16, generator=generator).to(torch.float32 if fp32_scales else dtype)
    codes = codes.view(torch.int8) if format == "int8" else codes
    weight = from_codes(codes, scales, zeros, format=format, group=16, dtype=dtype).to("cuda")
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


@pytest.mark.hopper
@pytest.mark.parametrize(("group", "tiling"), [(16, 2), (192, 0), (384, 2), (512, 1)])
def test_groups_need_not_line_up_with_steps(group, tiling):
    tokens, weight = ALL_CASES["k_major"].arguments(SIZES, device="cuda")
    check(ALL_CASES["int4"].source, [tokens, quantize(weight.T, "int4", group)], TILINGS[tiling])
