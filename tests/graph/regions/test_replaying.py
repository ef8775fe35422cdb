from dataclasses import replace

import torch

from coda_agent.graph.regions import cut
from coda_agent.graph.regions.replaying import replay, spelling
from tests.graph.regions.graphs import normal, traced

CPU = torch.device("cpu")


def place_of(scale):
    (place,) = cut(traced(lambda x, w: (x @ w * scale).tanh(), normal(2048, 16), normal(16, 512))).places
    return place


def test_a_region_that_is_not_what_its_nodes_compute_is_found():
    right, other = place_of(0.5), place_of(0.55)
    assert replay(right, CPU) is None
    assert "the region and the graph's own operators differ" in replay(replace(right, region=other.region), CPU)
    assert spelling(right) == spelling(place_of(0.5)) != spelling(other)


def test_kernels_may_round_but_may_not_get_one_tile_wrong():
    def rounded(arguments):
        return [x.bfloat16().float() for x in place.region(*arguments)]

    def unwritten(arguments):
        (output,) = rounded(arguments)
        output[-16:, -16:] = 0
        return [output]

    place = place_of(0.5)
    assert replay(place, CPU, rounded) is None
    assert "its kernels" in replay(place, CPU, unwritten)


def test_kernels_may_rank_what_bf16_ties_but_may_not_rank_at_random():
    def exact(arguments):
        return place.region(*(x.double() for x in arguments), wide=True)

    x, w = normal(256, 16, dtype=torch.bfloat16), normal(16, 512, dtype=torch.bfloat16)
    (place,) = cut(traced(lambda x, w: (x @ w).sigmoid().topk(8).indices, x, w)).places
    assert replay(place, CPU, exact) is None
    assert "its kernels" in replay(place, CPU, lambda arguments: [x.roll(1, 0) for x in exact(arguments)])


def test_a_tensor_that_is_wholly_overwritten_need_not_be_an_argument():
    def overwritten(x, w, old):
        return torch.slice_scatter(old, x @ w, 1).tanh()

    (place,) = cut(traced(overwritten, normal(6, 16), normal(16, 32), normal(6, 32))).places
    assert (len(place.arguments), replay(place, CPU)) == (2, None)
