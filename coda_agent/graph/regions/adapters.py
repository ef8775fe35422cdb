"""Finds a graph's adapters: products with only a narrow tensor, and only linear maps of it, between them.

The forward pass has `(x @ a) @ b`. The backward pass has `(dy @ b.T) @ a.T`, which is of the same form, and a gradient
for each of the two weights. All of these move many bytes for few operations, so they ride in another product's group.
"""

from collections.abc import Iterator, Set

from torch import fx

from coda_agent.graph.regions.flow import Flow
from coda_agent.graph.regions.kinds import CASTS, Kind, hint, name_of, operands, sums_over_tokens


class Adapters:
    """No product in `apart` counts as an adapter's."""

    def __init__(self, flow: Flow, apart: Set[fx.Node]) -> None:
        self.flow, self.apart = flow, apart
        self.products: set[fx.Node] = set()
        self.after: set[fx.Node] = set()  # those whose left operand is the narrow tensor
        self.beside: dict[fx.Node, fx.Node] = {}  # each gradient that reads what a first product reads, and that one
        self.waiting: set[fx.Node] = set()  # the layers whose adapters' results are masked, and so come as a tile
        for low in dict.fromkeys(flow.left(node) for node in flow.inputs if flow.kinds[node] is Kind.PRODUCT):
            firsts, seconds = self._makers(low), list(self._readers(low, over_tokens=False))
            outer = [max(map(_depth, firsts), default=0), max(map(_width, seconds), default=0)]
            if firsts and _width(firsts[0]) < min(outer) and all(_depth(x) == _width(firsts[0]) for x in seconds):
                self._add(firsts, low, seconds)

    def _add(self, firsts: list[fx.Node], low: fx.Node, seconds: list[fx.Node]) -> None:
        is_masked = any(name_of(user) == "dropout" for second in seconds for user in self._users(second))
        # Behind a dropout, a gradient's other operand is masked too, and the layer's own epilogue makes that.
        self.after.update(seconds, () if is_masked else self._readers(low, over_tokens=True))
        self.products.update(firsts, self.after)
        for first in firsts:
            x = self.flow.left(first)
            narrow = [each for each in self._readers(x, over_tokens=True) if _width(each) == _width(first)]
            self.beside |= dict.fromkeys(narrow, first)
            self.products.update(narrow)
            if is_masked:
                self.waiting.update(each for each in self._readers(x, False) if _width(each) > _width(first))

    def _makers(self, low: fx.Node) -> list[fx.Node]:
        """The products of which it is a weighted sum. There are none if it is anything else."""
        flow, found, pending = self.flow, [], [low]
        for node in pending:
            inputs = [each for each in flow.inputs[node] if name_of(node) != "mul" or flow.size[each] > 1]
            scales = name_of(node) == "mul" and len(inputs) == 1 and node.args[0] is not node.args[1]
            if flow.size[node] != flow.size[low] or node in self.apart:
                return []
            if flow.kinds[node] is Kind.PRODUCT and not sums_over_tokens(node):
                found.append(node)
            elif flow.kinds[node] is Kind.MAP and (scales or name_of(node) in (*CASTS, "add")):
                pending += [each for each in inputs if each not in pending]
            else:
                return []
        return found

    def _readers(self, left: fx.Node, over_tokens: bool) -> Iterator[fx.Node]:
        products = (x for x in self.flow.users[left] if self.flow.kinds[x] is Kind.PRODUCT and x not in self.apart)
        return (x for x in products if self.flow.left(x) is left and sums_over_tokens(x) == over_tokens)

    def _users(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in self.flow.users[node]:
            yield from self._users(user) if name_of(user) in CASTS else [user]


def _width(product: fx.Node) -> int:
    return hint(product.meta["val"].shape[-1])


def _depth(product: fx.Node) -> int:
    return hint(operands(product)[0].meta["val"].shape[-1])
