"""The primitives that open a block: `gemm`, `tiles` and `combine`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from coda_agent.primitives import ir, maps
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Block, Hints, Node, Term, Tile, View
from coda_agent.primitives.loads import checked_indices, tile
from coda_agent.primitives.mainloops import Combine, Product, RoutedProduct, Tiles
from coda_agent.primitives.registry import primitive
from coda_agent.primitives.values import Derived, Misuse, Products, describe, unquantized, whole_number

MAX_BLOCKS = 64
MAX_ACCUMULATORS = 8
MAX_TERMS = 16
MAX_EXPERTS = 4096
HALVES = (torch.bfloat16, torch.float16)
SCHEDULES = ("single", "cooperative", "pingpong")


def open_block(build: Builder, block: Block) -> tuple[Node, ...]:
    if build.open:
        raise Misuse("blocks do not nest", "End this block first: `store` what the next one needs.")
    if len(build.blocks) == MAX_BLOCKS:
        raise Misuse(f"a program has at most {MAX_BLOCKS} blocks")
    build.blocks.append(replace(block, line=build.line, stores=[], reductions=[]))
    build.open = True
    if isinstance(block.mainloop, Tiles):
        return tuple(tile(build, view) for view in block.mainloop.tensors)
    type = build.tile_type("float", True, block.width)
    accumulators = [build.node(ir.ACCUMULATOR, (), type, index) for index in range(block.accumulator_count)]
    if isinstance(routed := block.mainloop, RoutedProduct):
        # A kernel gives a row with a bad id some other expert. Its NaN comes from here.
        ids = checked_indices(build, routed.ids, routed.expert_count, None)
        valid = maps.both(build, maps.greater_equal(build, ids, 0), maps.less(build, ids, Derived(routed.expert_count)))
        accumulators = [maps.add(build, acc, maps.where(build, valid, 0.0, math.nan)) for acc in accumulators]
    return tuple(accumulators)


def product(build: Builder, left: Any, right: Any) -> Products:
    a, b = unquantized(_matrix(build, left)), _matrix(build, right)
    a = _rounded_like(build, a, b)
    b = _rounded_like(build, b, a)
    if len(b.shape) < 2:
        hint = "For a product with a vector, write `row_sum(t * per_column(v))` in a `tiles` block."
        raise Misuse(f"a product's right operand is [K, N], but {{it}} is {b}", hint, right)
    if a.shape[-1] != b.shape[-2]:
        hint = "A weight stored as [N, K], as in nn.Linear, needs `.T`." if a.shape[-1] == b.shape[-1] else ""
        raise Misuse(f"cannot multiply {a} by {b}: the inner sizes differ", hint, right)
    if a.dtype != b.dtype or not a.dtype.is_floating_point:
        hint = "A stored operand takes its dtype from `store(x, dtype=...)`."
        if b.buffer.quantization:
            hint = f"A quantized weight has the dtype of its value, which here is {ir.DTYPE_NAMES[b.dtype]}."
        raise Misuse(f"a product's operands share one floating dtype, but these are {a} and {b}", hint, right)
    return Products(((a, b),))


def _matrix(build: Builder, value: Any) -> View:
    view = build.memory(value) if isinstance(value, Node) and not isinstance(value.type, Tile) else value
    if isinstance(view, View) and view.shape:
        return view
    hint = "Operands are inputs, stored results, or views of them or arithmetic on them. `store` a tile to use it here."
    found = "a single number" if isinstance(view, View) else describe(value)
    raise Misuse(f"an operand is a matrix in memory, but {{it}} is {found}", hint, value)


def _rounded_like(build: Builder, view: View, other: View) -> View:
    """An operand that is computed between blocks, and is no `cast`, takes the other's dtype."""
    node = view.buffer.computed
    if not node or node.op is maps.CAST or view.dtype != torch.float32 or other.dtype not in HALVES:
        return view
    return replace(view, buffer=build.memory(maps.cast(build, node, other.dtype)).buffer)


