"""Rules that move work into, past and out of matrix products."""

import functools
from collections.abc import Mapping, Sequence
from itertools import islice

import torch

from coda_agent.graph.algebra import (
    Operand,
    addends,
    apply,
    concat,
    constant,
    fold,
    narrowed,
    opened,
    product,
    reduce,
    transposed,
    view,
)
from coda_agent.graph.layout import Layout, columns, spreading
from coda_agent.graph.nodes import (
    Concat,
    Input,
    Map,
    Mixture,
    Node,
    Product,
    Reduce,
    View,
    is_broadcast,
    reductions_in,
    unviewed,
    walk,
)
from coda_agent.graph.rules.statistics import Term, separated
from coda_agent.primitives.blocks import MAX_TERMS


def _like(node: Product, *args: Node) -> Node:
    return product(args, node.batch, node.rows, node.columns, node.dtype)


def _is_single(node: Product) -> bool:
    """Whether it is one product, for a tensor core."""
    return len(node.args) == 2 and not isinstance(node, Mixture)


def _in_memory(node: Node) -> bool:
    return isinstance(unviewed(node), Input)


def defer_scales(node: Node) -> Node | None:
    """`(x * r) @ w = (x @ w) * r` for one r a row, and the same for one a column of w.

    A LayerNorm also leaves terms that are the same in every row, and those become sums over the weight.
    """
    if not isinstance(node, Product) or not _is_single(node):
        return None
    left, right = node.args
    batch, rows, inner, width = node.batch, node.rows, node.inner(left), node.columns
    result = (batch, rows, width)
    (weight, *more) = _scaled(node, right, spreading((batch, inner, width), (True, False, True)))
    if more:
        weight = Term(constant(1, batch * width), right)
    total = []
    for term in _scaled(node, left, spreading((batch, rows, inner), (True, True, False))):
        value = _like(node, term.body, weight.body)
        if batch == 1 and not node.ids and (row := narrowed(term.body, spreading((rows, inner), (False, True)))):
            entries = apply(
                "mul", transposed(weight.body, 1, inner), view(row, spreading((width, inner), (False, True)))
            )
            sums = reduce("sum", entries, spreading((width, inner), (True, False)))
            value = view(sums, spreading((rows, width), (False, True)))
        total.append(apply("mul", value, view(term.scale, spreading(result, (True, True, False)))))
    return apply("mul", fold("add", total), view(weight.scale, spreading(result, (True, False, True))))


def _scaled(node: Product, operand: Node, spread: Layout) -> list[Term]:
    """The operand's terms, if taking their scales out leaves an input, or spares a wait for a reduction."""
    terms = separated(operand, spread, lambda value: True)
    if len(terms) == 1 and _in_memory(terms[0].body):
        return terms
    reductions = reductions_in(operand)
    latest = set(reductions).difference(walk(reduction.args[0] for reduction in reductions))
    terms = separated(operand, spread, lambda value: not latest.isdisjoint(reductions_in(value)))
    full = [term.body for term in terms if not is_broadcast(term.body) or _is_by_token(node, term.body)]
    # Before its scale is applied, a value times a gain can overflow fp16.
    safe = node.dtype != torch.float16 or all(_in_memory(body) for body in full)
    return terms if safe and len(full) == 1 else [Term(constant(1, terms[0].scale.size), operand)]


def _is_by_token(node: Product, left: Node) -> bool:
    """Whether the operand is repeated only for each of a token's experts."""
    choices = node.ids.shape[-1] if node.ids and len(node.ids.shape) > 1 else 0
    return isinstance(left, View) and left.base.size * choices == left.size


def scale_the_narrower(node: Node) -> Node | None:
    """`a @ (r * x * g) = ((a * r.T) @ x) * g` for one r a row of x, where `a` is narrow and has yet to be stored.

    An adapter's gradient then reads a norm's input, and its output need not be written.
    """
    if not isinstance(node, Product) or not _is_single(node) or node.batch > 1 or node.dtype == torch.float16:
        return None
    left, right = node.args
    rows, inner, width = node.rows, node.inner(left), node.columns
    if right.depth or not left.depth or rows >= width:
        return None
    by_row, *more = separated(right, spreading((inner, width), (True, False)), lambda value: True)
    by_column, *others = separated(by_row.body, spreading((inner, width), (False, True)), lambda value: True)
    x = unviewed(by_column.body)
    if more or others or not isinstance(x, Input) or x.dtype != node.dtype or x.size != right.size:
        return None
    scaled = apply("mul", left, view(by_row.scale, spreading((rows, inner), (False, True))))
    gain = view(by_column.scale, spreading((rows, width), (False, True)))
    return apply("mul", _like(node, scaled, by_column.body), gain)


def join_sums(node: Node) -> Node | None:
    """Products that are added share one accumulator. A number that scales one moves to its stored operand."""
    if not isinstance(node, Map) or node.op != "add":
        return None
    terms = list(islice(addends(node), MAX_TERMS + 1))
    if len(set(terms)) < len(terms) or len(terms) > MAX_TERMS:
        return None
    return _joined(terms, {addend: _as_product(addend) for addend in terms}) or _joined_under_a_scale(terms)


def join_adapters(node: Node) -> Node | None:
    """`join_sums` where a term is an adapter's, which is too shallow to earn an accumulator at any size."""
    if not (joined := join_sums(node)):
        return None
    sums = (x for x in walk([joined], lambda n: n.args if isinstance(n, Map) else ()) if isinstance(x, Product))
    return joined if any(map(_has_an_adapter, sums)) else None


