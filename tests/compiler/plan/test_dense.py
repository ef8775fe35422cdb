from dataclasses import replace

import pytest
import torch

from coda_agent.compiler import Target
from coda_agent.compiler.emit.hopper.dense.emitter import DENSE
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan.dense import candidates, scheduling
from coda_agent.compiler.plan.dense.costs import tile_costs
from coda_agent.compiler.plan.dense.geometry import Geometry
from coda_agent.compiler.plan.dense.scheduling import schedule_of
from coda_agent.compiler.plan.portable import portable_plans
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.schedule.checker import violations
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_names, builtin_solution, load_task, meta_arguments

H100 = Target.named("sm_90")


def gemm(body, rows=16384, columns=6144, depth=2048, hints=""):
    source = f"def kernel(a, w, x):\n    with gemm(a, w.T{hints}) as acc:\n        out = {body}\n    return out\n"
    shapes = [(rows, depth), (columns, depth), (rows, columns)]
    arguments = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return Workload(verify(parse(source), arguments).blocks[0], Memory(arguments), H100)


def first(work, consumers, tile_n):
    plans = candidates.feasible_plans(work)
    return next(plan for plan in plans if candidates.arrangement(plan) == (consumers, 128, tile_n, 1))


def scheduled(body, consumers, tile_n, **sizes):
    work = gemm(body, **sizes)
    return schedule_of(work, first(work, consumers, tile_n))


def choice(body, **sizes):
    return candidates.dense_plans(gemm(body, **sizes))[0]


def test_a_tiles_costs_are_counted_from_the_ir():
    work = gemm("store(sigmoid(acc) * tile(x), dtype=fp32)")
    plan, elements = first(work, "cooperative", 256), 128 * 256
    costs = tile_costs(work, plan)
    assert (costs.steps, costs.step_flops, costs.step_bytes) == (32, 2 * elements * 64, (128 + 256) * 64 * 2)
    assert (costs.sfu, costs.store_bytes) == (2 * elements, 4 * elements)
    assert (costs.ring_bytes, costs.read_bytes) == (2 * elements, 0)
    direct = tile_costs(work, replace(plan, ring_inputs=False))
    assert (direct.ring_bytes, direct.read_bytes) == (0, 2 * elements)


@pytest.mark.parametrize("name", builtin_names())
def test_each_builtin_block_gets_distinct_plans_that_fit_and_a_proved_schedule(name):
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[0])
    for block in verify(parse(builtin_solution(name)), arguments).blocks:
        work = Workload(block, Memory(arguments), H100)
        if not DENSE.takes(block) or DENSE.obstacle(work):
            plans = portable_plans(work)
        else:
            plans = candidates.dense_plans(work)
            assert len({candidates.arrangement(plan) for plan in plans}) == len(plans) <= candidates.SHORTLIST + 2
            for plan in plans:
                geometry = Geometry(work, plan)
                assert (
                    plan.stages >= 2
                    and plan.stages * geometry.stage_bytes + geometry.epilogue_bytes < H100.shared_bytes
                )
        schedule = schedule_of(work, plans[0])
        assert schedule.solution.optimal and not list(violations(schedule.problem, schedule.solution.schedule))


@pytest.mark.parametrize("sizes", [(1, 8, 8), (7, 40, 2**20), (2**22, 2**16, 16), (300, 264, 72)])
def test_extreme_shapes_are_scheduled(sizes):
    rows, columns, depth = sizes
    assert choice("store(gelu(acc) + tile(x))", rows=rows, columns=columns, depth=depth).stages >= 2


def test_pruning_by_bounds_keeps_the_ranking_of_solving_everything():
    work = gemm("store(silu(acc) * tile(x))", depth=1024)
    plans = list(candidates.feasible_plans(work))
    schedules = [schedule_of(work, plan) for plan in plans]
    schedules.sort(key=lambda schedule: schedule.cycles(candidates.tiles_each(work, schedule.plan)))
    expected = list(dict.fromkeys(candidates.arrangement(schedule.plan) for schedule in schedules))
    assert [candidates.arrangement(s.plan) for s in candidates.rank(work, schedules, 3)] == expected[:3]


