import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from coda_agent.compiler import Target, precompile
from coda_agent.compiler.runtime.tuning import compile_ahead
from coda_agent.compiler.toolchain import binaries, hooks, workers
from coda_agent.primitives import parse, verify

SOURCE = "def kernel(x):\n    with tiles(x) as z:\n        y = store(z + 1)\n    return y\n"


@pytest.mark.slow
def test_workers_compile_into_our_cache_all_that_tuning_needs(monkeypatch, tmp_path):
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path))
    monkeypatch.setattr(hooks, "CHOSEN_FOLDER", None)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    monkeypatch.setattr(workers, "_state", workers._State())
    monkeypatch.setattr(binaries._Source, "make_ir", lambda *_: pytest.fail("this process compiled a kernel"))
    arguments, target = [torch.empty(4096, 1000, device="meta")], Target.named("sm_90")
    program = verify(parse(SOURCE), arguments)
    binaries.start_workers()
    compile_ahead(program, arguments, target)
    precompile(program, arguments, target)
    assert len(list(tmp_path.rglob("*.cubin"))) > 1


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["all", "their server alone"])
def test_if_the_workers_die_nothing_waits_for_them_and_they_get_no_more_work(monkeypatch, kill):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    monkeypatch.setattr(workers, "_state", workers._State())
    workers.start(int)
    workers.begin(time.sleep, 1000)
    workers.begin(int)
    workers.finish(int, [()])  # so they have been forked
    kill(workers._state.server.process.pid, signal.SIGKILL)
    assert workers._state.server.connection.poll(60), "a worker still holds the connection"
    workers.finish(time.sleep, [(1000,)])
    assert not workers.are_started()


def test_a_worker_imports_no_pytorch():
    code = f"import sys, {binaries.__name__} as b; b._get_ready(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
