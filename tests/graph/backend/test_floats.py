import torch

from coda_agent.graph.backend import deciding
from tests.graph.backend.models import graphs_compiled


@torch.no_grad()
def test_a_float_is_a_constant_of_a_dynamic_graphs_regions_until_it_changes(monkeypatch):
    def scaled(x, w, scale):
        return (x @ w * scale).tanh()

    def noting(graph, cut=deciding.cut):
        found = cut(graph)
        keys.extend(place.region.key for place in found.places)
        return found

    keys, x, w = [], torch.randn(5, 16), torch.nn.Parameter(torch.randn(16, 32) / 4)
    monkeypatch.setattr(deciding, "cut", noting)
    torch.compile(lambda x, w: scaled(x, w, 0.375), backend="coda", dynamic=False)(x, w)
    compiled = torch.compile(scaled, backend="coda", dynamic=True)
    for scale in (0.375, 0.5, 0.625, 0.75):
        torch.testing.assert_close(compiled(x, w, scale), scaled(x, w, scale))
    assert keys[0] == keys[1] != keys[2]
    assert graphs_compiled() == 3
