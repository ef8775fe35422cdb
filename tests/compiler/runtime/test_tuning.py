"""The tuner, with made-up times for a GPU's."""

from functools import partial

import pytest
import torch

from coda_agent.compiler import Executable, Target, lower
from coda_agent.compiler.runtime import tuning
from coda_agent.primitives import parse, verify
from tests.compiler.runtime.doubles import ScriptedClock
from tests.compiler.runtime.test_cublas import matrices, source


@pytest.mark.parametrize(
    ("cublas_us", "asked", "chosen"), [(9, None, "cublas"), (11, None, "hopper"), (9, "hopper", "hopper")]
)
def test_cublas_takes_a_bare_product_if_it_is_faster_and_no_back_end_was_asked_for(
    monkeypatch, tmp_path, cublas_us, asked, chosen
):
    def turns(executable, sets, shared):
        return [[partial(clock.spend, cublas_us if each.backend == "cublas" else 10)] for each in executable.launches]

    clock, arguments = ScriptedClock(), matrices("meta")
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path))
    monkeypatch.setattr(Executable, "turns", turns)
    monkeypatch.setattr(tuning, "Clock", lambda _: clock)
    monkeypatch.setattr(tuning, "LEAST_FLOPS", 0)
    monkeypatch.setattr(tuning.binaries, "compile_all", lambda kernels, _: [None] * len(kernels))
    executable = lower(verify(parse(source()), arguments), arguments, Target.named("sm_90"), asked, tune=True)
    assert [launch.backend for launch in executable.launches] == [chosen]


def test_plans_that_are_timed_together_share_a_large_output():
    arguments = [torch.randn(rows, 16) for rows in (512, 512)]
    program = verify(parse(source(right="b.T")), arguments)
    shared = {}
    first, second = (lower(program, arguments, Target.of("cpu")).turns([arguments], shared) for _ in range(2))
    (output,) = shared.values()
    for turns in (first, second):
        output.zero_()
        turns[0][0]()
        torch.testing.assert_close(output.view(512, 512), arguments[0] @ arguments[1].T)
