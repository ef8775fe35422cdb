"""The portable kernel's mainloops."""

import pytest
import torch

from coda_agent.compiler import Target
from tests.compiler.cases import CASES, assert_matches_meaning
from tests.compiler.test_targets import drafted

LARGE = {"M": 2309, "N": 4104, "K": 328}  # more of the largest tiles than an H100 has multiprocessors


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_descriptors_and_chunks_compute_the_meaning(name):
    case, dtype = CASES[name], (torch.bfloat16, torch.float16)[len(name) % 2]
    assert_matches_meaning(case.source, case.arguments(LARGE, dtype, "cuda"), "portable")


@pytest.mark.parametrize(("name", "instruction"), [("sm_90", "wgmma.mma_async"), ("sm_100", "tcgen05")])
def test_with_tma_a_large_product_is_persistent_and_starts_early(name, instruction):
    case, target = CASES["fp32_tile"], Target.named(name)
    executable = drafted(case.source, case.arguments(LARGE), target, "portable")
    (launch,), (compiled,) = executable.launches, executable.compiled()
    assert launch.work.grid == target.multiprocessors
    assert all(word in compiled.asm["ptx"] for word in (instruction, "cp.async.bulk.tensor", "griddepcontrol.wait"))
    assert compiled.metadata.launch_pdl


def test_a_pass_issues_its_loads_before_its_first_store():
    case = CASES["no_product"]
    source = case.source.replace("store(s * t)", "store(s), store(t)")
    code = drafted(source, case.arguments({**LARGE, "N": 8})).launches[0].source
    assert code.count("tl.load(") == 2
    assert code.rindex("tl.load(") < code.index("tl.store(")
