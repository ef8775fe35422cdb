"""Reads "expert j" as "the expert in slot j": routed products, rows looked up by id, and the combine."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from coda_agent.graph.algebra import (
    apply,
    constant,
    fold,
    narrowed,
    opened,
    product,
    reduce,
    rewrite,
    transposed,
    view,
)
from coda_agent.graph.experts.masks import factors
from coda_agent.graph.layout import Layout, Run, places, split, spreading, strided
from coda_agent.graph.nodes import (
    CannotRewrite,
    Collapsed,
    Graph,
    Input,
    Lookup,
    Mixture,
    Node,
    Pick,
    Product,
    Reduce,
    Routed,
    View,
    layout_of,
    unviewed,
    walk,
)
from coda_agent.graph.rules import products


@dataclass(frozen=True, eq=False)
class _Axis:
    """One index of a product, and how far a step in it moves the weight."""

    extent: int
    stride: int


def lift(graph: Graph, ids: Input, choices: int) -> Graph:
    lifter = _Lifter(ids, ids.size // choices, choices)
    graph = rewritten(bare_weights(graph), lifter.routed)
    # Looked up row by row, a matrix would be copied for every token.
    _refuse_any(walk(node.args[1] for node in graph.nodes if isinstance(node, Product) and not node.args[1].depth))
    graph = rewritten(graph, lifter.looked_up)
    _refuse_any(graph.nodes)
    return rewritten(graph, functools.partial(lifter.mixed, rounded=graph.rounded))


def bare_weights(graph: Graph) -> Graph:
    """Moves concatenations and scales from experts' weights to their products."""
    for rule in (products.unpack_operands, products.defer_scales):
        graph = rewritten(graph, _computed_weight(rule))
    return graph


def rewritten(
    graph: Graph, rule: Callable[[Node], Node | None], sources: Mapping[Node, Sequence[Node]] | None = None
) -> Graph:
    """Like `rewrite`, but names and precisions pass through transposes, and from `sources` to the rule's own nodes."""
    graph = rewrite(graph, rule)

    def passed(marks: Mapping[Node, Any]) -> dict[Node, Any]:
        marks = {unviewed(node): mark for node, mark in marks.items()} | dict(marks)
        return {new: marks[old] for new, olds in (sources or {}).items() for old in olds if old in marks} | marks

    return Graph(graph.outputs, passed(graph.names), passed(graph.rounded))


