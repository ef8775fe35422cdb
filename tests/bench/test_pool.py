import multiprocessing
import time
from types import SimpleNamespace

from coda_agent.bench import pool
from coda_agent.bench.cases import Case
from coda_agent.bench.pool import Job
from coda_agent.bench.record import Row
from coda_agent.bench.session import paced
from tests.bench.workers import measure


def run_jobs(*arguments, **options):
    return [Row(case=case, results=results) for case, results in pool.run_jobs(*arguments, **options)]


def job(m, *contenders):
    return Job(Case("custom", "gemm_rmsnorm", m, 8, 8), contenders)


def test_a_few_workers_do_all_the_jobs(tmp_path):
    rows = list(run_jobs([job(m, "ours") for m in range(1, 6)], measure, workers=2, log=tmp_path / "log"))
    assert sorted(row.times["ours"] for row in rows) == [1, 2, 3, 4, 5]
    assert len({row.results["ours"].setting for row in rows}) == 2


def test_a_contender_that_ends_its_process_fails_and_the_others_are_timed(tmp_path):
    (row,) = run_jobs([job(3, "ours", "crashes", "raises", "eager")], measure, workers=1, log=tmp_path / "log")
    assert row.times == {"ours": 3, "eager": 3}
    assert row.results["crashes"].note == "its process ended with status 7"
    assert row.results["raises"].note == "RuntimeError: illegal address"
    assert "and much advice" in (tmp_path / "log").read_text()


def test_a_failure_of_no_contender_fails_the_case_once(tmp_path):
    (row,) = run_jobs([job(3, "ours", "unblamed")], measure, workers=1, log=tmp_path / "log")
    assert {result.status for result in row.results.values()} == {"failed"}


def test_the_deadline_ends_a_run_and_its_workers(tmp_path):
    before = set(multiprocessing.active_children())
    assert (
        list(run_jobs([job(1, "hangs")], measure, workers=1, log=tmp_path / "log", deadline=time.monotonic() + 0.2))
        == []
    )
    assert set(multiprocessing.active_children()) <= before


def test_from_the_cutoff_on_a_job_that_is_still_at_a_contender_is_dropped(tmp_path, monkeypatch):
    jobs, later = [job(1, "hangs"), job(2, "ours"), job(3, "ours")], time.monotonic() + 600
    results = pool.run_jobs(jobs, measure, workers=2, log=tmp_path / "log", cutoff=later)
    assert next(results)[0] == jobs[1].case
    monkeypatch.setattr(pool, "time", SimpleNamespace(monotonic=lambda: later))
    assert list(results) == []


def test_only_cases_that_start_late_go_without_max_autotune():
    jobs = [job(1, "max-autotune"), job(2, "max-autotune"), job(3, "compile"), job(4, "max-autotune")]
    started = paced(jobs, iter([0.0, 0.5, 0.55, 0.56]).__next__)
    assert [list(one.settled) for one in started] == [[], ["max-autotune"], [], []]
