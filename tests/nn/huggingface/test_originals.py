"""A fused model whose code someone changes gives the unfused model's results, and says what it left unfused."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrize import register_parametrization
from transformers.loss import loss_utils
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama as llama

from coda_agent import nn
from coda_agent.nn.huggingface import patching
from tests.nn.comparing import error
from tests.nn.models import assert_trains_alike, batch, linear_flops, tiny, with_fused_copy

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


@pytest.fixture(autouse=True)
def whatever_was_changed(monkeypatch):
    monkeypatch.setattr(patching, "suits", lambda model: True)


LAYER = "model.layers.0"


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def with_doubled_loss(function):
    return functools.wraps(function)(lambda *args, **kwargs: type(y := function(*args, **kwargs))(loss=2 * y.loss))


def reordered(tables):
    return tuple(table.sort(-1).values for table in tables)


def with_reordered_tables(function):
    return functools.wraps(function)(lambda *args, **kwargs: reordered(function(*args, **kwargs)))


# What is patched, how, the part that it leaves unfused, and the cause that is named.
PATCHES = [
    (llama, "rotate_half", doubled, LAYER, "`rotate_half` has been patched"),
    (llama, "rotate_half", lambda _: modeling_cohere.rotate_half, LAYER, "`rotate_half`"),
    (llama.rotate_half, "__code__", lambda _: (lambda x: x).__code__, LAYER, "`rotate_half`"),
    (llama, "apply_rotary_pos_emb", lambda _: functools.partial(lambda q, k, *_: (q, k)), LAYER, "`apply_rotary"),
    (llama.LlamaMLP, "forward", doubled, LAYER, "`LlamaMLP.forward`"),
    (llama.LlamaMLP, "forward", torch.no_grad(), LAYER, "`LlamaMLP.forward`"),
    (llama.LlamaMLP, "__call__", doubled, LAYER, "`LlamaMLP.__call__`"),
    (llama.LlamaDecoderLayer, "forward", doubled, LAYER, "`LlamaDecoderLayer.forward`"),
    (llama.LlamaRotaryEmbedding, "forward", with_reordered_tables, LAYER, "`rotary_emb`"),
    (llama.LlamaRMSNorm, "forward", doubled, "model.norm", "`LlamaRMSNorm.forward`"),
    (llama.LlamaForCausalLM, "forward", with_doubled_loss, "LlamaForCausalLM", "`LlamaForCausalLM.forward`"),
    (loss_utils, "fixed_cross_entropy", doubled, "LlamaForCausalLM", "`fixed_cross_entropy`"),
    (F, "linear", doubled, "LlamaForCausalLM", "`torch.nn.functional.linear`"),
    (F, "cross_entropy", doubled, "LlamaForCausalLM", "`torch.nn.functional.cross_entropy`"),
    (torch.nn.Linear, "forward", doubled, LAYER, "`Linear.forward`"),
    (F, "silu", lambda _: F.gelu, LAYER, "`torch.nn.functional.silu`"),
    (torch.Tensor, "pow", doubled, "model.norm", "`Tensor.pow`"),
]


@pytest.mark.parametrize(("owner", "name", "patch", "part", "cause"), PATCHES, ids=[patch[-1] for patch in PATCHES])
def test_a_patch_after_fuse_is_named_and_honoured(owner, name, patch, part, cause, monkeypatch):
    model, fused = with_fused_copy(tiny())
    monkeypatch.setattr(owner, name, patch(getattr(owner, name)))
    with pytest.warns(UserWarning, match="runs unfused") as warned:
        assert_trains_alike(model, fused, batch())
    assert any(text.startswith(part) and cause in text for text in (str(warning.message) for warning in warned))


def test_a_patch_before_fuse_is_named_once_and_the_layer_is_fused_when_it_ends(monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(llama.LlamaDecoderLayer, "forward", doubled(llama.LlamaDecoderLayer.forward))
        with pytest.warns(UserWarning, match=f"left {LAYER} unfused: .*`LlamaDecoderLayer.forward`"):
            model, fused = with_fused_copy(tiny())
        assert_trains_alike(model, fused, batch())
    assert linear_flops(fused) == 0


def double_output(module):
    module.register_forward_hook(lambda module, arguments, output: 2 * output)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Packed(torch.Tensor):
    """Stands for a quantized weight."""


def pack_weight(module):
    module.weight = torch.nn.Parameter(module.weight.detach().as_subclass(Packed))


def parametrize(module):
    register_parametrization(module, "weight", torch.nn.Tanh())


# The module that is changed, and how.
CHANGES = {
    "`up_proj` has hooks": (f"{LAYER}.mlp.up_proj", double_output),
    "`mlp` has been given another": (f"{LAYER}.mlp", lambda mlp: setattr(mlp, "forward", torch.tanh)),
    "`o_proj` runs the .*Doubled": (f"{LAYER}.self_attn.o_proj", lambda linear: setattr(linear, "__class__", Doubled)),
    "`q_proj` is a Packed": (f"{LAYER}.self_attn.q_proj", pack_weight),
    "ParametrizedLinear.weight": (f"{LAYER}.mlp.up_proj", parametrize),
    "`act_fn` runs the .*GELU": (f"{LAYER}.mlp", lambda mlp: setattr(mlp, "act_fn", torch.nn.GELU())),
    "`mlp` runs the .*Identity": (LAYER, lambda layer: setattr(layer, "mlp", torch.nn.Identity())),
    "differ in epsilon": (f"{LAYER}.input_layernorm", lambda norm: setattr(norm, "variance_epsilon", 0.5)),
    "`lm_head` has hooks": ("lm_head", double_output),
    "`lm_head` has been given another": ("lm_head", lambda head: setattr(head, "forward", doubled(head.forward))),
    "own `loss_function`": ("", lambda model: setattr(model, "loss_function", lambda logits, **_: logits.std())),
}  # fmt: skip


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_to_one_model_is_named_and_honoured_whenever_it_is_made(cause):
    (model, fused), inputs, (path, change) = with_fused_copy(tiny()), batch(), CHANGES[cause]
    for each in (model, fused):
        change(each.get_submodule(path))
    with pytest.warns(UserWarning, match=f"runs unfused: .*{cause}"), torch.no_grad():
        assert error(fused(**inputs).loss, model(**inputs).loss) < 1e-5
    with pytest.warns(UserWarning, match=f"left ({LAYER}|lm_head) unfused: .*{cause}"):
        nn.fuse(model)


def zero_a_column_unseen(layer, arguments, keywords):
    keywords["position_embeddings"][0].data[..., 0] = 0


def zero_a_column(module, arguments, keywords):
    keywords["position_embeddings"][1][..., 0] = 0


@pytest.mark.parametrize(
    "hook",
    [
        lambda decoder: decoder.rotary_emb.register_forward_hook(lambda module, arguments, tables: reordered(tables)),
        lambda decoder: decoder.layers[0].register_forward_pre_hook(zero_a_column, with_kwargs=True),
        lambda decoder: decoder.layers[0].register_forward_pre_hook(zero_a_column_unseen, with_kwargs=True),
    ],
    ids=["replaced", "written to", "written to through data"],
)
def test_rope_tables_whose_halves_a_hook_makes_differ_are_honoured(hook):
    model, fused = with_fused_copy(tiny())
    for each in (model, fused):
        hook(each.model)
    with pytest.warns(UserWarning, match=f"{LAYER} runs unfused: .*`rotary_emb`"):
        assert_trains_alike(model, fused, batch())


def test_a_write_to_rope_tables_is_honoured_in_inference_mode():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    for each in (model, fused):
        each.model.layers[0].register_forward_pre_hook(zero_a_column, with_kwargs=True)
    with pytest.warns(UserWarning, match=f"{LAYER} runs unfused: .*`rotary_emb`"), torch.inference_mode():
        assert error(fused(**inputs).loss, model(**inputs).loss) < 1e-5


@pytest.mark.parametrize("inference", [False, True])
def test_only_tables_that_were_changed_are_read_and_they_may_stay_fused(inference, monkeypatch):
    model, fused = with_fused_copy(tiny())
    with monkeypatch.context() as patches, torch.inference_mode(inference):
        patches.delattr(torch, "equal")
        assert linear_flops(fused) == 0
    for each in (model, fused):
        each.model.rotary_emb.register_forward_hook(lambda module, arguments, tables: [2 * table for table in tables])
    assert_trains_alike(model, fused, batch())


class DoubledLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return (doubled(function) if function is F.linear else function)(*arguments, **keywords or {})


def hook_every_linear():
    return register_module_forward_hook(
        lambda module, _, output: 2 * output if type(module) is torch.nn.Linear else None
    )


@pytest.mark.parametrize(("context", "cause"), [(hook_every_linear, "global module hook"), (DoubledLinear, "Doubled")])
def test_a_global_hook_or_mode_is_named_and_honoured(context, cause):
    model, fused = with_fused_copy(tiny())
    with context(), pytest.warns(UserWarning, match=f"runs unfused: .*{cause}"):
        assert_trains_alike(model, fused, batch())
