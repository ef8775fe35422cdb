"""What limits a loop's interval before any search: its busiest unit, and its slowest recurrence."""

from bisect import bisect_left

from coda_agent.compiler.schedule.problem import Problem


def busy_ticks(problem: Problem) -> dict[str, int]:
    """For each unit in use, the ticks that an iteration keeps all its instances busy."""
    totals: dict[str, int] = {}
    for op in problem.operations:
        for use in op.uses:
            totals[use.unit] = totals.get(use.unit, 0) + use.ticks
    return {unit: -(-ticks // problem.units[unit]) for unit, ticks in totals.items()}


def lower_bounds(problem: Problem) -> dict[str, int]:
    least = bisect_left(range(serial_ticks(problem)), True, key=lambda n: _earliest(problem, n) is not None)
    return busy_ticks(problem) | {"recurrence": least}


def lower_bound(problem: Problem) -> int:
    """The greatest of them. A unit's is found far sooner, and mostly leaves room for every recurrence."""
    busiest = max(busy_ticks(problem).values(), default=0)
    return busiest if _earliest(problem, busiest) is not None else max(lower_bounds(problem).values())


def serial_ticks(problem: Problem) -> int:
    """No optimal interval is longer: it would hold a tick in which nothing runs and no delay is pending."""
    reach = [op.duration for op in problem.operations]
    for edge in problem.edges:
        reach[edge.source] = max(reach[edge.source], edge.delay + problem.operations[edge.source].transfer)
    return sum(reach)


def least_length(problem: Problem, interval: int) -> int:
    """The critical path, at an interval that is not below the bounds."""
    starts = _earliest(problem, interval)
    assert starts is not None
    return max(start + op.duration for start, op in zip(starts, problem.operations, strict=True))


def _earliest(problem: Problem, interval: int) -> list[int] | None:
    """The earliest starts that the edges allow, or None if a cycle of them does not fit (Bellman-Ford)."""
    earliest = [0] * len(problem.operations)
    for _ in range(len(earliest) + 1):
        before = list(earliest)
        for edge in problem.edges:
            ready = earliest[edge.source] + edge.delay - edge.distance * interval
            earliest[edge.target] = max(earliest[edge.target], ready)
        if earliest == before:
            return earliest
    return None
