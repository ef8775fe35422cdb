"""Reads and adds to Dynamo's graph, before autograd has traced it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import fx


def example(node: Any) -> Any:
    """What is no node is its own example."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


@contextmanager
def tracing(place: fx.Node, part_of: fx.Node) -> Iterator[Any]:
    """Gives what makes a proxy of a node. Calls on those go before `place`.

    A method of a node with no example value would keep the graph out of AOTAutograd's cache, so call only functions.
    """
    before, tracer = place.prev, fx.proxy.GraphAppendingTracer(place.graph)
    with place.graph.inserting_before(place):
        yield lambda x: fx.Proxy(x, tracer) if isinstance(x, fx.Node) else x
    while (before := before.next) is not place:
        before.meta = {key: part_of.meta[key] for key in ("nn_module_stack", "stack_trace") if key in part_of.meta}
