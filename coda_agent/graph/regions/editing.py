"""Adds nodes to a traced graph, each with its fake value."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

# Where a node came from, which pass it is in, and whether a checkpoint recomputes it.
_INHERITED = (
    *("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "custom"),
    *("partitioner_tag", "recompute", "ac_graph_id"),
)


def add_before(
    place: fx.Node, target: Callable[..., Any], *arguments: Any, part_of: fx.Node | None = None, **keywords: Any
) -> fx.Node:
    """A call that counts as a part of `place`, or of the node that is named."""
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments, keywords)
    meta = (part_of or place).meta
    node.meta.update({name: meta[name] for name in _INHERITED if name in meta}, val=fake_value(node, meta["val"]))
    return node


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    """Those of these calls that nothing reads. Each comes after its readers."""
    for node in dict.fromkeys(nodes):
        if node.op == "call_function" and not node.users:
            node.graph.erase_node(node)


def fake_value(node: Any, beside: Any = None) -> Any:
    """A call that takes no tensor gets the fake mode of the value `beside` it."""
    arguments, keywords = values_given(node)
    with detect_fake_mode([beside, arguments, keywords]) or nullcontext(), enable_python_dispatcher():
        return node.target(*arguments, **keywords)


def values_given(node: fx.Node) -> Any:
    """The fake values of its arguments, and of its keywords."""
    return fx.map_arg((tuple(node.args), dict(node.kwargs)), lambda argument: argument.meta.get("val"))
