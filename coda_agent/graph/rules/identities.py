"""Identities that are written as patterns, and the matcher that applies them."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from coda_agent.graph.algebra import apply, constant, narrowed, opened, reduce, view
from coda_agent.graph.nodes import (
    Constant,
    Map,
    Node,
    Pick,
    Reduce,
    View,
    is_broadcast,
    is_number,
    reductions_in,
    unviewed,
)

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.USub: "neg", ast.Invert: "not"}
_REDUCTIONS = {"sum", "mean", "max", "min", "var", "logsumexp"}


@dataclass
class Match:
    """What a pattern's names stand for. All its reductions are over the same runs as `reduction`, the outermost."""

    names: dict[str, Node] = field(default_factory=dict)
    reduction: Any = None


@dataclass(frozen=True)
class Identity:
    """`pattern` becomes `result`, where the `condition` holds. In both, `n` is the count of what is reduced."""

    pattern: str
    result: str
    condition: Callable[[Match], object] = lambda match: True


def _m_is_a_statistic(match: Match) -> object:
    """One that is the same all along the reduction. Any other shift may be there to keep digits, and stays."""
    shift = narrowed(match.names["m"], match.reduction.spread)
    return shift and reductions_in(shift)


def _x_is_a_count(match: Match) -> bool:
    x = match.names["x"]
    return isinstance(x, Reduce) and x.op == "sum" and opened(x.args[0])[0] == "float"


def _x_is_not_picked(match: Match) -> bool:
    """A picked log-probability is about to become a difference, which takes the sign."""
    return not isinstance(match.names["x"], Pick)


def _y_is_not_repeated(match: Match) -> bool:
    """Otherwise one division serves many elements."""
    return not is_broadcast(match.names["y"])


def _y_can_join_m(match: Match) -> bool:
    """If y is a number and m is repeated, one multiplication by y then serves many elements."""
    m, x, y = (match.names[name] for name in "mxy")
    return isinstance(y, Constant) and isinstance(m, View) and is_broadcast(m) and not is_broadcast(x)


def _y_is_a_sum_of_exponentials(match: Match) -> bool:
    y = unviewed(match.names["y"])
    return isinstance(y, Reduce) and y.op == "sumexp"


IDENTITIES = (
    # A statistic that is spelt out becomes the stable primitive.
    Identity("sum(x) / n", "mean(x)"),
    Identity("mean((x - mean(x)) * (x - mean(x)))", "var(x)"),
    Identity("sum((x - mean(x)) * (x - mean(x)))", "var(x) * n"),
    Identity("sum(exp(x))", "exp(logsumexp(x))"),
    # It then need not wait for the statistic that the reference subtracts first.
    Identity("logsumexp(x - m)", "logsumexp(x) - m", _m_is_a_statistic),
    Identity("max(x - m)", "max(x) - m", _m_is_a_statistic),
    Identity("min(x - m)", "min(x) - m", _m_is_a_statistic),
    Identity("var(x - m)", "var(x)", _m_is_a_statistic),
    # These tidy up after those.
    Identity("log(exp(x))", "x"),
    Identity("exp(x) / exp(y)", "exp(x - y)"),
    Identity("(x - m) - (y - m)", "x - y"),
    Identity("(x - m) + m", "x"),
    Identity("m + (x - m)", "x"),
    Identity("-(x - y)", "y - x"),
    Identity("-x + y", "y - x"),
    Identity("-x - y", "-(x + y)"),
    Identity("-x * y", "-(x * y)"),
    Identity("x * -y", "-(x * y)"),
    Identity("-x / y", "-(x / y)"),
    Identity("sum(-x)", "-sum(x)", _x_is_not_picked),
    Identity("mean(-x)", "-mean(x)", _x_is_not_picked),
    Identity("where(~c, x, y)", "where(c, y, x)"),
    Identity("~eq(x, y)", "ne(x, y)"),
    Identity("~ne(x, y)", "eq(x, y)"),
    Identity("x * (1 / y)", "x / y", _y_is_not_repeated),
    Identity("1 / y * x", "x / y", _y_is_not_repeated),
    Identity("-where(c, 0.0, x)", "where(c, 0.0, -x)"),
    Identity("float(int(x))", "x", _x_is_a_count),
    Identity("float(maximum(int(x), y))", "maximum(x, y)", _x_is_a_count),
    Identity("1 / sqrt(x)", "rsqrt(x)"),
    Identity("float(int(x))", "float(x)", lambda match: match.names["x"].kind == torch.bool),
    Identity("exp(x - log(y))", "exp(x) / y", _y_is_a_sum_of_exponentials),
    Identity("m * (x * y)", "m * y * x", _y_can_join_m),
    Identity("x * sigmoid(x)", "silu(x)"),
    Identity("sigmoid(x) * x", "silu(x)"),
)


def simplify(node: Node) -> Node:
    """Applies the first identity that fits, and then any that fit the new parts of its result."""
    for identity in IDENTITIES if isinstance(node, Map | Reduce) else ():
        if _matches(_parsed(identity.pattern), node, match := Match()) and identity.condition(match):
            return _built(_parsed(identity.result), node.size, match)
    return node


def built(expression: str, **names: Node) -> Node:
    """An expression in maps of these nodes, which have one size."""
    return _built(_parsed(expression), next(iter(names.values())).size, Match(names))


@cache
def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _call(tree: Any) -> tuple[str, list[ast.expr]]:
    if isinstance(tree, ast.Call):
        return tree.func.id, tree.args  # type: ignore[attr-defined]
    return _OPERATORS[type(tree.op)], [tree.operand] if isinstance(tree, ast.UnaryOp) else [tree.left, tree.right]


def _matches(tree: Any, node: Node, match: Match) -> bool:
    if isinstance(tree, ast.Constant):
        return is_number(node, ast.literal_eval(tree))
    if isinstance(tree, ast.Name):
        return (
            is_number(node, match.reduction.count) if tree.id == "n" else match.names.setdefault(tree.id, node) is node
        )
    name, parts = _call(tree)
    if name not in _REDUCTIONS:
        op, args = opened(node)
        return op == name and all(_matches(part, arg, match) for part, arg in zip(parts, args, strict=True))
    if match.reduction:  # an inner one, repeated over the values
        spread = match.reduction.spread
        return node is view(reduce(name, _built(parts[0], node.size, match), spread), spread)
    match.reduction = node
    return isinstance(node, Reduce) and node.op == name and _matches(parts[0], node.args[0], match)


def _built(tree: Any, size: int, match: Match) -> Node:
    like = match.reduction
    if isinstance(getattr(tree, "operand", tree), ast.Constant):  # a number, with its sign
        return constant(ast.literal_eval(tree), size)
    if isinstance(tree, ast.Name):
        node = constant(like.count, size) if tree.id == "n" else match.names[tree.id]
        return node if node.size == size else narrowed(node, like.spread) or node
    name, parts = _call(tree)
    if name in _REDUCTIONS:
        return simplify(reduce(name, _built(parts[0], like.args[0].size, match), like.spread, like.correction))
    return simplify(apply(name, *(_built(part, size, match) for part in parts)))
