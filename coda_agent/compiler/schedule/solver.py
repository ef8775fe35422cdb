"""The search: the least interval, then the least length; and the resource to blame when the bound is out of reach."""

from dataclasses import dataclass, replace
from typing import Literal

from coda_agent.compiler.schedule.bounds import least_length, lower_bound, lower_bounds, serial_ticks
from coda_agent.compiler.schedule.checker import violations
from coda_agent.compiler.schedule.problem import REGISTERS, Problem, Schedule
from coda_agent.errors import CodaError, CompilerError

EFFORT = 3.0  # For each search, in CP-SAT's deterministic seconds: a result does not depend on the machine's load.


class Unschedulable(CodaError):
    """No schedule was found. `resources` names what ran out, and is empty if only the search's effort did."""

    exit_status = 1

    def __init__(self, resources: tuple[str, ...] = ()) -> None:
        super().__init__(resources)
        self.resources = resources

    def __str__(self) -> str:
        if self.resources:
            return f"no schedule exists at any interval: the loop runs out of {' and '.join(self.resources)}"
        return "no schedule was found in the time, though one may exist; allow more with --effort"


@dataclass(frozen=True)
class Solution:
    schedule: Schedule
    lower_bound: int  # In ticks, from the units and the recurrences alone.
    optimal: bool  # No shorter interval is possible. Otherwise this is the best found in the time.
    shortest: bool  # No schedule of this interval is shorter.


@dataclass(frozen=True)
class _Outcome:
    schedule: Schedule | None
    proved: bool


def solve(problem: Problem, effort: float = EFFORT) -> Solution:
    bound = lower_bound(problem)
    best = _best_at(problem, bound, effort)
    schedule, optimal = best.schedule, True
    if schedule is None:
        above = _least_interval(problem, bound + 1, serial_ticks(problem), effort)
        optimal = best.proved and above.proved
        if above.schedule is None:
            raise Unschedulable(_exhausted(problem, effort) if optimal else ())
        best = _best_at(problem, above.schedule.interval, effort, above.schedule)
        schedule = best.schedule or above.schedule
    for violation in violations(problem, schedule):
        raise CompilerError(f"the solver's schedule fails its check: {violation}")
    return Solution(schedule, bound, optimal, best.proved)


def bottlenecks(problem: Problem, solution: Solution, effort: float = EFFORT) -> tuple[str, ...]:
    """The units that set the bound if the interval meets it; else each limit whose removal shortens the interval."""
    interval = solution.schedule.interval
    if interval == solution.lower_bound:
        return tuple(name for name, ticks in lower_bounds(problem).items() if ticks == interval)
    looser = _without_each_limit(problem)
    found = tuple(name for name in looser if _any_schedule(looser[name], interval - 1, effort / 4).schedule)
    return found or ("several limits together" if solution.optimal else "not established",)


def _exhausted(problem: Problem, effort: float) -> tuple[str, ...]:
    """A least set of limits that together leave no schedule: each is dropped for good if the rest still leave none."""
    needed = []
    for name in _without_each_limit(problem):
        looser = _without_each_limit(problem)[name]
        outcome = _any_schedule(looser, serial_ticks(looser), effort)
        if outcome.schedule is None and outcome.proved:
            problem = looser
        else:
            needed.append(name)
    return tuple(needed) or ("warp groups",)


def _without_each_limit(problem: Problem) -> dict[str, Problem]:
    looser = {}
    for memory in problem.memories:
        others = {name: size for name, size in problem.memories.items() if name != memory}
        looser[f"{memory} memory"] = replace(problem, memories=others)
    looser[REGISTERS] = replace(problem, registers=None)
    looser["blocking waits"] = replace(problem, blocking_waits=False)
    return {name: other for name, other in looser.items() if other != problem}


def _best_at(problem: Problem, interval: int, effort: float, known: Schedule | None = None) -> _Outcome:
    """The best schedule of one interval. Short ones are few and hold the best if any exist, so they go first."""
    longest = known.length(problem) if known else least_length(problem, interval) + interval
    short = _search(problem, interval, interval, effort, "cost", known, longest)
    return short if short.schedule or known else _search(problem, interval, interval, effort, "cost")


def _least_interval(problem: Problem, least: int, most: int, effort: float) -> _Outcome:
    """Quick greedy searches bisect the range; a complete one then improves on them, or proves that it can't."""
    greedy, low = None, least
    while low <= most:
        middle = (low + most) // 2
        if found := _search(problem, middle, middle, effort / 10, greedy=True).schedule:
            greedy, most = found, middle - 1
        else:
            low = middle + 1
    complete = _search(problem, least, most, effort, "interval")
    return _Outcome(complete.schedule or greedy, complete.proved)


def _any_schedule(problem: Problem, most: int, effort: float) -> _Outcome:
    least = lower_bound(problem)
    greedy = _search(problem, max(least, most), most, effort / 10, greedy=True)
    return greedy if greedy.schedule else _search(problem, least, most, effort)


def _search(
    problem: Problem,
    least: int,
    most: int,
    effort: float,
    minimize: Literal["interval", "cost"] | None = None,
    hint: Schedule | None = None,
    longest: int | None = None,
    greedy: bool = False,
) -> _Outcome:
    from ortools.sat.python import cp_model

    from coda_agent.compiler.schedule.constraints import Constraints

    if least > most:
        return _Outcome(None, True)
    constraints = Constraints(problem, least, most)
    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1  # Several would race, and return different schedules from run to run.
    solver.parameters.max_deterministic_time = effort
    solver.parameters.linearization_level = 0
    if minimize:
        constraints.model.minimize(constraints.cost if minimize == "cost" else constraints.interval)
    if hint:
        constraints.start_from(hint)
    if longest:
        constraints.limit_length(longest)
    if greedy:
        constraints.place_in_order()
        solver.parameters.search_branching = cp_model.FIXED_SEARCH
    status = solver.solve(constraints.model)
    if status == cp_model.MODEL_INVALID:
        raise CompilerError(f"CP-SAT refuses the model: {constraints.model.validate()}")
    found = status in (cp_model.OPTIMAL, cp_model.FEASIBLE)
    return _Outcome(constraints.read(solver) if found else None, status in (cp_model.OPTIMAL, cp_model.INFEASIBLE))