@primitive("products")
def gemm(
    build: Builder, *operands: Any, experts: Any = None, live_rows: Any = None, live_k: Any = None,
    tile: Any = None, schedule: Any = None,
) -> Block:  # fmt: skip
    """`with gemm(a, b) as acc:` opens a block, which is one launch; `acc` is an fp32 tile of `a @ b`. `a` is [..., K],
    and all its leading dimensions are the block's rows; `b` is [K, N], or [..., K, N] for a batched product.
    `with gemm(a, b1, b2) as (x, y):` gives two accumulators of the same width. An accumulator may be a sum of
    products, each with its own K: `gemm(a @ b + c @ d)`, or `gemm(a @ b + c @ d, a @ e)` for two. A right operand may
    be a view of a quantized weight. With `experts=ids`, integers of [T, k], right operands are [E, K, N], `a` is [T, K]
    or [T, k, K], and the block's rows are [T, k]: row (t, j) is multiplied by `b[ids[t, j]]`. `live_rows` and
    `live_k` are counts on the device, which no solution of a task may have. Optional hints, which never change the
    result: `tile=(128, 256)`; `schedule=` "pingpong" (one tile's epilogue runs under the next one's product),
    "cooperative" (it does not, but has twice the registers) or "single" (for a few rows)."""
    if operands and all(isinstance(operand, Products) for operand in operands):
        sums = list(operands)
    elif len(operands) < 2:
        raise Misuse("`gemm` needs two operands", "Write `gemm(a, b)`, `gemm(a, b1, b2)` or `gemm(a @ b + c @ d)`.")
    else:
        sums = [product(build, operands[0], right) for right in operands[1:]]
    pairs = [pair for total in sums for pair in total.terms]
    if len(sums) > MAX_ACCUMULATORS or len(pairs) > MAX_TERMS:
        raise Misuse(f"a block has at most {MAX_ACCUMULATORS} accumulators and {MAX_TERMS} products")
    block = _plain(sums) if experts is None else _routed(sums, _expert_ids(build, experts))
    block = replace(block, live_rows=_count(build, live_rows), live_k=_count(build, live_k))
    if block.counts and (experts is not None or block.quantized or any(len(b.shape) > 2 for _, b in pairs)):
        raise Misuse("with `live_rows` or `live_k`, each right operand is a plain [K, N] matrix")
    return replace(block, hints=_hints(tile, schedule))


def _count(build: Builder, count: Any) -> View | None:
    if count is None:
        return None
    view = build.memory(count) if isinstance(count, View | Node) else None
    if not view or math.prod(view.shape) != 1 or ir.kind_of(view.dtype) != "int":
        hint = "Where the count is a size, slice the operands."
        raise Misuse(f"a count is an integer tensor of one element, but {{it}} is {describe(count)}", hint, count)
    return view.then("reshape", (1,))


def _one_shape(shapes: Iterable[ir.Shape]) -> ir.Shape:
    first, *others = dict.fromkeys(shapes)
    if others:
        listed = " and ".join(str(list(shape)) for shape in (first, *others))
        raise Misuse(f"a block's products have one shape, but these are {listed}", "Give each width its own block.")
    return first


def _plain(sums: Sequence[Products]) -> Block:
    pairs = [pair for total in sums for pair in total.terms]
    *row_shape, width = _one_shape(_result_shape(a, b) for a, b in pairs)
    batched = any(math.prod(b.shape[:-2]) != 1 for _, b in pairs)
    batch_shape = tuple(row_shape[:-1]) if batched else ()
    batch, height = math.prod(batch_shape), math.prod(row_shape[len(batch_shape) :])

    def term(a: View, b: View) -> Term:
        depth = a.shape[-1]
        b = b.then("expand", (*batch_shape, depth, width)) if batched else b
        a = a.then("expand", (*row_shape, depth))
        return Term(a.then("reshape", (batch, height, depth)), b.then("reshape", (batch, depth, width)))

    accumulators = tuple(tuple(term(a, b) for a, b in total.terms) for total in sums)
    return Block(0, tuple(row_shape), width, pairs[0][0].dtype, Product(accumulators, batch))


def _expert_ids(build: Builder, experts: Any) -> View:
    ids = build.memory(experts) if isinstance(experts, View | Node) else None
    if not ids or not ids.shape or ir.kind_of(ids.dtype) != "int":
        hint = "Pass each token's experts: an integer tensor of [T, k], or of [T]."
        raise Misuse(f"`experts` takes a tensor of ids, but {{it}} is {describe(experts)}", hint, experts)
    return ids


