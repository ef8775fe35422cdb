"""Modules that earlier versions exported, with their results. Users hold such files, so these never change."""

import functools
from pathlib import Path

import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.quantized import quantize
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import draw, load_task
from tests.graph.derivatives.test_gradients import assert_same
from tests.runs.test_export import imported
from tests.runs.test_export_writes import stateful, whole

STORED = Path(__file__).parent / "fixtures" / "exports-0.1"


@functools.cache
def stored(name):
    return getattr(imported(f"stored_{name}", (STORED / f"{name}.py.txt").read_text()), name)


def test_a_joined_pair_gives_the_same_output_and_gradients():
    inputs, expected = torch.load(STORED / "results.pt")["mlp_bias_gelu"]
    out, _ = stored("mlp_bias_gelu")(*(x.requires_grad_() for x in inputs))
    torch.testing.assert_close([out, *torch.autograd.grad(out.sum(), inputs)], expected, rtol=0, atol=0)


def test_a_saved_quantized_weight_gives_the_same_product():
    inputs, expected = torch.load(STORED / "results.pt")["gemm_int4"]
    assert torch.equal(stored("gemm_int4")(*inputs), expected)


@pytest.mark.parametrize("name", ["stateful", "stateful_int4"])
def test_a_plain_call_still_writes_its_input(name):
    x, w, state, expected = whole(3, 32), whole(8, 32), whole(3, 8), whole(3, 8)
    w = quantize(w, "int4", 32) if name == "stateful_int4" else w
    got, want = stored(name)(x, w, state), stateful(*dequantized([x, w, expected]))
    torch.testing.assert_close((got, state), (want, expected), rtol=0.01, atol=0.05)


@pytest.mark.parametrize("under", ["compile", "autograd", "autocast"])
def test_a_write_that_is_not_declared_is_refused_where_it_could_be_lost(under):
    op = torch.compile(stored("stateful"), backend="aot_eager") if under == "compile" else stored("stateful")
    with torch.autocast("cpu", enabled=under == "autocast"), pytest.raises((InputError, RuntimeError), match="again"):
        op(whole(3, 32).requires_grad_(under == "autograd"), whole(8, 32), whole(3, 8))


@pytest.mark.parametrize("name", ["mlp_bias_gelu", "gemm_int4"])
def test_it_still_compiles_whole(name):
    inputs, _ = torch.load(STORED / "results.pt")[name]
    compiled = torch.compile(stored(name), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), stored(name)(*inputs), rtol=0, atol=0)


@pytest.mark.filterwarnings("error::coda_agent.compiler.runtime.gradients.GradientWarning")
def test_a_module_with_derivatives_of_format_1_still_finds_the_values_that_it_saves():
    name = "residual_norm_swiglu"
    text, task = (STORED.with_name("derivatives-1") / f"{name}.py.txt").read_text(), load_task(name)
    arguments = draw(task, {"M": 5, "D": 16, "H": 24})
    arguments = [x.float().requires_grad_() if torch.is_tensor(x) else x for x in arguments]
    assert_same(getattr(imported(f"stored_{name}", text), name), task.reference, arguments)
    with pytest.raises(InputError, match="upgrade coda-agent"):
        imported("newer", text.replace("format=1", "format=2").replace("coda_export::", "coda_export::newer_"))
