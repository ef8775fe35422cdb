"""Schedules a block under a plan, fills the plan in from the solution, and estimates the time."""

import contextlib
import functools
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.dense.costs import TileCosts, tile_costs
from coda_agent.compiler.plan.dense.tile_loop import TileLoop, step_graph
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.schedule.binding import bind
from coda_agent.compiler.schedule.bounds import busy_ticks, lower_bound
from coda_agent.compiler.schedule.checker import usage, violations
from coda_agent.compiler.schedule.graph import Graph
from coda_agent.compiler.schedule.machine import GROUP_BYTES, h100
from coda_agent.compiler.schedule.problem import Problem
from coda_agent.compiler.schedule.report import Report, report
from coda_agent.compiler.schedule.solver import Solution, solve
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import cache
from coda_agent.primitives.ir import Block

MOST_TICKS = 2000  # Plans differ by a percent or two, and a loop whose order is fixed solves quickly at any scale.
EFFORT = 0.5
SPARE_SLOTS = 2  # Beyond those that the solution keeps in flight, to take up the swings of a load's latency.
HIDDEN = 0.02  # An epilogue that adds less than this share to the products' time counts as hidden.
HEADROOM = 16  # Registers for masks and addresses, which the model does not count.
LEAN_PRODUCER = (240, 24)  # The register split that leaves two consumers the most.
UNIT_NAMES = {
    "alu": "the ALU",
    "sfu": "the special-function unit (exp, rsqrt, sigmoid, division)",
    "read": "plain loads, of its inputs or of spilled registers",
    "staging": "shared memory's bandwidth",
    "stall": "waiting at barriers and for loads",
    "store": "the bandwidth of its stores",
}

_SOLUTION = TypeAdapter(Solution)


class BlockReport(Report):
    line: int
    backend: str
    plan: str
    tiles_per_iteration: int
    epilogue_hidden: bool
    epilogue: str

    def headline(self) -> list[str]:
        tiles = f"{self.tiles_per_iteration} tile" + "s" * (self.tiles_per_iteration > 1)
        lines = [f"line {self.line}, {self.backend}: {self.plan}; {tiles} an iteration", self.epilogue]
        if self.backend == "portable":
            lines.append("This is only a model of the block: Triton schedules a portable kernel itself.")
        return [*super().headline(), *lines]


@dataclass(frozen=True)
class BlockSchedule:
    """One way to run a block. Its loop over tiles is solved only when something needs more than the bound."""

    plan: Plan  # With the ring's depth from the loop over K.
    loop: TileLoop
    problem: Problem

    @functools.cached_property
    def solution(self) -> Solution:
        return solve_once(self.problem)

    @functools.cached_property
    def _bound(self) -> int:
        return lower_bound(self.problem)

    def least_cycles(self, tiles: int) -> float:
        return self._cycles(tiles, self._bound)

    def cycles(self, tiles: int) -> float:
        """For a multiprocessor that makes this many tiles, in cycles of a clock that power does not limit."""
        return self._cycles(tiles, self.solution.schedule.interval)

    def _cycles(self, tiles: int, interval: int) -> float:
        pace = interval * self.problem.tick / self.loop.tiles
        return self.loop.latency + (tiles - 1) * pace + tiles * self.loop.drag

    def filled_plan(self) -> Plan:
        needed = max(usage(self.problem, self.solution.schedule).registers.values()) + h100().registers.reserved
        lean = self.plan.consumer_count == 2 and needed > (self.plan.registers[0] - HEADROOM) * GROUP_BYTES
        return replace(self.plan, registers=LEAN_PRODUCER) if lean else self.plan

    def exposed_share(self) -> float:
        """The share of the time in which no product runs."""
        pace = self.solution.schedule.interval * self.problem.tick / self.loop.tiles + self.loop.code_misses
        return max(0.0, 1 - self.loop.product / pace)

    def epilogue_limit(self) -> str:
        return max(self.loop.epilogue, key=self.loop.epilogue.__getitem__)

    def epilogue_note(self) -> str:
        if not self.loop.product:
            return "the block has no product for its epilogue to hide under"
        if self.exposed_share() < HIDDEN and self.plan.consumers == "pingpong":
            return "the epilogue hides under the next product"
        if self.exposed_share() < HIDDEN:
            return "the epilogue is negligible beside the product"
        return (
            f"the epilogue does not hide under the next product: by the model it takes {self.exposed_share():.0%} "
            f"of the time, and its limit is {UNIT_NAMES[self.epilogue_limit()]}"
        )

    def report(self, name: str, line: int) -> BlockReport:
        hidden = self.exposed_share() < HIDDEN
        busy = busy_ticks(self.problem)
        limits = tuple(unit for unit, ticks in busy.items() if ticks == max(busy.values()))
        if self.loop.product and not hidden:
            limits = (f"the epilogue ({self.epilogue_limit()})",)
        return BlockReport(
            **dict(report(name, h100(), self.problem, _without_idling(self.problem, self.solution), limits)),
            line=line,
            backend=self.plan.backend,
            plan=str(self.plan),
            tiles_per_iteration=self.loop.tiles,
            epilogue_hidden=hidden,
            epilogue=self.epilogue_note(),
        )


