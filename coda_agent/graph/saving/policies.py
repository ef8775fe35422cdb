"""Which of a joint graph's values the backward pass should compute again, and which it should not."""

import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

import coda_agent.primitives.dropout  # noqa: F401 (it registers the op)

aten = torch.ops.aten

MOST_SOURCES = 2  # tensors that one value is computed again from, or a residual stream would be added up from its start
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_MAPS = {aten._to_copy, aten.clone, torch.ops.prims.convert_element_type, torch.ops.coda_agent.dropout}


def policies(graph: fx.Graph, results: int) -> dict[fx.Node, CheckpointPolicy]:
    """Whatever maps alone make of tensors that the backward pass's maps read anyway is computed again.

    A sum of tensors that those maps read, such as the residual stream, is saved in place of its terms.
    The graph's first outputs are the forward pass's `results`.
    """
    backward: set[fx.Node] = set()
    for node in graph.nodes:
        if (node.op == "placeholder" and "tangents" in node.name) or not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    read, operands, fixed = _uses(graph, backward)
    forward = {node for node in graph.output_node().args[0][:results] if isinstance(node, fx.Node)}  # type: ignore[index, union-attr]
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
        elif node in read:  # a factor of a derivative, which reads the forward pass's values in its turn
            read.update(_full_arguments(node))
    held = {_origin(node) for node in read & forward} - fixed
    found: dict[fx.Node, CheckpointPolicy] = {}
    sources: dict[fx.Node, frozenset[fx.Node]] = {}  # for each value, the tensors that maps make it of
    derived: set[fx.Node] = set()
    for node in graph.nodes:
        if node in backward:
            continue
        parts = _full_arguments(node) if node not in fixed else []
        own = sources[node] = frozenset().union(*(sources[part] for part in parts)) if parts else frozenset([node])
        if parts and own <= held and len(own) <= MOST_SOURCES:
            derived.add(node)
        elif node in held or len(own) > MOST_SOURCES:
            sources[node] = frozenset([node])
            if node in held and len(own) > 1:
                found[_last_join(node)] = CheckpointPolicy.MUST_SAVE
    pending = [node for node in (*read, *operands) if node in derived]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = CheckpointPolicy.PREFER_RECOMPUTE
            pending += [part for part in _full_arguments(node) if part in derived]
    return found


def _uses(graph: fx.Graph, backward: set[fx.Node]) -> tuple[set[fx.Node], set[fx.Node], set[fx.Node]]:
    """The values that the backward pass's maps read, those that its products do, and those that are not ours to tag.

    The last are what another operator needs in memory, what a checkpoint has decided about, and inputs that change.
    """
    read: set[fx.Node] = set()
    operands: set[fx.Node] = set()
    fixed = {node for node in graph.nodes if node.meta.get("recompute") is not None}
    for node in graph.nodes:
        if node.op == "output" or not (node in backward or node.target is aten.copy_.default or node in fixed):
            continue
        arguments = [argument for argument in node.all_input_nodes if argument not in backward and _rank(argument)]
        if node in backward and _is_map(node):
            read.update(set(arguments).intersection(_full_arguments(node)))
        elif node in backward and _packet(node) in _PRODUCTS:
            operands.update(arguments)
        else:
            fixed.update(view for argument in arguments for view in _views_down_from(argument))
    return read, operands, fixed


def _origin(node: fx.Node) -> fx.Node:
    """What is as good to save: the value beneath any views, widening casts and arithmetic with one number a row."""
    while len(parts := _full_arguments(node)) == 1:
        value, part = node.meta["val"], parts[0].meta["val"]
        others = [other.meta["val"] for other in node.all_input_nodes if other is not parts[0] and _rank(other)]
        by_row = any(isinstance(other.shape[-1], int) and other.shape[-1] == 1 for other in others)
        widened = _packet(node) in _MAPS and not others and part.dtype.itemsize <= value.dtype.itemsize
        if not (_is_view(node) or widened or (by_row and part.dtype == value.dtype)):
            break
        node = parts[0]
    return node


def _last_join(node: fx.Node) -> fx.Node:
    while len(parts := _full_arguments(node)) == 1:
        node = parts[0]
    return node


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
