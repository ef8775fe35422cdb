import functools
import re

import pytest

from coda_agent.agent import optimize
from coda_agent.agent.rewriter import candidates
from coda_agent.evaluator.verdict import CHECKER_VERSION
from tests.runs.samples import H100, Reader, verdict

PROBLEM = """\
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(x)))

def get_inputs():
    return [torch.randn(4, 12, 32)]

def get_init_inputs():
    return [32, 80]
"""


class Machine:
    """Stands for the evaluator. `takes(N)` is right in N us, `wrong` is wrong, and the rewriter's take `rewritten`."""

    def __init__(self):
        self.device, self.rewritten, self.judged = H100, {}, []

    def __call__(self, task, device):
        reader = Reader(task)
        reader.submit = lambda source: self.verdict(reader.task, source)
        reader.confirm = lambda source: (one := reader.submit(source)).model_copy(update={"confirmed": one.correct})
        return reader

    def verdict(self, task, source):
        self.judged += [source] * bool(source)
        usual = self.rewritten.get(task.name.partition("_")[0], 50) if "gemm" in source else None
        stated = re.search(r"takes\(([\d.]+)\)", source)
        return verdict(float(stated[1]) if stated else usual, self.device, CHECKER_VERSION)


@pytest.fixture(scope="session")
def remembered():
    return {}


@pytest.fixture
def problem(tmp_path):
    (file := tmp_path / "mlp.py").write_text(PROBLEM)
    return file


@pytest.fixture
def machine(monkeypatch, remembered):
    """Capturing and rewriting are real, but are done once for all the tests. Nothing is timed."""

    def once(function, key, *arguments):
        if (key := (function, key(*arguments))) not in remembered:
            remembered[key] = function(*arguments)
        return remembered[key]

    steps = functools.partial(once, optimize.steps_of, lambda subject, modes, _: (subject.path.read_text(), *modes))
    monkeypatch.setattr(optimize, "steps_of", steps)
    monkeypatch.setattr(optimize, "DEVICE", "cpu")
    monkeypatch.setattr("coda_agent.agent.rewriter.candidates", functools.partial(once, candidates, lambda x: x.text))
    monkeypatch.setattr("coda_agent.agent.judges.Evaluator", machine := Machine())
    monkeypatch.setattr("coda_agent.evaluator.Evaluator", lambda task, seed: machine(task, None))
    return machine