def _refuse_any(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if isinstance(node, Collapsed) and not node.by_token:
            raise CannotRewrite(
                f"the rewriter has no rule for this use of `{node.name}`: an expert's matrix may be multiplied by "
                "its tokens as it stands in memory, and its vector may be used with each of them"
            )


def _is_weight(node: Node) -> bool:
    return isinstance(base := unviewed(node), Collapsed) and not base.by_token


def _by_expert(node: Node) -> bool:
    """Whether the value has experts of its own, which no product has yet applied to tokens."""
    return any(map(_is_weight, walk([node], lambda inner: () if isinstance(inner, Product) else inner.args)))


def _computed_weight(rule: Callable[[Node], Node | None]) -> Callable[[Node], Node | None]:
    """Applies the rule where it may bring an expert's weight back to an input."""

    def guarded(node: Node) -> Node | None:
        computed = isinstance(node, Product) and not node.args[1].depth and not _is_weight(node.args[1])
        return rule(node) if computed and _by_expert(node.args[1]) else None

    return guarded


@dataclass(frozen=True)
class _Lifter:
    ids: Input
    tokens: int
    choices: int

    def routed(self, node: Node) -> Node | None:
        if not isinstance(node, Product) or len(node.args) > 2:
            return None
        (left, right), batch, inner = node.args, node.batch, node.inner(node.args[0])
        if inner == self.choices and batch * node.rows == self.tokens and (batch > 1 or _is_weight(right)):
            # A sum over the choices, written as a product.
            shape = (batch, node.rows, inner, node.columns)
            weights = view(left, spreading(shape, (True, True, True, False)))
            value = apply("mul", view(right, spreading(shape, (True, False, True, True))), weights)
            return reduce("sum", value, spreading(shape, (True, True, False, True)))
        if _is_weight(right):
            return self._product(node, left, right, node.rows, node.columns)
        if _is_weight(left):
            swapped = transposed(right, batch, inner), transposed(left, batch, node.rows)
            result = self._product(node, *swapped, node.columns, node.rows)
            return result and transposed(result, batch, node.columns)
        return None

    def _product(self, node: Product, left: Node, right: Node, rows: int, columns: int) -> Node | None:
        """The experts may be among the batches, the columns or the terms that are summed."""
        weight, layout = unviewed(right), layout_of(right)
        assert isinstance(weight, Collapsed)
        each = weight.size // self.choices
        sides = split(layout, (node.batch, node.inner(node.args[0]), columns))
        if sides is None:
            return None
        batch, inner, across = ([axis for run in side.runs for axis in _axes(run, each)] for side in sides)
        down = [_Axis(rows, 0)]
        tokens = [axis for axis in batch + down if not axis.stride]
        slots = [axis for axis in batch + inner + across if axis.stride >= each]
        depth, width = ([axis for axis in some if axis not in slots] for some in (inner, across))
        fits = [(axis.extent, axis.stride) for axis in slots] == [(self.choices, each)] * (self.choices > 1)
        if not fits or _size(tokens) != self.tokens or not {*batch} <= {*tokens, *slots}:
            return None
        whole = weight.whole
        matrix = Routed(each, (self.ids,), whole.name, whole.shape, whole.dtype)
        operands = [
            view(left, _reordered(batch + down + inner, tokens + slots + depth)),
            view(matrix, strided(((axis.extent, axis.stride) for axis in depth + width), layout.offset)),
        ]
        result = product(operands, 1, self.ids.size, _size(width), node.dtype)
        if any(axis in inner for axis in slots):
            result, slots = reduce("sum", result, self._over_choices(result)), []
        return view(result, _reordered(tokens + slots + width, batch + down + across))

    def looked_up(self, node: Node) -> Node | None:
        """An expert's vector that is repeated for every token becomes the row of each token's expert."""
        if isinstance(node, Collapsed) and node.by_token:
            count = node.whole.size // self.tokens
            scores = view(node.whole, spreading((self.tokens, self.choices, count), (True, False, True)))
            return Pick(node.size, (scores, self.ids), None)
        if isinstance(node, Collapsed) and self.tokens == 1:
            return Lookup(node.size, (node.whole, self.ids))
        if not isinstance(node, View) or not _by_expert(node):
            return None
        runs, base = list(node.layout.runs), node.base
        at = next((at for at, run in enumerate(runs) if not run.stride and run.extent % self.tokens == 0), None)
        if at is None:
            return None
        if isinstance(base, Collapsed):
            runs[at : at + 1] = Run(self.tokens, base.size), Run(runs[at].extent // self.tokens, 0)
            return view(Lookup(self.tokens * base.size, (base.whole, self.ids)), strided(runs, node.layout.offset))
        op, args = opened(node)
        return apply(op, *(self.looked_up(arg) or arg for arg in args)) if op else None

    def mixed(self, node: Node, rounded: Mapping[Node, torch.dtype]) -> Node | None:
        """A sum over the choices. A factor that is an input of [tokens, k] is applied there too."""
        if not isinstance(node, Reduce) or node.op not in ("sum", "mean") or node.size <= self.tokens:
            return None
        (value,), width = node.args, node.size // self.tokens
        if node.spread != self._over_choices(value):
            return None
        parts = list(factors(value))
        by_row = {part: narrowed(part, spreading((self.ids.size, width), (True, False))) for part in parts}
        held = (rounded.get(unviewed(part)) for part in (value, *(part for part in parts if not by_row[part]), node))
        dtype, weights = next(filter(None, held), torch.float32), constant(1, self.ids.size)
        for part, row in by_row.items():
            if isinstance(row, Input) and row.dtype.is_floating_point and len(parts) > 1:
                parts.remove(part)
                weights, value = row, fold("mul", parts)
                break
        total = Mixture(node.size, (weights, value), self.tokens, 1, width, dtype)
        return apply("div", total, self.choices if node.op == "mean" else 1)

    def _over_choices(self, value: Node) -> Layout:
        return spreading((self.tokens, self.choices, value.size // self.ids.size), (True, False, True))


def _axes(run: Run, each: int) -> list[_Axis]:
    """The run, cut in two if it crosses from one expert's `each` elements to the next."""
    extent, stride = run
    if 0 < stride < each < extent * stride and each % stride == 0 and extent * stride % each == 0:
        return [_Axis(extent * stride // each, each), _Axis(each // stride, stride)]
    return [_Axis(extent, stride)]


def _size(axes: Sequence[_Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _reordered(held: Sequence[_Axis], wanted: Sequence[_Axis]) -> Layout:
    """An array that has the `held` axes, with the `wanted` ones. It is repeated along any that it lacks."""
    steps = dict(zip(held, places([axis.extent for axis in held]), strict=True))
    return strided((axis.extent, steps.get(axis, 0)) for axis in wanted)
