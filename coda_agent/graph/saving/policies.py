"""Which of a joint graph's values the backward pass should compute again, and which it should not."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import _size_of
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

import coda_agent.primitives.dropout  # noqa: F401 (it registers the op)

aten = torch.ops.aten

MOST_SOURCES = 2  # tensors that one value is computed again from, or a residual stream would be added up from its start
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_MAPS = {aten._to_copy, aten.clone, torch.ops.prims.convert_element_type, torch.ops.coda_agent.dropout}


@dataclass
class Uses:
    """What the backward pass does with the values that depend on no gradient."""

    read: set[fx.Node]  # by its maps
    operands: set[fx.Node]  # of its products
    fixed: set[fx.Node]  # another operator needs it in memory, a checkpoint has decided about it, or it is overwritten

    def parts(self, node: fx.Node) -> list[fx.Node]:
        return [] if node in self.fixed else _full_arguments(node)


def policies(graph: fx.Graph, results: int) -> dict[fx.Node, CheckpointPolicy]:
    """Whatever maps alone make of tensors that the backward pass's maps read anyway is computed again.

    A sum of tensors that those maps read, such as the residual stream, is saved in place of its terms.
    The graph's first outputs are the forward pass's `results`.
    """
    backward: set[fx.Node] = set()
    for node in graph.nodes:
        if (node.op == "placeholder" and "tangents" in node.name) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    nodes, uses = [node for node in graph.nodes if node not in backward], _uses(graph, backward)
    held = _held(nodes, uses, tree_leaves(graph.output_node().args)[:results])
    found: dict[fx.Node, CheckpointPolicy] = {}
    sources: dict[fx.Node, frozenset[fx.Node]] = {}  # for each value, the tensors that maps make it of
    derived: set[fx.Node] = set()
    for node in nodes:
        own = frozenset[fx.Node]().union(*(sources[part] for part in uses.parts(node)))
        if 0 < len(own) <= MOST_SOURCES and all(source in held for source in own):
            derived.add(node)
        elif node in held or not 0 < len(own) <= MOST_SOURCES:
            found |= {held[node]: CheckpointPolicy.MUST_SAVE} if node in held and len(own) > 1 else {}
            own = frozenset([node])
        sources[node] = own
    pending = [node for node in (*uses.read, *uses.operands) if node in derived]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = CheckpointPolicy.PREFER_RECOMPUTE
            pending += [part for part in uses.parts(node) if part in derived]
    return found


def _uses(graph: fx.Graph, backward: set[fx.Node]) -> Uses:
    uses = Uses(set(), set(), {node for node in graph.nodes if node.meta.get("recompute") is not None})
    tagged = set(uses.fixed)
    for node in graph.nodes:
        arguments = [argument for argument in node.all_input_nodes if argument not in backward and _rank(argument)]
        views = [view for argument in arguments for view in _views_down_from(argument)]
        if node in backward and _is_map(node):
            uses.read.update(set(arguments).intersection(_full_arguments(node)))
        elif node in backward and _packet(node) in _PRODUCTS:
            uses.operands.update(views)
        elif node.op != "output" and (node in backward or node in tagged or node.target is aten.copy_.default):
            uses.fixed.update(views)
    return uses


def _held(nodes: list[fx.Node], uses: Uses, results: list[Any]) -> dict[fx.Node, fx.Node]:
    """The tensors that the backward pass's maps cannot do without, each with the start of its line.

    A value's *line* is every tensor of which it is a function, with no other tensor of that size. Where the maps read
    several values whose lines begin alike, one from the common part serves for all.
    """
    forward, read = set(results), set(uses.read)
    for node in reversed(nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
        elif node in read:  # a factor of a derivative, which in its turn reads the forward pass's values
            read.update(uses.parts(node))
    lines: dict[fx.Node, list[fx.Node]] = {}
    common: dict[fx.Node, list[fx.Node]] = {}
    for node in nodes:
        line = lines[node] = [*_shared([lines[part] for part in uses.parts(node)]), node]
        if node in read and node in forward:
            common[line[0]] = _shared([line, common.get(line[0], line)])
    stored = {*uses.operands, *results}

    def cost(node: fx.Node) -> tuple[float, bool]:
        return _size_of(node) if _rank(node) else math.inf, node not in stored

    return {best: start for start, line in common.items() if (best := min(line, key=cost)) not in uses.fixed}


def _shared(lines: list[list[fx.Node]]) -> list[fx.Node]:
    return [first for first, *others in zip(*lines, strict=False) if all(other is first for other in others)]


def _views_down_from(node: fx.Node) -> list[fx.Node]:
    return [node, *_views_down_from(node.all_input_nodes[0])] if _is_view(node) else [node]


def _full_arguments(node: fx.Node) -> list[fx.Node]:
    """Of a view or a map, the tensors that it does not broadcast. Of any other operator, none."""
    if _is_view(node):
        return node.all_input_nodes[:1]
    return [arg for arg in node.all_input_nodes if _rank(arg) == _rank(node) > 0] if _is_map(node) else []


def _rank(node: fx.Node) -> int:
    """How many of a tensor's dimensions are not 1. It asks nothing about a symbolic size, which would add a guard."""
    value = node.meta.get("val")
    return sum(not isinstance(n, int) or n != 1 for n in value.shape) if isinstance(value, torch.Tensor) else 0


def _packet(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return _packet(node) is aten._unsafe_view or getattr(node.target, "is_view", False)


def _is_map(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return _packet(node) in _MAPS or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)
