"""Builds nodes in canonical form.

Transposes and broadcasts float outward, so that arithmetic is always done in its product's own order and at its
smallest size, and values that differ only by such a view are one node.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace

import torch

from coda_agent.graph.layout import (
    Layout,
    compose,
    dense,
    inverse,
    moving,
    pieces,
    split,
    spread_of,
    spreading,
    strided,
)
from coda_agent.graph.nodes import (
    POSITIONS,
    Concat,
    Constant,
    Graph,
    Input,
    Iota,
    Map,
    Mixture,
    Node,
    Product,
    Real,
    Reduce,
    Top,
    View,
    as_float,
    bearer,
    is_number,
    leading,
    unviewed,
)

Operand = Node | bool | int | float

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "and": True, "or": False}
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def constant(value: bool | int | float, size: int) -> Node:
    return Constant(size, (), value)


def view(node: Node, layout: Layout) -> Node:
    if layout == dense(node.size):
        return node
    if isinstance(node, Constant):
        return constant(node.value, layout.size)
    if isinstance(node, View) and (both := compose(node.layout, layout)):
        return view(node.base, both)
    if isinstance(node, Concat) and (part := _within_one_part(node, layout)):
        return part
    return View(layout.size, (node,), layout)


def _within_one_part(node: Concat, layout: Layout) -> Node | None:
    if not (found := pieces((node.outer, node.width), layout)):
        return None
    (row, column), walk = found
    last = column + sum((extent - 1) * step for dimension, extent, step in walk if dimension == 1)
    for part, (start, stop) in zip(node.args, node.bounds, strict=True):
        if start <= column and last < stop:
            runs = ((extent, step * (stop - start if dimension == 0 else 1)) for dimension, extent, step in walk)
            return view(part, strided(runs, row * (stop - start) + column - start))
    return None


def narrowed(node: Node, spread: Layout) -> Node | None:
    """The smaller array that `spread` repeats to make this node, if the node is constant along those runs."""
    small = view(node, inverse(spread))
    return small if view(small, spread) is node else None


def apply(op: str, *operands: Operand) -> Node:
    size = next(operand.size for operand in operands if isinstance(operand, Node))
    args = tuple(operand if isinstance(operand, Node) else constant(operand, size) for operand in operands)
    if op in _NEUTRAL and is_number(args[1], _NEUTRAL[op]):
        return args[0]
    if op in ("add", "mul", "and", "or") and is_number(args[0], _NEUTRAL[op]):
        return args[1]
    if (op == "mul" and is_number(args[0], -1)) or (op == "sub" and is_number(args[0], 0)):
        return apply("neg", args[1])
    if op in ("mul", "div") and is_number(args[1], -1):
        return apply("neg", args[0])
    if op == "neg" and (is_number(args[0], 1) or is_number(args[0], -1)):
        return constant(-1 if is_number(args[0], 1) else 1, size)
    if op == "mul" and isinstance(c := args[1], Constant) and type(c.value) in (float, Real):
        inner, factors = opened(args[0])
        if inner == "mul" and factors[1] is c:  # as attention's scale, of which each operand takes the root
            return apply(
                "mul", factors[0], Real(c.value**2, c.value.formula**2) if isinstance(c.value, Real) else c.value**2
            )
    if op == "neg" and opened(args[0])[0] == "neg":
        return opened(args[0])[1][0]
    if op in ("add", "sub") and opened(args[1])[0] == "neg":
        return apply("sub" if op == "add" else "add", args[0], opened(args[1])[1][0])
    if op == "pow" and (power := next((n for n in (2, *_ROOTS) if is_number(args[1], n)), None)):
        return apply("mul", args[0], args[0]) if power == 2 else apply(_ROOTS[power], args[0])
    if op == "where" and isinstance(args[0], Constant) and not isinstance(args[0].value, Real):
        return args[1] if args[0].value else args[2]
    if op == "where" and is_number(args[1], True) and args[1].kind == args[2].kind == torch.bool:
        return apply("or", args[2], args[0])
    if op in ("eq", "ne") and isinstance(args[0], Iota) and isinstance(args[1], Constant) and _is_ignored(args[1]):
        return constant(op == "ne", size)  # no counter is negative
    if op in ("float", "not") and isinstance(args[0], Constant):
        return constant(as_float(args[0].value) if op == "float" else not args[0].value, size)
    if size > 1 and all(isinstance(arg, Constant) for arg in args):
        return view(apply(op, *(view(arg, dense(1)) for arg in args)), strided([(size, 0)]))
    for spread in (spread_of(arg.layout) for arg in args if isinstance(arg, View) and arg.layout.repeats):
        small = [narrowed(arg, spread) for arg in args]
        if all(small):
            return view(apply(op, *filter(None, small)), spread)
    order = _own_order(leading(args))
    return view(Map(size, tuple(view(arg, order) for arg in args), op), inverse(order))


def _is_ignored(label: Constant) -> bool:
    return isinstance(label.value, int) and label.value < 0


def _own_order(node: Node) -> Layout:
    """The permutation that undoes the node's transposes."""
    return inverse(node.layout) if isinstance(node, View) and not node.layout.repeats else dense(node.size)


