"""Loaded programs under autograd."""

import contextlib
import copy
import warnings
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import coda_agent
from coda_agent.agent.rewriter import candidates
from coda_agent.compiler import Executable
from coda_agent.compiler.runtime.gradients import GradientWarning
from coda_agent.graph import derivatives
from coda_agent.nn import dropout
from coda_agent.quantized import quantize
from coda_agent.tasks import builtin_solution
from tests.nn.comparing import error
from tests.tasks.samples import make_task

pytestmark = pytest.mark.filterwarnings("error::coda_agent.compiler.runtime.gradients.GradientWarning")

GATED = """def kernel(x, w, stream, scale):
    with gemm(x, w.T) as acc:
        out = store(silu(acc * scale) + tile(stream))
        best = row_argmax(acc)
        total = row_sum(acc)
    return out, best, total
"""
STATEFUL = """def kernel(x, w, state):
    with gemm(x, w.T) as acc:
        out = store(acc * tile(state))
        accumulate(acc, state)
    return out
"""


def gated(x, w, stream, scale):
    z = x @ w.T
    return F.silu(z * scale) + stream, z.argmax(1), z.float().sum(1) if z.dtype.itemsize == 2 else z.sum(1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(source):
        (path := tmp_path_factory.mktemp("program") / "program.py").write_text(source)
        return coda_agent.load(path)

    return load


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def launched(monkeypatch):
    """The programs that have run."""
    programs, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, *a, **k: programs.append(self.program) or run(self, *a, **k))
    return programs


def tensors(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def inputs(rows=5, width=12, depth=8, **options):
    return [*tensors((rows, depth), (width, depth), (rows, width), **options), 0.7]


def gradients(function, arguments, loss=lambda outputs: outputs[0].float().square().sum() + outputs[-1].sum()):
    outputs = function(*arguments)
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return torch.autograd.grad(
        loss(outputs if isinstance(outputs, tuple) else (outputs,)), leaves, materialize_grads=True
    )


def assert_same(function, reference, arguments, **options):
    found, expected = (gradients(each, arguments, **options) for each in (function, reference))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_one_derivative_serves_every_size_and_float(load, device, monkeypatch):
    kernel = load(GATED)
    assert_same(kernel, gated, inputs(device=device))
    monkeypatch.setattr(derivatives, "derive", Mock(side_effect=AssertionError))
    for sizes, scale in [((1, 7, 3), -2.0), ((9, 9, 9), 0.0), ((4, 1, 1), 1.0)]:
        assert_same(copy.deepcopy(kernel), gated, [*inputs(*sizes, device=device)[:3], scale])


def test_an_empty_batch_has_gradients_of_zero(load):
    assert_same(load(GATED), gated, inputs(rows=0))


def test_no_product_is_computed_twice_or_for_a_gradient_that_is_not_needed(load, launched):
    x, w, stream, scale = inputs()
    for arguments, products in [
        ((x, w, stream), 3),
        ((x, w.detach(), stream), 2),
        ((x.detach(), w.detach(), stream), 1),
    ]:
        launched.clear()
        assert_same(load(GATED), gated, [*arguments, scale])
        assert sum(len(block.terms) for program in launched for block in program.blocks) == products
    assert len(launched[0].blocks[0].stores) == 1


def test_logits_are_computed_again_and_not_saved(load, launched, device):
    def reference(x, w, labels):
        return (x @ w.T).logsumexp(1), F.cross_entropy(x @ w.T, labels, reduction="none")

    labels = torch.tensor([3, -100, 0, 11, 3], device=device)
    assert_same(load(builtin_solution("gemm_cross_entropy")), reference, [*inputs(device=device)[:2], labels])
    assert not launched[0].blocks[0].stores


def test_bf16_gradients_are_about_as_near_to_fp64_as_pytorchs(load, device):
    def reference(attended, w_out, stream, gain, w_gate, w_up, eps):
        hidden = stream + attended @ w_out.T
        x = F.rms_norm(hidden, gain.shape, gain, eps)
        return hidden, F.silu(x @ w_gate.T) * (x @ w_up.T)

    narrow = tensors((48, 32), (32, 32), (48, 32), (32,), (40, 32), (40, 32), dtype=torch.bfloat16, device=device)
    exact = gradients(reference, [*(x.detach().double().requires_grad_() for x in narrow), 1e-6])
    ours, eager = (
        gradients(each, [*narrow, 1e-6]) for each in (load(builtin_solution("residual_norm_swiglu")), reference)
    )
    assert all(error(a, right) <= 1.5 * error(b, right) for a, b, right in zip(ours, eager, exact, strict=True))


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y[0].sum() + y[2].sum(),
        lambda y: y[0].T.contiguous()[::2].square().sum() + y[2][0],
        lambda y: y[2].sum(),
    ],
    ids=["expanded", "strided", "missing"],
)
def test_upstream_gradients_may_have_any_strides_or_be_missing(load, loss):
    assert_same(load(GATED), gated, inputs(), loss=loss)


