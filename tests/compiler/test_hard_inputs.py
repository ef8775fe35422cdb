"""Inputs of the kinds that have broken other libraries' kernels, each with its right result, on every back end."""

import math

import pytest
import torch
import torch.nn.functional as F

from coda_agent.compiler import Kernel
from coda_agent.errors import ProgramError
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution
from tests.compiler.cases import CASES, assert_matches_meaning

BARE = "def kernel(a, w):\n    with gemm(a, w.T) as acc:\n        y = store(acc)\n    return y"
LOSS = """
def kernel(a, w, mask, labels):
    with gemm(a, w.T) as acc:
        logits = acc + per_column(mask)
        lse, picked = row_logsumexp(logits), pick(logits, labels)
    losses = where(labels == -100, 0, lse - picked)
    return losses, sum(losses) / sum(labels != -100)
"""


class Machine:
    def __init__(self, device, backend):
        self.device, self.backend = device, backend

    def kernel(self, source):
        return Kernel(source, self.backend, tune=False)

    def randn(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(self.device, dtype)

    def full(self, shape, value, dtype=torch.bfloat16):
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def loss(self, mask, labels):
        a, w = self.full((len(labels), 8), 0.0), self.randn(len(mask), 8)
        return a, w, torch.tensor(mask, device=self.device), torch.tensor(labels, device=self.device)


@pytest.fixture(
    params=[
        pytest.param(("cpu", None), id="interpreter"),
        pytest.param(("cuda", "portable"), id="portable", marks=pytest.mark.gpu),
        pytest.param(("cuda", "hopper"), id="hopper", marks=pytest.mark.hopper),
    ]
)
def on(request):
    return Machine(*request.param)


def test_rows_may_lie_past_2_to_the_31(on):
    # On the CPU, pages that are never touched cost nothing.
    a, x = (torch.empty_strided((3, 16), (2**30, 1), dtype=torch.bfloat16, device=on.device) for _ in range(2))
    a.copy_(on.randn(3, 16))
    x.copy_(on.randn(3, 16) + 1)
    w, expected = on.randn(16, 16), x.float()
    expected += a.float() @ w.float().T
    on.kernel("def kernel(a, w, x):\n    with gemm(a, w.T) as z:\n        y = accumulate(z, x)\n    return y")(a, w, x)
    torch.testing.assert_close(x, expected.bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["portable", pytest.param("hopper", marks=pytest.mark.hopper)])
def test_logits_may_have_more_than_2_to_the_31_elements(backend):
    on = Machine("cuda", backend)
    a, w = on.randn(32768, 64), on.randn(128256, 64)
    logits = on.kernel(BARE)(a, w)
    rows = torch.tensor([0, 16743, 16744, 32767], device="cuda")
    torch.testing.assert_close(logits[rows], (a[rows].double() @ w.double().T).bfloat16(), rtol=2**-7, atol=1e-3)


def test_ignored_labels_cost_nothing_and_do_not_count(on):
    losses, mean = on.kernel(LOSS)(*on.loss([0.0] * 5, [-100, 1, 2, -100]))
    assert losses.tolist() == pytest.approx([0, 1.6094, 1.6094, 0], abs=1e-4)
    assert mean.item() == pytest.approx(1.6094, abs=1e-4)


def test_all_labels_may_be_ignored(on):
    losses, mean = on.kernel(LOSS)(*on.loss([0.0] * 5, [-100] * 4))
    assert losses.tolist() == [0, 0, 0, 0]
    assert math.isnan(mean.item())  # as in PyTorch


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_label_out_of_range_raises_or_gives_nan(on, label):
    kernel, arguments = on.kernel(LOSS), on.loss([0.0] * 5, [1, label, 2, 0])
    with pytest.raises(IndexError, match=f"index {label} is out of range for size 5"):
        kernel(*arguments)
    losses, _ = kernel.executable(*arguments).run(arguments, check=False)
    assert losses.isnan().tolist() == [False, True, False, False]


@pytest.mark.gpu
def test_a_label_out_of_range_is_nan_under_a_cuda_graph():
    on = Machine("cuda", None)
    kernel, arguments, graph = on.kernel(LOSS), on.loss([0.0] * 5, [1, 4, 2, 0]), torch.cuda.CUDAGraph()
    kernel(*arguments)
    with torch.cuda.graph(graph):
        losses, _ = kernel(*arguments)
    arguments[3][1] = 5
    graph.replay()
    assert losses.isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("position", [50, -1, 2**40])
def test_a_position_out_of_range_raises_or_gives_nan(on, position):
    case = CASES["adjacent_rope"]
    kernel, arguments = on.kernel(case.source), case.arguments({"M": 3, "N": 32, "K": 8}, device=on.device)
    arguments[-1][1] = position
    with pytest.raises(IndexError, match="out of range for size 50"):
        kernel(*arguments)
    (rotated,) = kernel.executable(*arguments).run(arguments, check=False)
    assert rotated.isnan().sum(1).tolist() == [0, 32, 0]


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_whole_tiles_of_logits_may_be_masked(on, masked):
    losses, _ = on.kernel(LOSS)(*on.loss([masked] * 512 + [0.0], [512, 512]))
    assert losses.tolist() == [0, 0]


def test_fp16_may_overflow_between_a_norms_factors(on):
    source = """
def kernel(h, gain, w):
    with tiles(h) as t:
        rstd = rsqrt(row_mean(t * t) + 1e-6)
    with tiles(h) as t:
        normal = store(t * per_column(gain) * per_row(rstd))
    with gemm(normal, w.T) as acc:
        y = store(acc)
    return y
"""
    h, gain, w = (
        on.full(shape, value, torch.float16) for shape, value in [((2, 64), 300), ((64,), 300), ((8, 64), 2**-6)]
    )
    assert on.kernel(source)(h, gain, w).unique().tolist() == [300]


@pytest.mark.parametrize(("rows", "width"), [(7, 769), (129, 257), (1, 1), (65, 513)])
def test_widths_may_be_odd_or_one_past_a_power_of_two(on, rows, width):
    arguments = [on.randn(rows, 72), on.randn(width, 72), on.randn(rows, width), on.randn(width), 1e-6]
    assert_matches_meaning(builtin_solution("gemm_residual_rmsnorm"), arguments, on.backend)


def test_sums_are_kept_in_fp32(on):
    source = "def kernel(a, w):\n    with gemm(a, w.T) as z:\n        s = column_sum(z)\n    return cast(s, bf16)"
    assert on.kernel(source)(on.full((8192, 8), 1.0), on.full((3, 8), 0.125)).tolist() == [8192] * 3


def test_padded_lanes_stay_out_of_a_reduction_after_a_map_that_moves_zero(on):
    source = """
def kernel(a, w):
    with gemm(a, w.T) as z:
        out = row_sum(exp(z)), column_sum(1 / z), row_min(z), column_max(-z), row_var(z + 1000), row_logsumexp(-z)
    return out
"""
    outputs = on.kernel(source)(on.full((5, 8), 1.0), on.full((3, 8), 0.25))
    expected = [3 * math.e**2, 2.5, 2, -2, 0, math.log(3) - 2]
    assert [output.unique().item() for output in outputs] == pytest.approx(expected, rel=1e-5)


def test_maps_survive_extreme_arguments(on):
    functions = {"sigmoid": torch.sigmoid, "silu": F.silu, "tanh": torch.tanh, "softplus": F.softplus, "mish": F.mish}
    functions |= {
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "elu": F.elu,
        "sin": torch.sin,
        "cos": torch.cos,
    }
    stores = ", ".join(f"store({name}(z + per_column(v)), dtype=fp32)" for name in functions)
    source = f"def kernel(a, w, v):\n    with gemm(a, w.T) as z:\n        out = {stores}\n    return out"
    v = torch.tensor(
        [-3e7, -1e4, -200, -88, -20, -1e-7, 0, 1e-20, 0.29, 20, 89, 200, 131071, math.nan], device=on.device
    )
    outputs = on.kernel(source)(on.full((1, 8), 0.0), on.randn(len(v), 8), v)
    for output, function in zip(outputs, functions.values(), strict=True):
        torch.testing.assert_close(output[0], function(v.double()).float(), rtol=2e-5, atol=1e-30, equal_nan=True)


def test_erf_and_gelu_are_accurate_everywhere(on):
    x = torch.cat([torch.linspace(-30, 30, 4001), torch.logspace(-20, 20, 200)]).to(on.device)[None]
    source = "def kernel(x):\n    with tiles(x) as t:\n        out = store(erf(t)), store(gelu(t))\n    return out"
    erf, gelu = on.kernel(source)(x)
    torch.testing.assert_close(erf, x.double().erf().float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(gelu, F.gelu(x.double()).float(), rtol=1e-6, atol=3e-7)


def test_a_nan_reaches_every_statistic_of_its_row(on):
    case = CASES["row_statistics"]
    a, w = case.arguments({"M": 3, "N": 300, "K": 8}, device=on.device)
    w[200, 0] = math.nan
    assert all(output.isnan().all() for output in on.kernel(case.source)(a, w))


@pytest.mark.parametrize("shape", [(0, 16, 8), (5, 0, 8), (5, 16, 0)], ids=str)
def test_empty_tensors_give_an_empty_result_or_the_epilogue_of_zeros(on, shape):
    rows, width, depth = shape
    source = """
def kernel(a, w):
    with gemm(a, w.T) as z:
        y, across, down = store(exp(z)), row_sum(exp(z)), column_sum(exp(z))
    return y, across, down, sum(across)
"""
    backend = None if on.backend == "hopper" else on.backend  # which hands empty operands on
    y, across, down, total = Kernel(source, backend)(on.full((rows, depth), 0.0), on.full((width, depth), 0.0))
    assert torch.equal(y, on.full((rows, width), 1.0))
    assert (across.tolist(), down.tolist(), total.item()) == ([width] * rows, [rows] * width, rows * width)


def test_tuning_accumulates_only_once(on):
    size = 2048 if on.device == "cuda" else 16  # on a GPU, large enough to be tuned
    total = on.full((size, size), 1.0, torch.float32)
    Kernel(CASES["accumulation"].source, on.backend)(on.full((size, 512), 1.0), on.full((size, 512), 1.0), total)
    assert total.unique().tolist() == [513]


def test_results_repeat_bit_for_bit(on):
    case = CASES["column_statistics"]
    kernel, arguments = on.kernel(case.source), case.arguments({"M": 700, "N": 24, "K": 16}, device=on.device)
    assert all(map(torch.equal, kernel(*arguments), kernel(*arguments)))


def test_broadcast_and_offset_views_are_read_as_they_are(on):
    case = CASES["tile_inputs"]
    a, w = on.randn(40, 72)[3:, 8:], on.randn(48, 128)[::2, :64]
    x, y, z = on.randn(24).expand(37, 24), on.randn(37, 1).expand(37, 24), on.randn(75, 50)[1::2, 1:49:2]
    assert_matches_meaning(case.source, [a, w, x, y, z], on.backend)


def test_a_block_with_no_columns_refuses_a_store_that_it_would_skip():
    source = "def kernel(a, w, c):\n    with gemm(a, w.T) as acc:\n        store(1.0, into=c)\n    return c"
    with pytest.raises(ProgramError, match="does not line up"):
        verify(parse(source), [torch.ones(3, 4), torch.ones(0, 4), torch.ones(3, 1)])
