"""Gives each group the free nodes that it can compute with less traffic than a pass of their own would take."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import networkx  # type: ignore[import-untyped]  # which PyTorch requires
from torch import fx

from coda_agent.graph.regions.grouping import MAX_NODES, Group, Groups, Rank
from coda_agent.graph.regions.kinds import CASTS, FILLS, Kind, name_of, operands, sums_over_tokens, tensors_of

_CHEAP = {*CASTS, *FILLS, "add", "sub", "mul", "div", "neg"}  # to redo for each tile that reads a vector


def grow(groups: Groups, apart: Collection[fx.Node]) -> None:
    growth = _Growth(groups)
    for group in groups.in_order():
        if not any(product in apart for product in group.products):
            growth.take_prologue(group)
        growth.copy_inputs(group)
        if not any(product in apart for product in group.products) and growth.take_neighbours(group):
            growth.copy_inputs(group)
        growth.close(group)


class _Growth:
    """A free node can move into a group if all that it needs ranks no later, and all that needs it no earlier."""

    def __init__(self, groups: Groups) -> None:
        self.groups, self.flow, self.owner = groups, groups.flow, groups.owner
        self.deadline, self.release = groups.deadlines(), dict[fx.Node, Rank]()
        self.due: dict[Rank, set[fx.Node]] = defaultdict(set)  # the free nodes that each rank is the first to need
        for node, inputs in self.flow.inputs.items():
            if not (rank := groups.fixed_rank(node)):
                self.due[self.deadline[node]].add(node)
            self.release[node] = rank or max(map(self.release.__getitem__, inputs), default=(0, 0, 0))

    def _in_order(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=self.flow.position.__getitem__)

    def _can_move(self, node: fx.Node, group: Group) -> bool:
        free = node not in self.owner and not self.flow.is_barrier(node)
        in_time = free and self.release[node] <= self.groups.rank(group) <= self.deadline[node]
        return in_time and self.flow.epoch[node] == self.flow.epoch[group.products[0]]

    def _own(self, group: Group, nodes: Collection[fx.Node]) -> None:
        group.nodes.update(nodes)
        group.copies.difference_update(nodes)
        self.owner |= dict.fromkeys(nodes, group)

    def _least_tile(self, group: Group) -> int:
        """Anything smaller than this is a vector or a table to the group."""
        return min(self.flow.size[node] for each in self.groups.wide(group) for node in (each, self.flow.left(each)))

    def take_prologue(self, group: Group) -> None:
        """What makes a left operand, if some of that is reduced: a block takes rows' and columns' sums in one pass."""
        flow, least = self.flow, self._least_tile(group)
        weights = {flow.source[operands(product)[1]] for product in group.products}
        found: set[fx.Node] = set()
        pending = [each for node in self._in_order(group.nodes) for each in flow.inputs[node] if each not in weights]
        for node in pending:
            if node not in found and self._can_move(node, group) and len(found) + len(group.nodes) < MAX_NODES:
                found.add(node)
                pending += flow.inputs[node]
        tiles = [node for node in found if flow.size[node] >= least]
        lefts = [flow.left(product) for product in group.products if not sums_over_tokens(product)]
        whole = (node for node in (*tiles, *lefts) if name_of(node) != "cat")  # it is stored in parts, and summed later
        sums = (user for node in whole for user in flow.users[node] if flow.kinds[user] is Kind.REDUCTION)
        found.update(user for user in sums if self._can_move(user, group) and len(flow.inputs[user]) == 1)
        taken: set[fx.Node] = set()
        for node in self._in_order(found):
            reduces = flow.kinds[node] is Kind.REDUCTION and max(map(flow.size.__getitem__, flow.inputs[node])) >= least
            if reduces or taken.intersection(flow.inputs[node]):
                taken.add(node)
        if taken:
            self._own(group, taken | set(filter(flow.is_stored, tiles)))

    def copy_inputs(self, group: Group) -> None:
        """Computes again the maps before the group, back to the values that are cheapest to read: a minimum cut."""
        flow, least, members = self.flow, self._least_tile(group), group.nodes | group.copies
        epoch, network = flow.epoch[group.products[0]], networkx.DiGraph()
        pending: list[tuple[fx.Node, Any]] = [
            (each, "group") for node in self._in_order(members) for each in flow.inputs[node] if each not in members
        ]
        copyable: list[fx.Node] = []
        for node, user in pending:
            is_new = (node, "out") not in network
            network.add_edge((node, "out"), user)
            if not is_new:
                continue
            stored, large, owned = flow.is_stored(node), flow.size[node] >= least, node in self.owner
            # What is not stored anyway is written too, and unless an epilogue has it at hand, its inputs are read.
            moved = [node] if stored else [node, node, *(() if owned else flow.inputs[node])]
            traffic = sum(flow.size[x] * tensors_of(x)[0].dtype.itemsize for x in moved if flow.size[x] >= least)
            tie = 0 if stored else -1 if large and owned else 1  # a group that has the value spares us the arithmetic
            network.add_edge((node, "in"), (node, "out"), capacity=MAX_NODES * traffic + tie)
            is_map = flow.kinds[node] is Kind.MAP and flow.epoch[node] == epoch and (large or name_of(node) in _CHEAP)
            if is_map and not stored and len(copyable) + len(members) < MAX_NODES:
                copyable.append(node)
                pending += [(each, (node, "in")) for each in flow.inputs[node] if each not in members]
            else:
                network.add_edge("memory", (node, "in"))
        if copyable:
            network.add_node("memory")
            _, (_, inside) = networkx.minimum_cut(network, "memory", "group")
            group.copies.update(node for node in copyable if (node, "in") in inside)

    def take_neighbours(self, group: Group) -> bool:
        """What needs no tile but those that the group reads anyway, as an activation that a weight's gradient reads."""
        flow, least, members = self.flow, self._least_tile(group), group.nodes | group.copies
        maps = [node for node in members if flow.kinds[node] is not Kind.PRODUCT]
        at_hand = {each for node in maps for each in (node, *flow.inputs[node]) if flow.size[each] >= least}
        found: set[fx.Node] = set()
        pending = self._in_order(at_hand)
        for node in (user for each in pending for user in flow.users[each][:MAX_NODES]):
            tiles = [each for each in flow.inputs[node] if flow.size[each] >= least or each in found]
            fits = at_hand.issuperset(tiles) and flow.size[node] <= sum(map(flow.size.__getitem__, tiles))
            if fits and node not in found and self._can_move(node, group) and len(found) + len(members) < MAX_NODES:
                found.add(node)
                at_hand.add(node)
                pending.append(node)
        kept: set[fx.Node] = set()
        for node in reversed(self._in_order(found)):
            if flow.is_stored(node) or kept.intersection(flow.users[node]):
                kept.add(node)
        group.copies |= kept
        self._own(group, set(filter(flow.is_stored, kept)))
        pending, rank = list(kept), self.groups.rank(group)
        for node in pending:
            if self.deadline[node] > rank and (node in kept or not self.groups.fixed_rank(node)):
                self.deadline[node] = rank
                self.due[rank].add(node)
                pending += flow.inputs[node]
        return bool(kept)

    def close(self, group: Group) -> None:
        """Takes each node that lies on a path from the group back to it."""
        after = set(group.nodes)
        for node in self._in_order(self.due[self.groups.rank(group)]):
            if node not in self.owner and after.intersection(self.flow.inputs[node]):
                after.add(node)
                self._own(group, [node])