def test_a_tensor_may_be_passed_twice_or_for_a_float(load):
    (x,), (scale,) = tensors((6, 6)), tensors(())
    assert_same(lambda x, scale: load(GATED)(x, x, x, scale), lambda x, scale: gated(x, x, x, scale), [x, scale])


def test_dropout_has_the_same_mask_in_both_passes(load, device):
    def reference(x, w, bias, stream, p, seed):
        return stream + dropout(x @ w.T + bias, p, seed)

    given, seed = tensors((5, 8), (12, 8), (12,), (5, 12), device=device), torch.tensor(-(2**40), device=device)
    for p in (0.5, 1.0):
        assert_same(load(builtin_solution("gemm_dropout_residual")), reference, [*given, p, seed])


def test_only_a_tensor_that_the_backward_pass_reads_may_not_change(load):
    x, w, stream = (x * 1 for x in inputs()[:3])
    out, _, total = load(GATED)(x, w, stream, 0.7)
    stream += 1
    out *= 2
    (out.sum() + total.sum()).backward(retain_graph=True)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (out.sum() + total.sum()).backward()


def test_a_second_derivative_is_an_error(load):
    x, *others = inputs()
    with pytest.raises(RuntimeError, match="cannot be differentiated again"):
        torch.autograd.grad(load(GATED)(x, *others)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_can_be_checkpointed_under_autocast(load, reentrant):
    arguments = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        out, _, total = checkpoint(load(GATED), *arguments, use_reentrant=reentrant)
        (out.square().sum() + total.sum()).backward()
    torch.testing.assert_close([x.grad for x in arguments[:3]], list(gradients(gated, arguments)), rtol=1e-4, atol=1e-4)


def compiled(function, device, **options):
    return torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager", **options)


def test_it_compiles_whole_and_once_for_every_size(load, device):
    kernel = load(GATED)
    function = compiled(lambda x, w, stream: kernel(x.sin(), w, stream, 0.7), device, dynamic=True)
    for at, sizes in enumerate([(5, 12, 8), (9, 4, 16)]):
        with torch.compiler.set_stance("fail_on_recompile") if at else contextlib.nullcontext():
            assert_same(
                function, lambda x, w, stream: gated(x.sin(), w, stream, 0.7), inputs(*sizes, device=device)[:3]
            )


@pytest.mark.parametrize("compiling", [False, True])
def test_a_gradient_flows_into_and_out_of_a_written_input(load, compiling, device):
    def ours(x, w, start):
        return kernel(x, w, state := start * 1), state

    def reference(x, w, start):
        return x @ w.T * start, start + x @ w.T

    kernel = load(STATEFUL)
    assert_same(compiled(ours, device) if compiling else ours, reference, inputs(device=device)[:3])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_write_is_made_with_its_result_ignored(load, mode, device):
    def ignoring(x, w, state):
        kernel(x, w, state)

    kernel, (x, w, start, _) = load(STATEFUL), inputs(device=device)
    with mode():
        compiled(ignoring, device)(x, w, state := start.clone())
        torch.testing.assert_close(state, start + x @ w.T)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "nf4"])