def fold(op: str, nodes: Sequence[Node]) -> Node:
    return functools.reduce(lambda left, right: apply(op, left, right), nodes)


def addends(node: Node) -> Iterator[Node]:
    if isinstance(node, Map) and node.op == "add":
        for arg in node.args:
            yield from addends(arg)
    else:
        yield node


def opened(node: Node) -> tuple[str, tuple[Node, ...]]:
    """The map that makes this node, seen through any view, and its arguments. The name is empty if it is no map."""
    if isinstance(node, View) and isinstance(node.base, Map):
        return node.base.op, tuple(view(arg, node.layout) for arg in node.base.args)
    return (node.op, node.args) if isinstance(node, Map) else ("", ())


def reduce(op: str, node: Node, spread: Layout, correction: float = 0, *payload: Node) -> Node:
    if spread.size > node.size:
        return Reduce(moving(spread).size, (node, *payload), op, spread, correction)
    if not spread.repeats:
        if op in POSITIONS:
            return constant(0, node.size)
        return apply("div", apply("sub", node, node), 1 - correction) if op == "var" else (node, *payload)[-1]
    order = _own_order(node)
    movable = order != dense(node.size) and (op not in POSITIONS or _keeps_positions(spread, order))
    if movable and (reordered := compose(spread, order)):
        result = reduce(op, view(node, order), spread_of(reordered), correction, *(view(x, order) for x in payload))
        return view(result, inverse(moving(reordered)))
    if op in ("sum", "mean", "max", "min", "logsumexp") and (small := narrowed(node, spread)):
        count = node.size // small.size
        if op == "logsumexp":
            return apply("add", small, apply("log", constant(count, small.size)))
        return apply("mul", small, count) if op == "sum" else small
    if spread.pattern == (True, False) and not payload:
        rows, width = (run.extent for run in spread.runs)
        if row := narrowed(node, spreading((rows, width), (False, True))):  # every row is the same
            return view(reduce(op, row, strided([(width, 0)]), correction), strided([(rows, 0)]))
    return Reduce(moving(spread).size, (node, *payload), op, spread, correction)


def _keeps_positions(spread: Layout, order: Layout) -> bool:
    """Whether the elements that are reduced together are still in their order after the permutation."""
    positions = compose(spreading([run.extent for run in spread.runs], [not kept for kept in spread.pattern]), order)
    return positions is not None and positions == spread_of(positions)


