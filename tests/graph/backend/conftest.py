import warnings

import pytest
import torch

import coda_agent.graph.backend  # noqa: F401  (the package need not be installed)
from coda_agent.compiler import Kernel
from coda_agent.compiler.runtime import choices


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

    def executable(kernel, *arguments):
        found = original(kernel, *arguments)
        sources.extend([kernel.source] * choices.in_step.get())
        return found

    sources, original = [], Kernel.executable
    monkeypatch.setattr(Kernel, "executable", executable)
    return sources
