import torch

from coda_agent import nn
from coda_agent.compiler import Kernel
from coda_agent.nn import launching


def test_the_workers_are_given_each_of_the_losss_programs_once_and_before_any_runs(monkeypatch):
    events, lower = [], Kernel.executable
    monkeypatch.setattr(launching.workers, "are_started", lambda: True)
    monkeypatch.setattr(launching, "_REHEARSED", set())
    monkeypatch.setattr(launching, "compile_ahead", lambda *_: events.append("ahead"))
    monkeypatch.setattr(Kernel, "executable", lambda kernel, *x: events.append(kernel.source) or lower(kernel, *x))
    x, weight = torch.randn(6, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    for _ in range(2):
        nn.linear_cross_entropy(x, weight, torch.arange(6), chunk_rows=2)
    programs = set(events) - {"ahead"}
    assert events[: len(programs)] == ["ahead"] * events.count("ahead") == ["ahead"] * 4
