"""The traps in compiling a layer. No test resets Dynamo, since no user does."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama as llama

from coda_agent import nn
from coda_agent.graph.backend import compile_graph
from coda_agent.graph.library import Library
from coda_agent.nn.fusing import parts
from coda_agent.nn.fusing.options import Options
from tests.nn.comparing import assert_same, error
from tests.nn.models import (
    assert_trains_alike,
    batch,
    linear_flops,
    loss_and_gradients,
    tiny,
    with_fused_copy,
)
from tests.nn.plain import Block, NanoGPT

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("traced")]


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def attentions(graphs):
    return [node for graph in graphs for node in graph.graph.nodes if node.target is F.scaled_dot_product_attention]


def test_a_later_hook_on_one_layer_is_honoured_and_named_and_the_rest_stays_fused():
    model, fused = with_fused_copy(tiny(num_hidden_layers=2))
    assert_trains_alike(model, fused, batch())
    projections = [each.model.layers[1].self_attn.v_proj for each in (model, fused)]
    handles = [module.register_forward_hook(lambda module, _, output: 2 * output) for module in projections]
    with pytest.warns(UserWarning, match="model.layers.1 runs unfused: `self_attn.v_proj` has hooks"):
        assert_trains_alike(model, fused, batch())
        attention = sum(weight.numel() for weight in fused.model.layers[1].self_attn.parameters())
        assert linear_flops(fused) == 2 * batch()["labels"].numel() * attention
    for handle in handles:
        handle.remove()
    assert linear_flops(fused) == 0


PATCHES = {
    "a layer's forward": (llama.LlamaDecoderLayer, "forward", doubled),
    "an inner forward": (llama.LlamaMLP, "forward", doubled),
    "an inner call": (llama.LlamaMLP, "__call__", doubled),
    "a function in the file": (llama, "rotate_half", doubled),
    "a function that is a module": (llama, "apply_rotary_pos_emb", lambda _: lambda q, k, *_: (q, k)),
    "a function's code": (llama.rotate_half, "__code__", lambda _: (lambda x: x).__code__),
    "F.linear": (F, "linear", doubled),
    "a tensor's method": (torch.Tensor, "pow", doubled),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_later_patch_is_honoured_until_it_is_undone(name, monkeypatch):
    (model, fused), (owner, attribute, patch) = with_fused_copy(tiny()), PATCHES[name]
    assert_trains_alike(model, fused, batch())
    with monkeypatch.context() as patches:
        patches.setattr(owner, attribute, patch(getattr(owner, attribute)))
        assert_trains_alike(model, fused, batch())
    assert_trains_alike(model, fused, batch())


@pytest.mark.parametrize(("library", "name"), [(torch, "rsqrt"), (F, "silu")])
def test_a_later_wrapper_around_a_function_of_pytorchs_is_named_and_applied_once(library, name, monkeypatch):
    model, fused = with_fused_copy(tiny())
    assert_trains_alike(model, fused, batch())
    with (
        monkeypatch.context() as patches,
        pytest.warns(UserWarning, match=f"unfused: `torch.*{name}` has been patched"),
    ):
        patches.setattr(library, name, doubled(getattr(library, name)))
        assert_trains_alike(model, fused, batch())
    assert linear_flops(fused) == 0


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    """Stands for a quantized weight."""


CHANGES = {
    "input_layernorm": lambda norm: setattr(norm, "variance_epsilon", 0.5),
    "self_attn.o_proj": lambda linear: setattr(linear, "__class__", Doubled),
    "mlp.up_proj": lambda linear: register_parametrization(linear, "weight", torch.nn.Tanh()),
    "mlp": lambda mlp: setattr(mlp, "forward", torch.tanh),
    "self_attn.q_proj": lambda linear: setattr(linear, "weight", Parameter(linear.weight.detach().as_subclass(Packed))),
}


def test_later_changes_to_one_layer_are_honoured():
    model, fused = with_fused_copy(tiny(num_hidden_layers=2))
    nn.fuse(fused, loss=False)  # the head's input becomes Packed too
    assert_trains_alike(model, fused, batch())
    for path, change in CHANGES.items():
        for each in (model, fused):
            change(each.model.layers[1].get_submodule(path))
        assert_trains_alike(model, fused, batch())


@pytest.mark.slow
def test_32_layers_share_their_graphs_through_training_padding_evaluation_and_generate(traced):
    model, fused = with_fused_copy(tiny("Gemma3", num_hidden_layers=32, sliding_window=6, pad_token_id=0))
    assert model.config.use_cache and len(set(model.config.layer_types)) == 2
    assert_trains_alike(model, fused, batch(), tolerance=1e-3)
    assert len(attentions(traced)) == 2
    for length in range(7, 17):
        inputs = batch(length=length) | {"attention_mask": (torch.arange(length) > 1).expand(2, -1)}
        assert error(fused(**inputs).loss, model(**inputs).loss) < 1e-4
    settings = {"inputs": batch(length=7)["input_ids"], "min_new_tokens": 4, "max_new_tokens": 4}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    want, got = (each.eval().generate(**settings).logits for each in (model, fused))
    assert error(torch.stack(got), torch.stack(want)) < 1e-4
    assert len(attentions(traced)) <= 12


def test_layers_share_one_graph_in_which_attention_has_no_mask(traced):
    model, fused = with_fused_copy(tiny(num_hidden_layers=10, intermediate_size=40))
    assert_trains_alike(model, fused, batch(), tolerance=1e-4)
    (attention,) = attentions(traced)
    assert attention.kwargs["attn_mask"] is None and attention.kwargs["is_causal"]


def test_a_layer_that_updates_another_entry_of_the_cache_is_right(monkeypatch):
    def forward(self, hidden_states, **kwargs):
        cache, states = kwargs.get("cache", kwargs.get("past_key_values")), hidden_states[:, None]
        return cache.update(states, states, 1 - self.layer_idx)[0][:, 0], None

    monkeypatch.setattr(llama.LlamaAttention, "forward", forward)
    inputs = batch()["input_ids"]
    outputs = [each(inputs) for each in with_fused_copy(tiny(num_hidden_layers=2))]
    want, got = ([layer.keys for layer in output[-1].layers] for output in outputs)
    torch.testing.assert_close(got, want)


def test_a_cache_of_the_models_own_class_gets_no_entry_early():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 1}
    model, fused = with_fused_copy(tiny("MiniMax", layer_types=["linear_attention"], **experts))
    inputs = batch()["input_ids"]
    torch.testing.assert_close(fused(inputs).logits, model(inputs).logits)


def test_many_models_do_not_use_up_each_others_graphs(monkeypatch):
    monkeypatch.setattr(parts, "MOST_GRAPHS", 1)
    for width in (3, 4, 5):
        model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(width, width)))
        nn.fuse(model)(torch.randn(2, width))
    with pytest.warns(UserWarning, match="0 runs unfused: it has been compiled"):
        assert model(torch.randn(7, width)).shape == (7, width)


def test_checkpointing_runs_the_same_graph_again_after_another_length():
    model, fused = with_fused_copy(tiny(intermediate_size=24))
    fused.gradient_checkpointing_enable()
    short, long = batch(length=5), batch(length=7)
    for each in (model, fused):
        (each(**short).loss + each(**long).loss).backward()
    assert_same(*[{name: weight.grad for name, weight in each.named_parameters()} for each in (fused, model)])


def test_a_deep_copy_has_its_own_weights_and_gradients():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    twin = copy.deepcopy(fused)
    for weight in fused.parameters():
        weight.data.zero_()
    assert_trains_alike(model, twin, inputs)
    assert all(weight.grad is None for weight in fused.parameters())


def test_a_step_of_fused_adamw_shows_in_the_next_call():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    loss_and_gradients(fused, inputs)
    torch.optim.AdamW(fused.parameters(), lr=0.1, fused=True).step()
    model.load_state_dict(fused.state_dict())
    assert_trains_alike(model, fused, inputs)


class Talkative(Block):
    talks = True

    def forward(self, x):
        if self.talks:
            print("once")
        return super().forward(x)


def test_a_layer_with_a_graph_break_is_named_and_the_blocks_in_it_are_fused(traced, capsys):
    model, tokens = NanoGPT(), batch()["input_ids"]
    model.transformer.h[1] = Talkative()
    want = model(tokens)[0]
    with pytest.warns(UserWarning, match="transformer.h.1 runs unfused: .*one graph.*test_parts.py"):
        torch.testing.assert_close(nn.fuse(model)(tokens)[0], want)
        assert capsys.readouterr().out == "once\n" * 2
        assert linear_flops(model, {"idx": tokens, "targets": tokens}) == 0
    model.transformer.h[1].talks = False
    model(tokens)  # with no warning


def test_a_bad_input_raises_the_models_own_error_and_leaves_it_fused():
    model = nn.fuse(NanoGPT())
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model.transformer.h[0](torch.randn(2, 9, 5))
    assert linear_flops(model, dict.fromkeys(("idx", "targets"), batch()["input_ids"])) == 0


def test_a_failure_of_the_back_end_is_named_and_it_is_given_the_library(monkeypatch, tmp_path):
    def failing(graph_module, example_inputs, options):
        raise ValueError(options["library"])

    Library.create(tmp_path)
    monkeypatch.setattr(parts, "compile_graph", failing)
    model, inputs = tiny(), batch()
    fused = nn.fuse(copy.deepcopy(model), library=tmp_path)
    with pytest.warns(UserWarning, match=f"runs unfused: the back end failed .*{tmp_path}"):
        assert_trains_alike(model, fused, inputs)


def test_torch_func_gives_the_models_gradients_and_says_that_it_runs_unfused():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    weights = {name: parameter.detach() for name, parameter in fused.named_parameters()}
    with pytest.warns(UserWarning, match="runs unfused: a transform"):
        found = torch.func.grad_and_value(lambda w: torch.func.functional_call(fused, w, (), inputs).loss)(weights)
    assert_same(found[0] | {"loss": found[1]}, loss_and_gradients(model, inputs))


def hook_every_linear():
    return register_module_forward_hook(lambda module, _, y: 2 * y if type(module) is torch.nn.Linear else None)


class DoubledLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (doubled(function) if function is F.linear else function)(*arguments, **keywords or {})


@pytest.mark.parametrize("context", [hook_every_linear, DoubledLinear, lambda: FlopCounterMode(display=False)])
def test_a_global_hook_or_mode_is_named_and_honoured(context):
    model, fused = with_fused_copy(tiny())
    with context(), pytest.warns(UserWarning, match="runs unfused: (a global module hook|the mode)"):
        assert_trains_alike(model, fused, batch())
    assert linear_flops(fused) == 0


@pytest.mark.filterwarnings("ignore:on a CPU")
def test_a_graph_can_be_retained_after_an_ordinary_step(monkeypatch):
    monkeypatch.setattr(parts, "compile_graph", compile_graph)
    monkeypatch.setattr(parts, "_GRAPHS", {})
    part = torch.nn.Sequential(torch.nn.Softmax(-1), torch.nn.Softmax(0), torch.nn.LayerNorm(8))
    parts.install(part, "part", Options(False, None))
    x = torch.randn(4, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(part(x)[0, 0], x)
    output = part(x)[0, 0]
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(output, x, retain_graph=True)[0], expected)
    assert parts._GRAPHS
