import peft
import pytest
import torch
from transformers.models.llama import modeling_llama

from coda_agent.nn.huggingface import originals, patching
from tests.nn.comparing import assert_same
from tests.nn.models import assert_trains_alike, batch, loss_and_gradients, tiny, with_fused_copy

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["model", "layer"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_under_checkpointing_a_compiled_model_or_layer_stays_fused(whole):
    (model, fused), ops = with_fused_copy(tiny(use_cache=False)), []

    def backend(graph, _):
        ops.extend(str(node.target) for inner in graph.modules() for node in inner.graph.nodes)
        return graph.forward

    fused(**batch(), output_hidden_states=True)  # which leaves transformers' own hooks behind
    fused.gradient_checkpointing_enable()
    (fused if whole else fused.model.layers[0]).compile(backend=backend)
    assert_trains_alike(model, fused, batch())
    assert {"coda_agent.qkv_rope.default", "coda_agent.swiglu.default"} <= set(ops)
    assert ("coda_agent.cross_entropy.default" in ops) == whole


@pytest.mark.slow
def test_a_fused_model_compiles_whole_and_is_compiled_again_after_a_patch(device, monkeypatch):
    model, fused = with_fused_copy(tiny(use_cache=False).to(device))
    compiled = torch.compile(fused, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_trains_alike(model, fused, batch(device=device), compiled)
    monkeypatch.setattr(f"{type(model).__module__}.rotate_half", lambda x: x)
    with pytest.warns(UserWarning, match="runs unfused: .*`rotate_half`"):
        assert_trains_alike(model, fused, batch(device=device), compiled)


def test_torch_func_gives_the_models_gradients():
    (model, fused), inputs = with_fused_copy(tiny()), batch()
    weights = {name: parameter.detach() for name, parameter in fused.named_parameters()}
    found, loss = torch.func.grad_and_value(lambda w: torch.func.functional_call(fused, w, (), inputs).loss)(weights)
    assert_same(found | {"loss": loss}, loss_and_gradients(model, inputs))


def test_only_a_familys_own_layers_take_this_route():
    assert patching.suits(tiny("Qwen3"))
    assert not patching.suits(tiny("Gemma"))
    assert not patching.suits(peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["v_proj"])))


def test_a_transformers_with_an_unknown_name_for_the_cache_does_not_take_this_route(monkeypatch):
    newer = (lambda self, hidden_states, past=None: hidden_states).__code__
    monkeypatch.setitem(originals.definitions(modeling_llama), "LlamaDecoderLayer.forward", [newer])
    assert not patching.suits(tiny())
