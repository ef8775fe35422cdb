import peft
import pytest
import torch
import transformers
from torch.nn import Linear, Module, ModuleDict, ModuleList, Sequential

from coda_agent import nn
from coda_agent.errors import InputError
from coda_agent.nn.fusing import finding
from tests.nn.models import tiny
from tests.nn.plain import Block, DiffusionTransformer, NanoGPT


def holding(**modules):
    holder = Module()
    for name, module in modules.items():
        holder.add_module(name, module)
    return holder


def t5():
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=2))


LAYERS = {
    "nanoGPT": (NanoGPT, ["transformer.h.0", "transformer.h.1"]),
    "diffusion": (DiffusionTransformer, ["blocks.0", "blocks.1"]),
    "attributes": (lambda: holding(first=Block(), second=Block(), head=Linear(2, 2)), ["first", "second"]),
    "a dictionary": (lambda: holding(layers=ModuleDict({"0": Block(), "1": Block()})), ["layers.0", "layers.1"]),
    "stages": (lambda: ModuleList([Sequential(Block(), Block())]), ["0.0", "0.1"]),
    "two models": (lambda: holding(a=tiny(), b=tiny()), ["a.model.layers.0", "b.model.layers.0"]),
    "sublayers": (t5, ["encoder.block.0", "encoder.block.1"]),
    "PEFT": (lambda: peft.get_peft_model(tiny(), peft.LoraConfig()), ["base_model.model.model.layers.0"]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_are_found_by_their_place(name):
    make, names = LAYERS[name]
    assert [name for name, _ in finding.layers(make())] == names


def test_the_last_norm_is_a_part_too_unless_it_is_one_kernel_already():
    assert list(finding.parts(tiny()).values()) == ["model.layers.0", "model.norm"]
    assert list(finding.parts(NanoGPT(1)).values()) == ["transformer.h.0"]


def test_an_embedding_of_patches_is_a_part_and_other_convolutions_are_not():
    cutting, sliding = (Sequential(torch.nn.Conv2d(3, 8, 4, stride), torch.nn.Flatten(2)) for stride in (4, 2))
    model = holding(stem=holding(inner=cutting), other=holding(inner=sliding), layers=ModuleList([Block()]))
    assert list(finding.parts(model).values()) == ["layers.0", "stem"]


@pytest.mark.parametrize("model", [Linear(2, 2), Sequential(Linear(2, 2), Linear(2, 2)), torch.tanh])
def test_whatever_has_no_layers_is_refused(model):
    with pytest.raises(InputError, match=f"cannot fuse a {type(model).__name__}"):
        nn.fuse(model)


def test_a_precision_or_a_missing_library_is_refused_before_anything_changes(tmp_path):
    model = NanoGPT()
    with pytest.raises(InputError, match="no precision 'fp8'"):
        nn.fuse(model, precision="fp8")
    for call in (lambda: nn.fuse(model, library=tmp_path), lambda: nn.fuse(model, tmp_path)):
        with pytest.raises(InputError, match="is not a library"):
            call()
    assert not any("forward" in vars(module) for module in model.modules())
