import random
from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from coda_agent.graph.regions import cut, cutting, programs
from coda_agent.graph.regions.grouping import MAX_NODES, MAX_PRODUCTS
from tests.graph.regions.graphs import (
    assert_same_results,
    names,
    normal,
    put_in_regions,
    traced,
    with_gradients,
)

X, W, V = normal(3, 5, 16), normal(16, 16) / 4, normal(16)


@torch.library.custom_op("test_regions::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


opaque.register_fake(torch.empty_like)


def norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


@pytest.fixture
def unsearched(monkeypatch):
    """For tests of the cut alone."""
    monkeypatch.setattr(cutting, "programs", lambda region: [])


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (opaque, "the language has no `opaque`"),
        (lambda x: x.cumsum(-1), "the language has no `cumsum`"),
        (lambda x: x.double().sin().float(), "kernels take no torch.float64"),
        (lambda x: torch.cat([x, x[:, :0]], 1), "a tensor is empty"),
        (lambda x: x.lgamma(), "the rewriter has no rule for `lgamma`"),
        (lambda x: x[:, :1] @ x.mT @ x, "a batched product"),
    ],
    ids=["custom", "scan", "fp64", "empty", "refused", "batched"],
)
def test_what_the_language_lacks_costs_only_its_own_node(between, reason):
    found, _ = assert_same_results(lambda x, w: (between((x @ w).sigmoid()) @ w.T).tanh(), X, W)
    assert [set(names(place.nodes)) for place in found.places] == [{"mm", "sigmoid"}, {"mm", "tanh"}]
    assert any(reason in each for each in found.left_out.values())


def test_a_size_that_depends_on_the_data_is_left_out():
    found = cut(traced(lambda x, w: ((x @ w).relu(), (x[x[..., 0] > 0] @ w).tanh()), X, W))
    assert [set(names(place.nodes)) for place in found.places] == [{"mm", "relu"}]
    assert "a size depends on the data" in found.left_out.values()


def test_bare_products_and_work_far_from_any_product_stay_outside():
    found = cut(traced(lambda x, w, v: F.linear(x.sin() * 2, w, v), X, W, V))
    assert not found.places
    assert names(found.left_out) == ["sin", "mul", "addmm"]


def test_a_bare_product_whose_width_cublas_cannot_align_is_a_region():
    assert len(cut(traced(torch.matmul, X, normal(16, 7))).places) == 1


def test_a_norm_that_only_products_read_joins_the_products_on_both_sides():
    def half_layer(x, w_out, gate, up, down):
        stream = x + x @ w_out
        return stream + (F.silu(norm(stream) @ gate) * 2 + 1) @ down

    found, _ = assert_same_results(half_layer, X, W, W + 1, W + 2, W + 3)
    assert [names(place.nodes).count("mm") for place in found.places] == [2, 1]
    assert "with tiles" not in programs(found.places[0].region)[0]


def test_a_weights_gradient_stays_outside_and_its_operand_is_computed_again_inside(unsearched):
    def backward(upstream, saved, w):
        d_weight = upstream.T @ saved.relu()
        d_saved = (upstream @ w) * (saved > 0)
        return d_weight, d_saved, d_saved.sum(0)

    found, _ = assert_same_results(backward, normal(15, 16), normal(15, 24), normal(16, 24))
    (place,) = found.places
    assert set(names(place.nodes)) == {"mm", "relu", "gt", "mul", "sum"}
    assert names(found.left_out) == ["mm"]


def test_what_makes_an_operand_joins_its_product_only_if_some_of_it_is_reduced(unsearched):
    def backward(with_bias):
        return lambda upstream, w: (((d_out := upstream.sin()) @ w).relu(), *[d_out.sum((0, 1))] * with_bias)

    plain, biased = (assert_same_results(backward(bias), X, W)[0] for bias in (False, True))
    assert names(plain.left_out) == ["sin"]
    assert set(names(biased.places[0].nodes)) == {"sin", "sum", "mm", "relu"}


def test_sums_of_the_left_operands_join_their_products_in_a_pass_of_their_own():
    def gradients(a, b, w):
        return a @ w + b @ w.T, a.sum(0), b.sum(0)

    found, _ = assert_same_results(gradients, torch.randn(6, 16), torch.randn(6, 16), torch.randn(16, 16))
    (place,) = found.places
    product, sums = sorted(programs(place.region)[0].split("with ")[1:])
    assert ("column_sum" in product, sums.count("column_sum")) == (False, 2)


def test_bare_products_that_share_an_operand_are_a_region(unsearched):
    (place,) = cut(traced(lambda x, w, v: (x @ w, x @ v), X, W, W.clone())).places
    assert names(place.nodes).count("mm") == 2


def test_a_widened_value_is_passed_on_narrow(unsearched):
    def function(x, w):
        wide = (x @ w).relu().float()
        return wide.square().sum(-1), opaque(x).cumsum(0).cumsum(1).float() * wide

    (place,) = cut(traced(function, X.bfloat16(), W.bfloat16())).places
    assert {output.dtype for output in place.region.outputs if len(output.shape) == 2} == {torch.bfloat16}


