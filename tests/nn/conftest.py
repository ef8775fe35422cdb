import pytest
import torch
from accelerate.state import AcceleratorState
from triton.runtime.interpreter import InterpreterBuilder

from coda_agent.nn.fusing import parts
from tests.nn.models import TRACED, as_traced

_AS_TRACED = {}  # kept from test to test, and apart from the real back end's


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def untuned(monkeypatch):
    """On a GPU, each block then compiles one kernel and not its whole shortlist."""
    monkeypatch.setenv("CODA_AGENT_TUNING", "off")


@pytest.fixture
def multiplied(monkeypatch):
    """The multiplications of each step of a product that the interpreter runs."""
    steps, dot = [], InterpreterBuilder.create_dot

    def counted(builder, a, b, *rest):
        steps.append(a.data.size * b.data.shape[-1])
        return dot(builder, a, b, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted)
    return steps


@pytest.fixture
def accelerator_state():
    """Accelerate keeps its precision and its device for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def traced(monkeypatch):
    """A fused model's graphs run as Dynamo traced them. Gives those that are new."""
    monkeypatch.setattr(parts, "compile_graph", as_traced)
    monkeypatch.setattr(parts, "_GRAPHS", _AS_TRACED)
    TRACED.clear()
    return TRACED
