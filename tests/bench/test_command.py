"""The command, from its choices to its files. Workers are replaced by given times."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from coda_agent.bench import session
from coda_agent.bench.record import Result

CHOICE = ["--kernel", "gemm_swiglu", "--shape", "8x64x64", "--shape", "16x64x64", "--shape", "32x64x64"]
TIMES = {
    8: {"ours": 100, "portable": 250, "cublas": 90, "eager": 400, "compile": 200, "max-autotune": 400, "quack": 90},
    16: {"ours": 100, "portable": 100, "cublas": 80, "eager": 400, "compile": 80, "max-autotune": 50, "quack": None},
}


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    """Runs the command on a made-up GPU where QuACK alone is installed. The run ends before its third case."""

    def run_jobs(jobs, measure, workers, log, deadline):
        for done, job in enumerate(job for job in jobs if job.case.m in TIMES):
            saved = json.loads((tmp_path / "runs/bench/bench.json").read_text())
            assert sum(bool(row["results"]) for row in saved["rows"]) == done
            results = {
                name: Result(status="timed", us=us, spread=0.02) if us else Result(status="failed", note="<no fit>")
                for name, us in TIMES[job.case.m].items()
            }
            yield job.case, results | job.settled

    monkeypatch.setattr(session, "run_jobs", run_jobs)
    monkeypatch.setattr(session, "hardware", lambda: ("Test & GPU", 1))
    monkeypatch.setattr(session, "versions", lambda *packages: {"quack-kernels": "0.6.1"})
    return lambda *words: cli("bench", *CHOICE, *words)


def test_means_and_worst_cases_are_against_the_fastest_rival_of_each_case(bench):
    status, out, _ = bench("--json")
    found = {
        (one["contender"], *one["against"]): (one["cases"], one["geometric_mean"], one["worst"], one["worst_case"])
        for one in json.loads(out)["summary"]
    }
    assert status == 0
    assert found["ours", "compile", "max-autotune"] == (2, pytest.approx(1), 0.5, "gemm_swiglu 16x64x64")
    assert found["ours", "quack"] == (1, pytest.approx(0.9), 0.9, "gemm_swiglu 8x64x64")
    assert found["portable", "compile"][:2] == (2, pytest.approx(0.8))


def test_the_table_says_what_is_missing_failed_or_not_reached(bench):
    out = bench()[1]
    cells = [cell.strip() for cell in next(line for line in out.splitlines() if "| 8x64x64" in line).split("|")]
    assert cells[3] == "100 ±2.0" and cells[-2] == "0.90"
    assert "Test & GPU" in out and "quack-kernels 0.6.1" in out and "2 of 3 cases" in out
    assert "liger, missing in 2 cases: liger-kernel is not installed" in out
    assert "quack, failed in gemm_swiglu 16x64x64: <no fit>" in out


def test_the_plot_puts_the_faster_further_right(bench, tmp_path):
    bench()
    marks = [mark for mark in ElementTree.parse(tmp_path / "runs/bench/custom.svg").iter() if mark.get("class")]
    places = [(*map(float, mark.get("transform")[10:-1].split()), mark.get("class")) for mark in marks]
    last = sorted(place for place in places if place[1] == places[-1][1])
    assert [name for _, _, name in last] == ["eager", "ours", "portable", "compile", "max-autotune"]


def test_the_json_alone_gives_the_same_table_and_plot(bench, cli, tmp_path):
    out = bench()[1]
    assert cli("bench", "--from", "runs/bench/bench.json", "--out", "again")[:2] == (0, out)
    for name in ("bench.json", "bench.md", "custom.svg"):
        assert (tmp_path / "again" / name).read_text() == (tmp_path / "runs/bench" / name).read_text()


def test_a_file_of_version_0_1_opens_whole(cli, tmp_path):
    stored = Path(__file__).with_name("fixtures") / "format-1"
    assert cli("bench", "--from", stored / "bench.json", "--out", "again")[:2] == (0, (stored / "bench.md").read_text())
    assert (tmp_path / "again/bench.json").read_text() == (stored / "bench.json").read_text()


def test_a_failure_of_ours_fails_the_command(bench, monkeypatch):
    monkeypatch.setitem(TIMES, 8, TIMES[8] | {"ours": None})
    assert bench()[0] == 1


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 3, "needs a CUDA GPU"),
        (["--contender", "cutlass"], 2, "no contender `cutlass`"),
        (["--from", "absent.json"], 2, "cannot read"),
        (["--from", "other.json"], 2, "not the JSON of a bench: gpu"),
        (["--from", "other.json", "--list", "odd"], 2, "takes no"),
    ],
)
def test_what_cannot_be_benched_is_an_error_that_says_why(cli, monkeypatch, tmp_path, words, status, cause):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (tmp_path / "other.json").write_text("{}")
    found, _, error = cli("bench", *words)
    assert found == status and cause in error
