"""The rewriter ranks by the compiler's estimate."""

import pytest

from coda_agent.agent.rewriter import candidates
from coda_agent.compiler.estimate import Estimate
from coda_agent.primitives import parse, verify
from coda_agent.tasks import meta_arguments, parse_task

SUMMED = """
name: summed
inputs:
  x: bf16[M, K]
  w: {type: "bf16[N, K]", values: weight}
reference: |
  def reference(x, w):
      return (x @ w.T).float().sum(1)
shapes:
  - {M: %d, N: 2048, K: 1024}
"""


@pytest.mark.parametrize(("tokens", "multiplies"), [(16, True), (16384, False)])
def test_a_product_is_kept_where_dropping_it_would_cost_more_in_launches(tokens, multiplies):
    task = parse_task(SUMMED % tokens)
    sources, arguments = candidates(task), meta_arguments(task, task.shapes[0])
    times = [Estimate.uncompiled(verify(parse(source), arguments), arguments).us() for source in sources]
    assert ("gemm" in sources[0]) == multiplies and times[0] == min(times)