def test_an_adapters_product_shares_the_region_of_the_product_that_it_adds_to():
    found, _ = assert_same_results(lambda x, w, a, b: (x @ w + x @ a @ b).relu(), X, W, normal(16, 4), normal(4, 16))
    ((source, *_),) = (programs(place.region) for place in found.places)
    assert source.count("with gemm") == 2
    assert source.count(" @ ") == 2


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: (x @ w).relu(),
        lambda x, w: norm(x @ w),
        lambda x, w: x + opaque(norm(x) @ w) @ w,
    ],
    ids=["plain", "normed", "residual"],
)
def test_a_deep_model_has_no_more_kinds_of_region_than_a_shallow_one(layer, unsearched):
    def keys(depth):
        def model(x, *weights):
            for w in weights:
                x = layer(x, w)
            return x

        return Counter(place.region.key for place in cut(traced(model, X, *(W + 1 for _ in range(depth)))).places)

    shallow, deep = keys(6), keys(32)
    assert shallow.keys() == deep.keys()
    assert deep.total() >= 16


def test_no_region_grows_without_bound(unsearched):
    def wide(x, *weights):
        total = sum(x @ w for w in weights)
        for _ in range(MAX_NODES + 10):
            total = total.sin()
        return total, (x @ weights[0]).tanh()

    found, _ = assert_same_results(wide, X, *(W + at for at in range(3 * MAX_PRODUCTS)))
    assert found.places
    for place in found.places:
        assert names(place.nodes).count("mm") <= MAX_PRODUCTS
        assert len(place.nodes) <= MAX_NODES


def test_attentions_scores_are_in_no_region():
    def attention(x, w):
        q = (x @ w).tanh()
        fused = F.scaled_dot_product_attention(q[:, None], q[:, None], q[:, None])[:, 0]
        return ((q @ q.mT).softmax(-1) @ fused @ w).relu()

    found, _ = assert_same_results(attention, X, W)
    assert {name for place in found.places for name in names(place.nodes)} <= {"mm", "tanh", "relu", "clone"}


def test_no_region_reads_across_a_write_in_place(unsearched):
    def function(x, w, state):
        before = (x @ w).relu() + state * 2
        scaled = state * 3
        state.copy_(x)
        return before * state, (x @ w.T) * scaled + state

    found, _ = assert_same_results(function, X, W, X + 1)
    assert len(found.places) == 2


def test_foreign_nodes_such_as_collectives_keep_their_order_and_are_not_put_off(unsearched):
    def function(x, w, v):
        first = opaque((x @ w).relu())
        prefetched = opaque(v)
        return first, opaque((x.sin() @ w.T) * prefetched)

    module = traced(function, X, W, V)
    put_in_regions(module)
    order = [name for name in names(module.graph.nodes) if name in ("opaque", "region_call", "sin")]
    assert order == ["region_call", "opaque", "opaque", "sin", "region_call", "opaque"]


@pytest.mark.parametrize("first_needs_the_product", [False, True])
def test_random_draws_keep_their_order_when_a_region_needs_the_later_one(first_needs_the_product, unsearched):
    def function(x, w):
        z = x @ w
        first = torch.rand_like(z.relu() if first_needs_the_product else x)
        return z + torch.randn_like(x), first

    module = traced(function, X, W)
    assert put_in_regions(module).places
    assert [name for name in names(module.graph.nodes) if "rand" in name] == ["rand_like", "randn_like"]


STEPS = [
    lambda a, b, w: a @ w,
    lambda a, b, w: a @ w.T,
    lambda a, b, w: a * b.tanh(),
    lambda a, b, w: a + b,
    lambda a, b, w: norm(a),
    lambda a, b, w: a - b.mean((0, 1)),
    lambda a, b, w: a * b.mean(1, keepdim=True).sigmoid(),
    lambda a, b, w: a.flip(1),
    lambda a, b, w: torch.cat([a[..., 8:], b[..., :8]], -1),
    lambda a, b, w: a.transpose(0, 1).softmax(-1).transpose(0, 1),
    lambda a, b, w: a.unflatten(-1, (2, 8)).transpose(1, 2).sin().transpose(1, 2).flatten(2),
    lambda a, b, w: a * w[0],
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_and_its_gradients_keep_their_results(seed, unsearched):
    def function(x, *weights):
        rng, values = random.Random(seed), [x]
        for _ in range(14):
            values.append(rng.choice(STEPS[:2] + STEPS)(values[-1], rng.choice(values), rng.choice(weights)))
        return (values[-1] + rng.choice(values)) @ weights[0] @ weights[1].T * 2

    dynamic = (3, 5) * (seed % 6 == 0)
    others = [normal(2, 7, 16), W, W.T / 2, normal(2, 7, 16) / 2] * bool(dynamic)
    found, _ = assert_same_results(with_gradients(function), X, W, W.T / 2, X / 2, dynamic=dynamic, others=others)
    assert found.places


def test_most_of_a_long_chain_of_reductions_is_left_out(unsearched):
    def balanced(x, w):
        plan = (x @ w).exp().unflatten(-1, (4, 4))
        for turn in range(20):
            plan = plan / plan.sum(-1 - turn % 2, keepdim=True)
        return plan

    found = cut(traced(balanced, X, W))
    assert [names(place.nodes).count("sum") for place in found.places] == [6]
    assert "it is in a chain of more than 6 reductions" in found.left_out.values()
