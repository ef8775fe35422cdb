import functools
import json
import subprocess
import sys

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.checkpoint import checkpoint

from coda_agent.compiler.runtime import tuning
from coda_agent.errors import InputError
from coda_agent.graph.backend import compile_graph, compiling, deciding
from coda_agent.graph.backend.options import Options
from tests.graph.backend.models import Layer, assert_same_step, graphs_compiled, rows, step


def test_both_passes_run_our_ops_at_any_token_count_from_one_graph():
    layer = Layer()
    compiled = torch.compile(layer, backend="coda")
    torch._dynamo.mark_dynamic(first := rows(), 0)
    for x in (first, rows(3), rows(37)):
        assert_same_step(compiled, layer, x)
    with torch.profiler.profile() as profile:
        step(compiled, layer, rows(5))
    assert [event.count for event in profile.key_averages() if event.key.startswith("coda_agent::")] == [2]
    assert graphs_compiled() == 1
    assert_same_step(compiled, layer, rows(0))


@torch.no_grad()
def test_inference_goes_on_across_a_graph_break_and_updates_in_place(ran):
    def twice(x, total):
        total += layer(x)
        torch._dynamo.graph_break()
        return layer(total).T

    layer, x, totals = Layer(), rows(), torch.ones(2, 8, 16)
    found, expected = torch.compile(twice, backend="coda")(x, totals[0]), twice(x, totals[1])
    torch.testing.assert_close((found, totals[0]), (expected, totals[1]))
    assert (found.stride(), len(ran)) == (expected.stride(), 2)


def test_a_view_of_a_saved_tensor_is_known_as_one_so_that_no_backward_pass_overwrites_it():
    def function(x):
        hidden = layer(x)
        return hidden[:, 0], hidden.cumsum(0) * hidden

    def finish(graph, inputs, **_):
        view, _, *saved = (node.meta["val"].untyped_storage() for node in graph.graph.output_node().args[0])
        shared.append(any(storage is view for storage in saved))
        return make_boxed_func(graph.forward)

    layer, shared = Layer(), []
    torch.compile(function, backend=functools.partial(compile_graph, finish=finish))(rows())
    assert shared == [True]


def test_an_output_can_be_written_in_place():
    layer, x = Layer(), torch.randn(2, 4, 16, requires_grad=True)
    compiled = torch.compile(layer, backend="coda")
    torch.testing.assert_close(*(step(lambda x, run=run: run(x).mul_(2), layer, x) for run in (compiled, layer)))


def test_autocast_and_a_checkpoint_within_the_graph_keep_their_meaning(ran):
    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(layer, x, use_reentrant=False)

    layer, x = Layer(), rows()
    found, expected = step(torch.compile(run, backend="coda"), layer, x), step(run, layer, x)
    for got, want in zip(found, expected, strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=want.abs().max().item() / 64)
    assert sum("tanh(" in source for source in ran) == 2


@torch.no_grad()
def test_a_layer_norm_under_autocast_keeps_its_digits_when_its_rows_have_a_large_mean(ran):
    def function(x, first, residual, gain, bias, second):
        return torch.tanh(torch.layer_norm(residual + x @ first, (768,), gain, bias) @ second)

    x, (first, residual, second), (gain, bias) = torch.randn(32, 32), torch.randn(3, 32, 768), torch.randn(2, 768) / 4
    arguments = x, first / 8, residual + 30, 1 + gain, bias, second.T / 28
    exact = function(*(x.double() for x in arguments))
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = ((run(*arguments) - exact).norm() for run in (torch.compile(function, backend="coda"), function))
    assert ran
    assert ours < 1.5 * eager


def test_a_region_that_fails_its_check_is_named_and_left_each_time_that_it_is_compiled(monkeypatch, ran):
    model, x = torch.nn.Sequential(Layer()), rows()
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(deciding, "programs", lambda region, right=deciding.programs: [_wrong(right(region)[0])])
        for _ in range(2):
            torch.compiler.reset()
            with pytest.warns(UserWarning, match=r"of 0.linear, 0, is left unfused.*fails its check"):
                torch.testing.assert_close(torch.compile(model, backend="coda")(x), model(x))
    assert not ran


def _wrong(source):
    return source.replace("tanh(", "sigmoid(")


