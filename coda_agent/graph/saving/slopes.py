"""Moves the derivative of a costly activation into the forward pass.

The gradient before an activation `f` is `d * f'(x)`. The forward epilogue has most of the slope `f'(x)` once it has
`f(x)`, so it stores that in place of `x`, and the backward epilogue is left with one multiplication.
"""

import functools
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from coda_agent.graph.regions.editing import add_before
from coda_agent.graph.regions.kinds import CASTS, name_of
from coda_agent.graph.saving.joint import ancestors, aten, full_arguments, gradients, is_product, reached

DEEPEST = 2048  # of a product. A deeper one hides a derivative's instructions, and then `f(x)` need not be saved too
_CURVES = {"tanh", "erf", "exp", "sigmoid", "gelu", "silu"}
_LINEAR = {"add", "sub", "mul", "neg", *CASTS}


def hoist_slopes(graph: fx.Graph, results: list[fx.Node]) -> list[fx.Node]:
    """Changes the graph, and gives the slopes, which the forward pass is to compute though it has no use for them."""
    forward, backward = ancestors(results), gradients(graph)
    position = {node: at for at, node in enumerate(graph.nodes)}
    slopes = []
    for x in [node for node in position if node in forward and _is_shallow(node)]:
        own = _functions_of(x, forward, backward)
        if any(node.meta.get("recompute") is not None for node in own) or not _is_costly(own, forward, backward):
            continue
        if found := _linear_steps(own, backward):
            upstream, steps = found
            gradient = max(steps, key=position.__getitem__)
            if upstream.meta["val"].dtype == gradient.meta["val"].dtype == x.meta["val"].dtype:
                last = max(own & forward, key=position.__getitem__)
                slopes.append(_hoisted(gradient, upstream, steps | (own - forward), last))
    return slopes


def _is_shallow(node: fx.Node) -> bool:
    """In fp16 a slope may overflow or vanish where its product with the gradient would not."""
    if not is_product(node) or node.meta["val"].dtype == torch.float16:
        return False
    depth = node.all_input_nodes[-1].meta["val"].shape[-2]
    return isinstance(depth, int) and depth <= DEEPEST


def _functions_of(x: fx.Node, forward: set[fx.Node], backward: set[fx.Node]) -> set[fx.Node]:
    """The views and maps of `x` alone. The forward pass's may also read a vector, such as a bias."""
    own, pending = {x}, list(x.users)
    for node in pending:
        arguments = full_arguments(node) if node in forward else node.all_input_nodes
        if node not in own and node not in backward and full_arguments(node) and own.issuperset(arguments):
            own.add(node)
            pending += node.users
    return own


def _is_costly(own: set[fx.Node], forward: set[fx.Node], backward: set[fx.Node]) -> bool:
    """Whether there is a curve, and its value is not all that the derivative needs, as it is for a plain `tanh`."""
    curves = {node for node in own if name_of(node) in _CURVES}
    read = [node for node in own if any(user in backward and not is_product(user) for user in node.users)]
    needed = reached(
        read, lambda node: () if node in curves and node in forward else own.intersection(node.all_input_nodes)
    )
    return bool(curves) and any(is_product(node) for node in needed)


def _linear_steps(own: set[fx.Node], backward: set[fx.Node]) -> tuple[fx.Node, set[fx.Node]] | None:
    """The one gradient that these values multiply, and the steps that make of it a single multiple of itself."""
    readers = {user for node in own for user in node.users if user in backward and not is_product(user)}
    steps: set[fx.Node] = set()
    upstreams: set[fx.Node] = set()

    def is_linear(node: fx.Node) -> bool:
        terms = [argument for argument in node.args if argument in steps]
        if name_of(node) in ("add", "sub"):
            return len(terms) == 2
        return name_of(node) in _LINEAR and len(terms) == 1 and own.issuperset(set(node.all_input_nodes) - steps)

    later = reached(readers, lambda node: [user for user in node.users if name_of(user) in _LINEAR])
    for node in sorted(later):
        others = [argument for argument in node.all_input_nodes if argument not in own]
        if is_linear(node):
            steps.add(node)
        elif node in readers and name_of(node) == "mul" and others[0] not in later:
            steps.add(node)
            upstreams.add(_uncast(others[0]))
    exits = [node for node in steps if not steps.issuperset(node.users)]
    return (upstreams.pop(), steps) if steps >= readers and len(upstreams) == len(exits) == 1 else None


def _uncast(node: fx.Node) -> fx.Node:
    return _uncast(node.all_input_nodes[0]) if name_of(node) in CASTS else node


def _hoisted(gradient: fx.Node, upstream: fx.Node, movable: set[fx.Node], last: fx.Node) -> fx.Node:
    """Takes the steps to `gradient` from an `upstream` of 1, just after `last`, and gives their result."""
    made = functools.partial(add_before, last.next, part_of=last)

    @functools.cache
    def copied(node: Any) -> fx.Node:
        if node not in movable:
            return node
        factors = [argument for argument in node.all_input_nodes if _uncast(argument) is not upstream]
        if len(factors) < len(node.all_input_nodes):
            return made(torch.ops.prims.convert_element_type.default, copied(factors[0]), node.meta["val"].dtype)
        arguments, keywords = fx.map_arg((node.args, node.kwargs), copied)
        return made(node.target, *arguments, **keywords)

    slope = copied(gradient)
    slope.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    gradient.replace_all_uses_with(add_before(gradient, aten.mul.Tensor, upstream, slope))
    return slope
