"""Gives each product the nodes that follow it, up to the next product or foreign node: its epilogue.

A node's *stage* counts the products and foreign nodes on the longest path to it. A path that leaves a stage never
returns, so the nodes that a product reaches within its stage can become one operator. Each rule looks only at a node's
neighbours, so repeated layers are cut alike, and in a time that is linear in their number.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from torch import fx

from coda_agent.graph.regions.adapters import Adapters
from coda_agent.graph.regions.flow import Flow
from coda_agent.graph.regions.kinds import Kind, sums_over_tokens

MAX_PRODUCTS, MAX_NODES = 6, 160  # in a group, without adapters' products; the search takes too long on more
_NEAR = 2  # the most stages by which a product is put off, and the most other products between two siblings

Rank = tuple[int, int, int]
"""An order in which groups and foreign nodes could run."""


@dataclass(eq=False)
class Group:
    """It computes its `nodes` for the whole graph, and its `copies` for itself alone."""

    products: list[fx.Node]
    nodes: set[fx.Node]
    copies: set[fx.Node] = field(default_factory=set)
    is_chain: bool = False


class Groups:
    """`owner` has each node's group. A product in `apart` takes nothing into its group that comes before it."""

    def __init__(self, flow: Flow, apart: Set[fx.Node]) -> None:
        self.flow, self.stage, self.owner = flow, dict[fx.Node, int](), dict[fx.Node, Group]()
        self.adapters = Adapters(flow, apart)
        floor = highest = epoch = 0
        for node in flow.inputs:
            if flow.epoch[node] > epoch:
                floor, epoch = highest + _NEAR + 1, flow.epoch[node]
            self._add(node, floor)
            highest = max(highest, self.stage[node])
        for gradient, first in self.adapters.beside.items():
            if self.stage[gradient] == self.stage[first]:
                self._merge([self.owner[first], self.owner[gradient]])
        products = self._without_adapters(node for node in flow.inputs if flow.kinds[node] is Kind.PRODUCT)
        for at, product in enumerate(products):
            for earlier in products[max(at - _NEAR - 1, 0) : at]:
                if product not in apart and self._are_siblings(earlier, product):
                    self._merge([self.owner[earlier], self.owner[product]])
        deadlines = self.deadlines()
        for group in self.in_order():
            if apart.isdisjoint(group.products) and (before := self._norm_before(group, deadlines)):
                for node in before.nodes if self._merge([group, before]) else ():
                    self.owner[node].is_chain = True

    def _add(self, node: fx.Node, floor: int) -> None:
        flow, stage, inputs = self.flow, self.stage, self.flow.inputs[node]
        stage[node] = max([floor, *(stage[each] for each in inputs)]) + (flow.is_barrier(node) and bool(inputs))
        if flow.kinds[node] is Kind.PRODUCT:
            self.owner[node] = Group([node], {node})
            stage[node] += node in self.adapters.waiting
        if node in self.adapters.after:
            self._join_adapter(node, floor)
        if flow.is_barrier(node):
            return
        for each in inputs:
            self._put_off(each, node)
        groups = list(dict.fromkeys(self.owner[x] for x in inputs if x in self.owner and stage[x] == stage[node]))
        if not groups:
            return
        # What is larger than the products, as a broadcast of their results is, belongs to no tile of theirs.
        fits = flow.size[node] <= sum(flow.size[product] for group in groups for product in group.products)
        if group := fits and self._merge(groups):
            group.nodes.add(node)
            self.owner[node] = group
        else:
            stage[node] += 1

    def _join_adapter(self, product: fx.Node, floor: int) -> None:
        """A narrow operand costs it no stage, so an adapter is in the stage of the product that it adds to."""
        low, stage = self.flow.left(product), self.stage
        others = [stage[each] + 1 for each in self.flow.inputs[product] if each is not low]
        in_time = low in self.owner and stage[low] >= max([floor, *others])
        if in_time and self._merge([self.owner[low], self.owner[product]]):
            stage[product] = stage[low]

    def _without_adapters(self, products: Iterable[fx.Node]) -> list[fx.Node]:
        return [product for product in products if product not in self.adapters.products]

    def wide(self, group: Group) -> list[fx.Node]:
        """The products whose tiles its epilogues work on."""
        return self._without_adapters(group.products) or [max(group.products, key=self.flow.size.__getitem__)]

    def _put_off(self, node: fx.Node, user: fx.Node) -> None:
        """A product that serves a slightly later node alone waits for that, as a layer's does for its adapter's."""
        flow, group = self.flow, self.owner.get(node)
        if group and 0 < self.stage[user] - self.stage[node] <= _NEAR and flow.size[node] >= flow.size[user]:
            alone = all(each in group.nodes or each is user for member in group.nodes for each in flow.users[member])
            if alone and len(group.products) == 1:
                self.stage |= dict.fromkeys(group.nodes, self.stage[user])

    def _merge(self, groups: Iterable[Group]) -> Group | None:
        first, *others = groups = list(dict.fromkeys(groups))
        if (
            sum(len(self._without_adapters(each.products)) for each in groups) > MAX_PRODUCTS
            or sum(len(each.nodes) for each in groups) >= MAX_NODES
        ):
            return None
        for other in others:
            first.products = sorted(first.products + other.products, key=self.flow.position.__getitem__)
            first.nodes |= other.nodes
            self.owner |= dict.fromkeys(other.nodes, first)
        return first

    def _are_siblings(self, a: fx.Node, b: fx.Node) -> bool:
        alike = self.flow.left(a) is self.flow.left(b) and self.stage[a] == self.stage[b]
        return alike and not (sums_over_tokens(a) or sums_over_tokens(b))

    def _norm_before(self, group: Group, deadlines: dict[fx.Node, Rank]) -> Group | None:
        """The group whose norm only these products read. In one region, the norm's scale can move past them."""
        flow, operand = self.flow, self.flow.left(self.wide(group)[0])
        before = self.owner.get(operand)
        if not before or before.is_chain or not set(flow.users[operand]) <= set(group.products):
            return None
        normed = {node for node in before.nodes if flow.kinds[node] is Kind.REDUCTION}
        for node in sorted(before.nodes, key=flow.position.__getitem__):
            normed |= {node} if normed.intersection(flow.inputs[node]) else set()
        others = {user for node in before.nodes for user in flow.users[node]} - before.nodes
        can_wait = all(deadlines[user] >= self.rank(group) for user in others)
        same_epoch = flow.epoch[operand] == flow.epoch[group.products[0]]
        return before if operand in normed and can_wait and same_epoch else None

    def rank(self, group: Group) -> Rank:
        """A weight's gradient comes last in its stage, so that another group may compute its operands."""
        last = max(group.products, key=self.stage.__getitem__)
        return self.stage[last], 1 + all(map(sums_over_tokens, group.products)), self.flow.position[last]

    def fixed_rank(self, node: fx.Node) -> Rank | None:
        """None for a *free* node: a map or a reduction that is in no group."""
        if node in self.owner:
            return self.rank(self.owner[node])
        return (self.stage[node], 0, self.flow.position[node]) if self.flow.is_barrier(node) else None

    def in_order(self) -> list[Group]:
        return sorted(dict.fromkeys(self.owner.values()), key=self.rank)

    def deadlines(self) -> dict[fx.Node, Rank]:
        """For each node, the first rank that needs it."""
        found: dict[fx.Node, Rank] = {}
        never = (max(self.stage.values(), default=0) + 1, 0, 0)
        for node in reversed(self.flow.inputs):
            rank = never if node.op == "output" else self.fixed_rank(node)
            found[node] = rank or min(map(found.__getitem__, self.flow.users[node]), default=never)
        return found
