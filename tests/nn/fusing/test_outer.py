"""A fused model under a torch.compile of the user's."""

import pytest
import torch
from transformers.models.granite import modeling_granite

import coda_agent
from coda_agent import nn
from coda_agent.nn.fusing import outer
from tests.nn.comparing import assert_same
from tests.nn.models import (
    GRAPH,
    as_traced,
    assert_trains_alike,
    batch,
    linear_flops,
    loss_and_gradients,
    tiny,
    with_fused_copy,
)

pytestmark = [pytest.mark.filterwarnings("error:.*unfused")]
OURS = {"coda_agent::region", "coda_agent::cross_entropy"}


@pytest.fixture(autouse=True)
def fuse_whatever_it_costs(monkeypatch):
    monkeypatch.setenv("CODA_AGENT_TUNING", "off")


def ops_of_a_step_that_matches(model, fused, compiled, device="cpu"):
    inputs = batch(device=device)
    assert_same(loss_and_gradients(fused, inputs, compiled), loss_and_gradients(model, inputs), 1e-4)
    with torch.profiler.profile() as profile:
        loss_and_gradients(fused, inputs, compiled)
    return {event.name for event in profile.events()}


@pytest.mark.slow
def test_our_ops_run_in_one_whole_graph_which_notices_a_patch(device, monkeypatch):
    model, fused = with_fused_copy(tiny("Granite", logits_scaling=2.0).to(device))
    compiled = torch.compile(fused, fullgraph=True)
    assert ops_of_a_step_that_matches(model, fused, compiled, device) >= OURS
    assert compiled(**batch(device=device)).logits is None
    monkeypatch.setattr(modeling_granite.GraniteMLP, "forward", lambda self, x: x)
    ops_of_a_step_that_matches(model, fused, compiled, device)


@pytest.mark.slow
def test_another_back_end_is_given_graphs_with_our_ops():
    (model, fused), targets = with_fused_copy(tiny("Granite", use_cache=False)), set()

    def backend(graph_module, example_inputs):
        targets.update(str(node.target) for node in graph_module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph_module, example_inputs)

    assert ops_of_a_step_that_matches(model, fused, torch.compile(fused, backend=backend)) >= OURS
    assert "coda_agent.region.default" in targets


@pytest.mark.slow
def test_a_checkpointed_model_compiles_whole_after_a_call_that_left_transformers_hooks():
    model, fused = with_fused_copy(tiny("Llama", use_cache=False))
    nn.unfuse(fused)(**batch(), output_hidden_states=True)
    nn.fuse(fused).gradient_checkpointing_enable()
    assert ops_of_a_step_that_matches(model, fused, torch.compile(fused, backend="aot_eager", fullgraph=True)) >= OURS


def test_a_later_hook_inside_a_layer_or_on_the_head_is_honoured(monkeypatch):
    monkeypatch.setattr(outer, "compile_graph", as_traced)
    model, fused = with_fused_copy(tiny("Granite", use_cache=False))
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    compiled(**batch())
    for path in ("model.layers.0.mlp.up_proj", "lm_head"):
        for each in (model, fused):
            each.get_submodule(path).register_forward_hook(lambda module, _, output: 2 * output)
        assert_trains_alike(model, fused, batch(), compiled)


def test_a_model_with_a_graph_break_runs_as_if_it_were_not_compiled(traced):
    model, fused = with_fused_copy(tiny())
    fused.model.embed_tokens.register_forward_hook(torch.compiler.disable(lambda *_: None))
    compiled = torch.compile(fused, backend="eager")
    assert ops_of_a_step_that_matches(model, fused, compiled) >= {GRAPH, "coda_agent::cross_entropy"}
    assert linear_flops(compiled) == 0


@pytest.mark.slow
def test_a_fused_model_can_be_explained():
    model = tiny("Granite")
    want = [found.region.key for found in coda_agent.explain(model, batch()["input_ids"]).regions]
    assert want and want == [
        found.region.key for found in coda_agent.explain(nn.fuse(model), batch()["input_ids"]).regions
    ]
