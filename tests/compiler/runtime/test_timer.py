import itertools
from functools import partial

import pytest
import torch

from coda_agent.compiler.runtime import tuning
from coda_agent.compiler.runtime.timer import Clock, Timing, race, steadied
from tests.compiler.runtime.doubles import ScriptedClock


def test_a_race_interleaves_sustained_bursts_in_changing_order():
    clock = ScriptedClock()
    contenders = {name: lambda us=us: clock.spend(us) for name, us in [("a", 10), ("b", 300), ("c", 7000)]}
    timings = race(contenders, clock, 0.1, seconds=3, ungraphed=["c"])
    assert {name: timing.us for name, timing in timings.items()} == pytest.approx({"a": 10, "b": 300, "c": 7000})
    assert clock.graphs == 2 and [timing.graphed for timing in timings.values()] == [True, True, False]
    bursts = clock.bursts[-30:]
    assert all(0.0999 <= seconds <= 0.11 for _, seconds in bursts)
    rounds = [tuple(run for run, _ in bursts[start : start + 3]) for start in range(0, 30, 3)]
    assert all(len(set(order)) == 3 for order in rounds) and len(set(rounds)) > 2


def test_one_slow_burst_does_not_move_the_median():
    clock, calls = ScriptedClock(), itertools.count()
    timings = race({"a": lambda: clock.spend(5000 if next(calls) == 6 else 100)}, clock, 0.1, seconds=1)
    assert timings["a"].us == pytest.approx(100)


def test_a_time_is_of_one_call_however_many_a_graph_holds():
    clock = ScriptedClock()
    contenders = {"one": partial(clock.spend, 10), "in turn": [partial(clock.spend, 10), partial(clock.spend, 30)]}
    timings = race(contenders, clock, 0.1, 7, calls=4, most_replays=20)
    assert timings["one"].rounds_us == pytest.approx([10] * 7) and timings["in turn"].us == pytest.approx(20)
    assert sorted(seconds for _, seconds in clock.bursts[-2:]) == pytest.approx([20 * 40e-6, 20 * 160e-6])


def test_a_hopeless_contender_is_timed_no_further():
    clock = ScriptedClock()
    timings = race({str(us): partial(clock.spend, us) for us in (100, 110, 120)}, clock, 0.01, hopeless=1.15)
    assert list(timings) == ["100", "110"]


@pytest.mark.parametrize(("times", "chosen"), [((100, 99, 300), 0), ((100, 300, 98), 2), ((300, 100, 101), 1)])
def test_the_tuner_keeps_the_likeliest_plan_unless_another_is_clearly_faster(times, chosen):
    clock = ScriptedClock()
    assert tuning._fastest([[partial(clock.spend, us)] for us in times], clock) == chosen


def test_a_pace_that_all_share_and_one_disturbed_burst_move_no_ratio():
    paces = [0.8, 0.9, 1.0, 1.1, 1.2]
    rounds = {name: [us * pace for pace in paces] for name, us in {"ours": 100, "peer": 102, "eager": 300}.items()}
    rounds["ours"][0] *= 2
    timings = steadied({name: Timing(tuple(times)) for name, times in rounds.items()})
    assert timings["peer"].us / timings["ours"].us == pytest.approx(1.02)
    assert timings["peer"].spread == pytest.approx(0) and timings["ours"].spread > 0.1


@pytest.mark.gpu
def test_the_clock_tells_a_function_that_reads_a_result_back():
    x = torch.ones(8, device="cuda")
    assert Clock(x.device).waits_for_device(lambda: x.sum().item())
    assert not Clock(x.device).waits_for_device(x.sum)


@pytest.mark.gpu
def test_a_graph_holds_the_work_of_its_own_gpu_whichever_is_current():
    for index in range(torch.cuda.device_count()):
        count = torch.zeros((), device=f"cuda:{index}")
        clock = Clock(count.device)
        assert clock.seconds(clock.capture(partial(count.add_, 1)), 3) > 0
        assert count.item() == 3