def schedule_block(block: Block, plan: Plan, memory: Memory) -> BlockSchedule:
    """On an H100, whatever the plan's own target."""
    return schedule_of(Workload(block, memory, Target.named("sm_90")), plan)


def schedule_of(work: Workload, plan: Plan) -> BlockSchedule:
    """`plan.stages` is the deepest ring that fits."""
    return _schedule(tile_costs(work, plan), plan)


@functools.lru_cache(maxsize=4096)
def _schedule(costs: TileCosts, plan: Plan) -> BlockSchedule:
    step, slots = _solved_step(costs.step_bytes, costs.step_flops, plan.stages) if costs.steps else (0, 0)
    loop = TileLoop(costs, plan, step, slots, h100())
    return BlockSchedule(replace(plan, stages=slots) if plan.backend == "hopper" else plan, loop, _problem(loop.graph))


@functools.cache
def _solved_step(step_bytes: int, step_flops: int, stages: int) -> tuple[int, int]:
    """The cycles of one step of K, and the ring's slots."""
    problem = _problem(step_graph(step_bytes, step_flops, stages * step_bytes, h100()))
    schedule = solve_once(problem).schedule
    return schedule.interval * problem.tick, min(usage(problem, schedule).rings["load"] + SPARE_SLOTS, stages)


def _without_idling(problem: Problem, solution: Solution) -> Solution:
    """A kernel runs each operation as soon as it can, where the solver may leave one anywhere in its slack."""
    schedule = solution.schedule
    for index in range(len(problem.operations)):
        edges = [edge for edge in problem.edges if edge.target == index]
        ready = [schedule.starts[edge.source] + edge.delay - edge.distance * schedule.interval for edge in edges]
        moved = replace(schedule, starts=(*schedule.starts[:index], max([0, *ready]), *schedule.starts[index + 1 :]))
        if not any(violations(problem, moved)):
            schedule = moved
    return replace(solution, schedule=schedule)


def _problem(graph: Graph) -> Problem:
    # The edges put each group's work in program order, which is all that a blocking wait could add.
    return replace(bind(graph, h100(), MOST_TICKS), blocking_waits=False)


def solve_once(problem: Problem) -> Solution:
    """Through the disk cache, whose entries are trusted only as far as the checker accepts them."""
    path = cache.entry("schedules", problem, ".json")
    with contextlib.suppress(OSError, ValidationError):
        cached = _SOLUTION.validate_json(path.read_bytes())
        if not any(violations(problem, cached.schedule)):
            return cached
    solution = solve(problem, EFFORT)
    cache.write(path, _SOLUTION.dump_json(solution).decode())
    return solution
