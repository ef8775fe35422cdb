"""The GPU's path, on the CPU, with a clock whose time passes only when a test says so."""

import dataclasses
from unittest.mock import Mock

import pytest
import torch

from coda_agent.compiler import Executable, Target
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.compiler.runtime import cold
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.runtime.timer import Uncapturable
from coda_agent.evaluator import Evaluator, Verdict, client, feedback, suite, timed, trial
from coda_agent.evaluator.checks import check_ties
from coda_agent.evaluator.judge import Judge
from coda_agent.evaluator.machine import Machine, find_machine
from coda_agent.evaluator.roofline import H200
from coda_agent.tasks import builtin_solution, derive_shape, load_task, meta_arguments
from tests.compiler.runtime.doubles import ScriptedClock, is_free
from tests.evaluator.examples import program, task

SHAPE = "{M: 128, N: 64, K: 32}"


class Bench:
    """Ours takes `ours_us`, a reference 300 us, and a compiled one 200 us."""

    def __init__(self, monkeypatch, path):
        self.clock, self.ours_us, self.syncs = ScriptedClock(), 100, False
        self.checked, self.timed, self.locked_while = [], [], {"timing": set(), "compiling": set()}
        roofline = dataclasses.replace(H200, cache_bytes=20_000)
        monkeypatch.setattr(cold, "cache_bytes", lambda _: roofline.cache_bytes)
        self.machine = Machine(
            "Test GPU", torch.device("cpu"), Target.of("cpu"), roofline, DeviceLock(path), self.clock
        )
        run = Executable.run

        def ours(executable, arguments, allocate=None, check=True):
            if allocate:
                self.checked.append((executable, tuple(arguments[0].shape)))
                return run(executable, arguments, allocate)
            self.timed.append((executable, arguments[0].data_ptr()))
            self.locked_while["timing"].add(not is_free(path, "shared"))
            return self.clock.spend(self.ours_us)

        def inductor(graph, examples):
            self.locked_while["compiling"].add(not is_free(path, "exclusive"))
            return lambda *tensors: (self.clock.spend(200), graph(*tensors))[1]

        def eager(function):
            def timed(*arguments):
                if not torch.compiler.is_compiling():
                    self.clock.spend(300)
                    self.clock.waited = self.syncs
                return function(*arguments)

            return timed

        rivals = type(task()).rivals
        monkeypatch.setattr(type(task()), "rivals", lambda *given: {k: eager(f) for k, f in rivals(*given).items()})
        monkeypatch.setattr(Executable, "run", ours)
        monkeypatch.setattr(Executable, "turns", lambda of, _: [[lambda: self.clock.spend(40)]] * len(of.launches))
        monkeypatch.setattr(torch._inductor, "compile", inductor)
        # The interpreter would be slow at an aligned shape's full size.
        small = {"aligned": "small", "ragged": "small"}
        monkeypatch.setattr(suite, "derive_shape", lambda of, kind, seed: derive_shape(of, small.get(kind, kind), seed))

    def judge(self, of=None, **settings):
        return Judge(of or task(shapes=SHAPE), device=self.machine, **settings)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    return Bench(monkeypatch, tmp_path / "gpu.lock")


def test_the_speedup_is_over_the_fastest_rival_and_the_timed_kernels_were_checked(bench):
    verdict = bench.judge().submit(program())
    assert verdict.correct and verdict.measured and verdict.device == "Test GPU", feedback(verdict)
    assert verdict.profiles[0].baselines_us == pytest.approx({"eager": 300, "torch.compile": 200})
    assert (verdict.time_us, verdict.speedup) == pytest.approx((100, 2))
    timed = bench.timed[0][0]
    assert any(executable is timed and shape == (128, 32) for executable, shape in bench.checked)
    assert [executable.plans for executable, shape in bench.checked if shape != (128, 32)] == [timed.plans] * 6
    assert bench.locked_while == {"timing": {True}, "compiling": {False}}
    assert len({address for _, address in bench.timed}) == 4  # enough copies of the inputs to overflow the cache


def test_each_shape_launch_and_baseline_is_timed(bench):
    baseline = "baseline: |\n  def baseline(a, w):\n      return (a.float() @ w.float().T).sum(1)"
    summed = task("return (a @ w.T).float().sum(1)", shapes=f"{SHAPE}, {{M: 40, N: 64, K: 32}}", more=baseline)
    verdict = bench.judge(summed).confirm(program("y = row_sum(acc)"))
    assert verdict.confirmed and [profile.sizes["M"] for profile in verdict.profiles] == [128, 40]
    for profile in verdict.profiles:
        assert set(profile.baselines_us) == {"eager", "torch.compile", "baseline", "compiled baseline"}
        assert [launch.time_us for launch in profile.launches] == pytest.approx([40, 40])


