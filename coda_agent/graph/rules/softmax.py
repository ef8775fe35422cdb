"""Rules for a softmax, which the identities have brought to the form `exp(x - logsumexp(x))`."""

import functools
import math
import operator

from coda_agent.graph.algebra import apply, constant, fold, narrowed, opened, reduce, view
from coda_agent.graph.layout import compose, inverse, spread_of
from coda_agent.graph.nodes import (
    Constant,
    Map,
    Node,
    Product,
    Real,
    Reduce,
    Top,
    View,
    is_broadcast,
    is_number,
    layout_of,
    unviewed,
    walk,
)
from coda_agent.graph.rules.identities import simplify
from coda_agent.graph.rules.statistics import Term, masked, may_cancel, separated, unmasked, waits

# A value as a sum: for each softmax, named by its logsumexp, what that multiplies. `None` names the rest.
Weighted = dict[Reduce | None, Node]

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNDERFLOW = -746  # below this, `exp` is 0 even in fp64


def weigh_by_softmax(node: Node) -> Node | None:
    """A sum of `softmax(x) * y` becomes an expectation, which needs no second pass over `x`."""
    if not isinstance(node, Reduce) or node.op not in ("sum", "mean"):
        return None
    parts, totals = _weighted(node.args[0]), []
    if set(parts) == {None}:
        return None
    for lse, payload in parts.items():
        if lse is None:
            totals.append(reduce(node.op, payload, node.spread))
            continue
        rest = compose(node.spread, inverse(lse.spread))  # what is left to sum, after the softmax's own runs
        if rest is None or compose(rest, lse.spread) != node.spread:
            return None
        if may_cancel(payload) or any(waits(term.body) for term in _terms(lse, payload)):
            return None
        total = _expected(lse, payload)
        totals.append(apply("div", reduce(node.op, total, spread_of(rest)), lse.count if node.op == "mean" else 1))
    return fold("add", totals)


def _terms(lse: Reduce, value: Node) -> list[Term]:
    return separated(value, lse.spread, lambda part: waits(part) or is_broadcast(part))


def _expected(lse: Reduce, value: Node) -> Node:
    """Arithmetic with one number a row stays in the reference's order, around the expectation.

    Multiplied out, `r * (x - lse) + r` would round two large numbers before it took their small difference.
    """
    op, args = opened(value) if waits(value) else ("", ())
    by_row = [narrowed(arg, lse.spread) for arg in args]
    if op == "neg" or (op in ("add", "sub", "mul") and any(by_row)) or (op == "div" and by_row[1]):
        return simplify(apply(op, *(small or _expected(lse, arg) for small, arg in zip(by_row, args, strict=True))))
    return fold("add", [apply("mul", term.scale, _expectation(lse, term.body)) for term in _terms(lse, value)])


def _expectation(lse: Reduce, value: Node) -> Node:
    if isinstance(value, Constant):
        return constant(value.value, lse.size)
    return reduce("expectation", lse.args[0], lse.spread, 0, value)


def _normalizer(node: Node) -> Reduce | None:
    """The logsumexp, if the node is a softmax."""
    op, args = opened(node)
    op, args = opened(args[0]) if op == "exp" else ("", ())
    lse = unviewed(args[1]) if op == "sub" else None
    is_own = isinstance(lse, Reduce) and lse.op == "logsumexp" and args == (lse.args[0], view(lse, lse.spread))
    return lse if isinstance(lse, Reduce) and is_own else None


def _weighted(root: Node) -> Weighted:
    @functools.cache
    def parts_of(node: Node) -> Weighted:
        if lse := _normalizer(node):
            return {lse: constant(1, node.size)}
        op, args = opened(node) if waits(node) else ("", ())
        if op == "where" and is_number(_chosen(node, 0), 0) and (usual := _chosen(node, 1)) is not node:
            return parts_of(usual)  # an expectation adds nothing for a probability of 0 either
        if op in ("add", "sub"):
            left, right = map(parts_of, args)
            zero = constant(0, node.size)
            parts = left | {lse: apply(op, left.get(lse, zero), value) for lse, value in right.items()}
        elif op == "where" and (kept := unmasked(args)):
            parts = {lse: masked(args, value) for lse, value in parts_of(kept).items()}
        elif op in ("mul", "div", "neg"):
            first, *others = args[::-1] if op == "mul" and set(parts_of(args[0])) == {None} else args
            others = [_unclamped(other, first) for other in others] if op == "mul" else others
            parts = {lse: apply(op, value, *others) for lse, value in parts_of(first).items()}
        else:
            return {None: node}
        return {None: node} if set(parts) == {None} else parts

    return parts_of(root)


def _unclamped(factor: Node, softmax: Node) -> Node:
    """Drops a floor on the softmax's own logarithm that only a probability of 0 reaches, as `Categorical` has."""
    op, args = opened(factor)
    if op == "maximum" and opened(softmax) == ("exp", args[:1]) and isinstance(floor := args[1], Constant):
        return args[0] if not isinstance(floor.value, Real) and floor.value < _UNDERFLOW else factor
    return factor


def _chosen(node: Node, probability: float) -> Node:
    """What is left of guards such as those of `xlogy`, where a softmax has this value and nothing is NaN."""
    op, args = opened(node)
    test, sides = opened(args[0]) if op == "where" else ("", ())
    if test == "ne" and sides[0] is sides[1] and _is_nan(args[1], sides[0]):
        return _chosen(args[2], probability)
    if test in _COMPARISONS and _normalizer(sides[0]) and is_number(sides[1], 0):
        return _chosen(args[1 if getattr(operator, test)(probability, 0) else 2], probability)
    return node


def _is_nan(node: Node, nan: Node) -> bool:
    return node is nan or (isinstance(node, Constant) and math.isnan(node.value))


def subtract_maximum(node: Node) -> Node | None:
    """Takes a row's maximum off first, as PyTorch does. Beside a mask's -1e9, fp32 loses the rest of a logsumexp."""
    if not isinstance(node, Map) or node.op != "sub":
        return None
    for side in (1, 0):
        lse, other = unviewed(node.args[side]), node.args[1 - side]
        if isinstance(lse, Reduce) and lse.op == "logsumexp" and _may_be_shifted(lse.args[0]):
            largest, total = (
                view(Reduce(lse.size, lse.args, op, lse.spread, 0), layout_of(node.args[side]))
                for op in ("max", "sumexp")
            )
            shifted = apply("sub", other, largest) if side else apply("sub", largest, other)
            return apply("sub" if side else "add", simplify(shifted), apply("log", total))
    return None


def _may_be_shifted(logits: Node) -> bool:
    """Whether a whole row may lie far from 0. A scaled or capped product is no more exact than its logsumexp."""

    def factors(node: Node) -> list[Node]:
        scaled = isinstance(node, View | Top) or (isinstance(node, Map) and node.op in ("mul", "div", "neg"))
        return [arg for arg in node.args if not is_broadcast(arg)] if scaled else []

    sources = (node for node in walk([logits], factors) if not factors(node))
    return not all(isinstance(node, Product) or opened(node)[0] in ("tanh", "sigmoid") for node in sources)
