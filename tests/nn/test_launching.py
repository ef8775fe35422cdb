import torch

from coda_agent import nn
from coda_agent.compiler import Kernel, Target
from coda_agent.nn import launching, loss, sweep_ops


def test_the_workers_are_given_each_of_the_losss_programs_once_and_before_any_runs(monkeypatch):
    events, lower, gpu, of = [], Kernel.executable, torch.device("cuda"), Target.of
    monkeypatch.setattr(launching, "_REHEARSED", set())
    monkeypatch.setattr(launching, "compile_ahead", lambda *_: events.append("ahead"))
    monkeypatch.setattr(launching, "start_workers", lambda: None)
    monkeypatch.setattr(Target, "of", lambda _: of("cpu"))
    monkeypatch.setattr(sweep_ops, "rehearse", lambda work, _, *arguments: launching.rehearse(work, gpu, *arguments))
    monkeypatch.setattr(Kernel, "executable", lambda kernel, *x: events.append(kernel.source) or lower(kernel, *x))
    loss._expect(6, 16, 16, torch.float32, torch.float32, None, (True, False), gpu)
    assert events == ["ahead"] * 4
    x, weight = torch.randn(6, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    nn.linear_cross_entropy(x, weight, torch.arange(6))
    assert events.count("ahead") == len(set(events[4:]))
