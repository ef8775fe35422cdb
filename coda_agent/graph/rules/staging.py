"""Brings every reduction into a form that the language has: of rows, of groups, of columns, or of a whole vector."""

import functools
import itertools
from collections.abc import Container

from coda_agent.graph.algebra import apply, fold, reduce, rewrite, view
from coda_agent.graph.layout import Layout, Run, compose, inverse, places, split, spread_of, spreading, strided
from coda_agent.graph.nodes import Concat, Graph, Node, Reduce, rows_of
from coda_agent.graph.rules.padding import is_padded

_UNROLLED = 4  # no size that is free to vary is traced at so little
_FOLDS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_STAGED = {*_FOLDS, "var", "logsumexp"}
_KEPT, _REDUCED = True, False


def stage_reductions(graph: Graph) -> Graph:
    while (staged := rewrite(graph, functools.partial(_stage, vectors=graph.vectors))).outputs != graph.outputs:
        graph = staged
    return graph


def _stage(node: Node, vectors: Container[Node]) -> Node | None:
    if not isinstance(node, Reduce) or (node.size == 1 and all(arg in vectors for arg in node.args)):
        return None
    value, pattern = node.args[0], node.spread.pattern
    if node.spread.size > value.size:  # ragged groups, which are adjacent columns
        return None
    adjacent = pattern == (_KEPT, _REDUCED)
    if (
        node.count <= _UNROLLED
        and node.op in _FOLDS
        and (not adjacent or (isinstance(value, Concat) and not is_padded(value)))
    ):
        return _unrolled(node)
    # A block with no product can choose its rows to suit. One with a product has the product's.
    shape = rows_of(value), value.size // rows_of(value)
    sides = split(node.spread, shape)
    down, across = (side.pattern for side in sides) if sides else ((), ())
    if adjacent and (not value.depth or all(down)):
        return None
    if pattern == (_REDUCED, _KEPT) and (not value.depth or (down, across) == ((_REDUCED,), (_KEPT,))):
        return None
    if node.op in _STAGED and across[-1:] == (_REDUCED,) and _REDUCED in (*down, *across[:-1]):
        *outer, last = (run.extent for side in sides or () for run in side.runs)
        return _in_two(node, spreading([*outer, last], [_KEPT] * len(outer) + [_REDUCED]))
    if node.op in _STAGED and down == (_REDUCED,) and _REDUCED in across:
        return _in_two(node, spreading(shape, (_REDUCED, _KEPT)))
    return (
        None
        if node.size == 1
        else _reduced_last(node, columns_first=_REDUCED in down and (pattern[-1] or node.op in _STAGED))
    )


def _placed_runs(node: Reduce) -> list[tuple[Run, int]]:
    return list(zip(node.spread.runs, places([run.extent for run in node.spread.runs]), strict=True))


def _unrolled(node: Reduce) -> Node:
    """A reduction over a short dimension, as arithmetic on its slices."""
    steps = [[at * place for at in range(run.extent)] for run, place in _placed_runs(node) if not run.stride]
    slices = [view(node.args[0], Layout(inverse(node.spread).runs, sum(at))) for at in itertools.product(*steps)]
    return apply("div", fold(_FOLDS[node.op], slices), node.count if node.op == "mean" else 1)


def _in_two(node: Reduce, first: Layout) -> Node | None:
    """Reduces the runs that `first` repeats, and then the rest."""
    (value,), rest = node.args, compose(node.spread, inverse(first))
    if rest is None:
        return None
    if node.op != "var":
        return reduce(node.op, reduce(node.op, value, first), spread_of(rest))
    within = reduce("mean", reduce("var", value, first), spread_of(rest))
    between = reduce("var", reduce("mean", value, first), spread_of(rest))
    total = apply("add", within, between)
    return apply("div", apply("mul", total, node.count), node.count - node.correction) if node.correction else total


def _reduced_last(node: Reduce, columns_first: bool) -> Node:
    """A reduction of a transposed view. With the columns first, that is the order of the transposed product."""
    runs = sorted(_placed_runs(node), key=lambda entry: (not entry[0].stride, entry[1] > 1 or not columns_first))
    order = strided((run.extent, place) for run, place in runs)
    last = spreading((node.size, node.count), (_KEPT, _REDUCED))
    # Built directly, since `reduce` would undo the transpose.
    result = Reduce(node.size, tuple(view(arg, order) for arg in node.args), node.op, last, node.correction)
    return view(result, inverse(strided(run for run, _ in runs if run.stride)))
