"""Geometric means and worst cases."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from coda_agent.bench.record import Record, Row

# One of ours, against the fastest of these in each case.
_COMPARISONS = (
    ("ours", ("quack", "coda")),
    ("ours", ("compile", "max-autotune", "liger")),
    ("ours", ("compile",)),
    ("ours", ("max-autotune",)),
    ("ours", ("eager",)),
    ("ours", ("cublas",)),
    ("portable", ("compile", "max-autotune")),
    ("portable", ("compile",)),
)


@dataclass(frozen=True)
class Comparison:
    """Speed-ups, so more than 1 is a win. `against` holds only the rivals that were timed."""

    group: str
    contender: str
    against: tuple[str, ...]
    cases: int
    geometric_mean: float
    worst: float
    worst_case: str


def summarize(record: Record) -> list[Comparison]:
    found = [_compare(group, rows, *pair) for group, rows in record.groups.items() for pair in _COMPARISONS]
    return list(dict.fromkeys(comparison for comparison in found if comparison))


def speedup(row: Row, contender: str, rivals: Sequence[str]) -> float | None:
    times = row.times
    fastest = min((times[name] for name in rivals if name in times), default=None)
    return fastest / times[contender] if fastest and contender in times else None


def _compare(group: str, rows: list[Row], contender: str, rivals: Sequence[str]) -> Comparison | None:
    ratios = [(ratio, str(row.case)) for row in rows if (ratio := speedup(row, contender, rivals))]
    if not ratios:
        return None
    against = tuple(name for name in rivals if any(speedup(row, contender, [name]) for row in rows))
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return Comparison(group, contender, against, len(ratios), mean, *min(ratios))
