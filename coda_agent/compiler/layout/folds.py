"""Plans a reduction along one axis of a tile, as a butterfly that transposes as it goes.

Each thread first folds what it holds. Then each round gives it one more bit of that axis, in trade for a bit of the
other, and it folds again. So every round has half as many values to shuffle as the one before.
"""

from dataclasses import dataclass

from coda_agent.compiler.layout.costs import Means, Route
from coda_agent.compiler.layout.registers import ROW, SAME, Basis, Layout

PARTIAL_BYTES_A_CYCLE = 8  # a multiprocessor's share of L2, for partials that are written and then read


@dataclass(frozen=True)
class Fold:
    axis: int  # that is folded away
    rounds: tuple[Route, ...]  # each converts the tile, whose registers' bits of the axis are then folded
    fields: int

    @property
    def result(self) -> Layout:
        """Any bits of the axis that it still has are the warps', which then write a partial each."""
        return within_threads(self.rounds[-1].steps[-1], self.axis)

    @property
    def parts(self) -> int:
        return self.result.shape[self.axis]

    @property
    def cycles(self) -> int:
        written = self.result.rows * self.result.columns * 4 // PARTIAL_BYTES_A_CYCLE
        folded = sum(route.steps[-1].elements for route in self.rounds)
        return self.fields * (sum(route.cycles for route in self.rounds) + folded + written)

    @property
    def means(self) -> Means:
        used = {route.means for route in self.rounds}
        return next(means for means in (Means.SHARED, Means.SHUFFLES, Means.NONE) if means in used)


def held_bits(layout: Layout, axis: int) -> list[Basis]:
    return sorted(bit for bit in layout.registers if bit[axis])


def within_threads(layout: Layout, axis: int) -> Layout:
    return layout.without(held_bits(layout, axis))


def plan_fold(layout: Layout, axis: int, fields: int) -> Fold:
    rounds = [Route((layout,))]

    def gather(threads: str, count: int) -> bool:
        """A round that takes this many of the axis's bits from the lanes or the warps, if they have any."""
        source = target = within_threads(rounds[-1].steps[-1], axis)
        for bit in [bit for bit in getattr(source, threads) if bit[axis]][:count]:
            target = target.traded(bit, max((b for b in target.registers if not b[axis]), default=SAME))
        if target != source:
            rounds.append(Route((source, target)))
        return target != source

    while gather("lanes", 1):
        pass
    each_warp = Fold(axis, tuple(rounds), fields)
    gather("warps", len(layout.warps))
    whole = Fold(axis, tuple(rounds), fields)
    # A row's rounds come once for a tile, and it has a partial for every tile across the block as it is.
    return min(whole, each_warp, key=lambda fold: fold.cycles) if axis == ROW else whole


def suits_triton(layout: Layout, span: int) -> bool:
    """Whether Triton's own reduction can fold groups of columns within a warp: it wants their lanes' bits adjacent."""
    lanes = [at for at, (_, column) in enumerate(layout.lanes) if 0 < column < span]
    adjacent = not lanes or lanes[-1] - lanes[0] == len(lanes) - 1
    return adjacent and not any(0 < column < span for _, column in layout.warps)


def group_means(layout: Layout, span: int) -> Means:
    if any(0 < column < span for _, column in layout.warps):
        return Means.SHARED
    return Means.SHUFFLES if any(0 < column < span for _, column in layout.lanes) else Means.NONE
