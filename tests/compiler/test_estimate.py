"""What the estimate puts a launch's time down to, and how it orders programs. Nothing here is compiled."""

from dataclasses import replace

import pytest
import torch

from coda_agent.compiler import Resources
from coda_agent.compiler.estimate import Estimate
from coda_agent.compiler.estimate.sketch import Sketch
from coda_agent.compiler.estimate.times import total
from coda_agent.compiler.plan.dense import costs, scheduling
from coda_agent.compiler.toolchain import binaries
from coda_agent.evaluator.roofline import H200
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, load_task, meta_arguments

NO_SPILLS = Resources(registers=168, spill_bytes=0, shared_bytes=200_000, serialized_wgmma=False, code_bytes=30_000)


def product(result, m=8192, n=8192, k=4096, dtype=torch.bfloat16, more=""):
    source = f"def kernel(x, w):\n    with gemm(x, w.T) as acc:\n        y = {result}\n{more}    return y"
    arguments = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k))]
    return verify(parse(source), arguments), arguments


def estimate_us(program, arguments):
    return Estimate.uncompiled(program, arguments).us()


def first_launch(program, arguments):
    return Estimate.uncompiled(program, arguments).times()[0]


@pytest.mark.parametrize(
    ("limit", "result", "sizes"),
    [
        ("product", "store(silu(acc))", {}),
        ("alu", "store(softplus(log1p(acc * acc)))", {"k": 256}),
        ("bytes", "store(acc)", {"m": 1}),
        ("launch", "store(acc)", {"m": 1, "n": 64, "k": 64}),
        ("idle", "store(acc)", {"m": 256, "n": 128, "k": 2**16}),
    ],
)
def test_a_launch_is_put_down_to_what_limits_it(limit, result, sizes):
    time = first_launch(*product(result, **sizes))
    assert max(time, key=time.get) == limit


def test_special_functions_are_counted_apart_from_the_alu():
    roots, plain = (first_launch(*product(f"store({f}({f}({f}({f}(acc)))))", k=128)) for f in ("rsqrt", "relu"))
    assert roots["sfu"] > roots["alu"] and not plain.get("sfu")


def test_an_epilogue_hides_under_a_long_product_and_not_under_a_short_one():
    long, short = (
        estimate_us(*product("store(gelu(gelu(acc)))", k=k)) / estimate_us(*product("store(acc)", k=k))
        for k in (8192, 256)
    )
    assert long < 1.15 and short > 1.8


def test_a_map_costs_what_its_table_says(monkeypatch):
    before = estimate_us(*product("store(relu(acc))", k=512))
    monkeypatch.setitem(costs.MAPS, "relu", (60, 0))
    assert estimate_us(*product("store(relu(acc))", k=512)) > 2 * before


@pytest.mark.parametrize("trouble", [{"spill_bytes": 9000}, {"code_bytes": 400_000}], ids=["spills", "long code"])
def test_what_ptxas_reports_counts(trouble):
    program, arguments = product("store(softplus(acc))", k=1024)
    lowered, reports = Sketch(program, arguments).lowered(), (NO_SPILLS, replace(NO_SPILLS, **trouble))
    (fine,), (troubled,) = (Estimate.of(lowered, arguments, [used]).times() for used in reports)
    assert total(troubled) > 1.5 * total(fine) and not fine.get("spills")
    assert (max(troubled, key=troubled.get) == "spills") == ("spill_bytes" in trouble)


def test_spills_are_predicted_from_live_values():
    def spilled(count):
        loads = " + ".join(f"tile(x[:, {1 + at} : {8193 + at}])" for at in range(count))
        program, arguments = product(f"store(acc + {loads})", k=8320, dtype=torch.float32)
        return Estimate.uncompiled(program, arguments).launches[0].work.spill_bytes

    assert spilled(1) == 0 < spilled(12)


def test_one_more_tile_than_multiprocessors_costs_a_whole_wave():
    hinted = "def kernel(x, w):\n    with gemm(x, w.T, tile=(128, 256)) as acc:\n        y = store(acc)\n    return y"
    times = []
    for columns in (33, 34):
        arguments = [torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (512, 256 * columns)]
        times.append(first_launch(verify(parse(hinted), arguments), arguments))
    assert total(times[1]) > 1.3 * total(times[0]) and times[1]["idle"] > 0.3 * total(times[1])


@pytest.mark.parametrize("tokens", [4, 8192])
def test_a_second_pass_costs_time(tokens):
    later = "    with tiles(y) as t:\n        y = store(relu(t))\n"
    assert estimate_us(*product("store(acc)", tokens, k=512, more=later)) > 1.15 * estimate_us(
        *product("store(relu(acc))", tokens, k=512)
    )


@pytest.mark.parametrize("name", ["gemm_residual_layernorm", "gemm_int4", "moe_bf16", "gemm_cross_entropy"])
def test_an_estimate_needs_no_compiler_and_no_solver_and_is_above_the_roofline(name, monkeypatch):
    monkeypatch.delattr(binaries, "compile_all")
    monkeypatch.delattr(scheduling, "solve_once")
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[0])
    program = verify(parse(builtin_solution(name)), arguments)
    launches = Sketch(program, arguments).lowered().launches
    for launch, time in zip(launches, Estimate.uncompiled(program, arguments).times(), strict=True):
        assert total(time) > max(H200.compute_us(launch.flops, launch.dtype), H200.memory_us(launch.bytes))


@pytest.mark.parametrize("sizes", [{"m": 0}, {"n": 0}, {"k": 0}])
def test_an_empty_product_has_an_estimate(sizes):
    assert 0 <= estimate_us(*product("store(acc + 1)", **{"m": 64, "n": 64, "k": 64} | sizes)) < 10
