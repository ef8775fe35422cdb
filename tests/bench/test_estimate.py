"""The corpus, its timing under a scripted clock, and fitting and scoring on the timings that are committed."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from coda_agent.bench.estimate import corpus, epilogues, fitting, records, scoring, timing
from coda_agent.compiler import Executable
from coda_agent.compiler.estimate.chip import H200
from coda_agent.evaluator.machine import find_machine
from tests.compiler.runtime.doubles import ScriptedClock

TIMINGS = Path(__file__).parents[2] / "docs/results/timings.json.gz"


@pytest.fixture(scope="module")
def timings():
    return records.read(TIMINGS)


@pytest.mark.parametrize("kind", sorted(set(epilogues.KINDS)))
def test_a_generated_subject_has_several_programs_with_the_same_outputs(kind):
    subject, shape = epilogues.generated("one", kind, 6, random.Random(kind))
    programs = corpus.verified(subject, shape | {"M": 100})
    assert len({tuple(output.shape for output in program.outputs) for program in programs}) == 1
    assert {program.passes for program in programs} == {1, 2}


@pytest.mark.slow
def test_a_seed_fixes_the_corpus_and_no_family_is_on_both_sides(monkeypatch):
    monkeypatch.setattr(corpus, "builtin_names", lambda: ["gemm_swiglu", "gemm_geglu", "gemm_int4"])
    monkeypatch.setattr(corpus, "RECIPES", corpus.RECIPES[:2])
    subjects, problems = corpus.corpus(3)
    assert (subjects, problems) == corpus.corpus(3)
    held_out, fitted = ({one.family for one in subjects.values() if one.held_out == held} for held in (True, False))
    assert held_out and fitted and not held_out & fitted and subjects["gemm_swiglu"].family == "glu"


def test_each_program_and_each_of_its_launches_is_timed_and_saved(monkeypatch, tmp_path):
    clock = ScriptedClock()
    monkeypatch.setattr(Executable, "run", lambda of, *_, **__: clock.spend(10 * len(of.launches)))
    monkeypatch.setattr(Executable, "turns", lambda of, _: [[lambda: clock.spend(7)]] * len(of.launches))
    one = "def kernel(x):\n    with tiles(x) as t:\n        y = store(t + 1)\n"
    programs = {
        "one": one + "    return y",
        "two": one + "    with tiles(y) as u:\n        z = store(u + 1)\n    return z",
    }
    subject = records.Subject(family="sums", inputs={"x": "bf16[M, 64]"}, programs=programs)
    machine = replace(find_machine("cpu"), clock=clock)
    problems = [records.Problem(subject="sums", sizes={"M": 8})]
    monkeypatch.setattr(timing, "corpus", lambda seed: ({"sums": subject}, problems))
    monkeypatch.setattr(timing, "find_machine", lambda: machine)
    monkeypatch.setattr(timing, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    with mock.patch.dict(os.environ):
        timed = timing.time_corpus(0, machine, tmp_path / "new", print).timed
    assert records.read(tmp_path / "new/timings.json.gz").timed == timed
    assert [(each.us, [launch.us for launch in each.launches]) for each in timed] == [(10, [10]), (20, [7, 7])]
    assert all(launch.plan and launch.resources.code_bytes for each in timed for launch in each.launches)


def test_a_fit_finds_a_constant_that_was_set_wrong(timings):
    passes = [timed for timed in timings.timed if timed.subject == "layer_norm"]
    some = list(fitting.samples(timings.model_copy(update={"timed": passes})))
    assert fitting.fit(some, replace(H200, bandwidth=H200.bandwidth / 3)).bandwidth == pytest.approx(4e6, rel=0.2)


def test_only_programs_of_one_problem_that_are_far_enough_apart_make_a_pair():
    def estimated(tokens, us, estimate):
        return SimpleNamespace(timed=SimpleNamespace(subject="one", sizes={"M": tokens}, us=us)), estimate

    row = scoring.score(
        "all", [estimated(1, 100, 124), estimated(1, 110, 80), estimated(1, 200, 100), estimated(2, 9, 9)]
    )
    assert (row["% within 25%"], row["pairs 15% apart"], row["% with the faster named"]) == (50, 2, 50)


def test_saved_timings_are_scored_with_no_gpu(cli, timings, tmp_path):
    sides = [[x for x in timings.timed if timings.subjects[x.subject].held_out == held][:3] for held in (True, False)]
    records.save(timings.model_copy(update={"timed": sides[0] + sides[1]}), tmp_path / "few.gz")
    status, out, _ = cli("bench", "estimate", "--from", str(tmp_path / "few.gz"), "--out", str(tmp_path), "--json")
    result = json.loads(out)
    assert (status, result["gpu"]) == (0, timings.gpu)
    assert [row["in use"] for row in result["tables"]["Constants"]] == list(vars(H200).values())


@pytest.mark.parametrize("content", [b"", b"{}", b"\x1f\x8b\x08 cut"])
def test_a_file_that_holds_no_timings_is_named(cli, tmp_path, content):
    (tmp_path / "odd.gz").write_bytes(content)
    status, _, error = cli("bench", "estimate", "--from", str(tmp_path / "odd.gz"), "--out", str(tmp_path))
    assert status == 2 and "odd.gz does not hold the timings" in " ".join(error.split())


@pytest.mark.slow
def test_the_estimate_meets_its_targets_on_the_programs_that_were_held_out(timings):
    held_out = timings.model_copy(update={"timed": [x for x in timings.timed if timings.subjects[x.subject].held_out]})
    row = scoring.score("", [(sample, sample.compiled.us()) for sample in fitting.samples(held_out) if sample.compiled])
    assert row["count"] >= 100 and row["% within 25%"] >= 90 and row["% with the faster named"] >= 90
