"""Turns PyTorch's dropout into ours, whose mask comes from a seed and so is never stored.

Inductor has by now spelt every kind of dropout as `rand > p` or `rand < 1 - p`, and products with that mask. Each mask
of that form becomes ours whatever uses it, so a graph has the same masks with and without its backward pass. A
checkpoint that runs a layer both ways relies on that.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from coda_agent.graph.backend.op import REGION
from coda_agent.graph.regions.editing import add_before
from coda_agent.graph.regions.replacing import full_order, refresh_values
from coda_agent.primitives.dropout import LEVELS

aten, prims = torch.ops.aten, torch.ops.prims
DROPOUT, CONVERT = torch.ops.coda_agent.dropout.default, prims.convert_element_type.default
LEAST_RATE = 50 / LEVELS  # our rate is a multiple of 1 / LEVELS, which from here on is within 1% of any rate
_KEEPS_ABOVE = {aten.gt.Scalar: True, aten.ge.Scalar: True, aten.lt.Scalar: False, aten.le.Scalar: False}
_POWERS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_SAME_NUMBERS = (CONVERT, aten.permute.default, aten.clone.default)


def bernoulli(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    """What dropout in place comes to. Inductor has this decomposition too, but not for a CPU."""
    return NotImplemented if generator else (torch.rand_like(x, dtype=torch.float32) < p).to(x.dtype)


def seed_dropouts(module: fx.GraphModule) -> None:
    """With `fallback_random`, Inductor makes no `inductor_random`, and so nothing changes."""
    masks = [(node, *found) for node in module.graph.nodes if (found := _rate_and_seed(node))]
    old = set(module.graph.nodes)
    for mask, p, seed in masks:
        for product, x, factor in list(_products(mask, 1 - p)):
            last = next(iter(product.users)) if len(product.users) == 1 else product
            if (scale := _scale(last, product)) is None:
                last, scale = product, 1.0
            result = add_before(last, DROPOUT, x, p, seed)
            if not math.isclose(factor * scale, 1):
                result = add_before(last, aten.mul.Tensor, result, factor * scale)
            last.replace_all_uses_with(_laid_out_as(last, result))
        # For any other use of the mask. If there is none, this is dead code.
        mask.replace_all_uses_with(_plain_mask(mask, p, seed))
    if masks:
        _space_seeds(module.graph, old)
        module.graph.eliminate_dead_code()
        refresh_values(module.graph, old)
        module.recompile()


def _space_seeds(graph: fx.Graph, old: set[fx.Node]) -> None:
    """With every second one unused, each is on a 16-byte boundary, as a region's kernels expect."""
    for node in graph.nodes:
        if node.target in (inductor_prims.seeds, inductor_prims.lookup_seed):
            at = int(node.target is inductor_prims.lookup_seed)
            node.update_arg(at, 2 * node.args[at])
            if not at:
                old.discard(node)
                del node.meta["val"]


def read_seeds_in_place(module: fx.GraphModule) -> None:
    """Inductor would launch a kernel to copy each seed that a region takes."""
    for node in module.graph.find_nodes(op="call_function", target=inductor_prims.lookup_seed):
        if any(user.target is REGION for user in node.users):
            seeds, index = node.args
            node.target, node.args = aten.select.int, (seeds, 0, index)
            node.meta["val"] = seeds.meta["val"][index]
    module.recompile()


def _laid_out_as(place: fx.Node, result: fx.Node) -> fx.Node:
    """Our op's result is contiguous, and whatever reads `place` may rely on its strides."""
    order = full_order(place.meta["val"])
    if order == sorted(order):
        return result
    moved = add_before(place, aten.permute.default, result, order)
    copy = add_before(place, aten.clone.default, moved, memory_format=torch.contiguous_format)
    return add_before(place, aten.permute.default, copy, list(map(order.index, sorted(order))))


def _rate_and_seed(mask: Any) -> tuple[float, fx.Node] | None:
    if mask.target not in _KEEPS_ABOVE or not isinstance(threshold := mask.args[1], float):
        return None
    drawn = mask.args[0]
    while len(drawn.users) == 1 and drawn.target in _SAME_NUMBERS and drawn.meta["val"].is_floating_point():
        drawn = drawn.args[0]
    if len(drawn.users) > 1 or drawn.target != inductor_prims.random or drawn.args[2] != "rand":
        return None
    p = threshold if _KEEPS_ABOVE[mask.target] else round(1 - threshold, 12)
    return (p, drawn.args[1]) if LEAST_RATE <= p <= 1 - LEAST_RATE else None


def _products(mask: fx.Node, factor: float) -> Iterator[tuple[fx.Node, fx.Node, float]]:
    """Each node that multiplies an `x` by a multiple of the mask, with that `x`. It equals `factor * dropout(x)`."""
    for user in mask.users:
        if not _is_float_like(user, mask):
            continue
        x = next((node for node in user.all_input_nodes if node is not mask), None)
        if user.target in (CONVERT, aten.copy.default) and user.args[user.target != CONVERT] is mask:
            yield from _products(user, factor)
        elif (scale := _scale(user, mask)) is not None:
            yield from _products(user, factor * scale)
        elif user.target == aten.mul.Tensor and x and _is_float_like(x, mask) and _dtype(x) == _dtype(user):
            yield user, x, factor


def _dtype(node: fx.Node) -> torch.dtype:
    return node.meta["val"].dtype


def _is_float_like(node: fx.Node, mask: fx.Node) -> bool:
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return statically_known_true(sym_eq(value.shape, mask.meta["val"].shape))


def _scale(node: fx.Node, of: fx.Node) -> float | None:
    """The number by which a node multiplies another, if that is all that it does."""
    if node.target not in _POWERS or node.args[0] is not of or not isinstance(number := node.args[1], float | int):
        return None
    return number ** _POWERS[node.target] if number else None


def _plain_mask(mask: fx.Node, p: float, seed: fx.Node) -> fx.Node:
    value = mask.meta["val"]
    ones = add_before(mask, aten.full.default, _sizes(mask), 1.0, dtype=torch.float32, device=value.device)
    return add_before(mask, aten.ne.Scalar, add_before(mask, DROPOUT, ones, p, seed), 0)


def _sizes(node: Any) -> list[Any]:
    """Those of a mask, from the ones that its numbers were drawn at."""
    if node.target == inductor_prims.random:
        return list(node.args[0])
    sizes = _sizes(node.args[0])
    return [sizes[axis] for axis in node.args[1]] if node.target == aten.permute.default else sizes
