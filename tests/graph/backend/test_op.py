import pytest
import torch

from coda_agent.graph.backend.op import REGION, Fused

SOURCE = """
def kernel(x, scale, w):
    assert x.shape[0] != 3
    with gemm(x, w.T) as acc:
        out = store(acc * scale)
    return out.T
"""
FUSED = Fused("scaled", [(SOURCE, None)], "def reference(x, scale, w):\n    return (x @ w.T * scale).T\n", [1])


def call(count):
    x, w = torch.randn(16, count).T, torch.randn(8, 16)
    (found,) = REGION(FUSED.text, [x, w], [0.5])
    torch.testing.assert_close(found, (x @ w.T * 0.5).T)
    assert found.is_contiguous()
    return x, w


@pytest.mark.parametrize("count", [0, 5])
def test_the_real_outputs_are_laid_out_as_the_fake_ones(count):
    torch.library.opcheck(REGION, (FUSED.text, [*call(count)], [0.5]), test_utils=("test_schema", "test_faketensor"))


def test_a_size_that_every_program_refuses_runs_unfused_and_warns_once(ran):
    with pytest.warns(UserWarning, match=r"region scaled runs unfused at some sizes, such as \(\(3, 16\)"):
        call(3)
    call(3), call(4)
    assert ran == [SOURCE]
