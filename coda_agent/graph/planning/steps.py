"""How a block gets each value: from its accumulator, by a primitive on other values, or from memory."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from coda_agent.graph.algebra import opened, part_of_concat, view
from coda_agent.graph.layout import Layout, columns, dense, moving, pieces, split, spreading, strided
from coda_agent.graph.nodes import (
    Concat,
    Constant,
    Dropout,
    Input,
    Iota,
    Lookup,
    Map,
    Mixture,
    Narrow,
    Node,
    Pick,
    Product,
    Reduce,
    Statistic,
    Top,
    View,
    layout_of,
    reductions_in,
    rows_of,
    unviewed,
    walk,
)

# The widest rows that stay on chip. Wider ones are better stored by the program, which may round them to 16 bits.
WIDEST_PRODUCT, WIDEST_TILES = 4096, 16384
_IGNORED = -100  # the label that `pick` ignores unless told otherwise


@dataclass(frozen=True)
class Frame:
    """The shape of a block. `batch` is 0 where it has no product. `owner` is its experts' ids, or its `combine`."""

    rows: int
    width: int
    batch: int = 0
    owner: Node | None = None


def frame_of(product: Product) -> Frame:
    owner = product if isinstance(product, Mixture) else product.ids
    return Frame(product.batch * product.rows, product.columns, product.batch, owner)


@dataclass(frozen=True)
class Access:
    """An array in memory, as [rows, columns]."""

    source: Node
    rows: Layout
    columns: Layout
    offset: int

    @property
    def layout(self) -> Layout:
        return strided((*self.rows.runs, *self.columns.runs), self.offset)


