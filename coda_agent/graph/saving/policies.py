"""Which of a joint graph's values the backward pass should compute again, and which it should not."""

import math
from dataclasses import dataclass

from torch import fx
from torch._functorch.partitioners import _size_of
from torch.utils.checkpoint import CheckpointPolicy

from coda_agent.graph.saving.joint import (
    ancestors,
    aten,
    full_arguments,
    gradients,
    is_map,
    is_product,
    is_view,
    rank,
    reached,
    views_down_from,
)

MOST_SOURCES = 2  # tensors that one value is computed again from, as a gated activation is


@dataclass
class Uses:
    """What the backward pass does with the values that depend on no gradient."""

    read: set[fx.Node]  # by its maps
    operands: set[fx.Node]  # of its products
    fixed: set[fx.Node]  # another operator needs it, a checkpoint has decided about it, or its input is overwritten

    def parts(self, node: fx.Node) -> list[fx.Node]:
        return [] if node in self.fixed else full_arguments(node)


def policies(graph: fx.Graph, results: list[fx.Node]) -> dict[fx.Node, CheckpointPolicy]:
    """Whatever maps alone make of tensors that the backward pass's maps read anyway is computed again.

    A sum of tensors that those maps read, such as the residual stream, is saved in place of its terms.
    `results` are the forward pass's.
    """
    backward = gradients(graph)
    nodes, uses = [node for node in graph.nodes if node not in backward], _uses(graph, backward)
    held = _held(nodes, uses, ancestors(results), {*uses.operands, *results})
    found: dict[fx.Node, CheckpointPolicy] = {}
    sources: dict[fx.Node, frozenset[fx.Node]] = {}  # for each value, the tensors that maps make it of
    derived: set[fx.Node] = set()
    for node in nodes:
        own = frozenset[fx.Node]().union(*(sources[part] for part in uses.parts(node)))
        if node in held and len(own) > 1:
            found[held[node]], own = CheckpointPolicy.MUST_SAVE, frozenset([node])
        elif 0 < len(own) <= MOST_SOURCES and all(source in held for source in own):
            derived.add(node)
        elif node in held or not 0 < len(own) <= MOST_SOURCES:
            own = frozenset([node])
        sources[node] = own
    again = reached(derived & (uses.read | uses.operands), lambda node: derived.intersection(uses.parts(node)))
    return dict.fromkeys(again, CheckpointPolicy.PREFER_RECOMPUTE) | found


def _uses(graph: fx.Graph, backward: set[fx.Node]) -> Uses:
    uses = Uses(set(), set(), {node for node in graph.nodes if node.meta.get("recompute") is not None})
    tagged = set(uses.fixed)
    for node in graph.nodes:
        arguments = [argument for argument in node.all_input_nodes if argument not in backward and rank(argument)]
        views = [view for argument in arguments for view in views_down_from(argument)]
        if node in backward and is_map(node):
            uses.read.update(set(arguments).intersection(full_arguments(node)))
        elif node in backward and is_product(node):
            uses.operands.update(views)
        elif node.op != "output" and (node in backward or node in tagged):
            uses.fixed.update(views)
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    stale = {views_down_from(write.all_input_nodes[0])[-1] for write in writes}
    uses.fixed |= reached(stale, lambda node: [user for user in node.users if is_map(user) or is_view(user)])
    return uses


def _held(nodes: list[fx.Node], uses: Uses, forward: set[fx.Node], stored: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """The tensors that the backward pass's maps cannot do without, each with the start of its line.

    A value's *line* is every tensor of which it is a function, with no other tensor of that size. Where the maps read
    several values whose lines begin alike, one from the common part serves for all: the smallest, or else one that is
    `stored` anyway.
    """
    read = set(uses.read)
    for node in reversed(nodes):
        if node in read and node not in forward:  # a factor of a derivative, which reads the forward pass's values
            read.update(uses.parts(node))
    lines: dict[fx.Node, list[fx.Node]] = {}
    common: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        line = lines[node] = [*_shared([lines[part] for part in uses.parts(node)]), node]
        if node in read and node in forward:
            common[line[0]] = _shared([line, common.get(line[0], line)])

    def cost(node: fx.Node) -> tuple[float, bool]:
        return _size_of(node) if rank(node) else math.inf, node not in stored

    return {best: start for start, line in common.items() if (best := min(line, key=cost)) not in uses.fixed}


def _shared(lines: list[list[fx.Node]]) -> list[fx.Node]:
    return [first for first, *others in zip(*lines, strict=False) if all(other is first for other in others)]