def _routed(sums: Sequence[Products], ids: View) -> Block:
    pairs = [pair for total in sums for pair in total.terms]
    rows, tokens = math.prod(ids.shape), ids.shape[:-1]
    for a, b in pairs:
        if len(b.shape) != 3 or not 0 < b.shape[0] <= MAX_EXPERTS:
            hint = "Weights stored as [E, N, K] need `.mT`. One that all rows share belongs in a block of its own."
            cause = f"with `experts`, a right operand is [E, K, N], for 1 to {MAX_EXPERTS:,} experts, but {{it}} is {b}"
            raise Misuse(cause, hint, b)
        if a.shape[:-1] not in (ids.shape, (rows,), tokens, (*tokens, 1), (math.prod(tokens),)):
            hint = "It has a row for each token, [T, K], or for each of a token's experts, [T, k, K]."
            raise Misuse(f"{{it}} is {a}, but the experts' ids are {ids}", hint, a)
    if len(counts := sorted({b.shape[0] for _, b in pairs})) > 1:
        raise Misuse(f"a block's weights have one number of experts, but these have {' and '.join(map(str, counts))}")
    width = _one_shape((*ids.shape, b.shape[-1]) for _, b in pairs)[-1]
    accumulators = tuple(
        tuple(Term(a.then("reshape", (1, math.prod(a.shape[:-1]), a.shape[-1])), b) for a, b in total.terms)
        for total in sums
    )
    return Block(0, ids.shape, width, pairs[0][0].dtype, RoutedProduct(accumulators, ids=ids.then("reshape", (rows,))))


@primitive("products")
def tiles(build: Builder, *tensors: Any, live_rows: Any = None) -> Block:
    """`with tiles(x) as t:`, or `with tiles(x, y) as (s, t):`, opens a block with no product. It costs a pass through
    memory, so do the work in a neighbouring `gemm` block where you can. `live_rows` is as for `gemm`."""
    if not tensors:
        raise Misuse("`tiles` needs a tensor", "Write `with tiles(x) as t:`.")
    views = tuple(build.memory(tensor) for tensor in tensors)
    first = views[0]
    if not first.shape:
        raise Misuse("`tiles` needs a tensor with columns, but {it} has no dimensions", "", tensors[0])
    dtype = first.dtype if first.dtype.is_floating_point else torch.float32
    return Block(0, first.shape[:-1], first.shape[-1], dtype, Tiles(views), live_rows=_count(build, live_rows))


@primitive("products")
def combine(build: Builder, y: Any, weights: Any = None) -> Block:
    """`with combine(y, weights) as mixed:` opens a block over the tokens of `y`, [T, k, N], which is what their experts
    gave. `mixed` is the fp32 sum over j of `weights[t, j] * y[t, j]`; without `weights`, the plain sum."""
    view = build.memory(y)
    if len(view.shape) < 3 or not view.dtype.is_floating_point:
        hint = "Pass what a block with `experts=` stored."
        raise Misuse(f"`combine` takes floats of [T, k, N], but {{it}} is {view}", hint, y)
    *row_shape, choices, width = view.shape
    rows, factors = math.prod(row_shape), None
    if weights is not None:
        factors = build.memory(weights)
        if factors.shape not in (view.shape[:-1], (*view.shape[:-1], 1)) or not factors.dtype.is_floating_point:
            raise Misuse(f"{{it}} is {factors}, but {view} takes floats of {list(view.shape[:-1])}", "", weights)
        factors = factors.then("reshape", (rows, choices))
    mainloop = Combine(view.then("reshape", (rows, choices, width)), factors)
    return Block(0, tuple(row_shape), width, view.dtype, mainloop)


def _result_shape(a: View, b: View) -> ir.Shape:
    if len(b.shape) == 2:
        return (*a.shape[:-1], b.shape[-1])
    try:
        return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    except (RuntimeError, IndexError):
        raise Misuse(f"cannot multiply {a} by {b}: the batch dimensions differ") from None


def _hints(tile: Any, schedule: Any) -> Hints:
    if schedule is not None and schedule not in SCHEDULES:
        raise Misuse("{it} is not a schedule", f"The schedules are {', '.join(map(repr, SCHEDULES))}.", schedule)
    if tile is None:
        return Hints(None, schedule)
    if not isinstance(tile, tuple) or len(tile) != 2:
        raise Misuse("the `tile` hint is (rows, columns)", "For example `tile=(128, 256)`.", tile)
    return Hints((whole_number(tile[0], "a tile's height", 1), whole_number(tile[1], "a tile's width", 1)), schedule)
