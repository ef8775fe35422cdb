"""Adds nodes to a traced graph."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode

# Where a node came from, which pass it is in, and whether a checkpoint recomputes it.
_INHERITED = ("nn_module_stack", "fwd_nn_module_stack", "stack_trace", "partitioner_tag", "recompute", "ac_graph_id")


def add_before(place: fx.Node, target: Callable[..., Any], *arguments: Any, **keywords: Any) -> fx.Node:
    """A call, with its fake value, that counts as a part of `place`."""
    values = fx.map_arg(arguments, lambda node: node.meta["val"])
    with detect_fake_mode([place.meta["val"], values]), enable_python_dispatcher():  # type: ignore[union-attr]
        value = target(*values, **keywords)
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments, keywords)
    node.meta.update({name: place.meta[name] for name in _INHERITED if name in place.meta}, val=value)
    return node
