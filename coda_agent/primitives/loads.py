"""The primitives that bring tensors on chip, each saying how a tensor lines up with the tile."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from coda_agent.primitives import ir
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.groups import group_count
from coda_agent.primitives.ir import Block, IndexCheck, Node, Scalar, Tile, Vector, View
from coda_agent.primitives.registry import primitive
from coda_agent.primitives.sizes import formula_of
from coda_agent.primitives.values import Misuse, describe, whole_number


def _squeezed(shape: ir.Shape) -> ir.Shape:
    return tuple(size for size in shape if size != 1)


def by_rows(view: View, block: Block, columns: int) -> View | None:
    """The tensor as [rows, columns], if all but its last dimension are the block's rows or broadcast to them."""
    leading, rows = view.shape[:-1], block.row_shape
    if len(leading) > len(rows) and not _squeezed(leading):
        view, leading = view.then("reshape", (columns,)), ()
    flattened = min(len(_squeezed(leading)), len(_squeezed(rows))) <= 1 and math.prod(leading) == block.rows
    if not flattened and _squeezed(leading) != _squeezed(rows):
        broadcasts = all(size in (1, row) for size, row in zip(leading[::-1], rows[::-1], strict=False))
        if len(leading) > len(rows) or not broadcasts:
            return None
        view = view.then("expand", (*rows, columns))
    return view.then("reshape", (block.rows, columns))


def _load(build: Builder, value: Any, name: str, load_view: Callable[[View, Block], Node]) -> Node:
    block, node = build.block(name), build.operand(value)
    return node if isinstance(node.type, Scalar) else build.load(value, lambda view: load_view(view, block))


def _node(build: Builder, view: View, by_row: bool, width: int | None, repeats: bool = False, *row: Node) -> Node:
    return build.node(ir.LOAD, row, build.tile_type(ir.kind_of(view.dtype), by_row, width, repeats), view)


@primitive("tiles")
def tile(build: Builder, x: Any) -> Node:
    """The part of `x`, [rows, columns], that lies under this tile. Leading dimensions broadcast as in PyTorch, here and
    in `per_row` and `per_group`, at no cost: `tile(gate[:, None])` is a vector for each sequence of a [B, T] block."""

    def load(view: View, block: Block) -> Node:
        matrix = by_rows(view, block, view.shape[-1]) if view.shape else None
        if matrix is None:
            hint = "A vector is loaded with `per_row` or `per_column`, and one for each sequence as `tile(v[:, None])`."
            raise Misuse(f"{{it}} is {view}, but this block is {[*block.row_shape, block.width]}", hint, x)
        return _node(build, matrix, True, matrix.shape[1])

    return _load(build, x, "tile", load)


@primitive("vectors")
def per_row(build: Builder, v: Any) -> Node:
    """`v`, one number for each row."""

    def load(view: View, block: Block) -> Node:
        column = by_rows(view.then("reshape", (*view.shape, 1)), block, 1)
        if column is None and view.shape[-1:] == (1,):
            column = by_rows(view, block, 1)
        if column is None:
            hint = "One number for each column is `per_column`; a matrix is `tile`."
            raise Misuse(f"{{it}} is {view}, but this block's rows are {list(block.row_shape)}", hint, v)
        return _node(build, column, True, None)

    return build.own_statistic(build.operand(v)) or _load(build, v, "per_row", load)


@primitive("vectors")
def per_column(build: Builder, v: Any) -> Node:
    """`v`, one number for each column. A shorter vector repeats, once for each head."""

    def load(view: View, block: Block) -> Node:
        if len(_squeezed(view.shape)) > 1:
            hint = "A matrix is `tile`, and a vector for each sequence `tile(v[:, None])`. `v.flatten()` joins rows."
            raise Misuse(f"`per_column` takes a vector, but {{it}} is {view}", hint, v)
        length = math.prod(view.shape)
        return _node(build, view.then("reshape", (1, length)), False, length, True)

    return _load(build, v, "per_column", load)


@primitive("vectors")
def per_group(build: Builder, v: Any, width: Any = None) -> Node:
    """`v`, [rows, groups] or [groups], each entry covering `width` adjacent columns: by default, an equal share.
    Given a `width`, the last group may be short."""

    def load(view: View, block: Block) -> Node:
        groups = view.shape[-1] if view.shape else 1
        by_row = len(view.shape) > 1
        matrix = by_rows(view, block, groups) if by_row else view.then("reshape", (1, groups))
        if matrix is None or (width is None and (not groups or block.width % groups)):
            hint = "If the last group is short, give the groups' width: `per_group(v, width)`." if matrix else ""
            raise Misuse(f"{{it}} is {view}, but this block is {[*block.row_shape, block.width]}", hint, v)
        span = block.width // groups if width is None else whole_number(width, "a group's width", least=1)
        columns = block.width if not span or group_count(block.width, span) == groups else groups * span
        type = replace(build.tile_type(ir.kind_of(view.dtype), by_row, columns), span=span or 1)
        return build.node(ir.LOAD_GROUPS, (), type, matrix)

    return _load(build, v, "per_group", load)


