"""The acceptance, in a clone that has our conftest.py and a few made-up tests. The CPU stands in for the GPU."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from coda_agent.bench import acceptance
from coda_agent.compiler import Target, lower
from coda_agent.evaluator.machine import find_machine
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "runs/recorded/gemma_sandwich_norm"
# No test here needs PyTorch, which takes seconds to import.
TORCH = """
class cuda:
    broken = False
    is_available = is_initialized = staticmethod(lambda: True)
    get_device_capability = staticmethod(lambda: (9, 0))
    memory_reserved = staticmethod(lambda: 0)

    def synchronize():
        if cuda.broken:
            raise RuntimeError("illegal address")
"""
TESTS = """
import time, pytest, torch
pytestmark = pytest.mark.gpu

@pytest.mark.slow
def test_computes_the_meaning(): assert not torch.cuda.broken
def test_is_wrong(): assert "this" == "that"
def test_breaks_the_context(): torch.cuda.broken = True
def test_comes_after_it(): assert not torch.cuda.broken
def test_hangs(): time.sleep(600)
def test_comes_last(): pass
"""


@pytest.fixture
def accept(cli, monkeypatch, tmp_path):
    """Gives the exit status and the saved result. `solve` is the copying of a recorded run."""
    files = {
        "torch.py": TORCH,
        "tests/compiler/test_kernels.py": TESTS,
        "tests/conftest.py": (ROOT / "tests/conftest.py").read_text(),
        "pyproject.toml": (ROOT / "pyproject.toml").read_text(),
        "coda_agent/__init__.py": "",
        "coda_agent/cli.py": "run_command = None",
        "coda_agent/__main__.py": "import shutil, sys; shutil.copytree('run', sys.argv[-1])",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    shutil.copytree(RECORDED, tmp_path / "run")
    machine = replace(find_machine("cpu"), clock=object())
    monkeypatch.setattr("coda_agent.evaluator.machine.find_machine", lambda: machine)
    monkeypatch.setattr(acceptance, "cores", lambda: 1)
    monkeypatch.setattr(acceptance, "SANITIZER", "env")

    def run(*words):
        with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="xdist.plugin"):
            os.environ.pop("PYTEST_XDIST_WORKER", None)
            status, _, error = cli("bench", "acceptance", *words)
        result = json.loads((tmp_path / "runs/bench/acceptance.json").read_text())
        assert all(failure in error for part in result["parts"].values() for failure in part["failures"])
        return status, result

    return run


@pytest.fixture
def measured(tmp_path, accept):
    """The recorded run, as if its winner had been confirmed on a GPU."""
    file = tmp_path / "run/run.json"
    file.write_text(file.read_text().replace('"measured": false', '"measured": true'))
    return file


def named(part):
    return [failure.rpartition("::")[2] for failure in part["failures"]]


def test_only_a_whole_run_is_accepted_and_it_names_its_source(accept, measured, cli, tmp_path):
    (tmp_path / "tests/compiler/test_kernels.py").write_text(TESTS.partition("def test_is_wrong")[0])
    status, result = accept()
    assert (status, result["accepted"]) == (0, True)
    assert result["parts"]["tests"]["counts"] == result["parts"]["sanitizer"]["counts"] == {"passed": 1}
    assert cli("bench", "acceptance", "--digest")[1].strip() == result["source"]
    (tmp_path / "coda_agent/cli.py").write_text("main = 1")
    status, partial = accept("--part", "solve")
    assert (status, partial["accepted"]) == (0, False) and partial["source"] != result["source"]


def test_a_test_that_fails_breaks_the_context_or_hangs_costs_only_itself(accept, monkeypatch):
    monkeypatch.setattr(acceptance, "_TEST_SECONDS", 2)
    status, result = accept("--part", "tests")
    tests = result["parts"]["tests"]
    assert named(tests) == ["test_is_wrong", "test_breaks_the_context", "test_hangs", "exit status 1"]
    assert status == 1 and tests["counts"] == {"passed": 3, "failed": 3}


def test_a_part_that_is_cut_off_keeps_its_failures_and_their_reports(accept, monkeypatch, tmp_path):
    def until_it_hangs():
        journals = list(tmp_path.glob("*/tests"))
        return 100.0 * any('test_hangs", "outcome": "unfinished"' in journal.read_text() for journal in journals)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(acceptance, "time", mock.Mock(wraps=acceptance.time, monotonic=until_it_hangs))
    status, result = accept("--part", "tests", "--seconds", 50, "--", "-k", "not context")
    expected = ["test_is_wrong", "test_hangs did not finish", "tests not run: 1", "cut off at 50 s"]
    assert status == 1 and named(result["parts"]["tests"]) == expected
    assert "assert 'this' == 'that'" in (tmp_path / "runs/bench/tests.log").read_text()


def test_a_missing_tool_no_test_and_an_untimed_solve_do_not_pass(accept, monkeypatch):
    monkeypatch.setattr(acceptance, "SANITIZER", "no-such-sanitizer")
    status, result = accept("--", "-k", "nothing_is_named_so")
    firsts = [part["failures"][0] for part in result["parts"].values()]
    assert status == 1 and firsts == [
        "no test passed",
        "no-such-sanitizer is not installed",
        "its winner was not timed",
    ]


def test_what_the_sanitizer_finds_fails_it_though_the_tests_pass(accept, monkeypatch, tmp_path):
    (tmp_path / "finds.py").write_text("import subprocess, sys; subprocess.run(sys.argv[1:]); sys.exit(86)")
    monkeypatch.setattr(acceptance, "SANITIZER", f"{sys.executable} finds.py")
    status, result = accept("--part", "sanitizer")
    assert status == 1 and result["parts"]["sanitizer"]["failures"] == ["exit status 86"]


def test_a_solve_on_the_portable_back_end_does_not_pass(accept, measured):
    measured.write_text(measured.read_text().replace('"backend": "hopper"', '"backend": "portable"'))
    assert "Hopper back end" in accept("--part", "solve")[1]["parts"]["solve"]["failures"][0]


def test_the_sanitizer_looks_for_kernels_by_the_name_that_they_have():
    task = load_task("gemm_rmsnorm")
    arguments = meta_arguments(task, task.shapes[0])
    (kernel,) = lower(
        verify(parse(builtin_solution(task.name)), arguments), arguments, Target.named("sm_90")
    ).compiled()
    assert f"kne={kernel.name} " in acceptance.SANITIZER