@dataclass(frozen=True)
class Step:
    """One primitive. `args` are on chip, `reads` are in memory, and `numbers` and `options` follow them."""

    call: str
    args: tuple[Node, ...] = ()
    reads: tuple[Access, ...] = ()
    numbers: tuple[Any, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class State:
    """What the blocks so far have left in memory."""

    vectors: set[Node]
    is_narrow: Narrow
    whole_rows: bool  # whether a block uses its own row statistics
    finished: frozenset[Node] = frozenset()

    def on_chip(self, node: Node) -> Iterator[Node]:
        """What the block that computes this value may have to hold."""

        def below(node: Node) -> Iterable[Node]:
            opaque = isinstance(node, Product | Lookup) or (isinstance(node, Statistic) and not self.is_group(node))
            return () if opaque or node in self.finished else node.args

        return (found for found in walk([node], below) if found not in self.finished)

    def products_in(self, node: Node) -> list[Product]:
        """The products that this value would need, the latest first."""
        return sorted((n for n in self.on_chip(node) if isinstance(n, Product)), key=lambda product: -product.depth)

    def is_between(self, node: Statistic) -> bool:
        """Whether it is a whole vector's statistic, which needs no block."""
        return isinstance(node, Reduce) and node.size == 1 and self.vectors.issuperset(node.args)

    def is_group(self, node: Statistic) -> bool:
        """Whether it is ready in its own block."""
        if not isinstance(node, Reduce) or node.spread.pattern != (True, False):
            return False
        return self.is_narrow(node.count, node.size <= rows_of(node.args[0]))

    def is_row(self, node: Statistic) -> bool:
        """Whether it is ready in a block that keeps its whole rows on chip."""
        if not self.whole_rows or not isinstance(node, Reduce) or node.spread.pattern != (True, False):
            return False
        products = {product for arg in node.args for product in self.products_in(arg) if type(product) is Product}
        if any(product.ids or product.dtype == torch.float32 for product in products):
            return False
        return node.count * len(products) <= WIDEST_PRODUCT and node.count <= WIDEST_TILES

    def can_join(self, node: Concat) -> bool:
        """Whether halving its heads again and again arrives at its parts."""
        unit = math.gcd(*(stop for _, stop in node.bounds))
        return (node.width // unit).bit_count() == 1 and self.is_narrow(node.width, node.outer <= rows_of(node))


@dataclass
class Scope:
    state: State
    frame: Frame
    steps: dict[Node, Step] = field(default_factory=dict)

    def walk(self, roots: Iterable[Node]) -> Iterator[Node]:
        return walk(roots, lambda node: self.step(node).args)

    def products(self, roots: Iterable[Node]) -> list[Product]:
        return [n for n in self.walk(roots) if isinstance(n, Product) and self.step(n).call == "accumulator"]

    def step(self, node: Node) -> Step:
        if node not in self.steps:
            self.steps[node] = self._step(node)
        return self.steps[node]

    def _step(self, node: Node) -> Step:
        if not self._in_memory(node):
            match node:
                case Constant():
                    return Step("number", numbers=(node.value,))
                case Product() if frame_of(node) == self.frame:
                    return Step("accumulator")
                case Map():
                    return Step(node.op, node.args)
                case Dropout():
                    return Step("dropout", node.args)
                case Reduce() if self.state.is_group(node):
                    return Step(f"group_{node.op}", node.args, numbers=(node.count,), options=_correction(node))
                case Reduce():
                    return Step(f"row_{node.op}", node.args, options=_correction(node))
                case Concat() if node.outer % self.frame.rows == 0 and self.state.can_join(node):
                    return _join(node)
        base, layout = (node, dense(node.size)) if node in self.state.finished else (unviewed(node), layout_of(node))
        return self._view(base, layout) or self._load(base, layout)

    def _in_memory(self, node: Node) -> bool:
        if isinstance(node, Input) or node in self.state.finished:
            return True
        if isinstance(node, Statistic):
            return not self._is_ready(node)
        if node in self.state.vectors and not isinstance(node, View) and (reductions := reductions_in(node)):
            return not any(self._is_ready(reduction) for reduction in reductions)
        return False

    def _is_ready(self, node: Statistic) -> bool:
        """Whether this block can compute the reduction and use it too."""
        if node in self.state.finished or not (self.state.is_group(node) or self._is_row(node)):
            return False
        frames = [frame_of(product) for arg in node.args for product in self.state.products_in(arg)]
        fits = node.size % self.frame.rows == 0 and (self.frame.rows * self.frame.width) % node.args[0].size == 0
        return fits and (self.frame in frames or not frames)

    def _is_row(self, node: Statistic) -> bool:
        return node.size == self.frame.rows and not self.state.is_group(node) and self.state.is_row(node)

    def _view(self, base: Node, layout: Layout) -> Step | None:
        """A step other than a plain load, where there is one."""
        access = self.access(base, layout)
        if isinstance(base, Iota) and access:
            return Step("index", reads=(access,))
        if isinstance(base, View) and access and (step := self._short_groups(base, access)):
            return step
        if isinstance(base, Lookup) and base not in self.state.finished:
            return self._lookup(base, layout) or self._split(base, layout)
        if self._in_memory(base):
            return None if access and _loader(access.columns) else self._split(base, layout)
        if layout == dense(base.size):
            return None
        ready = list(filter(self._is_ready, reductions_in(base)))
        if ready and layout == spreading((base.size, layout.size // base.size), (True, False)):
            if base.size == self.frame.rows and all(map(self._is_row, ready)):
                return Step("same", (base,))
            if any(r.args[0].size == layout.size for r in ready):
                return Step("spread", (base,))
        if self.state.products_in(base) or ready:
            return self._split(base, layout) if self._splits_down_to(base, layout) else None
        # Arithmetic on what is in memory is done on chip, after the loads.
        if isinstance(base, Map):
            return Step(*opened(view(base, layout)))
        part = part_of_concat(base, layout) if isinstance(base, Concat) else None
        return Step("same", (part,)) if isinstance(part, Concat) and self.state.can_join(part) else None

    def _short_groups(self, repeated: View, access: Access) -> Step | None:
        """For an entry that is repeated over each group, and then cut to a width that the groups do not divide."""
        small, span, width = repeated.base, repeated.layout.runs[-1].extent, access.columns.size
        if repeated.layout != spreading((small.size, span), (True, False)) or access.columns != dense(width):
            return None
        if access.offset or any(stride % span for _, stride in access.rows.runs):
            return None
        rows, groups = strided((n, stride // span) for n, stride in access.rows.runs), (width + span - 1) // span
        if small.size == self.frame.rows * groups and any(map(self._is_ready, reductions_in(small))):
            return Step("spread", (small,))
        return Step("per_group", reads=(Access(small, rows, spreading((groups, span), (True, False)), 0),))

    def _halved(self, layout: Layout) -> tuple[Layout, int, int] | None:
        """The layout of which this takes one half of each head, the head's width, and which half it takes."""
        if not layout.runs or layout.size % self.frame.rows:
            return None
        *outer, (extent, stride) = layout.runs
        if stride == 2:
            side = layout.offset % 2
            return strided([*outer, (2 * extent, 1)], layout.offset - side), 2, side
        head, width = 2 * extent, layout.size // self.frame.rows
        if stride != 1 or not outer or outer[-1].stride % head or layout.offset % extent or width % extent:
            return None
        side = layout.offset // extent % 2
        wider = strided([*outer, (head, 1)], layout.offset - side * extent)
        return (wider, head, side) if self.state.is_narrow(head, extent == width) else None

    def _splits_down_to(self, base: Node, layout: Layout) -> bool:
        while found := self._halved(layout):
            layout = found[0]
        return layout == dense(base.size)

    def _split(self, base: Node, layout: Layout) -> Step | None:
        if len(layout.runs) > 1 and layout.runs[-1] == (2, 0):  # each entry twice, as for a pair's cosine
            half = view(base, strided(layout.runs[:-1], layout.offset))
            return Step("interleave", (half, half))
        found = self._halved(layout)
        if found is None or not pieces([base.size], found[0]):
            return None
        wider, head, side = found
        return Step("split", (view(base, wider),), numbers=(head, side))

    def _lookup(self, base: Lookup, layout: Layout) -> Step | None:
        table, positions = base.args
        access, found = self.access(base, layout), pieces((positions.size, base.width), layout)
        if not access or not found or access.columns.pattern not in ((), (False,), (True,), (False, True)):
            return None
        (first, column), across = found[0], moving(access.columns)
        if any(stride % base.width for _, stride in access.rows.runs) or any(s >= base.width for _, s in across.runs):
            return None
        chosen = strided(((extent, stride // base.width) for extent, stride in access.rows.runs), first)
        labels = self.read(view(positions, chosen))
        entries = view(table, strided([(table.size // base.width, base.width), *across.runs], column))
        return Step("table", reads=(self.read(entries, table.size // base.width), labels))

    def access(self, source: Node, layout: Layout, rows: int = 0) -> Access | None:
        rows = rows or self.frame.rows
        sides = split(layout, (rows, layout.size // rows)) if layout.size % rows == 0 else None
        return Access(source, sides[0], sides[1], layout.offset) if sides else None

    def read(self, node: Node, rows: int = 0) -> Access:
        """The node in memory, through its view if that lines up with the rows."""
        rows = rows or self.frame.rows
        direct = self.access(node.base, node.layout, rows) if isinstance(node, View) else None
        return direct or Access(node, strided([(rows, node.size // rows)]), dense(node.size // rows), 0)

    def _load(self, base: Node, layout: Layout) -> Step:
        access = self.access(base, layout) or self.read(view(base, layout))
        call = _loader(access.columns) or "copy"
        if call in ("tile", "table") and not any(access.rows.pattern):
            call = "per_column"
        return Step("scalar" if not any(layout.pattern) else call, reads=(access,))


def _loader(across: Layout) -> str | None:
    patterns = {(): "per_row", (False,): "per_row", (True,): "tile", (False, True): "table", (True, False): "per_group"}
    return patterns.get(across.pattern)


def _correction(node: Reduce) -> tuple[tuple[str, Any], ...]:
    return (("correction", node.correction),) if node.correction else ()


def _join(node: Concat) -> Step:
    half = node.width // 2
    layouts = [columns(node.outer, node.width, start, start + half) for start in (0, half)]
    sides = tuple(part_of_concat(node, layout) or view(node, layout) for layout in layouts)
    return Step("interleave", sides) if half == 1 else Step("join", sides, numbers=(node.width,))


def reduction_step(node: Statistic, scope: Scope) -> Step | None:
    """The primitive that leaves this reduction in memory after the block, if the block's rows suit it."""
    rows, value = scope.frame.rows, node.args[0]
    if isinstance(node, Pick):
        ignore = () if node.ignore == _IGNORED else (("ignore", node.ignore),)
        return Step("pick", (value,), (scope.read(node.args[1]),), options=ignore) if node.size == rows else None
    if isinstance(node, Top):
        runs, options = node.size // node.k, () if node.largest else (("largest", False),)
        if runs == rows:
            return Step("row_topk", node.args, numbers=(node.k,), options=options)
        return None if runs % rows else Step("group_topk", node.args, numbers=(node.count, node.k), options=options)
    assert isinstance(node, Reduce)
    if node.spread.pattern == (False, True):
        return Step(f"column_{node.op}", node.args, options=_correction(node)) if node.count == rows else None
    if node.spread.pattern not in ((True, False), (False,)):
        return None
    if node.size == rows:
        return Step(f"row_{node.op}", node.args, options=_correction(node))
    if node.size % rows == 0:
        return Step(f"group_{node.op}", node.args, numbers=(node.count,), options=_correction(node))
    return None
