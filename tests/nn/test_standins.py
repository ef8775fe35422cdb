"""A fused model among other libraries' wrappers, replacements and replicas."""

import copy
import functools
import importlib

import accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

from coda_agent import nn
from tests.nn.comparing import error
from tests.nn.models import VOCABULARY, assert_trains_alike, batch, linear_flops, tiny, with_fused_copy

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("traced")]


@pytest.mark.parametrize(
    "order",
    [
        "fuse prepare fuse",
        "prepare fuse",
        "fuse prepare unfuse",
        "prepare fuse unfuse",
        "fuse prepare unfuse fuse",
        "fuse prepare unwrap",
        "prepare fuse unwrap",
        "prepare unwrap fuse",
    ],
)
def test_fuse_unfuse_and_accelerate_each_take_effect_in_any_order(order, accelerator_state):
    accelerator, model, order = accelerate.Accelerator(mixed_precision="bf16", cpu=True), tiny(), order.split()
    unwrap = functools.partial(accelerator.unwrap_model, keep_fp32_wrapper=False)
    steps, autocast = {"fuse": nn.fuse, "unfuse": nn.unfuse, "prepare": accelerator.prepare, "unwrap": unwrap}, []
    model.model.embed_tokens.register_forward_hook(lambda *_: autocast.append(torch.is_autocast_enabled("cpu")))
    plain = linear_flops(model)
    for step in order:
        model = steps[step](model)
    assert linear_flops(model) == (plain if order[-1] == "unfuse" else 0)
    assert autocast[-1] == ("unwrap" not in order)


class Halved(ModelHook):
    def post_forward(self, module, output):
        return output / 2


def halve_in_a_closure(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs) / 2


@pytest.mark.parametrize("wrap", [halve_in_a_closure, lambda module: add_hook_to_module(module, Halved())])
def test_a_layer_that_was_wrapped_first_is_fused_beneath_its_wrapper(wrap):
    model = tiny()
    fused = copy.deepcopy(model)
    for each in (model, fused):
        wrap(each.model.layers[0])
    assert_trains_alike(model, nn.fuse(fused), batch())
    assert linear_flops(fused) == 0
    assert linear_flops(nn.unfuse(fused)) == linear_flops(model)


def test_a_forward_that_never_calls_the_layers_own_is_named():
    model = nn.fuse(tiny())
    layer = model.model.layers[0]
    layer.forward = functools.partial(layer.forward)
    nn.fuse(model)
    layer.forward = lambda hidden_states, **_: hidden_states
    with pytest.warns(UserWarning, match="left model.layers.0 unfused: .* another `forward`"):
        nn.fuse(model)


def test_plain_replacements_are_fused_by_the_next_call():
    (model, fused), other = with_fused_copy(tiny()), tiny()
    for each in (model, fused):
        new = copy.deepcopy(other)
        each.model.layers[0], each.model.norm, each.lm_head = new.model.layers[0], new.model.norm, new.lm_head
    assert_trains_alike(model, fused, batch())
    assert linear_flops(fused) == 0
    assert linear_flops(nn.unfuse(fused)) == linear_flops(model)


def test_one_layer_may_be_unfused():
    model = nn.fuse(tiny())
    nn.unfuse(model.model.layers[0])
    assert linear_flops(model) == linear_flops(tiny()) - 2 * batch()["labels"].numel() * 32 * VOCABULARY


def test_a_replica_for_data_parallel_uses_its_own_weights(monkeypatch):
    """`replicate` is PyTorch's, but for its broadcast, which needs GPUs. Here that doubles each weight."""
    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", lambda xs, *_, **__: [[2 * x for x in xs]])
    (model, fused), inputs = with_fused_copy(tiny()), batch() | {"num_items_in_batch": torch.tensor([[16]])}

    def replica(model):
        return replicating.replicate(model, [0])[0]

    with torch.no_grad():
        got, want = replica(fused)(**inputs).loss, replica(model)(**inputs).loss
    assert got.shape == want.shape and error(got, want) < 1e-5
    assert_trains_alike(model, fused, inputs, replica(fused), replica(model))
    assert linear_flops(replica(fused)) == 0


@pytest.mark.gpu
def test_data_parallel_gives_the_gradients_of_the_whole_batch():
    model, fused = with_fused_copy(tiny(use_cache=False).cuda())
    inputs, devices = batch(device="cuda"), [0, torch.cuda.device_count() - 1]
    parallel = torch.nn.DataParallel(fused, devices)
    assert_trains_alike(model, fused, inputs, lambda **inputs: type(y := parallel(**inputs))(loss=y.loss.mean()))
