import copy
from types import SimpleNamespace

import torch
from torch import nn

import coda_agent
from coda_agent.compiler import Kernel
from tests.graph.backend.models import WIDTH, Layer, rows


def test_a_model_with_no_weights_is_explained_and_no_kernel_runs(monkeypatch):
    monkeypatch.delattr(Kernel, "executable")
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Sequential(Layer()), nn.Sequential(Layer())), rows(4096)
    model[0].register_forward_hook(lambda module, inputs, output: output.cumsum(0))
    found = coda_agent.explain(model, x)
    forward = [each for each in found.regions if each.pass_name == "forward"]
    assert [(each.count, each.sizes) for each in forward] == [(2, {"M": 4096})]
    assert {"0.0.linear", "1.0.linear"} <= set(forward[0].modules)
    assert all(each.source and each.estimated_us > 0 and each.unfused_us > 0 for each in found.regions)
    left = {(each.pass_name, each.operator): each for each in found.left_out}
    assert "cumsum" in left["forward", "cumsum"].reason
    assert left["backward", "mm"].count == 2
    assert all(words in str(found) for words in ("In the backward pass", "2 x *.0.linear", "stays with cuBLAS"))
    assert model[0][0].linear.weight.is_meta


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(WIDTH), 0

    def forward(self, x, seen):
        self.calls += 1
        seen.inputs.append(x.mul_(2))
        torch._dynamo.graph_break()
        return nn.functional.dropout(self.norm(x))


def test_the_model_its_inputs_and_the_generator_are_left_as_they_were():
    model, x, seen = Stateful(), torch.ones(4, WIDTH), SimpleNamespace(inputs=[rows() * 2])
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = coda_agent.explain(model, x, seen=seen)
    coda_agent.explain(lambda x: model.norm(x).sum(), x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, generator), rtol=0, atol=0)
    assert (model.calls, model.norm.weight.grad, len(seen.inputs), x.max().item()) == (0, None, 1, 1)
    assert f"graph break at {__file__}" in found.notes[0]
