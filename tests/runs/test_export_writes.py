"""Exported ops whose programs write an input."""

import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.quantized import quantize
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import parse_task
from tests.runs.test_export import exported, solved_run

TASK = """name: stateful
inputs: {x: "bf16[M, K]", w: {type: "bf16[N, K]"}, state: "bf16[M, N]"}
reference: |
  def reference(x, w, state):
      out = (x @ w.T) * state.clone()
      state += x @ w.T
      return out
shapes: [{M: 8, N: 128, K: 128}]
"""
FORWARD = """def kernel(x, w, state):
    with gemm(x, w.T) as acc:
        out = store(acc * tile(state))
        accumulate(acc, state)
    return out
"""
BACKWARD = """def kernel(x, w, state, d_out):
    with tiles(d_out) as d:
        d_acc = store(d * tile(state))
    with gemm(d_acc, w) as acc:
        d_x = store(acc)
    return d_x
"""
PASSING_BACK = (
    "def kernel(x, w, state, d_state):\n    with gemm(d_state, w) as acc:\n        d_x = store(acc)\n    return d_x\n"
)


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    def export(task, forward, backward=None):
        folder = tmp_path_factory.mktemp("export")
        runs = [solved_run(folder / "forward", parse_task(task), forward)]
        if backward:
            runs.append(solved_run(folder / "backward", parse_task(task + "gradients: [x]"), backward))
        return exported(folder, *runs)

    returning = TASK.replace("return out", "return state")
    return {
        "stateful": export(TASK, FORWARD, BACKWARD),
        "stateful_int4": export(TASK.replace('K]"}', 'K]", quantized: int4}'), FORWARD),
        "returning": export(returning, FORWARD.replace("return out", "return state"), PASSING_BACK),
        "slicing": export(returning, FORWARD.replace("return out", "return state[:8]")),
    }


def whole(*shape, dtype=torch.bfloat16):
    """Small whole numbers, so that every result is exact."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


def stateful(x, w, state):
    out = (x @ w.T) * state.clone()
    state += x @ w.T
    return out


@pytest.mark.parametrize("name", ["stateful", "stateful_int4"])
@pytest.mark.parametrize(
    ("backend", "device"), [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)]
)
def test_a_write_survives_compiling_with_the_result_ignored(ops, name, backend, device):
    x, w, state = (tensor.to(device) for tensor in (whole(3, 32), whole(8, 32), whole(3, 8)))
    w, op = quantize(w, "int4", 32) if name == "stateful_int4" else w, ops[name]
    expected = state.clone()
    stateful(*dequantized([x, w, expected]))

    def ignoring(x, w, state):
        op(x, w, state)

    torch.compile(ignoring, fullgraph=True, backend=backend)(x, w, state)
    torch.testing.assert_close(state, expected, rtol=0.01, atol=0.05)


@pytest.mark.parametrize("compiled", [False, True])
def test_under_autocast_an_fp32_input_is_updated_in_fp32(ops, compiled):
    x, w, state = whole(3, 32, dtype=torch.float32), whole(8, 32, dtype=torch.float32), torch.full((3, 8), 2.0**-12)
    op = torch.compile(ops["stateful"], fullgraph=True, backend="aot_eager") if compiled else ops["stateful"]
    with torch.autocast("cpu", torch.bfloat16):
        op(x, w, state)
    assert torch.equal(state, x @ w.T + 2.0**-12)


def test_autograd_notices_the_write(ops):
    state, gain = whole(3, 8), whole(3, 8).requires_grad_()
    loss = (gain * state).sum()
    ops["stateful"](whole(3, 32), whole(8, 32), state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        ops["stateful"](whole(3, 32), whole(8, 32), gain)
    assert torch.equal(gain, whole(3, 8))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_reads_the_values_from_before_the_write(ops, compiled):
    def step(function, x):
        state = torch.ones(3, 8, dtype=x.dtype) * 2
        return function(x, w, state), state.detach()

    x, w = whole(3, 32).requires_grad_(), whole(8, 32)
    ours = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    got, want = ours(ops["stateful"], x), step(stateful, x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out, _ in (got, want)))


def test_a_gradient_through_the_written_input_is_an_error(ops):
    state = whole(3, 8)
    ops["stateful"](whole(3, 32).requires_grad_(), whole(8, 32), state)
    with pytest.raises(RuntimeError, match="none for an input that it wrote"):
        state.sum().backward()


@pytest.mark.parametrize("mode", ["eager", "autograd", "static", "dynamic"])
def test_an_overlap_is_named(ops, mode):
    op, x = ops["stateful"], whole(8, 8)
    if mode in ("static", "dynamic"):
        op = torch.compile(op, fullgraph=True, dynamic=mode == "dynamic", backend="aot_eager")
    with pytest.raises((InputError, RuntimeError), match="argument 3, whose memory overlaps argument 1"):
        op(x, whole(8, 8).requires_grad_(mode == "autograd"), x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("differentiated", [False, True])
def test_a_written_input_that_is_returned_is_that_input(ops, compiled, differentiated):
    def twice(x, w, start):
        state = start * 1
        ops["returning"](x, w, ops["returning"](x.detach(), w, state))
        return state

    x, w, start = whole(3, 32).requires_grad_(differentiated), whole(8, 32), whole(3, 8)
    state = (torch.compile(twice, fullgraph=True, backend="aot_eager") if compiled else twice)(x, w, start)
    assert torch.equal(state, start + 2 * x @ w.T)
    if differentiated:
        assert torch.equal(*torch.autograd.grad(state.sum(), x), w.sum(0).expand(3, 32))


def test_a_slice_that_is_the_whole_input_at_the_tasks_sizes_stays_a_slice(ops):
    state = whole(12, 8)
    assert torch.equal(ops["slicing"](whole(12, 32), whole(8, 32), state), state[:8])


@pytest.mark.parametrize(
    ("backend", "device"), [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)]
)
def test_a_derived_gradient_flows_through_a_write_and_past_a_quantized_weight(ops, backend, device):
    def step(function, x, w):
        state = torch.full((3, 8), 2.0, dtype=x.dtype, device=device)
        return (function(x, w, state) + state).float().sum()

    x, w = whole(3, 32).to(device).requires_grad_(), quantize(whole(8, 32).to(device), "int4", 32)
    losses = torch.compile(step, fullgraph=True, backend=backend)(ops["stateful_int4"], x, w), step(stateful, x, w)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses), rtol=0.01, atol=0.05)
