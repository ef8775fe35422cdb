import pytest
import torch

from coda_agent.compiler import Target, precompile
from coda_agent.compiler.toolchain import hooks
from coda_agent.graph.backend import precompiling
from coda_agent.primitives import parse, verify

SOURCE = "def kernel(x):\n    with tiles(x) as z:\n        y = store(z + 1)\n    return y\n"


@pytest.mark.slow
def test_inductors_workers_compile_into_our_cache_all_that_tuning_needs(monkeypatch, tmp_path):
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path))
    monkeypatch.setattr(hooks, "CHOSEN_FOLDER", None)
    arguments, target = [torch.empty(4096, 1000, device="meta")], Target.named("sm_90")
    with torch._inductor.config.patch(compile_threads=2):
        for job in precompiling.begin(SOURCE, arguments, target, every_plan=True):
            job.result(precompiling.PATIENCE)
    compiled = set(tmp_path.rglob("*.cubin"))
    precompile(verify(parse(SOURCE), arguments), arguments, target)
    assert compiled
    assert compiled == set(tmp_path.rglob("*.cubin"))
