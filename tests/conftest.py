import gc
import itertools
import json
import os
import signal
from pathlib import Path

import pytest
import torch

from coda_agent.cli import run_command

# Each run has a new cache, but machine code is slow to make, so that is kept.
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for the whole run, so that workers share their kernels and take turns at the GPU."""
    own = tmp_path_factory.getbasetemp()
    os.environ.setdefault(
        "CODA_AGENT_CACHE", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
    )


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would every process that a test starts and then interrupts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs `coda-agent ...` in this process, from an empty folder, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["coda-agent", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            run_command()
        return stopped.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    if count := config.getoption("sample"):
        items[:] = items[:: max(1, len(items) // count)][:count]
    if config.getoption("journal"):
        items[:] = long_ones_first(items)
    gpu = torch.cuda.is_available()
    hopper = gpu and torch.cuda.get_device_capability()[0] == 9
    for item in items:
        if item.get_closest_marker("gpu") and not gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("hopper") and not hopper:
            item.add_marker(pytest.mark.skip(reason="needs an H100 or H200"))


def pytest_addoption(parser):
    parser.addoption("--write-golden", action="store_true", help="rewrite the pinned source of the built-in tasks")
    parser.addoption("--sample", type=int, help="run only this many of the chosen tests, evenly spread")
    parser.addoption("--journal", type=Path, help="for the acceptance: log each test's outcome here as it arrives")


def pytest_configure(config):
    if config.getoption("journal") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Journal(config))


def long_ones_first(items):
    """A test outside tests/compiler tunes or judges whole programs, and would be left to finish alone.

    xdist gives each worker two tests at a time, so a short one follows each.
    """
    short = [item for item in items if item.nodeid.startswith("tests/compiler/")]
    long = [item for item in items if not item.nodeid.startswith("tests/compiler/")]
    return [item for pair in itertools.zip_longest(long, short) for item in pair if item]


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish():
    """A worker must not sit on the GPU's memory, nor fail every later test because a kernel has broken its context."""
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # xdist starts another
        pytest.exit("a kernel has broken the CUDA context", returncode=1)
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


class Journal:
    """Writes as it goes, since a run that hangs is killed before pytest can report."""

    def __init__(self, config):
        self.config, self.listed = config, False

    def write(self, tests, outcome, seconds=0):
        with self.config.getoption("journal").open("a") as file:
            file.writelines(json.dumps({"test": test, "outcome": outcome, "seconds": seconds}) + "\n" for test in tests)

    def pytest_collection_finish(self, session):
        self.write([item.nodeid for item in session.items], "not run")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        if not self.listed:  # every worker reports the same, and one that replaces another does so late
            self.write(ids, "not run")
        self.listed = True

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self.write([nodeid], "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.write([report.nodeid], report.outcome, getattr(report, "duration", 0))
        if report.failed:
            self.config.get_terminal_writer().line(f"\n{report.nodeid} failed:\n{report.longreprtext}")
