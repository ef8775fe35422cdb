"""What it costs to move a tile, in cycles of one multiprocessor, and the cheapest way from one layout to another.

A warpgroup has a warp on each scheduler, so an instruction takes a cycle. Its warps share one path to shared memory and
L1, which serves one wavefront of 128 bytes a cycle. Shuffles take that path too.
"""

from dataclasses import dataclass
from enum import Enum
from functools import cache
from itertools import pairwise

from coda_agent.compiler.layout.registers import Layout

WORD_BYTES = 4
SELECT = 2  # the integer unit takes half a warp a cycle
BARRIER = 40  # with the wait for the accesses before it


class Means(Enum):
    NONE = "nothing"  # each element stays in its thread
    SHUFFLES = "warp shuffles"
    SHARED = "shared memory"


@dataclass(frozen=True)
class Route:
    """A tile's layouts, from the first to the last. Each step is one `convert_layout`."""

    steps: tuple[Layout, ...]
    itemsize: int = WORD_BYTES

    @property
    def cycles(self) -> int:
        return sum(conversion_cycles(*step, self.itemsize) for step in pairwise(self.steps))

    @property
    def means(self) -> Means:
        used = {means_of(*step) for step in pairwise(self.steps)}
        return next((means for means in (Means.SHARED, Means.SHUFFLES) if means in used), Means.NONE)

    def reversed(self) -> "Route":
        return Route(self.steps[::-1], self.itemsize)


def wavefronts(layout: Layout, each_warp: int) -> int:
    return each_warp << len(layout.warps)


def words(layout: Layout, itemsize: int) -> int:
    """In each thread."""
    return max(1, layout.elements * itemsize // WORD_BYTES)


def means_of(source: Layout, target: Layout) -> Means:
    """Triton shuffles only where at most one bit is traded between lanes and registers."""
    if source == target:
        return Means.NONE
    return Means.SHUFFLES if source.warps == target.warps and _trades(source, target) < 2 else Means.SHARED


def conversion_cycles(source: Layout, target: Layout, itemsize: int) -> int:
    means, count = means_of(source, target), max(words(source, itemsize), words(target, itemsize))
    if means is Means.NONE:
        return 0
    if means is Means.SHARED:
        moved = words(source, itemsize) + words(target, itemsize)
        return moved // 2 + wavefronts(source, moved) + 2 * BARRIER
    trades, changed = _trades(source, target), sum(a != b for a, b in zip(source.lanes, target.lanes, strict=True))
    if trades == changed == 1:  # two lanes swap half of their words
        pairs = max(1, count // 2)
        return pairs * (1 + 3 * SELECT) + wavefronts(source, pairs)
    return count * (1 + 2 * trades * SELECT) + wavefronts(source, count)


@cache
def cheapest_route(source: Layout, target: Layout, itemsize: int = WORD_BYTES) -> Route:
    """Where several bits are traded, a round of shuffles for each competes with one pass through shared memory."""
    if source == target:
        return Route((source,), itemsize)
    steps = [source]
    for lane, wanted in enumerate(target.lanes):
        last = steps[-1]
        if wanted in last.registers and _trades(last, target) > 1 and last.lanes.count(last.lanes[lane]) == 1:
            steps.append(last.traded(last.lanes[lane], wanted))
    routes = Route((source, target), itemsize), Route((*steps, target), itemsize)
    return min(routes, key=lambda route: route.cycles)


def _trades(source: Layout, target: Layout) -> int:
    return max(len(source.registers & {*target.lanes}), len(target.registers & {*source.lanes}))
