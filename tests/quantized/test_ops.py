from pathlib import Path

import pytest
import torch

from coda_agent.quantized import QuantizedTensor, from_codes, quantize
from coda_agent.quantized.ops import QuantizedProgramOp
from coda_agent.tasks import builtin_solution, draw, load_task, parse_task
from tests.nn.comparing import error
from tests.quantized.test_checkpoints import block_scaled
from tests.runs.test_export import exported, solved_run

TASK = """name: scaled
inputs: {x: "bf16[M, K]", scale: 0.5, w: {type: "bf16[N, K]", quantized: int4}, span: 4}
reference: |
  def reference(x, scale, w, span):
      return x @ w.T * scale, (x @ w.T + span)
shapes: [{M: 8, N: 128, K: 128}]
"""
PROGRAM = """def kernel(x, scale, w, span):
    with gemm(x, w.T) as acc:
        first, second = store(acc * scale), store(acc + span)
    return first, second
"""


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaled")
    return exported(folder, solved_run(folder / "run", parse_task(TASK), PROGRAM))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_exported_op_never_dequantizes_and_compiles_once_for_every_number_of_rows(scaled, device, monkeypatch):
    compiled = torch.compile(scaled, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    w = quantize(torch.randn(72, 136, device=device).bfloat16(), "int4", 64)
    dense = w.dequantize()
    monkeypatch.delattr(QuantizedTensor, "dequantize")
    for rows, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = torch.randn(rows, 136, device=device).bfloat16()
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            for function in (compiled, scaled):
                want = parse_task(TASK).reference(x.double(), 0.25, dense.double(), 3)
                assert max(map(error, function(x, 0.25, w, 3), want)) < 0.005


def test_an_exported_ops_backward_pass_takes_the_packed_weight_compiled_or_not(scaled, monkeypatch):
    w, x = (
        quantize(torch.randn(72, 136).bfloat16(), "nf4", nested=True),
        torch.randn(5, 136).bfloat16().requires_grad_(),
    )
    want = 1.25 * w.dequantize().double().sum(0).expand_as(x)
    monkeypatch.delattr(QuantizedTensor, "dequantize")
    for function in (scaled, torch.compile(scaled, fullgraph=True, backend="aot_eager")):
        assert error(*torch.autograd.grad(sum(function(x, 0.25, w, 4)).sum(), x), want) < 0.005


@pytest.fixture(scope="module")
def linear():
    """Made as an exported module makes it."""
    source = "def kernel(x, w):\n    with gemm(x, w.mT) as acc:\n        y = store(acc)\n    return y\n"
    op = QuantizedProgramOp("test_quantized::linear", "(Tensor x, Tensor w) -> Tensor", source)
    op.register_fake(lambda x, w: x @ w.mT)
    return op


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_a_weight_that_the_first_release_saved_keeps_its_value_and_its_product(linear, format):
    saved = torch.load(Path(__file__).parent / "fixtures" / "first_format.pt", weights_only=True)[format]
    assert saved["weight"].quantization.format == format
    assert torch.equal(saved["weight"].dequantize(), saved["value"])
    torch.testing.assert_close(linear(saved["x"], saved["weight"]), saved["product"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_kernel_multiplies_by_fp32_scales_without_rounding_them(linear, device):
    codes, scales, value = block_scaled((130, 136))
    identity = torch.eye(136, dtype=torch.bfloat16, device=device)[-16:]
    rounded = from_codes(codes, scales.bfloat16(), format="fp8").to(device)
    exact = from_codes(codes, scales, format="fp8", dtype=torch.bfloat16).to(device)
    assert torch.equal(linear(identity, rounded), rounded.T[-16:])
    for function in (linear, torch.compile(lambda x, w: linear(x, w), fullgraph=True, backend="aot_eager")):
        assert torch.equal(function(identity, exact).cpu(), value.bfloat16().T[-16:])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemm_fp8", "moe_int4"])
def test_an_exported_op_replays_in_a_cuda_graph_on_new_values(name, tmp_path):
    task, sizes = load_task(name), {"M": 16, "N": 256, "K": 512, "T": 16, "D": 256, "H": 128, "E": 8, "k": 2}
    op = exported(tmp_path, solved_run(tmp_path / "run", task, builtin_solution(name)))
    static, fresh = (draw(task, sizes, seed, device="cuda") for seed in (0, 1))
    want, graph = op(*fresh), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = op(*static)
    for place, value in zip(static, fresh, strict=True):
        place.copy_(value)
    graph.replay()
    assert torch.equal(got, want) and error(got, *task.reference(*fresh)) < 0.02
