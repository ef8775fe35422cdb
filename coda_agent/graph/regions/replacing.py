"""Puts a call in the place of each region."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from coda_agent.graph.regions.editing import fake_value
from coda_agent.graph.regions.extraction import Place, Port
from coda_agent.graph.regions.kinds import (
    PRODUCTS,
    formula,
    is_size,
    is_view,
    keeps_its_turn,
    memory_order,
    name_of,
    symbols_given,
    tensors_of,
)

aten = torch.ops.aten

Emit = Callable[[fx.Graph, list[fx.Node]], Sequence[fx.Node]]
"""Adds a call to the graph, on a node for each of a region's arguments, and gives a node for each of its outputs."""


def replace(module: fx.GraphModule, calls: Mapping[Place, Emit]) -> None:
    """A call stands where its last product stood, or earlier if a result is needed earlier. So nothing is put off."""
    if not calls:
        return
    graph, symbols = module.graph, symbols_given(module.graph)
    covered, old = {node for place in calls for node in place.nodes}, set(graph.nodes)
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def size(value: Any) -> Any:
        """Worked out from the graph's inputs, so that it keeps no other tensor alive."""
        if isinstance(value, int):
            return value
        given = {symbol: symbols[symbol] for symbol in sorted(value.free_symbols, key=str)}
        nodes = {
            s: x if at is None else graph.call_function(aten.sym_size.int, (x, at)) for s, (x, at) in given.items()
        }
        return sympy_interp(PythonReferenceAnalysis, {s: fx.Proxy(x, tracer) for s, x in nodes.items()}, value).node

    def viewed(node: fx.Node, op: Any, have: Sequence[Any], wanted: Sequence[Any]) -> fx.Node:
        return node if list(have) == list(wanted) else graph.call_function(op, (node, list(map(size, wanted))))

    def taken(port: Port) -> fx.Node:
        if not isinstance(value := port.node.meta["val"], Tensor):
            return port.node
        order = full_order(value)
        node = viewed(port.node, aten.permute.default, sorted(order), order)
        return viewed(node, aten.reshape.default, [formula(value.shape[at]) for at in order], port.shape)

    def given(port: Port, node: fx.Node) -> fx.Node:
        value = port.node.meta["val"]
        order = full_order(value)
        node = viewed(node, aten.view.default, port.shape, [formula(value.shape[at]) for at in order])
        return viewed(node, aten.permute.default, sorted(order), list(map(order.index, sorted(order))))

    replaced: dict[fx.Node, Any] = {}
    for place, emit in calls.items():
        product = [node for node in place.nodes if name_of(node) in PRODUCTS][-1]
        with graph.inserting_before(product):
            results = emit(graph, list(map(taken, place.arguments)))
            replaced |= {port.node: given(port, node) for port, node in zip(place.outputs, results, strict=True)}
    for node in [node for node in graph.nodes if node in old and is_size(node, symbols)]:
        if any(each.op != "placeholder" and tensors_of(each) for each in node.all_input_nodes):
            with graph.inserting_before(node):
                replaced[node] = size(formula(node.meta["val"]))
    for node in graph.nodes:
        if any(each in replaced for each in node.all_input_nodes):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda each: replaced.get(each, each))
    _sort(graph)
    for node in reversed(graph.nodes):
        if (
            not node.users
            and node.op == "call_function"
            and (node in covered or is_view(node) or is_size(node, symbols))
        ):
            graph.erase_node(node)
    refresh_values(graph, old)
    graph.lint()
    module.recompile()


def refresh_values(graph: fx.Graph, old: Collection[fx.Node]) -> None:
    """Gives a fake value to each new node that lacks one, and another to each view of a new node.

    AOTAutograd tells aliases by those values' storages. If it missed one, a backward pass could overwrite an output.
    """
    beside = next((tensor for node in graph.nodes for tensor in tensors_of(node)), None)
    fresh = {node for node in graph.nodes if node not in old}
    for node in graph.nodes:
        if is_view(node) and node.args[0] in fresh:
            fresh.add(node)
        elif node in old or "val" in node.meta:
            continue
        if node.meta.get("unbacked_bindings"):  # running it again would give its sizes new symbols
            within = functools.partial(_within, node.args[0].meta["val"])
            with enable_python_dispatcher():
                node.meta["val"] = tree_map_only(Tensor, within, node.meta["val"])
        else:
            node.meta["val"] = fake_value(node, beside)


def _within(base: Tensor, view: Tensor) -> Tensor:
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def full_order(tensor: Tensor) -> list[int]:
    """Its order in memory, with each dimension of size 1 where it stands."""
    order = memory_order(tensor)
    others = iter(order)
    return [next(others) if at in order else at for at in range(tensor.ndim)]


def _sort(graph: fx.Graph) -> None:
    """Each node stays where it is, unless an earlier one needs it. Those that keep their turn never pass each other."""
    turns = list(filter(keeps_its_turn, graph.nodes))
    previous = {node: [before] for before, node in itertools.pairwise(turns)}

    def needs(node: fx.Node) -> Iterator[fx.Node]:
        return iter([*previous.get(node, ()), *node.all_input_nodes])

    placed: set[fx.Node] = set()
    order: list[fx.Node] = []
    for root in graph.nodes:
        path: list[tuple[fx.Node, Iterator[fx.Node]]] = [] if root in placed else [(root, needs(root))]
        placed.add(root)
        while path:
            if needed := next((each for each in path[-1][1] if each not in placed), None):
                placed.add(needed)
                path.append((needed, needs(needed)))
            else:
                order.append(path.pop()[0])
    for before, node in itertools.pairwise(order):
        if before.next is not node:
            before.append(node)
