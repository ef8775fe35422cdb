"""A block that uses its own row statistics: what each stage hands to the next, on chip or else through memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.plan.sharing import families
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Buffer, Hints, Node, Reduction, Store, Tile, View
from coda_agent.primitives.lanes import ceil_div, padded, place
from coda_agent.primitives.mainloops import Tiles
from coda_agent.primitives.maps import CAST
from coda_agent.primitives.rows import ROW, stages, statistics_in

WIDEST_ROW = 16384  # that a block with no product keeps in one thread block's registers


@dataclass(frozen=True)
class Stage:
    sinks: Block  # with this stage's stores and reductions alone
    given: tuple[Node, ...]  # what earlier stages have kept for it
    kept: tuple[Node, ...]  # what it keeps for later ones
    shared: tuple[Reduction, ...]  # those of its reductions whose fields later ones use

    @property
    def identity(self) -> list[float]:
        """The shared fields of no elements at all."""
        return [field for reduction in self.shared for field in traits_of(reduction.statistic).identity]

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that it computes or loads for itself."""
        return list(ir.walk([*self.sinks.results, *self.kept], self.given.__contains__))


def stages_of(block: Block) -> list[Stage]:
    parts, found = stages(block), list[Stage]()
    given = tuple(node for node in ir.walk(block.results) if node.op is ir.ACCUMULATOR)
    for index, part in enumerate(parts):
        later = [result for other in parts[index + 1 :] for result in other.results]
        # To start again from what this stage was given takes more arithmetic, but may take fewer registers.
        ways = [_needed(later, _worth_keeping(block, part.results, given)), _needed(later, given)]
        kept = min(ways, key=lambda way: sum(node.width or 0 for node in way))
        used = {statistic.attribute for statistic in statistics_in(later)}
        servers = {member: server for family in families(part.reductions) for member, server in family.items()}
        shared = tuple(dict.fromkeys(server for member, server in servers.items() if member in used))
        found.append(Stage(part, given if index else (), kept, shared))
        given = kept
    return found


def _worth_keeping(block: Block, results: Sequence[Node], given: Collection[Node]) -> set[Node]:
    """What a stage makes from the accumulators. Loads are made again, and so are statistics of groups."""
    made = set(given)
    for node in ir.walk(results, given.__contains__):
        if not made.isdisjoint(node.operands):
            made.add(node)
    unpadded = place(block).accumulator.period == 1
    return {*given, *(node for node in made if unpadded and isinstance(node.type, Tile) and not node.type.grouped)}


def _needed(results: Sequence[Node], available: Collection[Node]) -> tuple[Node, ...]:
    used = [*results, *(operand for node in ir.walk(results, available.__contains__) for operand in node.operands)]
    return tuple(dict.fromkeys(node for node in used if node in available))


@dataclass(frozen=True)
class Split:
    """A block as two. The first has its mainloop, and stores what the rest needs."""

    first: Block
    rest: Block
    originals: dict[Reduction, Reduction]  # for each of the rest's reductions, the block's own that it stands for


def split(block: Block) -> Split:
    first, *later = stages_of(block)
    kept, put_off = _cheapest_cut(block, first, [result for stage in later for result in stage.sinks.results])
    stores, new = list(first.sinks.stores), dict[Node, Node]()
    for node in kept:
        shape, dtype = (block.rows, node.width or 0), _lossless_dtype(node)
        if not (same := [store for store in stores if store.value is node and store.target.dtype == dtype]):
            stores += (same := [Store(node, View(Buffer(shape, dtype), shape))])
        new[node] = Node(ir.LOAD, (), node.type, same[0].target, node.line)
    copies: dict[Reduction, Reduction] = {}

    def moved(root: Node) -> Node:
        for node in ir.walk([root], new.__contains__):
            if node.op is not ROW:
                new[node] = replace(node, operands=tuple(new[operand] for operand in node.operands))
            elif copy := copies.get(node.attribute.attribute):
                new[node] = replace(node, attribute=replace(node.attribute, attribute=copy))
            else:
                vector = Buffer(node.attribute.shape, ir.DEFAULT_DTYPES[node.kind], computed=node.attribute)
                column = View(vector, vector.shape).then("reshape", (block.rows, 1))
                new[node] = replace(node, op=ir.LOAD, attribute=column)
        return new[root]

    for reduction in (*put_off, *(reduction for stage in later for reduction in stage.sinks.reductions)):
        copies[reduction] = replace(reduction, value=moved(reduction.value), payload=(*map(moved, reduction.payload),))
    rest = replace(
        block,
        mainloop=Tiles(()),
        hints=Hints(),
        live_k=None,
        stores=[Store(moved(store.value), store.target) for stage in later for store in stage.sinks.stores],
        reductions=list(copies.values()),
    )
    at_once = replace(
        first.sinks, stores=stores, reductions=[each for each in first.sinks.reductions if each not in put_off]
    )
    return Split(at_once, rest, {copy: original for original, copy in copies.items()})


def _cheapest_cut(block: Block, first: Stage, later: Sequence[Node]) -> tuple[tuple[Node, ...], list[Reduction]]:
    """The values to store, of the fewest bytes; and the first stage's row statistics, if the rest is to take those.

    It does if it can hold its rows whole, which saves the launch that would finish them.
    """
    accumulators = {node for node in ir.walk(block.results) if node.op is ir.ACCUMULATOR}
    rounded = {node for node in _worth_keeping(block, block.results, accumulators) if node.op is CAST}
    rounded = {node for node in rounded if not statistics_in([node])}
    used = {statistic.attribute for statistic in statistics_in(later)}
    statistics = [each for each in first.sinks.reductions if each in used]
    cuts = [
        (_needed([*later, *(node for each in put_off for node in each.operands)], accumulators | available), put_off)
        for put_off in ([statistics, []] if accumulators and row_lanes(block) <= WIDEST_ROW else [[]])
        for available in (set(first.kept), rounded)
    ]
    return min(cuts, key=lambda cut: sum((node.width or 0) * _lossless_dtype(node).itemsize for node in cut[0]))


def row_lanes(block: Block) -> int:
    """The width of a tile that holds a whole row."""
    placement = place(block)
    period = placement.accumulator.period
    return max(padded(ceil_div(max(block.width, 1), period)) * padded(period), placement.least_chunk)


def _lossless_dtype(node: Node) -> torch.dtype:
    return node.attribute if node.op is CAST and node.attribute in ir.DTYPE_NAMES else ir.DEFAULT_DTYPES[node.kind]