def test_the_arrangement_follows_the_shape_and_the_epilogue():
    assert choice("store(silu(acc))").consumers == "pingpong"
    assert choice("store(acc * tile(x), dtype=fp32)", depth=256).input_slots
    assert choice("store(acc)", rows=256, columns=576, depth=16384).split_k > 1
    assert choice("store(acc)", rows=16, columns=4096).consumers == "single"


def test_the_shortlist_of_a_long_product_holds_the_largest_tile():
    plans = candidates.dense_plans(gemm("store(acc)", depth=8192))
    assert plans[0].consumers == "pingpong" and ("cooperative", 128, 256, 1) in map(candidates.arrangement, plans)


def test_a_long_k_gets_no_ping_pong_tiles_that_are_narrow_or_have_a_shallow_ring():
    plans = candidates.dense_plans(gemm("store(acc + tile(x))", columns=4096, depth=12288))
    assert all(plan.consumers == "cooperative" or (plan.tile_n, plan.stages) == (192, 5) for plan in plans)


def test_only_a_long_epilogue_is_rolled_into_a_loop():
    assert not first(gemm("store(acc)"), "pingpong", 192).rolled
    assert first(gemm("store(gelu(acc) * tanh(acc))"), "pingpong", 192).rolled


def test_a_hint_is_followed_and_the_solver_fills_in_the_rest():
    plan = choice("store(acc + tile(x))", hints=', tile=(128, 256), schedule="cooperative"')
    assert candidates.arrangement(plan) == ("cooperative", 128, 256, 1) and plan.ring_inputs


def test_small_tiles_need_a_deeper_ring_to_cover_a_loads_latency():
    assert (
        scheduled("store(acc)", "cooperative", 64).plan.stages > scheduled("store(acc)", "cooperative", 256).plan.stages
    )


def test_the_producer_gives_up_registers_only_when_the_consumers_need_them():
    assert scheduled("store(acc + tile(x))", "pingpong", 192).filled_plan().registers == (240, 24)
    assert scheduled("store(acc)", "cooperative", 128).filled_plan().registers == (232, 40)


@pytest.mark.parametrize(
    ("body", "consumers", "depth", "words"),
    [
        ("store(gelu(acc))", "pingpong", 4096, "hides under the next product"),
        ("store(gelu(acc))", "cooperative", 4096, "limit is the ALU"),
        ("store(gelu(gelu(acc)))", "pingpong", 256, "limit is the ALU"),
        ("store(sigmoid(sigmoid(acc)))", "pingpong", 256, "limit is the special-function unit"),
        ("store(acc)", "cooperative", 2**16, "negligible"),
    ],
)
def test_feedback_says_whether_the_epilogue_hides_and_else_names_the_limit(body, consumers, depth, words):
    assert words in scheduled(body, consumers, 128, depth=depth).epilogue_note()


def test_a_solution_is_read_back_from_disk_and_a_damaged_one_is_solved_again(monkeypatch, tmp_path):
    problem = scheduled("store(acc)", "pingpong", 128).problem
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path))
    solved, solve = [], scheduling.solve
    monkeypatch.setattr(scheduling, "solve", lambda *arguments: solved.append(1) or solve(*arguments))
    solution = scheduling.solve_once(problem)
    assert scheduling.solve_once(problem) == solution and len(solved) == 1
    (entry,) = tmp_path.glob("schedules/*.json")
    for damaged in ("{", entry.read_text().replace(f'"interval":{solution.schedule.interval}', '"interval":1')):
        entry.write_text(damaged)
        assert scheduling.solve_once(problem) == solution
    assert len(solved) == 3
