"""Attention functions that Dynamo cannot trace, as FlashAttention's often is."""

import copy

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from coda_agent import nn
from tests.nn.models import assert_trains_alike, batch, linear_flops, tiny, with_fused_copy

pytestmark = pytest.mark.filterwarnings("error:.*unfused")


@pytest.fixture(autouse=True)
def layers_seen(monkeypatch):
    seen = []

    @torch.compiler.disable
    def attend(module, query, *args, **kwargs):
        seen.append(module.layer_idx)
        output, _ = sdpa_attention_forward(module, query, *args, **kwargs)
        return output * getattr(module, "gate", 1 + module.layer_idx), query.sum(-1)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "opaque", attend)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "opaque", sdpa_mask)
    return seen


def test_layers_share_a_graph_on_each_side_of_it(traced, layers_seen):
    model, fused = with_fused_copy(tiny(num_hidden_layers=3, attn_implementation="opaque"))
    fused.gradient_checkpointing_enable()
    assert_trains_alike(model, fused, batch(), tolerance=1e-4)
    products = [len(each.graph.find_nodes(op="call_function", target=torch._C._nn.linear)) for each in traced]
    assert products[:2] == [3, 4] and sum(products) == 7
    assert layers_seen == [0, 1, 2, 2, 1, 0, 0, 1, 2] and linear_flops(fused) == 0
    assert not transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping


def test_generate_matches(traced):
    settings = {"attention_mask": torch.tensor([[0, 1, 1, 1], [1, 1, 1, 1]]), "inputs": batch(length=4)["input_ids"]}
    settings |= {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    models = with_fused_copy(tiny(num_hidden_layers=2, attn_implementation="opaque", pad_token_id=0).eval())
    torch.testing.assert_close(*[each.generate(**settings).logits for each in models])


class Weighing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.layer_idx = transformers.PreTrainedConfig(attn_implementation="opaque"), 0
        self.qkv = torch.nn.Linear(8, 24)

    def forward(self, x):
        attend = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
        return attend(self, *self.qkv(x)[:, None].chunk(3, -1), None)


def test_a_layer_may_return_its_second_result(traced):
    layers, x = torch.nn.Sequential(Weighing()), torch.randn(2, 5, 8)
    want = layers(x)
    torch.testing.assert_close(nn.fuse(layers)(x), want)
    assert traced


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:on a CPU")
def test_our_kernels_train_a_weight_that_only_it_reads_at_any_length(device):
    model = tiny(attn_implementation="opaque").requires_grad_(False)
    model.model.layers[0].self_attn.gate = torch.nn.Parameter(torch.randn(8))
    model, fused = with_fused_copy(model.to(device))
    for length in (9, 6, 7):
        assert_trains_alike(model, fused, batch(length=length, device=device), tolerance=1e-4)
    with torch.profiler.profile() as profile:
        fused(**batch(device=device))
    assert "coda_agent::region" in {event.name for event in profile.events()}


class Switching(Weighing):
    def forward(self, x):
        self.gate = x.mean()
        return super().forward(x)[0]


def test_it_sees_an_attribute_that_the_layer_has_just_set(traced):
    layers, x = torch.nn.Sequential(Switching()), torch.randn(2, 5, 8)
    want, _ = layers(x), layers(x + 1)
    with pytest.warns(UserWarning, match="sets an attribute"):
        torch.testing.assert_close(nn.fuse(layers)(x), want)


class Reading(Weighing):
    calls = 0

    def forward(self, x):
        return super().forward(x)[0] * self.calls


def test_the_layer_sees_an_attribute_that_it_has_just_set(traced, monkeypatch):
    def counting(module, query, *_):
        module.calls += 1
        return query.transpose(1, 2), None

    layers, x = torch.nn.Sequential(Reading()), torch.randn(2, 5, 8)
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, layers[0].config._attn_implementation, counting
    )
    fused = nn.fuse(copy.deepcopy(layers))
    with pytest.warns(UserWarning, match="sets an attribute"):
        for _ in range(2):
            torch.testing.assert_close(fused(x), layers(x))


def test_what_it_adds_to_the_callers_list_stays_there(traced, monkeypatch):
    def collecting(module, *args, found, **kwargs):
        found.append(module.layer_idx)
        return sdpa_attention_forward(module, *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "opaque", collecting)
    with pytest.warns(UserWarning, match="a list or a dict"):
        nn.fuse(tiny(num_hidden_layers=2, attn_implementation="opaque"))(**batch(), found=(found := []))
    assert found == [0, 1]
