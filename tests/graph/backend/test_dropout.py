import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from coda_agent.graph.backend.capture import graphs
from coda_agent.graph.backend.dropout import DROPOUT
from coda_agent.graph.backend.op import Caller
from tests.graph.backend.models import Layer, rows, step

P = 0.25


def with_mask(layer, x, output):
    """The step that the layer must have taken, given the mask that its output shows."""
    return step(lambda x: x + torch.tanh(layer.linear(x)) * (output != x) / (1 - P), layer, x)


def test_dropout_has_its_rate_follows_the_seed_and_stores_no_mask(ran):
    layer, x, saved = Layer(P), rows(512), []
    compiled = torch.compile(layer, backend="coda")
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        found = step(compiled, layer, x)
    torch.testing.assert_close(found, with_mask(layer, x, found[0]), rtol=1e-4, atol=1e-4)
    assert (found[0] == x).float().mean().item() == pytest.approx(P, abs=0.02)
    assert "dropout(" in ran[0]
    assert {tensor.dtype for tensor in saved if tensor.numel() > 1} == {torch.float32}
    assert not torch.equal(compiled(x), found[0])
    torch.manual_seed(1)
    assert torch.equal(compiled(x), found[0])


@pytest.mark.parametrize("where", ["around", "around, reentrant", "within"])
def test_a_checkpoint_recomputes_the_same_mask(where):
    layer, x = Layer(P), rows()
    inner = layer if where == "within" else torch.compile(layer, backend="coda")

    def run(x):
        return checkpoint(inner, x, use_reentrant="reentrant" in where)

    output = (torch.compile(run, backend="coda") if where == "within" else run)(x)
    output.square().sum().backward()
    assert (output == x).any()
    torch.testing.assert_close((output, x.grad, layer.linear.weight.grad), with_mask(layer, x, output))


@pytest.mark.parametrize(
    ("drop", "ours"),
    [
        (lambda x: F.dropout(x + 1, P, inplace=True), [P, P]),
        (lambda x: F.dropout(x.T, P), [P, P]),
        (lambda x: torch.where(torch.rand_like(x) < 0.75, x, 0), [P]),
        (lambda x: F.dropout(x, 1e-5), []),
        (lambda x: x * ((drawn := torch.rand_like(x)) > P) * (drawn < 0.5), []),
    ],
    ids=["in place", "transposed", "a mask alone", "too rare for 16 bits", "numbers used twice"],
)
def test_a_mask_becomes_ours_only_where_its_distribution_stays(drop, ours):
    nodes = [node for _, graph in graphs(drop, rows()) for node in graph.graph.nodes]
    assert [node.args[1] for node in nodes if node.target == DROPOUT] == ours


def test_the_result_has_the_strides_of_pytorchs_and_its_gradient_has_the_same_mask():
    def drop(x):
        return F.dropout(x.permute(1, 2, 0), P)

    x = torch.randn(4, 6, 8, requires_grad=True)
    output = torch.compile(drop, backend="coda")(x)
    assert output.stride() == drop(x).stride()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0] * x, output.permute(2, 0, 1))


@torch.no_grad()
def test_fallback_random_gives_the_masks_of_eager_pytorch():
    layer, x = Layer(P), rows()
    outputs = []
    for run in (layer, torch.compile(layer, backend="coda", options={"fallback_random": True})):
        torch.manual_seed(2)
        outputs.append(run(x))
    torch.testing.assert_close(*outputs)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask(ran):
    layer, x, masks = Layer(P).cuda(), rows(512, device="cuda"), set()
    compiled = torch.compile(layer, backend="coda", mode="reduce-overhead")
    for _ in range(5):
        found = [tensor.clone() for tensor in step(compiled, layer, x)]
        torch.testing.assert_close(found, with_mask(layer, x, found[0]), rtol=1e-3, atol=1e-3)
        masks.add((found[0] == x).cpu().numpy().tobytes())
    assert len(masks) == 5
    assert sum("dropout(" in source for source in ran) in (2, 4)  # warmed up and recorded, and then only replayed


def test_regions_read_their_seeds_where_they_were_drawn_and_each_is_aligned(monkeypatch):
    def call(caller, arguments, tensors, numbers):
        seeds.extend(x for x in tensors if x.dtype == torch.int64)
        return original(caller, arguments, tensors, numbers)

    layer, seeds, original = Layer(P), [], Caller.__call__
    monkeypatch.setattr(Caller, "__call__", call)
    with torch.no_grad():
        torch.compile(lambda x: layer(layer(x).cumsum(0)), backend="coda")(rows())
    first, second = seeds
    assert first != second and second.data_ptr() - first.data_ptr() == 16
