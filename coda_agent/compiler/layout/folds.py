"""Plans a reduction along one axis of a tile, as a butterfly that transposes as it goes.

Each thread first folds what it holds. Then each round gives it one more bit of that axis, in trade for a bit of the
other, and it folds again. So every round has half as many values to shuffle as the one before.
"""

import math
from dataclasses import dataclass

from coda_agent.compiler.layout.costs import Means, Route
from coda_agent.compiler.layout.registers import SAME, Basis, Layout


@dataclass(frozen=True)
class Fold:
    axis: int  # that is folded away
    rounds: tuple[Route, ...]  # each converts the tile, whose registers' bits of the axis are then folded
    fields: int

    @property
    def last(self) -> Layout:
        return self.rounds[-1].steps[-1]

    @property
    def cycles(self) -> int:
        return self.fields * sum(route.cycles + route.steps[-1].elements for route in self.rounds)

    @property
    def means(self) -> Means:
        used = {route.means for route in self.rounds}
        return next(means for means in (Means.SHARED, Means.SHUFFLES, Means.NONE) if means in used)


def held_bits(layout: Layout, axis: int) -> list[Basis]:
    return sorted(bit for bit in layout.registers if bit[axis])


def plan_fold(layout: Layout, axis: int, fields: int) -> Fold:
    """Lanes give up their bits one at a time, by shuffles. Warps give up theirs together, through shared memory."""
    rounds = [Route((layout,))]
    while True:
        last = rounds[-1].steps[-1]
        source = target = last.without(held_bits(last, axis))
        taken = [bit for bit in source.lanes if bit[axis]][:1] or [bit for bit in source.warps if bit[axis]]
        if not taken:
            return Fold(axis, tuple(rounds), fields)
        for bit in taken:
            target = target.traded(bit, max((spare for spare in target.registers if not spare[axis]), default=SAME))
        rounds.append(Route((source, target)))


def group_run(span: int, lanes: int, period: int = 1) -> int:
    """How many of a chunk's lanes fold into one partial of a group. A run that may straddle two groups folds twice."""
    within, straddling = math.gcd(span, lanes, period if period > 1 else 0), min(lanes, 1 << span.bit_length() - 1)
    return straddling if period == 1 and straddling > 2 * within else within


def suits_triton(layout: Layout, span: int) -> bool:
    """Whether Triton's own reduction can fold groups of columns within a warp: it wants their lanes' bits adjacent."""
    lanes = [at for at, (_, column) in enumerate(layout.lanes) if 0 < column < span]
    adjacent = not lanes or lanes[-1] - lanes[0] == len(lanes) - 1
    return adjacent and not any(0 < column < span for _, column in layout.warps)


def group_means(layout: Layout, span: int) -> Means:
    if any(0 < column < span for _, column in layout.warps):
        return Means.SHARED
    return Means.SHUFFLES if any(0 < column < span for _, column in layout.lanes) else Means.NONE
