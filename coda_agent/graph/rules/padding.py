"""The rule for rows that are padded only so that groups divide them. The language lets a last group be short."""

import math

import sympy
import torch

from coda_agent.graph.algebra import apply, opened, reduce, sunk, view
from coda_agent.graph.layout import columns, spreading
from coda_agent.graph.nodes import Concat, Constant, Iota, Map, Node, Real, Reduce, View, is_broadcast, unviewed, walk
from coda_agent.primitives.sizes import Size, formula_of

# What changes no result, for each reduction.
_NEUTRAL = {"sum": 0, "mean": 0, "min": math.inf, "argmin": math.inf}
_NEUTRAL |= dict.fromkeys(("max", "argmax", "logsumexp", "sumexp"), -math.inf)
_FOLDED = ("abs", "neg", "add", "sub", "mul", "div", "exp", "relu")


def drop_padding(node: Node) -> Node | None:
    """Takes the padding out from under a reduction of groups, or a slice that leaves it off."""
    padded = _padding_in(node.args[0]) if isinstance(node, Reduce | View) and len(node.args) == 1 else None
    if padded is None:
        return None
    (value,), (_, (end, _)) = node.args, padded.bounds
    real = columns(padded.outer, padded.width, 0, end)
    if isinstance(node, View):
        return sunk(value, real) if node.layout == real else None
    assert isinstance(node, Reduce)
    if node.spread.pattern != (True, False) or not _rounds_up(end, padded.width, node.count):
        return None
    body, fill = sunk(value, real), _number(sunk(value, columns(padded.outer, padded.width, end, padded.width)))
    if fill != _NEUTRAL.get(node.op) and not (fill == 0 and node.op in ("max", "argmax") and _is_never_negative(body)):
        return None
    if node.op not in ("sum", "mean"):
        return reduce(node.op, body, node.spread)
    total = reduce("sum", body, node.spread)
    if isinstance(body, Constant):  # as in the divisor of a mean that leaves the padding out
        groups = padded.width // node.count
        counts = apply("minimum", apply("sub", end, apply("mul", Iota(groups, ()), node.count)), node.count)
        total = view(apply("mul", apply("float", counts), body.value), spreading((padded.outer, groups), (False, True)))
    return apply("div", total, node.count if node.op == "mean" else 1)  # the padding counts


def is_padded(node: Node) -> bool:
    return isinstance(node, Concat) and len(node.args) == 2 and is_broadcast(node.args[1])


def _padding_in(value: Node) -> Concat | None:
    sources = walk([value], lambda node: node.args if isinstance(node, Map) else ())
    return next((node for node in sources if isinstance(node, Concat) and is_padded(node)), None)


def _rounds_up(width: int, padded: int, span: int) -> bool:
    """Whether the padding only fills the last group: at these sizes, and where that is full or has one element."""
    formulas = [formula_of(size) for size in (width, padded, span)]
    names = sympy.Tuple(*formulas).free_symbols
    trials = [
        [int(each.xreplace(dict.fromkeys(names, sympy.Integer(n)))) for each in formulas] for n in (span, span + 1)
    ]
    return all(total == n + -n % step for n, total, step in [(width, padded, span), *trials])


def _number(node: Node) -> float:
    """The one value that a node always has, or else NaN."""
    match unviewed(node):
        case Constant(value=value) if not isinstance(value, Size | Real):
            return value
        case Map(op=op, args=args) if op in _FOLDED:
            return float(getattr(torch, op)(*(torch.tensor(_number(arg)) for arg in args)))
    return math.nan


def _is_never_negative(node: Node) -> bool:
    op, args = opened(node)
    return op in ("abs", "relu", "exp", "sigmoid") or (op == "mul" and args[0] is args[1])