def test_an_inputs_gradient_is_a_product_with_the_packed_weight(load, device, format, monkeypatch):
    x, w = tensors((5, 64), (16, 64), dtype=torch.bfloat16, device=device)
    packed = quantize(w.detach(), format, 32)
    wanted = gradients(lambda x, w: x @ w.T, [x, packed.dequantize()])[0]
    monkeypatch.setattr(type(packed), "dequantize", lambda _: pytest.fail("PyTorch dequantized it"))
    assert error(gradients(load(builtin_solution("gemm_int4")), [x, packed])[0], wanted) < 0.01


def test_pytorch_computes_what_no_program_can_and_says_so_once(load, device):
    def reference(x, table, ids, w):
        return torch.einsum("tk,tnk->tn", x, w[ids]) * table[ids]

    source = "def kernel(x, table_, ids, w):\n    with gemm(x, w.mT, experts=ids) as acc:\n"
    kernel = load(f"# on {device}\n{source}        y = store(acc * table(table_, ids))\n    return y")
    x, table, w = tensors((5, 8), (3, 16), (3, 16, 8), device=device)
    arguments = [x, table, torch.tensor([2, 0, 2, 2, 0], device=device), w]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(kernel, reference, arguments)
        assert_same(compiled(kernel, device), reference, arguments)
    (said,) = [str(each.message) for each in caught if each.category is GradientWarning]
    assert "experts" in said


def test_a_wrong_program_from_the_rewriter_is_not_trusted(load, monkeypatch):
    programs = derivatives.rewriting.programs
    monkeypatch.setattr(derivatives.rewriting, "programs", lambda *a: [x.replace("3.0", "3.001") for x in programs(*a)])
    kernel = load("def kernel(x):\n    with tiles(x) as t:\n        y = store(t * 3.0)\n    return y")
    with pytest.warns(GradientWarning, match="failed its check"):
        assert_same(kernel, lambda x: x * 3, tensors((4, 6)))


@pytest.mark.gpu
def test_both_passes_replay_in_a_cuda_graph(load):
    kernel, arguments = load(GATED), inputs(300, 264, 128, dtype=torch.bfloat16, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(kernel, arguments)
    with torch.cuda.graph(graph, stream=stream):
        found = gradients(kernel, arguments)
    with torch.no_grad():
        arguments[0].mul_(0.5)
    graph.replay()
    torch.testing.assert_close(found, gradients(kernel, arguments), rtol=0, atol=0)


def test_a_value_at_a_clamps_bound_gets_the_whole_gradient(load):
    kernel = load(
        STATEFUL.replace("acc * tile(state)", "acc + clamp(tile(state), 0.0, 1.0)").replace("accumulate", "#")
    )
    x, w, state, _ = inputs()
    arguments = [x, w, state.detach().round().requires_grad_()]
    assert_same(kernel, lambda x, w, state: x @ w.T + state.clamp(0.0, 1.0), arguments)


def test_the_rewriters_clamp_shares_no_gradient_with_a_tensor_that_is_its_bound(load):
    task = make_task({"x": "fp32[M, N]", "low": "fp32[M, N]"}, "return x.clamp(min=low)", {"M": 64, "N": 64})
    arguments = [x.detach().round().requires_grad_() for x in tensors((5, 12), (5, 12))]
    kernel = load(candidates(task)[0])
    torch.testing.assert_close(*(torch.autograd.grad(f(*arguments).sum(), arguments) for f in (kernel, torch.clamp)))


def test_a_compiled_call_takes_a_second_float(load):
    kernel = load(GATED)
    function = compiled(lambda *arguments: kernel(*arguments), "cpu")
    for scale in (0.7, 0.3, -2.0):
        assert_same(function, gated, [*inputs()[:3], scale])


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_a_derivative_is_found_while_anomalies_are_detected(load):
    with torch.autograd.detect_anomaly():
        assert_same(load(GATED.replace("total", "summed")), gated, inputs())
        assert torch.is_anomaly_enabled()
