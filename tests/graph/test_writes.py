"""A reference that writes to its inputs."""

import pytest
import torch

from coda_agent.agent.rewriter import CannotRewrite, candidates
from coda_agent.compiler import Target, lower
from coda_agent.primitives import parse, verify
from coda_agent.tasks import derive_shape, draw
from tests.graph.cases import Case
from tests.graph.test_candidates import blocks

Z = "z = x @ w.T\n"
WRITES = {
    "a cache that is not returned": Case(1, "x; w; w2; res", "res.copy_(F.gelu(x @ w2.T))\nreturn x @ w.T"),
    "added to and returned": Case(1, "x; w; res", "res += x @ w.T\nreturn res"),
    "through `out`": Case(1, "x; w; res", "return torch.mm(x, w.T, out=res).T"),
    "written and returned apart": Case(1, "x; w; res", Z + "res.copy_(z)\nreturn z"),
    "a residual before a norm": Case(1, "x; w; res; g", "res.add_(x @ w.T)\nreturn F.rms_norm(res, g.shape, g)"),
    "the old value is needed later": Case(
        3, "x; w; res", Z + "old = res.clone()\nres.copy_(z)\nreturn z.softmax(1) * old"
    ),
    "the old value is returned": Case(1, "x; w; res", "old = res.clone()\nres += x @ w.T\nreturn old"),
    "the product's own operand": Case(2, "x; w: bf16[K, K]", "x += x @ w.T\nreturn x"),
    "some columns": Case(1, "x; w; c: bf16[M, N+H]", "c[:, : len(w)] = x @ w.T\nreturn c"),
    "the last positions": Case(2, "xs; w; c: bf16[B, S+T, N]", "c[:, -xs.shape[1] :] = xs @ w.T\nreturn c"),
    "every other column": Case(1, "x; w; c: bf16[M, 2*N]", "c[:, 1::2] -= x @ w.T\nreturn c"),
    "transposed": Case(1, "x; w; c: bf16[N, M]", "c.T.copy_(x @ w.T)\nreturn c"),
    "exchanged": Case(1, "res; y: bf16[M, N]", "old = res.clone()\nres.copy_(y)\ny.copy_(old)\nreturn res"),
    "cleared": Case(2, "x; w; res", "z = x @ w.T + res\nres.zero_()\nreturn z"),
    "a running mean": Case(3, "x; w; b; alpha", Z + "b.lerp_(z.mean(0), alpha)\nreturn z"),
    "a counter": Case(3, "x; w; n: int64[]", "n += 1\nreturn x @ w.T"),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_program_leaves_in_its_inputs_what_the_reference_does(name):
    task = WRITES[name].task()
    sources, target = candidates(task), Target.of(torch.device("cpu"))
    assert blocks(task, sources[0]) == WRITES[name].blocks
    for source in sources:
        ours, theirs = (draw(task, derive_shape(task, "small")) for _ in range(2))
        found, wanted = lower(verify(parse(source), ours), ours, target).run(ours), task.reference(*theirs)
        torch.testing.assert_close((*found, *ours), (*wanted, *theirs), rtol=0.02, atol=0.04)
        assert shared(found, ours) == shared(wanted, theirs)


def shared(outputs, arguments):
    return [[torch._C._is_alias_of(y, x) for x in arguments if torch.is_tensor(x)] for y in outputs]


def test_a_write_that_no_block_can_make_is_refused_with_the_cause():
    case = Case(0, "x; w; res; labels", "res[labels] = x @ w.T\nreturn res")
    with pytest.raises(CannotRewrite, match="an assignment at computed indices"):
        candidates(case.task())
