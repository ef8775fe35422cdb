"""A graph as the cutting sees it: its nodes without their views, each with the nodes that it reads and that read it."""

from collections.abc import Mapping

from torch import fx

from coda_agent.graph.regions.kinds import (
    Kind,
    dequantized_by,
    elements,
    hint,
    is_size,
    keeps_its_turn,
    kind_of,
    mutates,
    operands,
    symbols_given,
    tensors_of,
)


class Flow:
    """The nodes in `refused` count as foreign, each for its reason.

    A node that keeps its turn counts as reading the last such node, so no region can come between them out of order.
    A write in place begins a new *epoch*. No node may move from one epoch to another.
    """

    def __init__(self, graph: fx.Graph, refused: Mapping[fx.Node, str] = {}) -> None:
        symbols, epoch = symbols_given(graph), 0
        given_sizes = (x.meta["val"] if at is None else x.meta["val"].shape[at] for x, at in symbols.values())
        self.hints = dict(zip(symbols, map(hint, given_sizes), strict=True))
        self.kinds: dict[fx.Node, Kind] = {}
        self.reasons: dict[fx.Node, str] = {}
        self.source: dict[fx.Node, fx.Node] = {}  # what each node is a view of, or else itself
        self.inputs: dict[fx.Node, list[fx.Node]] = {}
        self.users: dict[fx.Node, list[fx.Node]] = {}
        self.epoch: dict[fx.Node, int] = {}
        self.size: dict[fx.Node, int] = {}
        last_turn: list[fx.Node] = []
        for node in graph.nodes:
            if is_size(node, symbols):  # which depends on no tensor's values
                continue
            given = [each for each in node.all_input_nodes if each in self.source]
            kind, reason = (Kind.FOREIGN, refused[node]) if node in refused else kind_of(node, symbols)
            if given and len(tensors_of(given[0])) > 1 and self.kinds[given[0]] is Kind.FOREIGN:
                kind = Kind.FOREIGN  # one of its results
            if dequantized_by(node) is node and not any(self.inputs[self.source[each]] for each in given):
                given, reason = [], ""  # so a quantized weight is cut around as a plain one is
            if keeps_its_turn(node):
                given, last_turn = given + last_turn, [node]
            self.kinds[node], self.source[node] = kind, self.source[given[0]] if kind is Kind.VIEW else node
            if reason:
                self.reasons[node] = reason
            if kind is not Kind.VIEW:
                self.inputs[node], self.users[node] = list(dict.fromkeys(map(self.source.__getitem__, given))), []
                self.epoch[node], self.size[node] = epoch, elements(node)
                epoch += mutates(node)
                for each in self.inputs[node]:
                    self.users[each].append(node)
        self.position = {node: at for at, node in enumerate(self.inputs)}

    def left(self, product: fx.Node) -> fx.Node:
        return self.source[operands(product)[0]]

    def is_barrier(self, node: fx.Node) -> bool:
        """Whether it needs its inputs in memory."""
        return self.kinds[node] in (Kind.FOREIGN, Kind.PRODUCT)

    def is_stored(self, node: fx.Node) -> bool:
        """Whether it reaches memory however the graph is cut."""
        return self.kinds[node] in (Kind.FOREIGN, Kind.REDUCTION) or any(map(self.is_barrier, self.users[node]))
