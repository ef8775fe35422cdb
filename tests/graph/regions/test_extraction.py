import pytest
import torch
from torch.nn import functional as F

from coda_agent.graph.regions import check, cut, programs
from coda_agent.primitives import parse, verify
from coda_agent.primitives.dropout import _op as dropout
from tests.graph.regions.graphs import assert_same_results, normal, only_region, traced, with_gradients

W = normal(32, 16) / 4


def gated(x, w):
    return F.silu(F.linear(x, w))


def rotated(x, w, cos, sin):
    q = F.linear(x, w).unflatten(-1, (-1, 8)).transpose(1, 2)
    return q * cos + torch.cat([-q[..., 4:], q[..., :4]], -1) * sin


def rotated_inputs(batch, length):
    return normal(batch, length, 16), W, normal(length, 8), normal(length, 8) / 2


def test_a_key_is_the_same_at_any_token_count_static_or_dynamic():
    shapes = [(3, 5, 16), (16, 32, 16), (1, 7, 16), (9, 16)]  # the second has as many tokens as it has columns
    regions = [only_region(gated, normal(*shape), W) for shape in shapes]
    regions.append(only_region(gated, normal(3, 5, 16), W, dynamic=(3, 5)))
    assert len({region.key for region in regions}) == 1
    assert [str(argument) for argument in regions[0].arguments] == ["x: float32[M, 16]", "w: float32[32, 16]"]


def test_sequences_and_positions_are_two_variables_where_a_table_tells_them_apart():
    regions = [only_region(rotated, *rotated_inputs(*tokens)) for tokens in ((3, 5), (4, 8), (2, 2), (1, 6))]
    regions.append(only_region(rotated, *rotated_inputs(3, 5), dynamic=(3, 5)))
    regions.append(only_region(rotated, *rotated_inputs(1, 5), dynamic=(5,)))
    assert len({region.key for region in regions}) == 1
    assert regions[0].variables == ("B", "T")
    assert_same_results(rotated, *rotated_inputs(3, 5), dynamic=(3, 5), others=rotated_inputs(2, 9))
    assert_same_results(rotated, *rotated_inputs(1, 5), dynamic=(5,), others=rotated_inputs(1, 9))


def test_a_key_changes_with_a_width_a_dtype_a_number_or_a_layout():
    x = normal(5, 16)
    regions = [
        only_region(gated, x, W),
        only_region(gated, x, W[:24]),
        only_region(gated, x.half(), W.half()),
        only_region(gated, x, W.T.contiguous().T),
        only_region(lambda x, w: gated(x, w) * 2, x, W),
        only_region(lambda x, w: gated(x, w) * 3, x, W),
    ]
    assert len({region.key for region in regions}) == len(regions)


def test_a_key_does_not_depend_on_the_order_of_arguments_or_statements():
    def one(x, w):
        z = x @ w.T
        return z.sin(), z.tanh()

    def other(w, x):
        z = F.linear(x, w)
        return z.tanh(), z.sin()

    assert only_region(one, normal(5, 16), W).key == only_region(other, W, normal(5, 16)).key


def test_a_key_is_that_which_libraries_have_stored():
    assert only_region(gated, normal(5, 16), W).key == "d0b036972790be5e90a2d3b3ac1c7a5a"


def test_transposed_heads_come_and_go_with_no_copy():
    def function(attended, w, cos, sin):
        return rotated(attended.transpose(1, 2).flatten(2), w, cos, sin)

    arguments = normal(3, 5, 2, 8).transpose(1, 2), *rotated_inputs(3, 5)[1:]
    found, module = assert_same_results(function, *arguments)
    region = found.places[0].region
    assert module(*arguments).stride() == function(*arguments).stride()
    assert not found.left_out
    (output,) = verify(parse(programs(region)[0]), region.examples()).outputs
    assert {step for step, _ in output.steps} <= {"reshape"}


def layer_norm(x, w, v):
    return F.layer_norm(F.gelu(F.linear(x, w, v)), (32,), v, v)


CASES = {
    "an offset and gaps": (lambda x, w: gated(x[1:, 2:, 4:20], w), normal(3, 5, 24), W),
    "one token": (gated, normal(1, 1, 16), W),
    "one tensor twice": (lambda x: (x @ x.T).relu() + x[:, :5], normal(5, 16)),
    "a size as a number": (lambda x, w: gated(x, w) / x.shape[1], normal(3, 5, 16), W),
    "a mean over positions": (lambda x, w: gated(x, w).mean(1), normal(3, 5, 16), W),
    "a slice of positions": (lambda x, w: gated(x, w)[:, 1:].tanh(), normal(3, 5, 16), W),
    "halves": (lambda x, w: torch.mul(*F.linear(x, w).chunk(2, -1)), normal(3, 5, 16), W),
    "a mask": (lambda x, w, m: gated(x, w).masked_fill(m, 0), normal(3, 5, 16), W, normal(3, 5, 1) > 0),
    "dropout": (lambda x, w, seed: dropout(F.linear(x, w), 0.25, seed), normal(3, 5, 16), W, torch.tensor(7)),
    "labels": (
        lambda x, w, y: F.linear(x, w).log_softmax(-1).gather(-1, y),
        *(normal(3, 5, 16), W, torch.arange(15).view(3, 5, 1)),
    ),
    "a norm's gradient": (with_gradients(layer_norm), normal(3, 5, 16), W, normal(32), normal(3, 5, 32)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_region_computes_what_its_nodes_did_and_its_program_passes(name):
    found, _ = assert_same_results(*CASES[name])
    assert found.places
    for place in found.places:
        assert check(place.region, programs(place.region)[0], "cpu", place.sizes) is None


@pytest.mark.parametrize("name", ["a size as a number", "a mean over positions", "a slice of positions"])
def test_a_dynamic_graph_is_right_at_other_sizes(name):
    found, _ = assert_same_results(*CASES[name], dynamic=(3, 5), others=(normal(2, 9, 16), W))
    assert found.places


def test_cutting_adds_no_guard():
    module = traced(rotated, *rotated_inputs(3, 5), dynamic=(3, 5))
    environment = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    before = list(environment.guards)
    assert cut(module).places[0].sizes == {"B": 3, "T": 5}
    assert environment.guards == before
