import copy
import json

import pytest
import torch

from coda_agent import nn
from coda_agent.bench import models
from coda_agent.bench.shrinking import tiny_model
from coda_agent.bench.ties import without_ties


def test_a_shrunk_model_keeps_a_layer_of_each_kind():
    model = tiny_model("gemma3_text")
    assert model.config.layer_types == ["sliding_attention", "sliding_attention", "full_attention"]
    assert model.num_parameters() < 200_000


def test_a_model_that_runs_none_of_our_kernels_is_not_whole(monkeypatch):
    monkeypatch.setattr(nn, "fuse", lambda model: model)
    row = models.judge("gpt2", "cpu")
    assert (row["verdict"], row["note"]) == ("partly", "a layer's forward pass runs none of our kernels")


def test_one_gradient_that_is_a_tenth_off_is_wrong(monkeypatch):
    def fuse(model):
        model.transformer.h[1].ln_2.bias.register_hook(lambda gradient: 1.1 * gradient)
        return model

    monkeypatch.setattr(nn, "fuse", fuse)
    row = models.judge("gpt2", "cpu")
    assert row["verdict"] == "wrong" and "h.1.ln_2.bias" in row["note"]


def test_tokens_are_drawn_so_that_no_rounding_changes_their_experts():
    torch.manual_seed(0)
    eager = tiny_model("mixtral").bfloat16()
    exact = copy.deepcopy(eager).double()
    exact.set_experts_implementation("eager")

    def changes(tokens):
        rough, right = (torch.cat(model(tokens, output_router_logits=True).router_logits) for model in (eager, exact))
        return (rough.topk(2).indices.sort().values != right.topk(2).indices.sort().values).sum()

    tokens = torch.randint(8, 128, (48, 16))
    assert changes(tokens) > 0
    assert changes(without_ties(tokens, eager, exact, range(8, 128))) == 0


def test_an_unknown_type_is_refused(cli):
    status, _, error = cli("bench", "models", "gpt2", "gpt99")
    assert status == 2 and "`gpt99`" in error


@pytest.mark.slow
def test_the_sweep_outlives_a_type_that_takes_too_long(cli):
    status, output, _ = cli("bench", "models", "gpt2", "--seconds", 1, "--json")
    assert status == 1 and json.loads(output)["tables"]["Models"][0]["verdict"] == "unfinished"