@pytest.mark.parametrize(("module", "name"), [(deciding, "check"), (compiling, "replace")])
def test_a_fault_of_ours_costs_a_warning_and_never_the_step(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    layer = Layer()
    with pytest.warns(UserWarning, match="unfused.*ZeroDivisionError"):
        assert_same_step(torch.compile(layer, backend="coda"), layer, rows(6))


@pytest.mark.parametrize(
    ("options", "mode", "message"),
    [
        ({"libary": "."}, None, "unknown option 'libary'.*Did you mean 'library'"),
        ({"precision": "fp8"}, None, "precision='fp8' is not supported"),
        ({"library": 3}, None, "path of a folder"),
        ({"library": "/no/such/folder"}, None, "is not a library"),
        ({"fallback_random": "yes"}, None, "fallback_random.*should be bool"),
        (None, "quickest", "quickest"),
    ],
)
def test_a_bad_option_is_named(options, mode, message):
    with pytest.raises(InputError, match=message):
        compile_graph(torch.fx.symbolic_trace(torch.nn.ReLU()), [rows()], options=options, mode=mode)


def test_inductor_gets_its_own_options_and_is_deterministic_once_choices_are_frozen(monkeypatch):
    assert Options.read({"precision": None}, "reduce-overhead").settings == {"triton.cudagraphs": True}
    monkeypatch.setenv("CODA_AGENT_TUNING", "off")
    assert Options.read({"max-autotune": True}).settings == {"deterministic": True, "max_autotune": True}


PROCESS = """
import json, sys, warnings, torch
from tests.graph.backend.models import Layer, assert_same_step, rows

assert "coda_agent" not in sys.modules
layer = Layer()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert_same_step(compiled := torch.compile(layer, backend="coda"), layer, rows(7))
    with torch.profiler.profile() as profile:
        assert_same_step(compiled, layer, rows(7))
print(json.dumps({
    "hits": torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"],
    "ops": sum(event.count for event in profile.key_averages() if event.key == "coda_agent::region"),
    "said": sum("slow" in str(warning.message) for warning in caught),
    "imported": list({"coda_agent.evaluator", "coda_agent.agent", "openai", "anthropic"} & set(sys.modules)),
}))
"""


@pytest.mark.slow
def test_a_new_process_finds_the_back_end_and_runs_a_cached_graph(pytestconfig, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    for hits in (0, 2):
        command = [sys.executable, "-c", PROCESS]
        done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout.splitlines()[-1]) == {"hits": hits, "ops": 2, "said": 1, "imported": []}


@pytest.mark.gpu
def test_cuda_graphs_replay_a_step_and_nothing_is_timed_once_it_has_begun(monkeypatch, tmp_path, ran):
    monkeypatch.setenv("CODA_AGENT_CHOICES", str(tmp_path))
    monkeypatch.setattr(deciding, "MARGIN", 100)
    layer = Layer(width=1024).to("cuda", torch.bfloat16)
    compiled = torch.compile(layer, backend="coda", mode="reduce-overhead")
    for _ in range(4):
        x = rows(4096, 1024, device="cuda", dtype=torch.bfloat16)
        for got, want in zip(step(compiled, layer, x), step(layer, layer, x), strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=want.abs().max().item() / 32)
    assert len(ran) == 4  # two regions, warmed up and then recorded
    assert sum(path.read_text().endswith("fused") for path in tmp_path.iterdir()) == 2


@pytest.mark.gpu
def test_a_dynamic_graph_that_was_compiled_at_a_few_tokens_tunes_its_plans_for_many(monkeypatch, tmp_path):
    monkeypatch.setenv("CODA_AGENT_CHOICES", str(tmp_path))
    timed, fastest = [], tuning._fastest
    monkeypatch.setattr(tuning, "_fastest", lambda *given: timed.append(tokens) or fastest(*given))
    layer = Layer(width=768).to("cuda", torch.bfloat16)
    compiled = torch.compile(layer, backend="coda", dynamic=True)
    for tokens in (8, 4096, 4000):
        x = rows(tokens, 768, device="cuda", dtype=torch.bfloat16)
        for got, want in zip(step(compiled, layer, x), step(layer, layer, x), strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=want.abs().max().item() / 32)
    assert (graphs_compiled(), 4096 in timed, 4000 in timed) == (1, True, False)
