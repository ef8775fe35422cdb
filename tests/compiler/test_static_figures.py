"""What the benchmark's speed rests on, as far as it can be seen without a GPU."""

import pytest

from coda_agent.bench.cases import KERNELS
from coda_agent.compiler import Target, lower
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments

H100 = Target.named("sm_90")
# A reduction across tiles is finished by one small kernel more.
REDUCING = {
    "gemm_residual_rmsnorm",
    "gemm_cross_entropy",
    "gemm_rmsnorm_cross_entropy",
    "gemm_swiglu_backward",
    "gemm_rmsnorm_backward",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_in_a_width_2048_block_a_kernel_is_one_hopper_launch_that_neither_spills_nor_serializes_wgmma(name):
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[0])
    executable = lower(verify(parse(builtin_solution(name)), arguments), arguments, H100)
    launches = [(launch.kind, launch.backend) for launch in executable.launches]
    assert launches == [("gemm", "hopper")] + [("vector", "portable")] * (name in REDUCING)
    assert "wgmma.mma_async" in executable.compiled()[0].asm["ptx"]
    figures = [(resources.spill_bytes, resources.serialized_wgmma) for resources in executable.resources()]
    assert figures == [(0, False)] * len(launches)