def _has_an_adapter(node: Product) -> bool:
    """Whether one left operand comes from a product, and is narrower than both another and the result."""
    lefts = node.args[::2]
    return any(left.depth and left.size < min(node.size, max(x.size for x in lefts)) for left in lefts)


def _joined_under_a_scale(terms: Sequence[Node]) -> Node | None:
    """`(a @ b) * r + (c @ d) * r`, which is what a deferred norm leaves of a layer and its adapter."""
    scaled: dict[Node, tuple[Node, ...]] = {x: x.args for x in terms if isinstance(x, Map) and x.op == "mul"}
    for scale in dict.fromkeys(scale for _, scale in scaled.values() if is_broadcast(scale)):
        products = {addend: _as_product(body) for addend, (body, factor) in scaled.items() if factor is scale}
        if total := _joined(terms, products, scale):
            return total
    return None


def _joined(terms: Sequence[Node], candidates: Mapping[Node, Product | None], scale: Operand = 1) -> Node | None:
    products = {addend: found for addend, found in candidates.items() if found}
    if len(products) < 2:
        return None
    first, *others = products.values()
    if any((p.batch, p.rows, p.dtype, p.ids) != (first.batch, first.rows, first.dtype, first.ids) for p in others):
        return None
    total = _like(first, *(arg for found in products.values() for arg in found.args))
    return fold("add", [apply("mul", total, scale), *(addend for addend in terms if addend not in products)])


def _as_product(node: Node) -> Product | None:
    op, args = opened(node)
    for factor, other in (args, args[::-1]) if op == "mul" else (args,) if op == "div" else ():
        number = narrowed(other, spreading([other.size], [False]))
        if number and (inner := _as_product(factor)) and len(inner.args) == 2 and not _in_memory(left := inner.args[0]):
            scaled = apply(op, left, view(number, spreading([left.size], [False])))
            return _as_product(_like(inner, scaled, inner.args[1]))
    return node if isinstance(node, Product) and not isinstance(node, Mixture) else None


def unpack_operands(node: Node) -> Node | None:
    """A product with a concatenated operand is a sum, or a concatenation, of products with the parts."""
    if not isinstance(node, Product) or node.batch > 1 or not _is_single(node):
        return None
    left, right = node.args
    inner, width = node.inner(left), node.columns
    weight = transposed(right, 1, inner)
    if isinstance(left, Concat) and left.width == inner and all(stop - start > 1 for start, stop in left.bounds):
        slices = (view(right, columns(1, right.size, a * width, b * width)) for a, b in left.bounds)
        return _like(node, *(arg for pair in zip(left.args, slices, strict=True) for arg in pair))
    if isinstance(weight, Concat) and weight.outer == 1 and all(part.size % inner == 0 for part in weight.args):
        rights = [transposed(part, 1, part.size // inner) for part in weight.args]
    elif isinstance(right, Concat) and right.width == width:
        rights = list(right.args)
    else:
        return None
    return concat([product((left, part), 1, node.rows, part.size // inner, node.dtype) for part in rights], node.rows)


def drop_products(node: Node) -> Node | None:
    """`sum(a @ b) = a @ sum(b)`, along rows or along columns: two passes over the operands, and no product."""
    if not isinstance(node, Reduce) or node.op not in ("sum", "mean") or len(node.spread.runs) != 2:
        return None
    extents = [run.extent for run in node.spread.runs]
    crosswise = spreading(extents, [not kept for kept in node.spread.pattern])

    @functools.cache
    def summed(value: Node, weights: Node) -> Node | None:
        """The sum of `value * weights`, where the weights vary only along what is summed."""
        op, args = opened(value)
        if isinstance(value, Product):
            fits = [value.rows, value.columns] == extents and not value.ids and not isinstance(value, Mixture)
            return _weighted_sum(value, weights, node) if fits else None
        if not _holds_product(value):
            return reduce("sum", apply("mul", value, view(weights, crosswise)), node.spread)
        if op in ("add", "sub", "neg"):
            parts = [summed(arg, weights) for arg in args]
            return apply(op, *filter(None, parts)) if all(parts) else None
        for factor, other in (args, args[::-1]) if op == "mul" else (args,) if op == "div" else ():
            if (scale := narrowed(other, node.spread)) and (total := summed(factor, weights)):
                return apply(op, total, scale)
            if weight := narrowed(other, crosswise):
                return summed(factor, apply(op, weights, weight))
        return None

    total = summed(node.args[0], constant(1, node.count)) if _holds_product(node.args[0]) else None
    return total and apply("div", total, node.count if node.op == "mean" else 1)


def _holds_product(node: Node) -> bool:
    return any(isinstance(inner, Product) for inner in walk([node], lambda n: n.args if isinstance(n, Map) else ()))


def _weighted_sum(node: Product, weights: Node, reduction: Reduce) -> Node:
    totals = []
    for left, right in node.terms:
        inner, weight = node.inner(left), transposed(right, 1, node.inner(left))
        kept, summed = (left, weight) if reduction.spread.pattern[0] else (weight, left)
        shape = (weights.size, inner)
        entries = apply("mul", summed, view(weights, spreading(shape, (True, False))))
        vector = reduce("sum", entries, spreading(shape, (False, True)))
        shape = (reduction.size, inner)
        entries = apply("mul", kept, view(vector, spreading(shape, (False, True))))
        totals.append(reduce("sum", entries, spreading(shape, (True, False))))
    return fold("add", totals)
