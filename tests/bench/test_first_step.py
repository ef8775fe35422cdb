import pytest
import torch

from coda_agent.bench import first_step
from coda_agent.bench.first_step import EAGER, OURS, RUNS


def test_each_time_is_set_against_eagers_and_against_torch_compiles_with_the_same_caches():
    found = {run: {"seconds": seconds} for run, seconds in zip(RUNS, (2, 10, 4, 15, 12), strict=True)}
    (rows,) = first_step.tabulate(found).values()
    ours = [(row["over torch.compile's"], row["more than eager's"]) for row in rows if row["contender"] == OURS]
    assert ours == [(1.5, 13), (3, 10)]


def test_a_step_on_the_cpu_gives_the_loss_of_an_untrained_model():
    case = first_step.case_of("llama", {"vocab_size": 100}, 2, torch.device("cpu"))
    assert first_step.first_step(EAGER, **case)["loss"] == pytest.approx(4.6, abs=0.1)
