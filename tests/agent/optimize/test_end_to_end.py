"""Libraries as the back end meets them."""

import json
import warnings
from pathlib import Path

import pytest
import torch

import coda_agent.nn
from coda_agent.agent.optimize.subject import DEVICE
from coda_agent.agent.optimize.survey import regions_of, steps_of
from coda_agent.graph.backend.deciding import Decider, Decision
from coda_agent.graph.library import Library
from coda_agent.tasks.importer.kernelbench import read_problem

TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 50}


def test_a_files_library_serves_training_and_inference_at_another_batch_size(cli, problem, machine):
    status, out, err = cli("optimize", problem, "--out", "lib", "--json")
    assert status == 0, err
    assert all(cli("tasks", "lint", one["task"])[0] == 0 for one in json.loads(out)["regions"])
    model, x, used = read_problem(problem).model.to("meta"), torch.empty(3, 7, 32, device="meta"), {}
    for gradients in (True, False):
        with torch.set_grad_enabled(gradients):
            regions = coda_agent.explain(model, x, options={"library": "lib"}).regions
        used |= {each.region.key: each.source for each in regions}
    assert used == {entry.key: entry.source for entry in Library.open("lib").entries}
    assert {name for entry in Library.open("lib").entries for name in entry.passes} == {
        "forward",
        "backward",
        "inference",
    }


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_library_from_the_real_evaluator_gives_the_models_results(cli, problem, device):
    if device != DEVICE:
        pytest.skip("the command uses the GPU where there is one")
    only = ["--only", "inference"] * (device == "cpu")
    status, out, err = cli("optimize", problem, "--out", "lib", "--dtype", "bf16", "--turns", 1, "--json", *only)
    assert status == 0, err
    report = json.loads(out)
    assert {one["measured"] for one in (*report["regions"], *report["steps"])} == {device == "cuda"}, report["notes"]
    model = read_problem(problem).model.to(device, torch.bfloat16)
    x = torch.randn(5, 3, 32, device=device, dtype=torch.bfloat16)
    with torch.no_grad(), warnings.catch_warnings(record=True) as warned:
        found = torch.compile(model, backend="coda", options={"library": "lib"})(x)
        torch.testing.assert_close(found, model(x), rtol=0.02, atol=0.03)
    assert not [one for one in warned if "library" in str(one.message)]


@pytest.mark.slow
def test_a_configuration_has_the_regions_that_fuse_meets(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from coda_agent.agent.optimize.checkpoint import Checkpoint

    (config := transformers.Olmo2Config(**TINY, eos_token_id=2)).save_pretrained(tmp_path)
    subject = Checkpoint(str(tmp_path), (2, 24), None, None)
    found = regions_of(steps_of(subject, subject.modes[:1], print))
    assert {one.counts["training"] for one in found} == {TINY["num_hidden_layers"]}

    met = set()
    monkeypatch.setattr(Decider, "decide", lambda _, place: met.add(place.region.key) or Decision((), reason="a test"))
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    coda_agent.nn.fuse(model, library=Library.create(tmp_path).folder)
    with torch.compiler.config.patch(force_disable_caches=True):
        model(torch.randint(50, (3, 10), device=DEVICE), use_cache=False)
    assert met == {one.key for one in found}


@pytest.mark.gpu
def test_a_configurations_step_is_measured_beside_torch_compile(cli):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Config(n_embd=128, n_head=2, n_layer=2, dtype="bfloat16").save_pretrained(Path("tiny"))
    words = "hf:tiny", "--tokens", "4x64", "--only", "inference", "--turns", 1
    status, out, err = cli("optimize", *words, "--out", "lib", "--json")
    assert status == 0, err
    (step,) = (report := json.loads(out))["steps"]
    assert (step["measured"], list(step["contenders"])) == (True, ["torch.compile", "library"]), report["notes"]
