"""What the forward pass saves."""

import pytest
import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from coda_agent.graph.backend import compile_graph
from tests.graph.saving.layers import FFN, HEAD, LAYERS, B, D, Passes, T, draw, gated, plain, rms_norm, step

aten = torch.ops.aten


def products(graph):
    return sum(node.target in (aten.mm.default, aten.addmm.default) for node in graph.graph.nodes)


def split(function, shapes, dtype=torch.float64, **options):
    """In fp64, it also compares the results and the gradients with autograd's."""
    passes = Passes(function, **options)
    found = step(passes, draw(shapes, dtype))
    if dtype == torch.float64:
        torch.testing.assert_close(found, step(function, draw(shapes, dtype)), rtol=1e-9, atol=1e-9)
    return passes


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("swiglu", [D, FFN, FFN]),  # the stream, the gate and `up`: neither the norm's output nor the activation
        ("spelt gelu", [D, FFN, FFN]),  # the stream, the activation and its slope
        ("gelu", [D, FFN, FFN]),
        ("relu", [D, FFN]),  # its value gives its slope
        ("tanh", [D, FFN]),
        ("rope", [HEAD, D]),  # the products, before their norms
    ],
)
def test_only_what_no_epilogue_can_make_again_is_saved(name, widths):
    ours, theirs = split(*LAYERS[name]), split(*LAYERS[name], partitioner=min_cut_rematerialization_partition)
    assert ours.saved() == widths and sum(widths) < sum(theirs.saved())
    assert (products(ours.forward), products(ours.backward)) == (products(theirs.forward), products(theirs.backward))


@pytest.mark.parametrize(("dtype", "hoisted"), [(torch.bfloat16, True), (torch.float16, False)])
def test_a_slope_is_taken_in_the_forward_pass_unless_fp16_might_lose_it(dtype, hoisted):
    passes = split(*LAYERS["gelu"], dtype)
    assert bool(passes.backward.graph.find_nodes(op="call_function", target=aten.erf.default)) != hoisted
    assert passes.saved() == [D, *[FFN] * (1 + hoisted)]


class Clipped(torch.autograd.Function):
    """Its backward pass is not linear in the gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.gelu(x)

    @staticmethod
    def backward(ctx, d):
        scaled = d * torch.sigmoid(*ctx.saved_tensors)
        return scaled * scaled + scaled * ctx.saved_tensors[0] + 1


@pytest.mark.parametrize(
    "activation",
    [Clipped.apply, lambda x: F.gelu(x) + F.silu(x).flip(-1), lambda x: F.gelu(x) * x.mean(-1, keepdim=True)],
    ids=["not linear", "two gradients", "a statistic"],
)
def test_a_gradient_that_is_no_one_slope_keeps_its_value(activation):
    split(lambda *arguments: plain(*arguments, activation=activation), LAYERS["gelu"][1])


def test_a_residual_stream_is_not_added_up_from_its_start():
    def stack(x, gain, w):
        for _ in range(6):
            x = x + rms_norm(F.linear(rms_norm(x, gain), w), gain)
        return x

    assert len(split(stack, [(B, T, D), (D,), (D, D)]).saved()) == 6 + 5  # each product, and each sum that a norm reads


def test_nothing_is_made_again_from_an_input_that_the_forward_pass_overwrites():
    def layer(x, gain, w, shift):
        out = F.linear(rms_norm(x, gain) + shift, w)
        shift.mul_(3)
        return out

    def gradients(function):
        return step(function, [*draw([(B, T, D), (D,), (D, D)], torch.float64), torch.ones(D, dtype=torch.float64)])

    torch.testing.assert_close(gradients(torch.compile(layer, backend=compile_graph)), gradients(layer))


def test_a_checkpoint_saves_only_its_inputs():
    def layer(*arguments):
        return checkpoint(gated, *arguments, use_reentrant=False)

    saved, arguments = [], draw(LAYERS["swiglu"][1], torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()) or x, lambda x: x):
        torch.compile(layer, backend=compile_graph)(*arguments)
    assert saved and set(saved) <= {x.data_ptr() for x in arguments}


@pytest.mark.parametrize("name", ["swiglu", "gelu"])
def test_a_small_memory_budget_leaves_nothing_that_must_be_saved(name):
    with config.patch(activation_memory_budget=0.01):
        assert split(*LAYERS[name]).saved() == []


def test_a_slope_is_saved_at_any_number_of_tokens():
    compiled, (_, _, *weights) = torch.compile(plain, backend=compile_graph), LAYERS["gelu"][1]
    for tokens in (T, T + 3):  # the second call makes it a variable
        shapes, saved = [(B, tokens, D), (B, tokens, D), *weights], []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            found = step(compiled, draw(shapes, torch.float64))
        torch.testing.assert_close(found, step(plain, draw(shapes, torch.float64)))
        assert sum(x.numel() == B * tokens * FFN for x in saved) == 2
