"""PEFT models under `fuse`. tests/graph/backend/test_adapters.py has the programs that their layers become."""

import copy
import warnings

import peft
import pytest
import torch

from coda_agent import nn
from coda_agent.graph.backend.adapters import join_adapters
from coda_agent.nn.fusing import parts
from tests.nn.comparing import assert_as_accurate, assert_same
from tests.nn.models import VOCABULARY, as_traced, assert_trains_alike, batch, linear_flops, loss_and_gradients, tiny

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings)


@pytest.fixture
def rewritten(monkeypatch):
    """A fused model's graphs run as Dynamo traced them, but for their adapters."""

    def compile_graph(graph_module, example_inputs, **_):
        join_adapters(graph_module)
        return as_traced(graph_module, example_inputs)

    monkeypatch.setattr(parts, "compile_graph", compile_graph)
    monkeypatch.setattr(parts, "_GRAPHS", {})


def test_a_fused_model_follows_its_adapters_as_they_are_switched_merged_and_saved(rewritten, tmp_path):
    model, inputs = peft.get_peft_model(tiny(), lora()), batch()
    model.add_adapter("other", lora(r=2, target_modules=["v_proj", "up_proj"], use_rslora=True))
    fused, base = nn.fuse(copy.deepcopy(model)), copy.deepcopy(model).unload()

    def loss(model):
        with torch.no_grad():
            return model(**inputs).loss

    for active in (["default"], ["other"], ["default", "other"], ["default"]):
        for each in (model, fused):
            each.base_model.set_adapter(active)
        assert_trains_alike(model, fused, inputs)
    assert linear_flops(fused) == 0
    with fused.disable_adapter():
        torch.testing.assert_close(loss(fused), loss(base))
    for change in (fused.merge_adapter, fused.unmerge_adapter):
        change()
        torch.testing.assert_close(loss(fused), loss(model))
    fused.save_pretrained(tmp_path, save_embedding_layers=False)
    torch.testing.assert_close(loss(peft.PeftModel.from_pretrained(base, tmp_path)), loss(model))
    torch.testing.assert_close(loss(fused.merge_and_unload()), loss(model))


def test_dora_is_right_whether_or_not_it_is_fused(rewritten):
    warnings.filterwarnings("ignore", ".*unfused")
    model, inputs = peft.get_peft_model(tiny(), lora(use_dora=True, target_modules=["q_proj"])), batch()
    assert_trains_alike(model, nn.fuse(copy.deepcopy(model)), inputs)


@pytest.mark.slow
def test_the_kernels_train_adapters_under_checkpointing_as_the_length_changes():
    model = peft.get_peft_model(tiny(), lora(target_modules=["q_proj", "v_proj"]))
    fused = nn.fuse(copy.deepcopy(model))
    fused.gradient_checkpointing_enable()
    for inputs in (batch(length=9), batch(length=12)):
        assert_same(*(loss_and_gradients(each.train(), inputs | {"use_cache": False}) for each in (fused, model)))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_errors_of_fp32_adapters_on_a_bf16_model_are_no_larger_than_the_unfused_models(autocast):
    sizes = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = peft.get_peft_model(tiny(**sizes).to("cuda", torch.bfloat16), lora(r=12))
    tokens, upstream = (
        batch(length=64, device="cuda")["input_ids"],
        torch.randn(2, 64, VOCABULARY, device="cuda").bfloat16(),
    )

    def results(model):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logits = model(tokens).logits
        logits.backward(upstream.to(logits.dtype))
        return {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    exact, ours = results(copy.deepcopy(model).double()), results(nn.fuse(copy.deepcopy(model)))
    assert_as_accurate(ours, results(model), exact)
