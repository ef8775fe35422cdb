"""What `fuse` promises."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from coda_agent import nn
from tests.nn.comparing import assert_same, error
from tests.nn.models import GRAPH, assert_trains_alike, batch, linear_flops, loss_and_gradients, tiny, with_fused_copy

# A part that is left unfused would pass every comparison, so the warning that names it fails the test.
pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("traced")]

MODELS = {
    "llama": ("Llama", {"num_hidden_layers": 2, "tie_word_embeddings": True}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "attn_implementation": "eager"}),
    "qwen2": ("Qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient_match(name):
    family, settings = MODELS[name]
    assert_trains_alike(*with_fused_copy(tiny(family, **settings)), batch())


def test_fuse_replaces_every_product_of_one_instance_and_unfuse_restores_it():
    model, fused = with_fused_copy(tiny())
    assert linear_flops(nn.fuse(fused)) == 0 < linear_flops(model)
    assert linear_flops(copy.deepcopy(fused)) == 0
    assert linear_flops(nn.unfuse(fused)) == linear_flops(model)
    assert not any("forward" in vars(module) for module in fused.modules())


def test_checkpoints_save_and_load_unchanged(tmp_path):
    model, fused = with_fused_copy(tiny(tie_word_embeddings=True))
    for name, saved in (("plain", model), ("fused", fused)):
        saved.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "plain" / file).read_bytes() == (tmp_path / "fused" / file).read_bytes()
    other, inputs = tiny(tie_word_embeddings=True), batch()
    fused.load_state_dict(other.state_dict(), assign=True)
    assert error(fused(**inputs).loss, other(**inputs).loss) < 1e-5
    assert b"coda_agent" not in pickle.dumps(fused)
    assert torch.equal(pickle.loads(pickle.dumps(fused))(**inputs).logits, other(**inputs).logits)


def test_padding_and_ignored_labels_match():
    inputs = batch() | {"attention_mask": torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2])}
    inputs["labels"][inputs["attention_mask"].roll(1, 1) * inputs["attention_mask"] == 0] = -100
    assert_trains_alike(*with_fused_copy(tiny()), inputs)


def test_packed_positions_shifted_labels_and_a_given_count_match():
    inputs = batch() | {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0], [0, 1, 0, 1, 2, 3, 4, 5, 6]])}
    inputs |= {"use_cache": False, "num_items_in_batch": torch.tensor(50), "shift_labels": batch()["labels"]}
    assert_trains_alike(*with_fused_copy(tiny()), inputs)


def test_frozen_weights_get_no_gradient():
    model = tiny("Qwen2")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(("k_proj.bias", "up_proj.weight", "post_attention_layernorm.weight")))
    assert_trains_alike(*with_fused_copy(model), batch())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing_runs_a_layer_again_and_matches(reentrant):
    model, fused = with_fused_copy(tiny())
    fused.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    with torch.profiler.profile() as profile:
        found = loss_and_gradients(fused, inputs := batch())
    assert_same(found, loss_and_gradients(model, inputs))
    assert sum(event.name == GRAPH for event in profile.events()) == 3  # with the last norm's


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_matches(cache):
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache, "pad_token_id": 0}
    settings |= {"attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]), "inputs": batch(length=4)["input_ids"]}
    want, got = (
        model.eval().generate(**settings, output_logits=True, return_dict_in_generate=True)
        for model in with_fused_copy(tiny())
    )
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits)


def test_logits_are_left_out_only_when_training_with_labels():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    assert fused(**inputs).logits is None
    assert fused(**inputs, return_dict=False)[1] is None
    torch.testing.assert_close(fused.eval()(**inputs).logits, model(**inputs).logits)
    torch.testing.assert_close(nn.fuse(fused.train(), loss=False)(**inputs).logits, model(**inputs).logits)


def test_hidden_states_and_hooks_on_whole_layers_work_fused():
    (model, fused), inputs = with_fused_copy(tiny(num_hidden_layers=2)), batch() | {"output_hidden_states": True}
    for each in (model, fused):
        each.model.layers[0].register_forward_hook(lambda module, arguments, output: output.mul_(2))
    torch.testing.assert_close(fused(**inputs).hidden_states, model(**inputs).hidden_states)
    assert_trains_alike(model, fused, inputs)


def test_attention_weights_come_from_the_unfused_layer():
    model, fused = with_fused_copy(tiny(attn_implementation="eager"))
    inputs = batch() | {"output_attentions": True}
    with pytest.warns(UserWarning, match="unfused: .* asked for"):
        torch.testing.assert_close(fused(**inputs).attentions, model(**inputs).attentions)


def test_a_layer_inside_a_wrapper_is_fused():
    model = tiny()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    assert linear_flops(nn.fuse(model)) == 0


def test_fp64_is_left_to_pytorch():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    with pytest.warns(UserWarning, match="unfused: .* torch.float64"):
        assert torch.equal(fused.double()(**inputs).loss, model.double()(**inputs).loss)


@pytest.mark.slow
def test_the_loss_of_smollm2_matches():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2, dtype=torch.float32).train()
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is Paris.", return_tensors="pt")
    model.resize_token_embeddings(8192)  # these tokens are common ones, and the whole vocabulary is slow to interpret
    with torch.no_grad():
        want = model(**tokens, labels=tokens.input_ids).loss
        got = nn.fuse(model)(**tokens, labels=tokens.input_ids)
    assert got.logits is None
    assert error(got.loss, want) < 1e-5


def test_hub_kernels_are_off_while_the_model_is_fused(monkeypatch):
    model = tiny()
    norm = model.model.layers[0].input_layernorm

    def set_use_kernels(self, use_kernels):
        self._use_kernels, norm.forward = use_kernels, torch.tanh

    def reset_kernels(self):
        self._use_kernels = False
        del norm.forward
        return True

    for method in (set_use_kernels, reset_kernels):
        monkeypatch.setattr(type(model), method.__name__, method, raising=False)
    model.set_use_kernels(True)
    assert linear_flops(nn.fuse(nn.fuse(model))) == 0
    assert nn.unfuse(model).use_kernels and norm.forward is torch.tanh