def test_a_time_under_the_roofline_is_an_error(bench):
    bench.ours_us = 1e-5
    verdict = bench.judge().submit(program())
    assert (verdict.failure.kind, verdict.failure.ours, verdict.speedup) == ("timing", True, None)


def test_a_rival_that_cannot_be_captured_or_compiled_is_reported(bench, monkeypatch):
    bench.syncs = True
    monkeypatch.setattr(torch._inductor, "compile", lambda *_: 1 / 0)
    verdict = bench.judge().submit(program())
    assert verdict.speedup == pytest.approx(3)
    assert "eager cannot be captured" in feedback(verdict) and "torch.compile failed" in feedback(verdict)


def test_a_failed_capture_names_the_rival_and_is_a_crash_only_for_the_program(bench):
    bench.clock.capture = Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))
    with pytest.raises(Uncapturable, match="eager cannot"):
        bench.judge().submit(program())
    failure = bench.judge(uncapturable=["eager", "torch.compile"]).submit(program()).failure
    assert failure.kind == "crash" and "this program cannot" in failure.message


def test_after_a_rivals_failed_capture_a_new_worker_is_told_to_call_it_directly(monkeypatch):
    verdict = Verdict(correct=True, stage="timing")
    spoilt = Mock(**{"receive.side_effect": [{"ready": True}, {"uncapturable": "eager"}]})
    fresh = Mock(**{"receive.side_effect": [{"ready": True}, {"verdict": verdict.model_dump()}]})
    monkeypatch.setattr(client, "Child", Mock(side_effect=[spoilt, fresh]))
    assert Evaluator(task()).submit(program()) == verdict
    assert spoilt.stop.called and fresh.send.call_args.args[0]["uncapturable"] == ["eager"]


@pytest.mark.parametrize("rows_that_fit", [64, 0])
def test_a_reference_too_large_for_the_gpu_is_checked_smaller_or_refused(bench, monkeypatch, rows_that_fit):
    check = trial.check_kernels

    def short_of_memory(executable, case):
        if case.sizes["M"] > rows_that_fit:
            raise torch.OutOfMemoryError
        return check(executable, case)

    monkeypatch.setattr(trial, "check_kernels", short_of_memory)
    verdict = bench.judge().submit(program())
    assert "does not fit" in feedback(verdict)
    assert "checked at M=64" in verdict.notes[0] if rows_that_fit else verdict.failure.kind == "memory"


@pytest.mark.hopper
def test_a_chain_is_checked_and_timed_on_hopper():
    verdict = Judge(load_task("residual_norm_swiglu")).submit(builtin_solution("residual_norm_swiglu"))
    assert verdict.correct and verdict.measured and verdict.cases == 7, feedback(verdict)
    profile = verdict.profiles[0]
    assert set(profile.baselines_us) == {"eager", "torch.compile"}
    assert [launch.backend for launch in profile.launches if launch.kind == "gemm"] == ["hopper", "hopper"]


def test_the_timed_plans_meet_exact_ties_if_the_reference_orders_values(bench, monkeypatch):
    met = []
    monkeypatch.setattr(timed, "check_ties", lambda kernels, case: met.append(check_ties(kernels, case)))
    greedy = task("return (a @ w.T).argmax(1)", shapes=SHAPE)
    assert bench.judge(greedy).submit(program("y = row_argmax(acc)")).correct
    assert len(met) == 1


@pytest.mark.parametrize("sizes", [{"M": 16, "D": 16384}, {"D": 512}, {"D": 2048}], ids=str)
@pytest.mark.parametrize("choice", [0, -1], ids=["first plan", "last plan"])
def test_a_whole_row_block_meets_ragged_edges_with_its_timed_plan_whether_split_or_not(sizes, choice):
    norm, machine = load_task("gemm_postnorm_residual"), find_machine("cpu")
    norm = dataclasses.replace(norm, shapes=(sizes := norm.shapes[0] | sizes,))
    judged = timed.TimedTrial(builtin_solution(norm.name), suite.Suite(norm, 0), machine, None, lambda _: None, None)

    def lowered(sizes, plans=None):
        given = judged._program(sizes), meta_arguments(norm, sizes), machine.target
        return lower_with(*given, {0: candidate_plans(*given, fixed=plans)[0][choice]})

    tuned = lowered(sizes)
    ragged = next(each for each in judged._suite.aligned(sizes) if judged._suits(tuned, each))
    assert ragged != sizes and lowered(ragged, tuned.plans).plans == tuned.plans
