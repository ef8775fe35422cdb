"""Choosing a kernel for each block, and compiling it for GPUs that are not here."""

import re
import sys
from pathlib import Path
from subprocess import check_output

import pytest
import torch

from coda_agent.compiler import Target, lower
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.errors import InputError
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments
from tests.compiler.cases import CASES, WEIGHT_CASES
from tests.compiler.plans import every_hopper_plan

H100 = Target.named("sm_90")
SIZES = {"M": 1000, "N": 512, "K": 256}


def drafted(source, arguments, target=H100, backend=None):
    program = verify(parse(source), arguments)
    plans = [some[0] for some in candidate_plans(program, arguments, target, backend)]
    return lower_with(program, arguments, target, dict(enumerate(plans)))


@pytest.mark.slow
def test_the_flagship_compiles_to_two_hopper_launches_that_fit():
    task = load_task("residual_norm_swiglu")
    arguments = meta_arguments(task, task.shapes[0])
    executable = lower(verify(parse(builtin_solution(task.name)), arguments), arguments, H100)
    assert [launch.backend for launch in executable.launches] == ["hopper", "portable", "hopper"]
    for kernel, resources in zip(executable.compiled()[::2], executable.resources()[::2], strict=True):
        assert all(word in kernel.asm["ptx"] for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"))
        assert resources.shared_bytes <= H100.shared_bytes
        assert not resources.serialized_wgmma


@pytest.mark.parametrize(
    ("name", "consumers"),
    [
        ("batched", "cooperative"),
        ("both_transposed", "pingpong"),
        ("narrow_and_wide_stores", "cooperative"),
        ("groups_of_16", "single"),
        ("rope_in_heads_of_8", "single"),
        ("three_accumulators", "pingpong"),
    ],
)
def test_unusual_epilogues_compile_for_hopper(name, consumers):
    case = CASES[name]
    arguments = case.arguments({**SIZES, "M": 4200})  # ping-pong needs a second round of tiles
    plan = [plan for plan in every_hopper_plan(case.source, arguments)[0] if plan.consumers == consumers][-1]
    executable = lower(verify(parse(case.source), arguments), arguments, H100, plans={0: plan})
    assert "wgmma.mma_async" in executable.compiled()[0].asm["ptx"]


@pytest.mark.parametrize(("name", "instruction"), [("sm_80", "mma.sync"), ("sm_89", "mma.sync"), ("sm_100", "tcgen05")])
def test_portable_kernels_compile_for_other_gpus(name, instruction):
    case, target = CASES["two_blocks"], Target.named(name)
    arguments = case.arguments(SIZES)
    executable = lower(verify(parse(case.source), arguments), arguments, target)
    assert "not a Hopper GPU" in executable.launches[0].reason
    assert instruction in executable.compiled()[0].asm["ptx"]
    assert all(kernel.metadata.shared <= target.shared_bytes for kernel in executable.compiled())


@pytest.mark.parametrize(
    ("name", "sizes", "dtype", "reason"),
    [
        ("k_major", SIZES, torch.float32, "not all bf16 or all fp16"),
        ("k_major", {**SIZES, "M": 16, "K": 100}, torch.bfloat16, "not 16-byte aligned"),
        ("k_major", {**SIZES, "K": 0}, torch.bfloat16, "empty"),
        ("rope_in_heads_of_96", SIZES, torch.bfloat16, "not a power of two"),
    ],
)
def test_what_hopper_cannot_take_goes_to_portable_with_the_reason(name, sizes, dtype, reason):
    arguments = CASES[name].arguments(sizes, dtype)
    (launch,) = drafted(CASES[name].source, arguments).launches
    assert launch.backend == "portable"
    assert reason in launch.reason
    with pytest.raises(InputError, match=reason):
        drafted(CASES[name].source, arguments, backend="hopper")


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_similar_number_of_rows_needs_no_other_kernel(backend):
    case = CASES["two_blocks"]

    def kernels(rows):
        launches = drafted(case.source, case.arguments({**SIZES, "M": rows}), backend=backend).launches
        return [(each.source, [(p.type, p.divisibility) for p in each.work.parameters]) for each in launches]

    assert kernels(1024) == kernels(777)


def test_a_plan_for_a_kernel_that_lacks_the_mainloop_is_refused():
    arguments = CASES["k_major"].arguments(SIZES)
    dense = every_hopper_plan(CASES["k_major"].source, arguments)[0][0]
    case = WEIGHT_CASES["experts_with_any_epilogue"]
    arguments = case.arguments(SIZES)
    with pytest.raises(InputError, match="the dense kernel, which lacks its mainloop"):
        lower_with(verify(parse(case.source), arguments), arguments, H100, {0: dense})


def test_hints_choose_the_plan():
    source = CASES["k_major"].source.replace("gemm(a, w)", "gemm(a, w, tile=(64, 256), schedule='pingpong')")
    (launch,) = drafted(source, CASES["k_major"].arguments(SIZES)).launches
    assert (launch.plan.tile_m, launch.plan.tile_n, launch.plan.consumers) == (64, 256, "pingpong")


def test_generated_code_cites_the_programs_lines_and_none_of_its_text():
    source = '''
def kernel(secret_left, secret_right):
    """A secret docstring."""
    with gemm(secret_left, secret_right) as secret_tile:  # a secret comment
        secret_result = store(gelu(secret_tile))
    return secret_result
'''
    for backend in ("hopper", "portable"):
        (launch,) = drafted(source, CASES["k_major"].arguments(SIZES), backend=backend).launches
        assert "secret" not in launch.source
        assert re.search(r"arithmetic\.gelu\(\w+\)  # line 5", launch.source)


@pytest.mark.slow
def test_a_kernels_key_on_disk_does_not_depend_on_what_was_compiled_before_it():
    script = """
import sys
from coda_agent.compiler import Target
from coda_agent.compiler.toolchain import binaries
from tests.compiler.test_lowering import CASES, SIZES, drafted

binaries.compile_all([], Target.named("sm_90"))
kernels = {name: drafted(CASES[name].source, CASES[name].arguments(SIZES)).launches[0].source for name in sys.argv[1:]}
print(sorted(binaries.import_kernel(source).cache_key for source in kernels.values()))
"""
    names, root = ["row_statistics", "smooth_activations"], Path(__file__).parents[2]
    keys = [check_output([sys.executable, "-c", script, *order], cwd=root) for order in (names, names[::-1])]
    assert keys[0] == keys[1]


def test_the_idle_tile_that_completes_a_multicast_pair_has_room_for_its_partials():
    source = "def kernel(a, w):\n    with gemm(a, w.T) as acc:\n        total = column_sum(acc)\n    return total"
    arguments = [torch.empty(rows, 512, dtype=torch.bfloat16, device="meta") for rows in (33 * 128, 1024)]
    plan = next(plan for plan in every_hopper_plan(source, arguments)[0] if plan.multicast and plan.tile_m == 128)
    lowered = lower_with(verify(parse(source), arguments), arguments, H100, {0: plan})
    assert ((1, 34 * plan.sharers, 1024), torch.float32) in lowered.allocations
