"""A toy workload on the CPU, with the host's clock for a GPU's."""

from dataclasses import replace

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from coda_agent.bench import steps
from coda_agent.bench.check import Wrong
from coda_agent.bench.host import HostClock
from coda_agent.bench.pool import Job
from coda_agent.bench.record import Result
from coda_agent.evaluator.machine import find_machine

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
TEXT = steps.Workload("text", "olmo2", (2, 8), SIZES | {"vocab_size": 1024, "eos_token_id": 0})
IMAGES = steps.Workload("images", "vit", (2, 3, 32, 32), SIZES | {"image_size": 32})


@pytest.fixture
def race(monkeypatch):
    monkeypatch.setattr(steps, "BURST", 1e-6)
    monkeypatch.setattr(steps, "_kernels_us", lambda step: 1000)
    monkeypatch.setattr(steps, "peak_mib", lambda step: 7)
    machine = replace(find_machine("cpu"), clock=HostClock(torch.device("cpu")))

    def run(workload, ours, others=()):
        contenders = {steps.RIVAL: lambda model: model, "ours": ours}
        monkeypatch.setattr(steps, "CONTENDERS", contenders | {name: steps.CONTENDERS[name] for name in others})
        return steps.race_workload(Job(workload, tuple(steps.CONTENDERS)), lambda name: None, machine)

    return run


@pytest.mark.parametrize("workload", [TEXT, IMAGES], ids=["text", "images"])
def test_a_contender_is_timed_beside_its_rival_and_a_failure_is_listed(race, workload):
    results = race(workload, lambda model: model)
    failed = {steps.RIVAL: results[steps.RIVAL], "ours": Result(status="failed", note="it crashed")}
    (rival, ours, _), (summary,), (untimed,) = steps.tabulate({"good": results, "bad": failed}).values()
    assert ours["speed-up"] == pytest.approx(rival["ms"] / ours["ms"]) == summary["worst"]
    assert (ours["error over eager's"], summary["workloads"], untimed["why"]) == (1, 1, "it crashed")


def test_a_contender_with_a_wrong_gradient_is_not_timed(race):
    def wrong(model):
        model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + (out - out.detach()) / 8)
        return model

    with pytest.raises(Wrong, match="times the error of eager"):
        race(TEXT, wrong)


def test_with_adapters_only_those_train_and_the_floor_has_none(race, monkeypatch):
    def note(model):
        trained.append({name.split(".")[-3] for name, each in model.named_parameters() if each.requires_grad})
        return model

    trained = []
    monkeypatch.setattr(steps, "each_layer_compiled", note)
    results = race(replace(TEXT, prepare=steps.with_lora), note, [steps.FLOOR])
    assert trained == [{"lora_A", "lora_B"}, set()]
    assert [result.error for result in results.values()] == [1, 1, None]


def test_with_qlora_every_projection_is_in_4_bits_and_the_reference_computes_in_fp32(race):
    def note(model):
        bases = [each.base_layer for each in model.modules() if hasattr(each, "base_layer")]
        kinds.extend((each.weight.quant_state.quant_type, each.weight.quant_state.nested) for each in bases)
        return model

    kinds, computed = [], set()
    workload = replace(
        TEXT, prepare=steps.with_qlora, settings=TEXT.settings | {"hidden_size": 64, "intermediate_size": 64}
    )
    with register_module_forward_hook(lambda layer, *_: computed.add(getattr(layer, "compute_dtype", None))):
        race(workload, note)
    assert kinds == [("nf4", True)] * 7 * steps.LAYERS
    assert computed == {None, torch.bfloat16, torch.float32}


def test_kernels_that_overlap_count_once():
    assert steps.covered([(20, 21), (0, 10), (1, 12), (3, 4)]) == 13
