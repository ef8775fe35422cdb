"""Questions about a joint graph's nodes."""

import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from coda_agent.graph.regions import kinds
from coda_agent.graph.regions.kinds import CASTS, PRODUCTS, name_of

aten = torch.ops.aten


def reached(starts: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, pending = set(), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def ancestors(nodes: list[fx.Node]) -> set[fx.Node]:
    """The nodes, and all that they depend on."""
    return reached(nodes, lambda node: node.all_input_nodes)


def gradients(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that depend on a gradient which the backward pass is given."""
    given = [node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name]
    return reached(given, lambda node: node.users)


def forward_results(graph: fx.Graph, count: int) -> list[fx.Node]:
    return [node for node in tree_leaves(graph.output_node().args)[:count] if isinstance(node, fx.Node)]


def views_down_from(node: fx.Node) -> list[fx.Node]:
    return [node, *views_down_from(node.all_input_nodes[0])] if is_view(node) else [node]


def full_arguments(node: fx.Node) -> list[fx.Node]:
    """Of a view or a map, the tensors that it does not broadcast. Of any other operator, none."""
    if is_view(node):
        return node.all_input_nodes[:1]
    return [arg for arg in node.all_input_nodes if rank(arg) == rank(node) > 0] if is_map(node) else []


def rank(node: fx.Node) -> int:
    """How many of a tensor's dimensions are not 1. It asks nothing about a symbolic size, which would add a guard."""
    value = node.meta.get("val")
    return sum(not isinstance(n, int) or n != 1 for n in value.shape) if isinstance(value, torch.Tensor) else 0


def is_product(node: fx.Node) -> bool:
    return name_of(node) in (*PRODUCTS, "baddbmm")


def is_view(node: fx.Node) -> bool:
    """One of several results counts only if they are views."""
    return is_view(node.all_input_nodes[0]) if node.target is operator.getitem else kinds.is_view(node)


def is_map(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    plain = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return plain or name_of(node) in (*CASTS, "dropout")
