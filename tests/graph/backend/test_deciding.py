"""Whether a region is worth fusing. The CPU stands in for a GPU, and a made-up ratio for a timing."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from coda_agent.compiler.runtime import choices
from coda_agent.graph.backend import deciding, rival
from coda_agent.graph.backend.capture import graphs
from coda_agent.graph.backend.remembering import Record
from coda_agent.graph.regions import cut, programs, searching
from tests.compiler.runtime.doubles import ScriptedClock
from tests.graph.backend.models import Layer, rows
from tests.graph.regions.graphs import traced

TOKENS, WIDTH = 4096, 1024


@pytest.fixture(scope="module")
def place():
    with torch.device("meta"), torch.no_grad():
        ((_, graph),) = graphs(Layer(width=WIDTH).bfloat16(), rows(TOKENS, WIDTH, dtype=torch.bfloat16))
    return cut(graph).places[0]


def wins(place, source=None, from_library=False):
    decider = deciding.Decider(None)
    return decider.wins(place, (source or programs(place.region)[0], None), from_library), decider


def test_a_timing_decides_once_and_a_cached_graph_lasts_only_while_that_choice_does(place, monkeypatch, tmp_path):
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "first"))
    monkeypatch.setattr(deciding, "_timed", lambda *_: 1.3)
    fused, decider = wins(place)
    (record := Record(timed=decider.timed)).store(path := tmp_path / "record")
    monkeypatch.setattr(deciding, "_timed", lambda *_: 0.8)
    assert (fused, wins(place)[0], wins(place, from_library=True)[0], Record.at(path)) == (False, False, True, record)
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "second"))
    assert wins(place)[0]
    assert Record.at(path).token != record.token
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "first"))
    monkeypatch.setattr(deciding, "code_digest", lambda: "of another version")
    assert wins(place)[0]


def test_a_region_is_timed_as_its_op_would_run_it(monkeypatch):
    with torch.no_grad():
        ((_, graph),) = graphs(Layer(), rows())
    (small,) = cut(graph).places
    monkeypatch.setattr(rival, "ratio", lambda ours, nodes, device: ours())
    found = deciding._timed(small, (programs(small.region)[0], None), ())
    torch.testing.assert_close(found, list(small.region(*small.region.draw(small.sizes))))


def test_with_tuning_off_the_estimate_leaves_a_program_that_does_its_product_twice(place, monkeypatch):
    monkeypatch.setenv(choices.TUNING, "off")
    source = programs(place.region)[0]
    x, w = sorted(place.region.arguments, key=lambda argument: isinstance(argument.shape[0], int))
    head, body = source.split("\n", 1)
    twice = (
        f"{head}\n    with gemm({x.name}, {w.name}) as again:\n        other = store(again)\n{body.rstrip()}, other\n"
    )
    assert (wins(place)[0], wins(place, twice)[0]) == (True, False)


def test_the_rival_is_the_products_and_one_pass_over_what_lies_between(place, monkeypatch):
    clock = ScriptedClock()
    monkeypatch.setattr(rival, "Clock", lambda _: clock)
    monkeypatch.setattr(rival, "MOST_BYTES", TOKENS * WIDTH)
    monkeypatch.setattr(torch, "mm", lambda *_: clock.spend(10))
    monkeypatch.setattr(torch.Tensor, "neg_", lambda _: clock.spend(2))
    # The pass reads the product and the residual, and writes their sum: 6 bytes an element, of which 2 are timed.
    assert rival.ratio(lambda: clock.spend(8), place.nodes, torch.device("cpu")) == pytest.approx(8 / (10 + 3 * 2))


def test_a_batch_with_one_weight_counts_as_a_product():
    module = traced(lambda x, w: torch.bmm(x, w.expand(3, -1, -1)), torch.ones(3, 5, 16), torch.ones(16, 8))
    assert rival.flops(module.graph.nodes) == 2 * 3 * 5 * 16 * 8


def test_a_region_on_the_cpu_in_a_gpus_graph_is_left_to_inductor():
    with FakeTensorMode():
        arguments = torch.empty(5, 16), torch.empty(16, 16), torch.empty(3, device="cuda")
        module = make_fx(lambda x, w, other: ((x @ w).tanh(), other), tracing_mode="fake")(*arguments)
    decision = deciding.Decider(None).decide(*cut(module).places)
    assert (decision.programs, decision.reason) == ((), deciding._ASTRAY)


def test_a_bug_in_the_search_is_warned_of_and_not_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path))
    module, decider = traced(lambda x, w: (x @ w).tanh(), torch.ones(5, 16), torch.ones(16, 16)), deciding.Decider(None)
    with monkeypatch.context() as patch:
        patch.setattr(searching, "_searched", lambda _: 1 / 0)
        assert not decider.cut(module).places
    (warning,) = decider.warnings
    assert "ZeroDivisionError" in warning
    assert cut(module).places


def test_attention_with_shared_keys_is_estimated_by_its_products_in_both_passes():
    def us(tokens):
        q = torch.empty(1, 8, tokens, 64, device="meta", requires_grad=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        found = graphs(lambda q: attend(q, q[:, :2], q[:, :2], enable_gqa=True), q)
        times = [rival.estimates([x for x in graph.graph.nodes if "attention" in str(x.target)]) for _, graph in found]
        return torch.tensor([sum(each.values()) for each in times])

    assert (us(16384) / us(8192)).tolist() == pytest.approx([4, 4], rel=0.05)