def ranked(node: Node, count: int) -> tuple[Node, Node] | None:
    """If the node indexes the largest or least of rows of `count` elements: each index's row, and its element."""
    if isinstance(node, Top) and node.indices and node.count == count:
        rows = view(node.args[0], spreading((node.size // node.k, node.k, count), (True, False, True)))
        return rows, node.of(node.args[0], indices=False)
    if (
        isinstance(node, Reduce)
        and node.op in POSITIONS
        and node.spread == spreading((node.size, count), (True, False))
    ):
        return node.args[0], reduce(node.op.removeprefix("arg"), node.args[0], node.spread)
    return None


def concat(parts: Sequence[Node], outer: int) -> Node:
    parts = [
        inner
        for part in parts
        for inner in (part.args if isinstance(part, Concat) and part.outer == outer else (part,))
        if part.size
    ]
    width = parts[0].size // outer
    if len(set(parts)) == 1:
        return view(parts[0], spreading((outer, len(parts), width), (True, False, True)))
    lead = leading(parts)
    if isinstance(lead, View) and (sides := split(lead.layout, (outer, lead.size // outer))) and not sides[0].repeats:
        order = inverse(sides[0])
        if order != dense(outer):
            parts = [view(part, _by_rows(order, part.size // outer)) for part in parts]
            size = sum(part.size for part in parts)
            return view(Concat(size, tuple(parts), outer), _by_rows(inverse(order), size // outer))
    return Concat(sum(part.size for part in parts), tuple(parts), outer)


def _by_rows(order: Layout, width: int) -> Layout:
    return strided([*((extent, stride * width) for extent, stride in order.runs), (width, 1)])


def product(args: Sequence[Node], batch: int, rows: int, columns: int, dtype: torch.dtype) -> Node:
    """A batch that shares its right operands is more rows. Inputs that were only widened are read as they are."""
    inputs = {base.dtype for base in map(unviewed, args) if isinstance(base, Input) and base.dtype.is_floating_point}
    if dtype == torch.float32 and len(inputs) == 1:
        dtype = inputs.pop()
    rights = [narrowed(right, spreading((batch, right.size // batch), (False, True))) for right in args[1::2]]
    if batch > 1 and all(rights):
        pairs = zip(args[::2], filter(None, rights), strict=True)
        args, batch, rows = [operand for pair in pairs for operand in pair], 1, batch * rows
    return Product(batch * rows * columns, tuple(args), batch, rows, columns, dtype)


def transposed(node: Node, batch: int, rows: int) -> Node:
    """Of a node seen as [batch, rows, the rest], with its last two dimensions exchanged."""
    width = node.size // (batch * rows)
    return view(node, strided([(batch, rows * width), (width, 1), (rows, width)]))


def sunk(node: Node, layout: Layout) -> Node:
    """`view(node, layout)` with the view moved down to the inputs, so that only what it shows is computed."""

    @functools.cache
    def sink(node: Node, layout: Layout) -> Node:
        plain = view(node, layout)
        if not isinstance(plain, View) or plain.layout.repeats:
            return plain
        match plain.base:
            case Map(op=op, args=args):
                return apply(op, *(sink(arg, plain.layout) for arg in args))
            case Product() as base:
                return _part_of_product(base, plain.layout) or plain
            case Concat() as base:
                return part_of_concat(base, plain.layout, sink) or plain
        return plain

    return sink(node, layout)


def _part_of_product(node: Product, layout: Layout) -> Node | None:
    if isinstance(node, Mixture) or not (found := pieces((node.batch, node.rows, node.columns), layout)):
        return None
    starts, walk = found
    order = [piece.dimension or 0 for piece in walk]
    swapped = order != sorted(order)
    if swapped and order != sorted(order, key=(0, 2, 1).index):
        return None

    def runs(dimension: int, place: int) -> list[tuple[int, int]]:
        return [(piece.extent, piece.step * place) for piece in walk if piece.dimension == dimension]

    batch, rows, columns = (math.prod(extent for extent, _ in runs(dimension, 1)) for dimension in range(3))
    if node.ids and (swapped or runs(1, 1) != [(node.rows, 1)] * (node.rows > 1)):  # its rows are those of the ids
        return None
    args = []
    for left, right in node.terms:
        inner = node.inner(left)
        lefts, rights = node.rows * inner, inner * node.columns
        a = strided([*runs(0, lefts), *runs(1, inner), (inner, 1)], starts[0] * lefts + starts[1] * inner)
        b = strided([*runs(0, rights), (inner, node.columns), *runs(2, 1)], starts[0] * rights + starts[2])
        left, right = view(left, a), view(right, b)
        args += [transposed(right, batch, inner), transposed(left, batch, rows)] if swapped else [left, right]
    return product(args, batch, *((columns, rows) if swapped else (rows, columns)), node.dtype)


def part_of_concat(node: Concat, layout: Layout, cut: Callable[[Node, Layout], Node] = view) -> Node | None:
    """The view as a concatenation of views of the parts, if it takes adjacent columns of any choice of rows."""
    found = pieces((node.outer, node.width), layout)
    if not found or [(p.dimension, p.step) for p in found[1] if p.dimension == 1 or p is found[1][-1]] != [(1, 1)]:
        return None
    (row, first), (*walk, (_, width, _)) = found
    parts = []
    for part, (start, stop) in zip(node.args, node.bounds, strict=True):
        if (kept := min(stop, first + width) - max(start, first)) > 0:
            runs = [*((extent, step * (stop - start)) for _, extent, step in walk), (kept, 1)]
            parts.append(cut(part, strided(runs, row * (stop - start) + max(first - start, 0))))
    return concat(parts, layout.size // width)


def rebuilt(node: Node, args: Sequence[Node]) -> Node:
    if tuple(args) == node.args:
        return node
    match node:
        case Map():
            return apply(node.op, *args)
        case View():
            return view(args[0], node.layout)
        case Reduce():
            return reduce(node.op, args[0], node.spread, node.correction, *args[1:])
        case Concat():
            return concat(args, node.outer)
        case Product() if not isinstance(node, Mixture):
            return product(args, node.batch, node.rows, node.columns, node.dtype)
    return type(node)(node.size, tuple(args), *(getattr(node, field.name) for field in fields(node)[2:]))


def rewrite(graph: Graph, rule: Callable[[Node], Node | None]) -> Graph:
    """Applies a rule once to each node, from the inputs up. What replaces a node takes its name and precision."""
    new: dict[Node, Node] = {}
    names, rounded = dict(graph.names), dict(graph.rounded)
    for node in graph.nodes:
        current = rebuilt(node, [new[arg] for arg in node.args])
        new[node] = rule(current) or current
        if node in names:
            names.setdefault(bearer(new[node]), names[node])
        if node in rounded:
            rounded.setdefault(new[node], rounded[node])
    return replace(graph, names=names, rounded=rounded).returning(new[output.node] for output in graph.outputs)
