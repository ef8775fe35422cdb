"""Rules for slices: of a product, which become products of their own, and of a gradient, which are put together."""

from itertools import islice, pairwise

from coda_agent.graph.algebra import addends, concat, fold, rewrite, sunk, view
from coda_agent.graph.layout import Layout, columns, compose, dense, inverse, places, strided
from coda_agent.graph.nodes import Concat, Graph, Map, Narrow, Node, Product, View, is_number, rows_of, unviewed

_MOST_SLICES = 16


def join_slices(node: Node) -> Node | None:
    """Autograd pads each slice's gradient with zeros, and adds them. They are the parts of one concatenation."""
    terms = list(islice(addends(node), _MOST_SLICES + 1))
    padded = [term for term in terms if isinstance(term, Concat) and any(is_number(part, 0) for part in term.args)]
    if not 2 <= len(padded) <= len(terms) <= _MOST_SLICES or len({term.outer for term in padded}) > 1:
        return None
    outer, cuts = padded[0].outer, sorted({0, *(stop for term in padded for _, stop in term.bounds)})
    ranges = (columns(outer, cuts[-1], start, stop) for start, stop in pairwise(cuts))
    whole = concat([fold("add", [view(term, each) for term in padded]) for each in ranges], outer)
    return fold("add", [whole, *(term for term in terms if term not in padded)])


def slice_products(graph: Graph, is_narrow: Narrow) -> Graph:
    def rule(node: Node) -> Node | None:
        if isinstance(node, Map):  # arithmetic on a concatenation that no tile holds whole is done part by part
            for arg in node.args:
                if isinstance(arg, Concat) and not is_narrow(arg.width, arg.outer == rows_of(arg)):
                    return _in_parts(node, arg.outer, [0, *(stop for _, stop in arg.bounds)])
        if not _is_of_product(node):
            return None
        assert isinstance(node, View)
        wide, rest = _cover(node, is_narrow)
        if wide == dense(node.base.size) and node.size == node.base.size:
            return sunk(node.base, node.layout) if node not in returned and node.base not in operands else None
        return view(sunk(node.base, wide), rest)

    # Where a product is returned whole as well, it is stored from the same parts.
    cuts: dict[Node, set[int]] = {}
    for node in graph.nodes:
        if isinstance(node, View) and _is_of_product(node):
            rows, wide = rows_of(node.base), _cover(node, is_narrow)[0]
            width, stop = node.base.size // rows, wide.offset + wide.size // rows
            if wide.size < node.base.size and stop <= width and wide == columns(rows, width, wide.offset, stop):
                cuts.setdefault(node.base, {0, width}).update((wide.offset, stop))
    # A product reads either order from memory, so what one reads as it is need not be computed again, transposed.
    operands = {arg for node in graph.nodes if isinstance(node, Product) for arg in node.args}
    returned = [output.node for output in graph.outputs]
    whole = (_in_parts(node, rows_of(node), sorted(cuts[node])) if node in cuts else node for node in returned)
    return rewrite(graph.returning(whole), rule)


def _is_of_product(node: Node) -> bool:
    return isinstance(node, View) and unviewed(node).depth > 0 and node.size > 1 and not node.layout.repeats


def _cover(node: View, is_narrow: Narrow) -> tuple[Layout, Layout]:
    """The view as two: a slice of whole heads in the product's own order, and then what a block can do on chip."""
    order = inverse(node.layout)
    runs = sorted(node.layout.runs, key=lambda run: -run.stride)
    *outer, (extent, stride) = runs
    width, head = node.base.size // rows_of(node.base), outer[-1].stride if outer else node.base.size
    span = 2 * extent if stride == 2 else extent
    if head < width and width % head == 0 and is_narrow(head, False):
        span = head
    elif stride > 2 or (stride == 2 and width % 2):
        return strided(runs, node.layout.offset), inverse(order)
    start = node.layout.offset % (head if span == head else stride)
    steps = places([*(run.extent for run in outer), span])
    inner = strided([*((run.extent, step) for run, step in zip(outer, steps, strict=False)), (extent, stride)], start)
    rest = compose(inner, inverse(order))
    wide = strided([*outer, (span, 1)], node.layout.offset - start)
    return (wide, rest) if rest else (node.layout, dense(node.size))


def _in_parts(node: Node, outer: int, cuts: list[int]) -> Node:
    return concat([sunk(node, columns(outer, cuts[-1], start, stop)) for start, stop in pairwise(cuts)], outer)
