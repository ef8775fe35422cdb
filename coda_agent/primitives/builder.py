"""Builds the IR. It brings each value to where it is used: on chip, or in memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import sympy

from coda_agent.primitives import forms, ir
from coda_agent.primitives.fitting import WIDEN, broadcast, divides, must_spread
from coda_agent.primitives.groups import GROUP, SPREAD, group_count
from coda_agent.primitives.ir import Block, Buffer, IndexCheck, Kind, Node, Op, Scalar, Tile, Vector, View
from coda_agent.primitives.lanes import MAX_SPAN, padded
from coda_agent.primitives.rows import ROW, is_of_rows, reshaped, waits_for
from coda_agent.primitives.sizes import formula_of
from coda_agent.primitives.strides import may_overlap
from coda_agent.primitives.values import Derived, Misuse, Products, describe, formula, unquantized

MAX_BRANCHES = 1000
MOST_VIEWS_REDONE, MOST_NODES_REDONE = 3, 12

Type = Scalar | Vector | Tile


class Builder:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.open = False
        self.checks: list[IndexCheck] = []
        self.guards: list[ir.Guard] = []
        self.branches: dict[sympy.Expr, int] = {}
        self.line = 0
        self.written_by: dict[Buffer, int] = {}
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self._computed: dict[Node, Buffer] = {}

    def node(self, op: Op, operands: Sequence[Node], type: Type, attribute: Any = None, formula: Any = None) -> Node:
        """The one node for this computation: what a program says twice is computed once."""
        key = (op, tuple(operands), type, repr(attribute) if op is ir.CONSTANT else attribute)
        return self._nodes.setdefault(key, Node(op, tuple(operands), type, attribute, self.line, formula))

    def note(self, formula: sympy.Expr) -> sympy.Expr:
        """Keep a formula if it may take another form at other sizes."""
        if formula.free_symbols and forms.branches(formula):
            self.branches.setdefault(formula, self.line)
        if forms.parts(formula) > forms.MAX_PARTS or len(self.branches) > MAX_BRANCHES:
            limits = f"{forms.MAX_PARTS} parts in one formula, and {MAX_BRANCHES:,} formulas that branch"
            raise Misuse(f"arithmetic on sizes has at most {limits}")
        return formula

    def block(self, name: str) -> Block:
        if not self.open:
            hint = "Move it inside `with gemm(...) as acc:` or `with tiles(x) as t:`."
            raise Misuse(f"`{name}` works only inside a block", hint)
        return self.blocks[-1]

    def tile_type(self, kind: Kind, by_row: bool, width: int | None, repeats: bool = False) -> Tile:
        return Tile(kind, len(self.blocks) - 1, by_row, width, repeats)

    def operand(self, value: Any) -> Node:
        """A value that arithmetic can use, as a node."""
        if isinstance(value, Node):
            ended = isinstance(value.type, Tile) and (not self.open or value.type.block < len(self.blocks) - 1)
            return self._after_its_block(value) if ended else value
        if isinstance(value, View):
            unquantized(value)
            if value.buffer.computed and not value.steps and isinstance(value.buffer.computed.type, Vector):
                return value.buffer.computed
            type = Vector(ir.kind_of(value.dtype), value.shape, self.written_by.get(value.buffer, -1))
            return self.node(ir.READ, (), type, value)
        if isinstance(value, Derived):
            return Node(ir.SIZE, (), Scalar(_kind_of_number(value.value)), value.value, self.line, formula(value))
        if isinstance(value, int | float):
            return self.node(ir.CONSTANT, (), Scalar(_kind_of_number(value)), value, formula_of(value))
        hint = "A product opens a block: `with gemm(a @ b) as acc:`." if isinstance(value, Products) else ""
        raise Misuse(f"{{it}} is {describe(value)}, which arithmetic cannot use", hint, value)

    def memory(self, value: Any) -> View:
        """A tensor in memory. A computed vector gets a buffer."""
        if isinstance(value, View):
            return unquantized(value)
        node = self.operand(value)
        if isinstance(node.type, Tile):
            hint = "Use it as it is, or `store` it and use the result after this block."
            raise Misuse("{it} is already on chip, not a tensor in memory", hint, value)
        dtype = node.attribute if node.op.name == "cast" else ir.DEFAULT_DTYPES[node.kind]
        buffer = self._computed.setdefault(node, Buffer(node.shape, dtype, computed=node))
        self.written_by[buffer] = node.type.after if isinstance(node.type, Vector) else -1
        return View(buffer, node.shape)

    def finished(self, value: Any) -> View:
        """A tensor in memory that the open block may read."""
        view = self.memory(value)
        if self.open and self.written_by.get(view.buffer) == len(self.blocks) - 1:
            if not view.buffer.computed:
                hint = "Inside this block, use the value that you stored."
                raise Misuse("{it} is in memory only after this block", hint, value)
            hint = (
                "Of its own statistics, a block can use those of rows (but no top-k), bare or through `per_row`, and "
                f"those of groups up to {MAX_SPAN} wide. Store what you need, and use this one in a later block."
            )
            raise Misuse("{it} is complete only after this block", hint, value)
        return view

    def on_chip(self, value: Any) -> Node:
        """A value that the open block can use without being told how it lines up with the tile."""
        node = self.operand(value)
        if not isinstance(node.type, Vector):
            return node
        if own := self.own_statistic(node):
            return own
        view = self.finished(value)
        if math.prod(view.shape) != 1:
            hint = "Say how it lines up with the tile: `tile(...)`, `per_row(...)` or `per_column(...)`."
            raise Misuse(f"{{it}} is {describe(value)}, not a value on chip", hint, value)

        def one(view: View) -> Node:
            type = self.tile_type(ir.kind_of(view.dtype), False, None)
            return self.node(ir.LOAD, (), type, view.then("reshape", (1, 1)))

        return self.load(value, one)

    def load(self, value: Any, load_view: Callable[[View], Node]) -> Node:
        """A tensor, on chip. Plain arithmetic on tensors is redone there, which saves the launch to compute it."""

        def through(view: View, steps: Sequence[Any], depth: int) -> Node:
            for step, arguments in steps:
                view = view.then(step, *arguments)
            if not (root := view.buffer.computed) or not self._can_redo(root, depth):
                return load_view(view)
            return self.rebuild(root, lambda leaf: through(leaf.attribute, view.steps, depth + 1))

        return through(self.finished(value), (), int(isinstance(value, View)))

    def _can_redo(self, root: Node, depth: int) -> bool:
        """Whether it is elementwise, on tensors that still hold what they did. Behind views, only a little is."""

        def unchanged(read: Node) -> bool:
            assert isinstance(read.type, Vector)
            since = self.blocks[read.type.after + 1 : len(self.blocks) - self.open]
            return not any(may_overlap(read.attribute, store.target) for block in since for store in block.stores)

        nodes = [node for node in ir.walk([root]) if isinstance(node.type, Vector)]
        little = not depth or (depth <= MOST_VIEWS_REDONE and len(nodes) <= MOST_NODES_REDONE)
        return bool(nodes) and little and all(n.op.elementwise or (n.op is ir.READ and unchanged(n)) for n in nodes)

    def own_statistic(self, root: Node) -> Node | None:
        """On chip, a vector that is arithmetic on the open block's own row statistics. None for any other value."""
        index = len(self.blocks) - 1
        if not self.open or not waits_for(root, index) or not is_of_rows(root, self.blocks[index], index):
            return None

        def by_row(view: View) -> Node:
            type = self.tile_type(ir.kind_of(view.dtype), True, None)
            return self.node(ir.LOAD, (), type, view.then("reshape", (self.blocks[-1].rows, 1)))

        def load(leaf: Node) -> Node:
            if not waits_for(leaf, index):
                return self.load(leaf, by_row)
            if vector := reshaped(leaf):
                return self.rebuild(vector, load)
            return self.node(ROW, (), self.tile_type(leaf.kind, True, None), leaf)

        return self.rebuild(root, load)

    def whole_tile(self, value: Any, name: str) -> Node:
        """A value with a definite width: the block's own, where it had none."""
        width = self.block(name).width
        return self.fitted(self.on_chip(value), width, value)

    def fitted(self, node: Node, width: int, culprit: Any) -> Node:
        """The node, given this width unless it has a definite one."""
        if node.definite:
            return node
        if node.width is not None and not divides(node.width, width):
            raise Misuse(f"{{it}} has {node.width} columns, which do not repeat evenly across {width}", "", culprit)
        by_row = isinstance(node.type, Tile) and node.type.by_row
        return self.node(WIDEN, (node,), self.tile_type(node.kind, by_row, width), width)

    def spread(self, node: Node) -> Node:
        assert isinstance(node.type, Tile) and node.type.grouped
        wide = node.type.grouped
        assert isinstance(wide.type, Tile)
        return self.node(SPREAD, (node, wide), replace(wide.type, kind=node.kind, by_row=True), node.span)

    def align(self, values: Sequence[Any]) -> list[Node]:
        """Operands of one elementwise operation, brought to the same place and width."""
        nodes = [self.operand(value) for value in values]
        if any(isinstance(node.type, Tile) for node in nodes):
            return self._align_tiles([self.on_chip(value) for value in values], values)
        shape = broadcast([node.shape for node in nodes])
        return [
            self.operand(self.memory(node).then("expand", shape))
            if isinstance(node.type, Vector) and node.shape != shape
            else node
            for node in nodes
        ]

    def combine(self, op: Op, nodes: Sequence[Node], kind: Kind, attribute: Any = None, formula: Any = None) -> Node:
        """An elementwise operation on aligned operands."""
        tiles = [node.type for node in nodes if isinstance(node.type, Tile)]
        vectors = [node.type for node in nodes if isinstance(node.type, Vector)]
        type: Type = Scalar(kind)
        if vectors:
            type = Vector(kind, vectors[0].shape, max(vector.after for vector in vectors))
        if tiles:
            wide = [tile for tile in tiles if tile.width is not None]
            width = math.lcm(*(tile.width or 0 for tile in wide)) if wide else None
            width = next((tile.width for tile in wide if tile.width == width), width)  # which has its formula
            repeats = bool(wide) and all(tile.repeats for tile in wide)
            grouped, span = next(((tile.grouped, tile.span) for tile in wide if tile.grouped), (None, 1))
            type = Tile(kind, tiles[0].block, any(tile.by_row for tile in tiles), width, repeats, grouped, span)
        return self.node(op, nodes, type, attribute, formula)

    def rebuild(self, root: Node, replace_leaf: Callable[[Node], Node]) -> Node:
        """The same elementwise arithmetic, over other leaves."""
        built: dict[Node, Node] = {}

        def is_leaf(node: Node) -> bool:
            if isinstance(node.type, Scalar) or not node.op.elementwise:
                built[node] = node if isinstance(node.type, Scalar) else replace_leaf(node)
            return node in built

        for node in ir.walk([root], is_leaf):
            operands = self.align([built[operand] for operand in node.operands])
            built[node] = self.combine(node.op, operands, node.kind, node.attribute)
        return built[root]

    def reduced(self, reduction: ir.Reduction, shape: ir.Shape, after: int) -> Node:
        statistic = reduction.statistic
        node = Node(ir.REDUCED, (), Vector(statistic.kind, (*shape, *statistic.shape), after), reduction, self.line)
        return self._nodes.setdefault((statistic, reduction.axis, reduction.operands, reduction.span), node)

    @property
    def statistics(self) -> list[Node]:
        return [node for node in self._nodes.values() if node.op is ir.REDUCED]

    def reduced_groups(self, statistic: ir.Statistic, operands: Sequence[Node], span: int) -> Node:
        value, *payload = operands
        assert isinstance(value.type, Tile) and value.type.width is not None
        shape = (*self.blocks[value.type.block].row_shape, group_count(value.type.width, span))
        span = min(span, padded(max(value.type.width, 1)))  # a row's only group needs no room for more
        return self.reduced(ir.Reduction(statistic, "group", value, span, tuple(payload)), shape, value.type.block)

    def _after_its_block(self, root: Node) -> Node:
        def finish(leaf: Node) -> Node:
            if leaf.op is not GROUP:
                hint = (
                    "Keep it with `kept = store(...)` inside its block, and use that; a later block reads `tile(kept)`."
                )
                raise Misuse("{it} lived on chip, in a block that has ended", hint, root)
            return self.reduced_groups(leaf.attribute[0], leaf.operands, leaf.attribute[1])

        return self.rebuild(root, finish)

    def _covering(self, root: Node, width: int) -> Node:
        """A `per_group` load, or arithmetic on such loads, at any width that has so many groups. Others stay."""

        def resized(leaf: Node) -> Node:
            assert isinstance(leaf.type, Tile)
            return self.node(leaf.op, (), replace(leaf.type, width=width), leaf.attribute) if leaf.width else leaf

        if root.width == width or not root.definite:
            return root
        leaves = [node for node in ir.walk([root]) if node.width and not node.op.elementwise]
        fits = all(n.op is ir.LOAD_GROUPS and n.attribute.shape[1] == group_count(width, n.span) for n in leaves)
        return self.rebuild(root, resized) if fits else root

    def _align_tiles(self, nodes: list[Node], values: Sequence[Any]) -> list[Node]:
        while narrow := next((node for node in nodes if must_spread(node, nodes)), None):
            nodes = [self.spread(node) if node is narrow else node for node in nodes]
        widths = [node.width or 0 for node in nodes if node.definite]
        for choice in widths if len(set(widths)) > 1 else ():
            covering = [self._covering(node, choice) for node in nodes]
            if all(node.width == choice for node in covering if node.definite):
                nodes, widths = covering, [choice]
                break
        width = next(iter(widths), None)
        for node, value in zip(nodes, values, strict=True):
            if width is None or node.width is None or node.width == width:
                continue
            if node.definite or not divides(node.width, width):
                hint = "`pairs` and `halves` give values of half the width; `interleave` and `join` restore it."
                hint = "One number for each row is `per_row`." if node.width == 1 else hint
                raise Misuse(f"{{it}} has {node.width} columns, but meets a value of {width}", hint, value)
        return nodes


def _kind_of_number(number: float) -> Kind:
    return "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"
