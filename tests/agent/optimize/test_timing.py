from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import torch

from coda_agent.agent.optimize import timing
from coda_agent.agent.optimize.checkpoint import Checkpoint
from coda_agent.agent.optimize.subject import INFERENCE, TRAINING, File
from coda_agent.agent.optimize.survey import steps_of
from coda_agent.evaluator.machine import find_machine
from coda_agent.graph.backend.explanation import Explanation
from tests.compiler.runtime.doubles import ScriptedClock
from tests.nn.models import tiny


def test_each_contender_is_timed_on_the_same_weights_and_a_training_step_has_its_backward_pass(problem, monkeypatch):
    clock, subject, seen = ScriptedClock(), File(problem, None, None), set()

    def taking(us, model):
        def note(model, inputs, output):
            clock.spend(us)
            seen.add((model.training, torch.is_grad_enabled(), model.up.weight.data_ptr()))
            if output.requires_grad:
                output.register_hook(lambda _: clock.spend(2 * us))

        model.register_forward_hook(note)
        return model

    monkeypatch.setattr(subject, "with_inductor", lambda model: taking(100, model))
    monkeypatch.setattr(subject, "with_our_kernels", lambda model, library: taking(80 if library else 90, model))
    monkeypatch.setattr(timing, "peak_mib", lambda step: 7)
    libraries, machine = {timing.WITHOUT: None, timing.WITH: Path("lib")}, replace(find_machine("cpu"), clock=clock)
    costs = timing.measured(subject, [TRAINING, INFERENCE], libraries, machine, print)

    times = [[round(cost.us) for cost in each.values()] for each in costs.values()]
    assert times == [[300, 270, 240], [100, 90, 80]]
    weight = subject.whole().model.up.weight
    assert (seen, weight.grad) == ({(True, True, weight.data_ptr()), (False, False, weight.data_ptr())}, None)


def test_a_llama_with_no_library_is_timed_on_the_rewriters_programs(tmp_path, monkeypatch):
    tiny().config.save_pretrained(tmp_path)
    subject = Checkpoint(str(tmp_path), (2, 8), None, None)
    monkeypatch.setattr("coda_agent.nn.fusing.parts.install", install := Mock())
    model = subject.with_our_kernels(subject.whole().model, None)
    assert {call.args[0] for call in install.call_args_list} == {*model.layers, model.norm}


def test_no_contender_fills_a_cache_and_the_regions_are_captured_both_ways(tmp_path, monkeypatch):
    tiny().config.save_pretrained(tmp_path)
    subject, given = Checkpoint(str(tmp_path), (2, 8), None, None), set()
    problem = subject.whole()
    assert problem.model.config.use_cache and problem.model(**problem.kwargs).past_key_values is None

    def explain(forward, args, kwargs, options):
        given.add((torch.is_grad_enabled(), kwargs.get("use_cache")))
        return Explanation((), (), ())

    monkeypatch.setattr("coda_agent.agent.optimize.checkpoint.explain", explain)
    steps_of(subject, subject.modes, print)
    assert given >= {(True, True), (True, False), (False, True), (False, False)}
