import warnings

import pytest
import torch

from coda_agent.graph.backend.op import Caller


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Any warning of ours that a test does not expect fails it."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="coda_agent")
        warnings.filterwarnings("ignore", "on a CPU")
        yield


@pytest.fixture
def ran(monkeypatch):
    """The source of each program that a compiled graph has run."""

    def call(caller, *arguments):
        outputs = original(caller, *arguments)
        sources.append(caller.kernel.source)
        return outputs

    sources, original = [], Caller.__call__
    monkeypatch.setattr(Caller, "__call__", call)
    return sources
