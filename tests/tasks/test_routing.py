import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.tasks import DISTRIBUTIONS, derive_shape, draw
from tests.tasks.samples import make_task, weight


def routed(ids="int32[T, k]", values="{experts: E}", shape="{T: 64, k: 8, E: 256, N: 512, K: 1024}"):
    inputs = {"x": "bf16[T, K]", "ids": f'{{type: "{ids}", values: {values}}}', "w": weight("E, N, K")}
    return make_task(inputs, "return (w[ids] @ x[:, None, :, None])[..., 0]", shape)


def test_a_tokens_experts_are_distinct_and_their_loads_reach_from_even_to_none():
    loads = {}
    for distribution in DISTRIBUTIONS:
        ids = draw(routed(), {"T": 200, "k": 3, "E": 10, "N": 1, "K": 1}, 0, distribution)[1]
        assert ids.dtype == torch.int32 and (ids.sort().values.diff() > 0).all()
        loads[distribution] = sorted(ids.flatten().bincount(minlength=10).tolist())
    assert all(len(load) == 10 for load in loads.values())
    assert 30 < loads["normal"][0] < loads["normal"][-1] < 90
    assert loads["tiny"] == [0] * 7 + [200] * 3
    assert loads["shifted"].count(0) == 5 and loads["outliers"].count(0) == 1 and loads["row_scales"][-1] == 200


def test_the_first_and_the_last_expert_are_met():
    assert sorted(draw(routed(), {"T": 1, "k": 2, "E": 99, "N": 1, "K": 1})[1][0].tolist()) == [0, 98]


@pytest.mark.parametrize("kind", ["small", "ragged", "aligned"])
def test_derived_shapes_have_a_few_spare_experts_of_full_size(kind):
    sizes = derive_shape(routed(), kind)
    assert sizes["k"] < sizes["E"] <= 24
    assert min(sizes["N"], sizes["K"]) >= {"small": 19, "ragged": 131, "aligned": 520}[kind]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ids": "fp32[T, k]"}, "int32 or int64"),
        ({"values": "{experts: E, ignore: -1}"}, "ignore"),
        ({"values": "{experts: 4}"}, "8 distinct experts out of 4"),
        ({"values": "{experts: 5000}"}, "between 1 and 4096"),
        ({"values": "{experts: X}"}, "`X` of `ids` is unbound"),
    ],
)
def test_routing_that_cannot_be_drawn_is_refused_with_its_line(given, message):
    with pytest.raises(InputError, match=rf"sample.yaml:\d+.*{message}"):
        routed(**given)
