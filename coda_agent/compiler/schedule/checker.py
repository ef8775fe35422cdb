"""Judges a schedule by playing it. It shares nothing with the solver but the problem's data."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from coda_agent.compiler.schedule.problem import LOADER, REGISTERS, SHARED, Edge, Problem, Schedule


@dataclass(frozen=True)
class Usage:
    """The most that a schedule holds at any tick."""

    units: dict[str, int]
    memories: dict[str, int]
    registers: dict[int, int]  # Bytes of values, by group.
    rings: dict[str, int]  # Slots, by operation of variable latency.


def violations(problem: Problem, schedule: Schedule) -> Iterator[str]:
    """Every rule that the schedule breaks, in words."""
    count = len(problem.operations)
    if schedule.interval < 1 or len(schedule.starts) != count or len(schedule.groups) != count:
        yield f"a schedule needs a positive interval, and a start and a group for each of {count} operations"
        return
    yield from _misplaced(problem, schedule)
    yield from _early(problem, schedule)
    if problem.blocking_waits:
        yield from _stalled(problem, schedule)
    yield from _overdrawn(problem, usage(problem, schedule))


def usage(problem: Problem, schedule: Schedule) -> Usage:
    units: dict[str, Counter[int]] = defaultdict(Counter)
    memories: dict[str, Counter[int]] = defaultdict(Counter)
    registers: dict[int, Counter[int]] = {group: Counter() for group in schedule.groups}
    rings: dict[str, int] = {}

    def hold(table: Counter[int], first: int, until: int, amount: int) -> None:
        """A table has, for each tick of the interval, how much more is held than at the one before."""
        if first < until:
            table[0] += amount * (until // schedule.interval - first // schedule.interval)
            table[first % schedule.interval] += amount
            table[until % schedule.interval] -= amount

    def most(table: Counter[int]) -> int:
        return max(accumulate(table[tick] for tick in sorted(table)), default=0)

    for index, (op, start, group) in enumerate(zip(problem.operations, schedule.starts, schedule.groups, strict=True)):
        end = start + op.duration
        for use in op.uses:
            hold(units[use.unit], start + use.offset, start + use.offset + use.ticks, 1)

        born = start if op.asynchronous else end
        last_use, last_pickup, copies = born, end, set()
        for edge in problem.edges:
            if edge.source != index or edge.kind == "after":
                continue
            reader, begins = problem.operations[edge.target], _begins(schedule, edge)
            if op.home == REGISTERS and schedule.groups[edge.target] != group:
                last_use, last_pickup = max(last_use, end), max(last_pickup, begins)
                copied = edge.kind == "reads"
            else:
                in_place = edge.kind == "updates" and reader.asynchronous
                last_use = max(last_use, begins if in_place else begins + reader.duration)
                copied = op.home != REGISTERS and not reader.asynchronous
            if copied:
                copies.add(edge.target)

        if op.home == REGISTERS:
            hold(registers[group], born, last_use, op.size)
            hold(memories[SHARED], end, last_pickup, op.size)
        elif op.variable_latency:
            rings[op.name] = len(range(born, last_use, schedule.interval))
            hold(memories[op.home], 0, schedule.interval, op.size * rings[op.name])
        else:
            hold(memories[op.home], born, last_use, op.size)
        for target in copies:
            first = schedule.starts[target]
            hold(registers[schedule.groups[target]], first, first + problem.operations[target].duration, op.size)

    return Usage(
        units={unit: most(table) for unit, table in units.items()},
        memories={memory: most(table) for memory, table in memories.items()},
        registers={group: most(table) for group, table in registers.items()},
        rings=rings,
    )


def _begins(schedule: Schedule, edge: Edge) -> int:
    return schedule.starts[edge.target] + edge.distance * schedule.interval


def _misplaced(problem: Problem, schedule: Schedule) -> Iterator[str]:
    pinned = set()
    for op, group in zip(problem.operations, schedule.groups, strict=True):
        if group not in ([LOADER] if op.variable_latency else range(problem.groups)):
            yield f"{op.name} may not run in group {group}"
        if op.pin and not op.variable_latency:
            pinned.add((op.pin, group))
    if not len(pinned) == len({pin for pin, _ in pinned}) == len({group for _, group in pinned}):
        yield "the groups don't follow the graph's pins"


def _early(problem: Problem, schedule: Schedule) -> Iterator[str]:
    for edge in problem.edges:
        source, target = problem.operations[edge.source], problem.operations[edge.target]
        ready = schedule.starts[edge.source] + edge.delay
        if _begins(schedule, edge) < ready:
            yield f"{target.name} starts before {source.name} is ready"
        elif edge.kind != "after" and source.home == REGISTERS:
            moved = schedule.groups[edge.source] != schedule.groups[edge.target]
            if moved and _begins(schedule, edge) < ready + source.transfer:
                yield f"{target.name} starts before {source.name} has been transferred to its group"


def _stalled(problem: Problem, schedule: Schedule) -> Iterator[str]:
    waiters = {
        edge.target
        for edge in problem.edges
        if problem.operations[edge.source].asynchronous or schedule.groups[edge.source] != schedule.groups[edge.target]
    }
    for waiter in sorted(waiters):
        group = schedule.groups[waiter]
        for index, op in enumerate(problem.operations):
            if group == LOADER or index == waiter or schedule.groups[index] != group:
                continue
            running = range(schedule.starts[index], schedule.starts[index] + op.duration)
            if schedule.starts[waiter] % schedule.interval in {tick % schedule.interval for tick in running}:
                yield f"the wait before {problem.operations[waiter].name} stalls {op.name}"


def _overdrawn(problem: Problem, peaks: Usage) -> Iterator[str]:
    for unit, peak in peaks.units.items():
        if peak > problem.units[unit]:
            yield f"unit {unit} is reserved {peak} times at once, and there are {problem.units[unit]}"
    for memory, peak in peaks.memories.items():
        if peak > problem.memories.get(memory, peak):
            yield f"memory {memory} holds {peak} bytes of {problem.memories[memory]}"
    if file := problem.registers:
        for group, peak in peaks.registers.items():
            if peak + file.reserved > file.per_group:
                yield f"group {group} holds {peak + file.reserved} bytes of registers, and may have {file.per_group}"
        total = sum(peak + file.reserved for peak in peaks.registers.values())
        if total > file.total:
            yield f"the groups hold {total} bytes of registers, and the file has {file.total}"
