"""Architectures that share no code, and none of which `fuse` knows."""

import copy

import pytest
import torch
import transformers

from coda_agent import nn
from tests.nn.comparing import assert_as_accurate, assert_same
from tests.nn.models import GRAPH, VOCABULARY, batch, tiny
from tests.nn.plain import DiffusionTransformer, NanoGPT

pytestmark = pytest.mark.filterwarnings("error:.*unfused")

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "initializer_range": 0.2}
ENCODER = SIZES | {"intermediate_size": 48, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0}


def made(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def of_text(model, tokens, images):
    return model(tokens, labels=tokens).loss


# How to make each model, and its loss.
MODELS = {
    "Gemma 2": (lambda: tiny("Gemma2", attn_implementation="eager", final_logit_softcapping=2.0), of_text),
    "Gemma 3": (lambda: tiny("Gemma3", sliding_window=4), of_text),
    "Phi-3": (lambda: tiny("Phi3", **WORDS), of_text),
    "OLMo 2": (lambda: tiny("Olmo2"), of_text),
    "GPT-2": (lambda: made("GPT2LMHeadModel", **SIZES, **WORDS, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0), of_text),
    "BERT": (lambda: made("BertForMaskedLM", **ENCODER, **WORDS), of_text),
    "ModernBERT": (lambda: made("ModernBertForMaskedLM", **SIZES, **WORDS, intermediate_size=48), of_text),
    "ViT": (
        lambda: made("ViTForImageClassification", **ENCODER, image_size=8, patch_size=2),
        lambda model, tokens, images: model(images, labels=tokens[:, 0] % 2).loss,
    ),
    "nanoGPT": (lambda: NanoGPT(1), lambda model, tokens, images: model(tokens, tokens)[1]),
    "diffusion": (
        lambda: DiffusionTransformer(1),
        lambda model, tokens, images: model(images, tokens[:, 0] / VOCABULARY).square().mean(),
    ),
}


def step(name, device):
    """Compares one step with the unfused model's, and gives the names in its profile."""
    (make, loss_of), found = MODELS[name], []
    model, tokens, images = make().to(device), batch(device=device)["input_ids"], torch.randn(2, 3, 8, 8, device=device)
    fused = nn.fuse(copy.deepcopy(model))
    for each in (model, fused):
        (loss := loss_of(each, tokens, images)).backward()
        # A key's bias has no gradient but for rounding, so the gradients are compared as one.
        found.append({"loss": loss, "gradients": torch.cat([weight.grad.flatten() for weight in each.parameters()])})
    assert_same(found[1], found[0], 1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss_of(fused, tokens, images)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_is_one_graph_and_a_language_models_loss_is_chunked(name, traced):
    assert GRAPH in (names := step(name, "cpu"))
    assert ("coda_agent::cross_entropy" in names) == (name not in ("ViT", "diffusion"))


@pytest.mark.parametrize(
    ("name", "device"),
    [pytest.param("GPT-2", "cpu", marks=pytest.mark.slow)]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("Gemma 2", "BERT", "diffusion")],
)
def test_our_kernels_give_the_loss_and_the_gradients(name, device):
    assert "coda_agent::region" in step(name, device)


@pytest.mark.parametrize(
    ("dtype", "device"),
    [pytest.param(torch.float32, "cpu", marks=pytest.mark.slow)]
    + [pytest.param(dtype, "cuda", marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float32)],
)
def test_errors_in_bf16_are_no_larger_than_the_unfused_models(dtype, device):
    sizes = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, inputs = tiny("Qwen3", **sizes).to(device, dtype), batch(length=32, device=device)

    def results(model):
        with torch.autocast(device, torch.bfloat16, enabled=model.dtype == torch.float32):
            loss, logits = model(**inputs).loss, model(inputs["input_ids"]).logits
        loss.backward()
        return {"logits": logits} | {name: parameter.grad for name, parameter in model.named_parameters()}

    exact, ours = results(copy.deepcopy(model).double()), results(nn.fuse(copy.deepcopy(model)))
    assert_as_accurate(ours, results(model), exact)
