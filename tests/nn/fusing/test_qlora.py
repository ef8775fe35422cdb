"""Models whose layers bitsandbytes has quantized, with PEFT's adapters."""

import copy
import warnings

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers

from coda_agent import nn
from coda_agent.graph.backend.op import Caller
from coda_agent.primitives.ir import quantization_of
from tests.nn.comparing import assert_as_accurate, assert_same
from tests.nn.models import batch, loss_and_gradients, tiny

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.filterwarnings("ignore:on a CPU")]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def adapted(folder, family, checkpointing=False, dtype=torch.bfloat16, **quantization):
    tiny(family, **SIZES).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(**quantization)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=dtype, device_map="cpu"
    )
    model = peft.prepare_model_for_kbit_training(
        model, checkpointing, {"use_reentrant": False} if checkpointing else None
    )
    return peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    ).train()


def in_fp64(model):
    """With each 4-bit weight as a plain one of the value that the products get."""
    exact = copy.deepcopy(model)
    for module in [
        module for module in exact.modules() if isinstance(getattr(module, "base_layer", None), bnb.nn.Linear4bit)
    ]:
        packed = module.base_layer
        value = bnb.functional.dequantize_4bit(packed.weight.data, packed.weight.quant_state)
        module.base_layer = torch.nn.Linear(1, 1)
        module.base_layer.weight = torch.nn.Parameter(value, False)
        module.base_layer.bias = (
            packed.bias if packed.bias is None else torch.nn.Parameter(packed.bias.bfloat16(), False)
        )
    return exact.double()


@pytest.fixture
def packed_weights(monkeypatch):
    """Those that regions have been handed."""

    def call(caller, arguments, *rest):
        found.extend(filter(quantization_of, arguments))
        return original(caller, arguments, *rest)

    found, original = [], Caller.__call__
    monkeypatch.setattr(Caller, "__call__", call)
    return found


def joined(gradients):
    """One adapter's gradient is too small a sample of rounding errors."""
    return {
        kind: torch.cat([x.flatten() for name, x in gradients.items() if kind in name]) for kind in ("lora_A", "lora_B")
    }


def test_qlora_reads_bitsandbytes_own_tensors_in_both_passes_and_saves_and_merges_as_before(tmp_path, packed_weights):
    options = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
    model, inputs = adapted(tmp_path, "Qwen2", checkpointing=True, **NF4, **options), batch()
    fused = nn.fuse(copy.deepcopy(model))
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = (loss_and_gradients(each, inputs) for each in (fused, model))
    assert ours.keys() == eager.keys()
    assert_as_accurate(joined(ours), joined(eager), joined(loss_and_gradients(in_fp64(model), inputs)))

    layers = [module for module in fused.modules() if isinstance(module, bnb.nn.Linear4bit)]
    read = [weight.parts()[0].data_ptr() for weight in packed_weights]
    assert all(read.count(layer.weight.data_ptr()) == 3 for layer in layers)  # the checkpoint's pass is the third
    assert all(weight.quantization.nested for weight in packed_weights)
    for theirs, mine in ((model, fused), (model.merge_and_unload, fused.merge_and_unload)):
        states = [(each if isinstance(each, torch.nn.Module) else each()).state_dict() for each in (theirs, mine)]
        assert states[0].keys() == states[1].keys()
        assert all(torch.equal(x.view(torch.uint8), states[1][name].view(torch.uint8)) for name, x in states[0].items())


@pytest.mark.filterwarnings("ignore:.*unfused", "ignore:MatMul8bitLt")
def test_8_bit_layers_train_as_they_do_unfused(tmp_path, traced):
    model, inputs = adapted(tmp_path, "Llama", dtype=torch.float32, load_in_8bit=True), batch()
    with warnings.catch_warnings(action="ignore"):
        wanted = loss_and_gradients(model, inputs)
    assert_same(loss_and_gradients(nn.fuse(model), inputs), wanted, 1e-3)
