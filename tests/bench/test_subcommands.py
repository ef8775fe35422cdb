"""Each benchmark from its command to its JSON, at toy sizes on the CPU, with the host's clock for a GPU's."""

import json
import os
import pickle
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from coda_agent.bench import figures, host, losses, quantized, training, verdict
from coda_agent.evaluator.machine import find_machine


class Graphless(host.HostClock):
    def capture(self, run):
        return run


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    """Runs a module's command with some of its constants changed, and gives the status, and tables or error."""
    machine = replace(find_machine("cpu"), name="a toy", clock=Graphless(torch.device("cpu")))
    monkeypatch.setattr("coda_agent.evaluator.machine.find_machine", lambda: machine)

    def run(module, *options, **constants):
        in_this_process = {"fill_caches": lambda jobs: [pickle.loads(pickle.dumps(job))() for job in jobs]}
        for name, value in (in_this_process | constants).items():
            monkeypatch.setattr(module, name, value, raising=name != "fill_caches")
        name = module.__name__.rpartition(".")[2]
        status, out, error = cli("bench", name, "--out", "figures", *options)
        if status:
            assert not (tmp_path / f"figures/{name}.json").exists()
            return status, error
        saved = json.loads((tmp_path / f"figures/{name}.json").read_text())
        assert saved["gpu"] == "a toy" and f"torch {saved['versions']['torch']}" in out
        assert figures.render(saved["tables"]) in out
        return status, list(saved["tables"].values())

    return run


HOST = {"WIDTH": 64, "TOKENS": 8, "NEW_TOKENS": [7], "ROUNDS": 1, "CALLS": 1, "WARM_UP": 1}


@pytest.mark.slow
def test_host_times_every_kind_of_call(bench):
    status, (rows,) = bench(host, **HOST)
    assert status == 0 and [row["call"] for row in rows] == [*host.CASES, "torch.mm"]


def test_host_times_no_wrong_call(bench):
    task, kernel = host.CASES["gemm_int4"][1]()
    status, error = bench(host, CASES={"doubled": (1, lambda: (task, lambda x, w: 2 * kernel(x, w)))}, **HOST)
    assert status == 1 and "doubled is wrong" in error


@pytest.fixture
def small_weights(monkeypatch):
    """PyTorch's 4-bit product has another name and packing on the CPU."""
    convert, multiply = torch._convert_weight_to_int4pack_for_cpu, torch._weight_int4pack_mm_for_cpu

    def pack(pairs, tiles):
        return convert(torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).int(), tiles)

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", pack)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", multiply)
    return {"WIDTH": 128, "LAYER": {"D": 64, "H": 64, "E": 4, "k": 2}, "COLD_BYTES": 4096, "BURST": 1e-6}


@pytest.mark.slow
def test_quantized_times_each_format_and_the_layer_beside_pytorchs(bench, small_weights):
    status, ((product,), (gradient,), (layer,)) = bench(quantized, "--tokens", 3, **small_weights)
    assert status == 0 and product["tokens"] == layer["tokens"] == 3
    assert product["int4 over int4pack_mm"] == pytest.approx(product["int4pack_mm"] / product["int4"])
    assert gradient["nf4 over cuBLAS bf16"] == pytest.approx(gradient["cuBLAS bf16"] / gradient["nf4"])
    assert layer["int4 over grouped bf16"] == pytest.approx(layer["grouped bf16"] / layer["int4"])


def test_quantized_times_no_wrong_product(bench, small_weights):
    status, error = bench(quantized, "--tokens", 3, _int4pack_mm=lambda x, *_: x, **small_weights)
    assert status == 1 and "int4pack_mm is wrong at 3 tokens" in error


@pytest.fixture
def small_llama(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 2**31)
    sizes = dict(zip(training.LLAMA, [32, 48, 2, 1, 64], strict=True))
    absent = {"find_spec": lambda _: None, "lend_while_compiling": lambda _: None}  # Liger has no CPU kernels
    return {"LLAMA": sizes, "LAYERS": 1, "SEQUENCES": 2, "LENGTH": 8, "BURST": 1e-6} | absent


@pytest.mark.slow
def test_training_times_a_step_beside_torch_compile(bench, small_llama):
    status, ((ours, compiled),) = bench(training, **small_llama)
    assert status == 0 and (ours["contender"], compiled["contender"]) == ("ours", "compile")
    assert compiled["time over ours"] == pytest.approx(compiled["ms"] / ours["ms"]) and ours["peak GiB"] == 2
    assert 0 < ours["gradients' difference, %"] < 5


def test_training_times_no_step_with_a_wrong_gradient(bench, small_llama):
    def right(model):
        return lambda tokens: model(tokens, labels=tokens).loss

    def wrong(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, out: out + (out - out.detach()))
        return right(model)

    contenders = {"ours": wrong, "compile": right}
    status, error = bench(training, _CONTENDERS=contenders, fill_caches=lambda _: None, **small_llama)
    assert status == 1 and "its loss by 0.0%, a gradient by 100.0%" in error


@pytest.fixture
def small_head(small_llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2**30)
    shared = {name: small_llama[name] for name in ("BURST", "find_spec", "lend_while_compiling")}
    return {"TOKENS": 32, "WIDTH": 16, "CLASSES": 64, "REFERENCE_ROWS": 12, "MASKED": [0.5]} | shared


@pytest.mark.slow
def test_losses_times_each_loss_with_a_trained_and_a_frozen_head(bench, small_head):
    status, (summary, *cases) = bench(losses, **small_head)
    assert status == 0 and len(summary) == len(cases) == 6
    assert summary[-1]["case"] == "kl, frozen head, 50% masked" and summary[-1]["peak MiB"] == 1024
    ours, _, compiled = cases[-1]
    assert summary[-1]["its time over ours"] == pytest.approx(compiled["ms"] / ours["ms"])


def test_losses_times_no_loss_that_is_less_accurate_than_torch_compiles(bench, small_head):
    def blurred(x, weight, tokens):
        return losses._cross_entropy(x + 0.05 * (x - x.detach()), weight, tokens)

    wrong = {"cross_entropy": ({"ours": blurred}, {"compile": losses._cross_entropy})}
    status, error = bench(losses, LOSSES=wrong, fill_caches=lambda _: None, **small_head)
    assert status == 1 and "ours differs from fp64 at cross_entropy, trained head, 50% masked" in error


@pytest.mark.slow
def test_verdict_times_each_kind_of_answer(bench):
    status, (rows,) = bench(verdict, REPEATS=1)
    assert status == 0 and [row["samples"] for row in rows] == [1] * 5


def test_caches_are_filled_in_other_processes_whose_failure_is_ours(tmp_path):
    with pytest.raises(FileNotFoundError):
        figures.fill_caches([partial(os.mkdir, tmp_path / "made"), partial(os.rmdir, tmp_path / "absent")])
    assert (tmp_path / "made").is_dir()


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [(["host"], 3, "needs a CUDA GPU"), (["--out", "here", "host"], 2, "options go after the command's name")],
)
def test_what_cannot_be_measured_is_an_error_that_says_why(cli, monkeypatch, words, status, cause):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    found, _, error = cli("bench", *words)
    assert found == status and cause in error