@primitive("vectors")
def table(build: Builder, t: Any, positions: Any = None) -> Node:
    """For each row, row `positions[row]` of `t`, repeated once for each head: RoPE's cosines and sines, or an expert's
    bias. `positions` is an integer tensor, or an integer for each row on chip, such as `row_index() // T`. Without it,
    `t` has a row for each position of the sequence, or broadcasts to the block's rows as for `tile`."""

    def load(view: View, block: Block) -> Node:
        length = view.shape[-1] if view.shape else 1
        height = math.prod(view.shape[:-1])
        matrix = view.then("reshape", (height, length))
        if positions is not None:
            return _node(build, matrix, True, length, True, _positions(build, positions, height))
        aligned = by_rows(view, block, length)
        by_position = _squeezed(view.shape[:-1]) == block.row_shape[-1:] and by_rows(matrix, block, length)
        # With as many sequences as positions, [n, 1, D] fits both ways, and at other sizes it may mean either.
        if aligned and by_position and height < block.rows and view.shape[-2] == 1:
            hint = "Write `table(t.flatten(0, -2))` for the first, or `table(t.expand(B, T, -1))` for the second."
            raise Misuse(f"{{it}} is {view}, which could have a row for each position or for each sequence", hint, t)
        if not (found := aligned or by_position):
            hint = "To look rows up, pass their positions: `table(t, positions)`."
            raise Misuse(f"{{it}} is {view}, but this block's rows are {list(block.row_shape)}", hint, t)
        return _node(build, found, True, length, True)

    return _load(build, t, "table", load)


def _positions(build: Builder, positions: Any, bound: int) -> Node:
    """Those in memory are checked. Where one that is worked out on chip is out of range, its row is NaN."""
    node = build.operand(positions)
    if not isinstance(node.type, Tile):
        return checked_indices(build, positions, bound, None)
    if node.kind != "int" or node.width is not None or not node.type.by_row:
        found = "not an integer" if node.kind != "int" else describe(node) if node.width else "the same in every row"
        hint = "Compute it from `row_index()` and `per_row(...)`, with `//` and not `/`."
        raise Misuse(f"a position is one integer for each row, but {{it}} is {found}", hint, positions)
    return checked_indices(build, node.view, bound, None) if node.view and not node.operands else node


def _found_below(indices: View, bound: int) -> bool:
    """Whether they are positions that a reduction found among no more than so many elements."""
    node = indices.buffer.computed
    if not node or node.op is not ir.REDUCED:
        return False
    return node.attribute.statistic.name in ("argmax", "argmin", "argtopk") and node.attribute.span <= bound


def checked_indices(build: Builder, indices: Any, bound: int, ignore: int | None) -> Node:
    node = build.operand(indices)
    if not isinstance(node.type, Vector) or node.kind != "int":
        hint = "Pass the tensor without `per_row`. A column that is worked out on chip is `column_index() == i`."
        cause = f"indices are integers in memory, but {{it}} is {describe(indices)}"
        raise Misuse(cause, hint * isinstance(node.type, Tile), indices)
    view, loaded = build.memory(indices), per_row(build, indices)
    known = any((check.indices, check.bound, check.ignore) == (view, bound, ignore) for check in build.checks)
    if not known and not _found_below(view, bound):
        build.checks.append(IndexCheck(view, bound, ignore, build.line))
    return loaded


@primitive("maps")
def row_index(build: Builder) -> Node:
    """Each row's number, counting through all the leading dimensions."""
    rows = build.block("row_index").rows
    return build.node(ir.ROW_INDEX, (), build.tile_type("int", True, None), formula=formula_of(rows - 1))


@primitive("maps")
def column_index(build: Builder, like: Any = None) -> Node:
    """Each column's number, in the block or in the narrower value `like`."""
    width = build.block("column_index").width if like is None else build.whole_tile(like, "column_index").width
    return build.node(ir.COLUMN_INDEX, (), build.tile_type("int", False, width), formula=formula_of((width or 0) - 1))
