"""Quantized weights in compiled graphs."""

import bitsandbytes as bnb
import pytest
import torch
import torch.nn.functional as F

from coda_agent.graph.backend.op import Caller
from coda_agent.primitives.ir import quantization_of
from coda_agent.quantized import quantize
from tests.nn.comparing import error


def of_bitsandbytes():
    layer = bnb.nn.Linear4bit(64, 48, False, torch.bfloat16, compress_statistics=False, quant_type="fp4")
    return layer.half().to("cpu")


def of_ours():
    weight = quantize(torch.randn(48, 64) / 8, "int4", 32)
    return lambda x: F.linear(x, weight)


@pytest.mark.parametrize("make", [of_bitsandbytes, of_ours])
def test_both_passes_get_the_packed_weight_and_its_value_is_not_saved(make, monkeypatch):
    def call(caller, arguments, *rest):
        handed.append([x.dtype for x in arguments if quantization_of(x)])
        return original(caller, arguments, *rest)

    def step(function):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
        return y, *torch.autograd.grad(y, x, torch.ones_like(y))

    layer, x, handed, saved, original = make(), torch.randn(5, 64, requires_grad=True), [], [], Caller.__call__
    monkeypatch.setattr(Caller, "__call__", call)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()) or tensor, lambda x: x):
        found = step(torch.compile(lambda x: layer(x).tanh(), backend="coda", fullgraph=True))
    assert handed == [[torch.bfloat16]] * 2
    assert saved and 48 * 64 not in saved
    assert all(error(ours, theirs) < 0.01 for ours, theirs in zip(found, step(lambda x: layer(x).tanh()), strict=True))


def test_a_weight_that_is_not_only_multiplied_is_dequantized_for_its_region():
    def model(x):
        return (x @ weight.T) * weight[:, 0]

    weight, x = quantize(torch.randn(48, 64), "nf4"), torch.randn(5, 64)
    assert error(torch.compile(model, backend="coda", fullgraph=True)(x), model(x)) < 1e-5
