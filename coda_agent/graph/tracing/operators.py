"""The ATen operators that the graph has nodes for. `composites` reduces the others to these."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from coda_agent.graph import algebra
from coda_agent.graph.algebra import apply, constant, view
from coda_agent.graph.layout import Shape, places, spreading, strided
from coda_agent.graph.nodes import (
    POSITIONS,
    CannotRewrite,
    Collapsed,
    Dropout,
    Iota,
    Lookup,
    Node,
    Pick,
    Real,
    Top,
    Unknown,
    as_float,
    reductions_in,
    unviewed,
)
from coda_agent.primitives.ir import FP8_DTYPES


@dataclass(frozen=True)
class Result:
    """What an operator returns, as PyTorch works it out."""

    shape: Shape
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Array(Result):
    """A traced tensor."""

    node: Node


Value = Array | bool | int | float
Dimensions = int | Sequence[int] | None

HALVES = {torch.bfloat16, torch.float16}
_EIGHT_BITS = {dtype: name for name, dtype in FP8_DTYPES.items()}


def broadcast(value: Value, shape: Sequence[int]) -> Node:
    if not isinstance(value, Array):
        return constant(value, math.prod(shape))
    padded = (1,) * (len(shape) - len(value.shape)) + value.shape
    return view(value.node, spreading(shape, [size > 1 for size in padded]))


def _map(op: str, out: Result, *values: Value) -> Node:
    return apply(op, *(broadcast(value, out.shape) for value in values))


def _arithmetic(op: str, out: Result, *values: Value, alpha: float = 1) -> Node:
    *nodes, last = (converted(out, x) if isinstance(x, Array | bool) else broadcast(x, out.shape) for x in values)
    if out.dtype == torch.bool:
        op = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}[op]
    return apply(op, *nodes, apply("mul", last, alpha))


def converted(out: Result, value: Value, *_: Any, **__: Any) -> Node:
    """The value in the shape and kind of `out`. Casts to floats of 16 bits or more are dropped: blocks use fp32."""
    node = broadcast(value, out.shape)
    if not isinstance(value, Array):
        return constant(as_float(value), node.size) if out.dtype.is_floating_point else node
    if out.dtype == value.dtype:
        return node
    if out.dtype == torch.bool:
        return apply("ne", node, 0)
    if out.dtype.is_floating_point:
        node = node if value.dtype.is_floating_point else apply("float", node)
        if out.dtype.itemsize == 1 and out.dtype not in _EIGHT_BITS:
            raise CannotRewrite(f"a cast to {out.dtype}")
        return apply(_EIGHT_BITS[out.dtype], node) if out.dtype.itemsize == 1 else node
    if value.dtype.is_floating_point or value.dtype == torch.bool:
        return apply("int", node)
    if out.dtype.itemsize < 4 and torch.promote_types(value.dtype, out.dtype) != out.dtype:  # it wraps around
        least = torch.iinfo(out.dtype).min
        return apply("add", apply("mod", apply("sub", node, least), 256**out.dtype.itemsize), least)
    return node


def _logical(op: str, out: Result, *values: Value) -> Node:
    if out.dtype != torch.bool:
        raise CannotRewrite("arithmetic on bits")
    return apply(op, *(converted(out, value) for value in values))


def _divide(out: Result, left: Value, right: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        raise CannotRewrite("a division that truncates")
    return _arithmetic("floordiv" if rounding_mode else "div", out, left, right)


def _clamp(out: Result, x: Array, low: Value | None = None, high: Value | None = None) -> Node:
    if out.dtype.is_floating_point and (isinstance(low, Array) or isinstance(high, Array)):
        # `maximum` would share a tie's gradient with the bound.
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    op = "maximum" if high is None else "minimum" if low is None else "clamp"
    return _arithmetic(op, out, *(value for value in (x, low, high) if value is not None))


def _elu(out: Result, x: Array, alpha: float = 1.0, scale: float = 1, input_scale: float = 1) -> Node:
    if input_scale == 1:
        return apply("mul", apply("elu", x.node, alpha), scale)
    negative = apply("elu", apply("mul", x.node, input_scale), alpha)
    return apply("mul", apply("where", apply("gt", x.node, 0), x.node, negative), scale)


def _softplus(out: Result, x: Array, beta: float = 1, threshold: float = 20) -> Node:
    scaled = apply("mul", x.node, beta)
    smooth = apply("div", apply("softplus", scaled), beta)
    exact = threshold >= 20 and not isinstance(threshold, Real)  # past 20, fp32 cannot tell the two apart
    return smooth if exact else apply("where", apply("gt", scaled, threshold), x.node, smooth)


def _reduce(op: str, out: Result, x: Array, dim: Dimensions = None, *_: Any, **options: Any) -> Node:
    rank = max(len(x.shape), 1)
    reduced = {index % rank for index in ([dim] if isinstance(dim, int) else dim or range(rank))}
    spread = spreading(x.shape, [index not in reduced for index in range(len(x.shape))])
    if op in POSITIONS:
        return algebra.reduce(op, x.node, spread)
    node = x.node if x.dtype.is_floating_point else apply("float", x.node)
    correction = 0 if op != "var" else 1 if options.get("correction") is None else options["correction"]
    if correction % 1:
        raise CannotRewrite("a variance whose `correction` is not a whole number")
    result = algebra.reduce(op, node, spread, int(correction) if isinstance(correction, float) else correction)
    return converted(out, Array(out.shape, torch.float32, result))


def _extreme(op: str, out: Any, x: Array, *dim_and_keepdim: Any) -> Node | tuple[Node, Node]:
    if isinstance(out, Result):
        return _reduce(op, out, x)
    return _reduce(op, out[0], x, *dim_and_keepdim), _reduce(f"arg{op}", out[1], x, *dim_and_keepdim)


def _top(out: Any, x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Node, ...]:
    rows = _moved(x, dim, -1)
    tops = (Top(out[0].size, (rows,), x.shape[dim], k, largest, indices) for indices in (False, True))
    return tuple(_moved_back(top, out[0], dim) for top in tops)


def _dropout(out: Result, x: Array, p: float, seed: Array) -> Node:
    return Dropout(out.size, (x.node, constant(as_float(p), 1), seed.node))


def _product(out: Result, left: Array, right: Array, out_dtype: torch.dtype | None = None) -> Node:
    *_, rows, inner = left.shape
    batch, columns = math.prod(left.shape[:-2]), right.shape[-1]
    # A product with a vector is no work for a tensor core, unless it is an expert's, which has many tokens.
    if inner == 1 or (columns == 1 and not (rows > 1 and isinstance(unviewed(left.node), Collapsed))):
        shape = (batch, rows, columns, inner)
        a = view(left.node, spreading(shape, (True, True, False, True)))
        b = view(algebra.transposed(right.node, batch, inner), spreading(shape, (True, False, True, True)))
        return algebra.reduce("sum", apply("mul", a, b), spreading(shape, (True, True, True, False)))
    dtype = left.dtype if left.dtype in HALVES else torch.float32
    return algebra.product((left.node, right.node), batch, rows, columns, dtype)


def _cat(out: Result, arrays: Sequence[Array], dim: int = 0) -> Node:
    parts = [converted(Result(array.shape, out.dtype), array) for array in arrays if array.node.size]
    return algebra.concat(parts, math.prod(out.shape[: dim % len(out.shape)]))


def _moved(x: Array, dim: int, to: int) -> Node:
    runs = list(zip(x.shape, places(x.shape), strict=True))
    runs.insert(to % len(x.shape), runs.pop(dim))
    return view(x.node, strided(runs))


def _moved_back(node: Node, out: Result, dim: int) -> Node:
    """A result that has that dimension last, with it in its place."""
    shape = list(out.shape)
    shape.append(shape.pop(dim))
    return _moved(Array(tuple(shape), out.dtype, node), -1, dim)


def _gather(out: Result, x: Array, dim: int, index: Array, **options: Any) -> Node:
    """A row that gives several elements is repeated for each."""
    wanted = list(x.shape)
    wanted[dim] = each = index.shape[dim]
    if list(index.shape) != wanted:
        raise CannotRewrite("a `gather` from only some of the rows")
    rows = view(_moved(x, dim, -1), spreading((out.size // each, each, x.shape[dim]), (True, False, True)))
    return _moved_back(Pick(out.size, (rows, _moved(index, dim, -1)), None), out, dim)


def _index(out: Result, x: Array, indices: Sequence[Array | None]) -> Node:
    given = [index for index in indices if index and index.dtype != torch.bool]
    if len(given) == len(indices) == 1:
        return _lookup(out, x, given[0])
    rows = x.shape[0]
    if [index.shape for index in given] == [(rows,)] * len(x.shape) == [(rows,)] * 2 and given[0].node is Iota(
        rows, ()
    ):
        return Pick(rows, (x.node, given[1].node), None)
    raise CannotRewrite("indexing other than `table[positions]` or `x[arange(rows), labels]`")


def _lookup(out: Result, table: Array, positions: Array, *_: Any) -> Node:
    if isinstance(positions.node, Iota):
        return view(table.node, strided([(out.size, 1)]))
    if len(table.shape) > 2 and reductions_in(positions.node):  # which would copy a matrix for each token
        raise CannotRewrite(
            "experts that a `topk` or `argmax` chooses: make their ids an input, with `values: {experts: E}`"
        )
    return Lookup(out.size, (table.node, positions.node))


def _index_select(out: Result, table: Array, dim: int, positions: Array) -> Node:
    return _index(out, table, [*[None] * (dim % len(table.shape)), positions])


def _nll_loss(
    out: Any, x: Array, labels: Array, weight: Array | None, reduction: int, ignore: int
) -> tuple[Node, Node]:
    rows = labels.node.size
    scores = _moved(x, min(1, len(x.shape) - 1), -1)
    counted = apply("float", apply("ne", labels.node, ignore))
    if weight:
        weights = broadcast(weight, (rows, weight.node.size))
        scores, counted = apply("mul", scores, weights), Pick(rows, (weights, labels.node), ignore)
    losses = apply("neg", Pick(rows, (scores, labels.node), ignore))
    total, count = (algebra.reduce("sum", node, strided([(rows, 0)])) for node in (losses, counted))
    return (losses, apply("div", total, count), total)[reduction], count


def _arange(out: Result, *bounds: float, **options: Any) -> Node:
    start, _, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    node: Node = Iota(out.size, ())
    return apply("add", apply("mul", apply("float", node) if out.dtype.is_floating_point else node, step), start)


def _blank(out: Result, *_: Any, **__: Any) -> Node:
    return Unknown(out.size, (), "memory that was never written")


def _filled(value: float) -> Callable[..., Node]:
    return lambda out, *_, **__: converted(out, bool(value) if out.dtype == torch.bool else value)


_SAME_NAME = (
    "add sub mul pow neg minimum maximum abs sign floor ceil sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf "
    "sigmoid silu relu mish hardsigmoid hardswish"
)
_LOGICAL = {f"{kind}_{op}": op for kind in ("logical", "bitwise") for op in ("and", "or", "not")}

# Each takes the `Result` or results that the operator returns, then the operator's own arguments.
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_arithmetic, name) for name in _SAME_NAME.split()},
    **{name: partial(_map, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: partial(_logical, op) for name, op in _LOGICAL.items()},
    **{name: partial(_reduce, name) for name in ("sum", "mean", "var", "logsumexp", *POSITIONS)},
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), converted),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), _blank),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), _filled(0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _filled(1)),
    **dict.fromkeys(("full", "full_like", "fill", "copy"), lambda out, _, value, *__, **___: converted(out, value)),
    **dict.fromkeys(("mm", "bmm"), _product),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    "scalar_tensor": converted,
    "new_full": lambda out, x, size, value, **_: converted(out, value),
    "arange": _arange,
    "where": lambda out, mask, a, b: apply("where", broadcast(mask, out.shape), converted(out, a), converted(out, b)),
    "div": _divide,
    "isnan": lambda out, x: _map("ne", out, x, x),
    "isinf": lambda out, x: apply("eq", apply("abs", x.node), math.inf),
    "floor_divide": partial(_arithmetic, "floordiv"),
    "remainder": partial(_arithmetic, "mod"),
    "reciprocal": lambda out, x: _arithmetic("div", out, 1, x),
    "rsub": lambda out, x, other, alpha=1: _arithmetic("sub", out, other, x, alpha=alpha),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda out, x, high: _clamp(out, x, None, high),
    "hardtanh": lambda out, x, low=-1.0, high=1.0: _clamp(out, x, low, high),
    "leaky_relu": lambda out, x, slope=0.01: apply("leaky_relu", x.node, slope),
    "gelu": lambda out, x, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu", x.node),
    "elu": _elu,
    "softplus": _softplus,
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "any": partial(_reduce, "max"),
    "all": partial(_reduce, "min"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "topk": _top,
    "dropout": _dropout,
    "cat": _cat,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "embedding": _lookup,
}
