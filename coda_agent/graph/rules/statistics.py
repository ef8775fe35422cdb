"""Rules for reductions. Their aim is that no reduction has to wait for another over the same values."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from coda_agent.graph.algebra import apply, constant, fold, narrowed, opened, ranked, rebuilt, reduce, view
from coda_agent.graph.layout import Layout, moving, spreading
from coda_agent.graph.nodes import (
    POSITIONS,
    Constant,
    Iota,
    Map,
    Node,
    Pick,
    Real,
    Reduce,
    Statistic,
    Top,
    is_broadcast,
    is_number,
    reductions_in,
    unviewed,
    walk,
)
from coda_agent.graph.rules.identities import simplify

MAX_TERMS = 6
_FAR = 1e3  # from 0, for a logit
_INCREASING = {"exp", "log", "sqrt", "sigmoid", "tanh", "softplus"}  # strictly, so that they make no ties


@dataclass(frozen=True)
class Term:
    """A product of factors: `scale` is constant along the runs in question, and `body` is the rest."""

    scale: Node
    body: Node


def separated(node: Node, spread: Layout, worth_it: Callable[[Node], bool]) -> list[Term]:
    """The node as a sum of terms. Only a part that is `worth_it` is taken apart; the others stay whole."""
    one = constant(1, moving(spread).size)

    @functools.cache
    def terms_of(node: Node) -> list[Term]:
        if not worth_it(node):
            return [Term(one, node)]
        if small := narrowed(node, spread):
            return [Term(small, constant(1, node.size))]
        op, args = opened(node)
        if op == "neg":
            op, args = "mul", (constant(-1, node.size), *args)
        terms = _combined(op, *map(terms_of, args)) if op in ("add", "sub", "mul", "div") else []
        if (
            op == "where"
            and (kept := unmasked(args))
            and not (worth_it(args[0]) and reductions_in(args[0]))
            and reductions_in(kept)
        ):
            terms = [Term(term.scale, masked(args, term.body)) for term in terms_of(kept)]
        whole = len(terms) > MAX_TERMS or all(is_number(term.scale, 1) for term in terms)
        return [Term(one, node)] if whole else terms

    return terms_of(node)


def unmasked(choice: Sequence[Node]) -> Node | None:
    """Of the arguments of a `where` that chooses between a value and zero, the value."""
    _, yes, no = choice
    return yes if is_number(no, 0) else no if is_number(yes, 0) else None


def masked(choice: Sequence[Node], value: Node) -> Node:
    """The same `where`, of another value."""
    condition, yes, no = choice
    return apply("where", condition, *((value, no) if is_number(no, 0) else (yes, value)))


def waits(value: Node) -> bool:
    """Whether the value needs a reduction over all of its own elements."""
    return any(reduction.args[0].size == value.size for reduction in reductions_in(value))


def may_cancel(value: Node) -> bool:
    """Whether the value needs the logsumexp of a row that a mask may put wholly at -1e9.

    A sum of its log-probabilities cannot then be taken apart, since fp32 would lose the difference of the parts.
    """

    def masks(node: Node, lse: Reduce) -> bool:
        op, args = opened(node)
        if op == "where":
            fills = [arg.value for arg in args[1:] if isinstance(arg, Constant)]
            suspects = args[:1] if any(isinstance(c, Real) or _FAR <= abs(c) < math.inf for c in fills) else ()
        else:
            suspects = tuple(arg for arg in args if not arg.depth) if op in ("add", "sub") and node.depth else ()
        crosswise = spreading([run.extent for run in lse.spread.runs], [not kept for kept in lse.spread.pattern])
        return not all(narrowed(suspect, crosswise) for suspect in suspects)  # one row is like another

    sums = (r for r in reductions_in(value) if isinstance(r, Reduce) and r.op == "logsumexp")
    return any(masks(node, r) for r in sums for node in walk(r.args, lambda n: n.args if isinstance(n, Map) else ()))


def _combined(op: str, left: list[Term], right: list[Term]) -> list[Term]:
    if op in ("add", "sub"):
        return functools.reduce(functools.partial(_gathered, op), right, left)
    # A sum times a sum stays as it is: the square of a difference would cancel if it were multiplied out.
    if len(right) > 1 and (op == "div" or len(left) > 1):
        return []
    return [Term(apply(op, a.scale, b.scale), apply(op, a.body, b.body)) for a in left for b in right]


def _gathered(op: str, terms: list[Term], new: Term) -> list[Term]:
    """A term joins one that has its scale or its body. So a difference is taken first, while it is still exact."""
    for at, old in enumerate(terms):
        if old.body is new.body:
            return [*terms[:at], Term(apply(op, old.scale, new.scale), old.body), *terms[at + 1 :]]
        if old.scale is new.scale:
            return [*terms[:at], Term(old.scale, apply(op, old.body, new.body)), *terms[at + 1 :]]
    return [*terms, Term(apply("neg", new.scale), new.body) if op == "sub" else new]


def rank_early(node: Node) -> Node | None:
    """Ranks the logits, where the reference ranks their softmax: a shift or an increasing map changes no order."""
    if isinstance(node, Top):
        runs = node.size // node.k
        spread, each = (spreading((runs, width), (True, False)) for width in (node.count, node.k))
    elif isinstance(node, Reduce) and node.op in POSITIONS:
        spread = each = node.spread
    else:
        return None

    @functools.cache
    def shifted(value: Node) -> tuple[Node, Node]:
        """The value as a sum: what varies along a row, and a statistic of the row."""
        op, args = opened(value)
        if reductions_in(value) and (shift := narrowed(value, spread)):
            return constant(0, value.size), shift
        if reductions_in(value) and op in ("add", "sub"):
            rests, shifts = zip(*map(shifted, args), strict=True)
            return apply(op, *rests), apply(op, *shifts)
        return value, constant(0, moving(spread).size)

    def top(value: Node) -> Node:
        (op, args), (rest, shift) = opened(value), shifted(value)
        if op in _INCREASING and waits(value):
            return top(args[0]) if node.kind == torch.int64 else apply(op, top(args[0]))
        if is_number(shift, 0) or is_broadcast(rest):
            return rebuilt(node, [value])
        return top(rest) if node.kind == torch.int64 else apply("add", top(rest), view(shift, each))

    return top(node.args[0]) if node.args[0].kind == torch.float32 else None


def pick_early(node: Node) -> Node | None:
    """Picks from the logits and then subtracts their logsumexp, where the reference does it the other way round."""
    if not isinstance(node, Pick):
        return None
    scores, labels = node.args
    shape = (node.size, scores.size // node.size)
    by_row, by_column = spreading(shape, (True, False)), spreading(shape, (False, True))

    source, best = ranked(labels, shape[1]) or (None, None)

    def needs_a_pass(value: Node) -> bool:
        size = unviewed(source).size if source else scores.size
        return any(reduction.args[0].size >= size for reduction in reductions_in(value))

    @functools.cache
    def follows_the_ranking(value: Node) -> bool:
        op, args = opened(value)
        return bool(value is source or narrowed(value, by_row) or (op and all(map(follows_the_ranking, args))))

    @functools.cache
    def picked(value: Node) -> Node:
        op, args = opened(value)
        if small := best if value is source else narrowed(value, by_row):
            return small
        if op and (needs_a_pass(value) or follows_the_ranking(value)):
            return simplify(apply(op, *map(picked, args)))
        if not any(isinstance(leaf, Iota) for leaf in walk([labels], _unless_a_statistic)):
            return Pick(node.size, (value, labels), node.ignore)
        # Labels such as an `arange` are in no tensor, but a block can work them out.
        chosen = apply("eq", view(Iota(shape[1], ()), by_column), view(labels, by_row))
        return reduce("sum", apply("where", chosen, value, 0.0), by_row)

    result = picked(scores)
    if result is node or node.ignore is None or (source and node.ignore < 0):  # no index is negative
        return result
    return apply("where", apply("eq", labels, node.ignore), 0.0, result)


def _unless_a_statistic(node: Node) -> tuple[Node, ...]:
    return () if isinstance(node, Statistic) else node.args


def reduce_early(node: Node) -> Node | None:
    """Moves a reduction below the arithmetic that waits for another: `sum(x * r) = sum(x) * r`."""
    if not isinstance(node, Reduce) or len(node.args) > 1:
        return None

    def reduced(value: Node) -> Node:
        op, args = opened(value)
        if node.op in ("max", "min") and op in (*_INCREASING, "relu") and waits(value):
            return apply(op, reduced(args[0]))
        if node.op not in ("sum", "mean"):
            return simplify(reduce(node.op, value, node.spread, node.correction))
        terms = separated(value, node.spread, lambda part: waits(part) and not may_cancel(part))
        return fold("add", [apply("mul", term.scale, reduce(node.op, term.body, node.spread)) for term in terms])

    return reduced(node.args[0])
