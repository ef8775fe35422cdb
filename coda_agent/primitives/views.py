"""Views of tensors in memory: attributes, methods and indexing. They move no data."""

import math
from collections.abc import Callable
from typing import Any

from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Node, Tile, View
from coda_agent.primitives.sizes import formula_of
from coda_agent.primitives.values import Derived, Misuse, describe, shape_of, too_large, whole_number

MAX_RANK = 16
MAX_STEPS = 64


def _viewable(build: Builder, value: Any) -> View:
    if isinstance(value, View):
        return value
    if isinstance(value, Node) and not isinstance(build.operand(value).type, Tile):
        return build.memory(value)
    hint = "On chip there are only primitives, such as `row_sum(x)`, `cast(x, bf16)` and `halves(x, head)`."
    raise Misuse(f"{{it}} is {describe(value)}, which has no views or methods", hint, value)


def _then(view: View, step: str, *arguments: Any) -> View:
    try:
        result = view.then(step, *arguments)
    except (RuntimeError, IndexError, ValueError) as error:
        raise Misuse(f"no such view of {view}: {str(error).splitlines()[0]}") from None
    if len(result.shape) > MAX_RANK or len(result.steps) > MAX_STEPS or too_large(result.shape):
        raise Misuse(f"a view has at most {MAX_RANK} dimensions, {MAX_STEPS} steps and 2^48 elements")
    return result


def _with_sizes(step: str) -> Callable[..., Any]:
    return lambda view, *sizes: _then(view, step, shape_of(sizes))


def _dimension(view: View, value: Any, extra: int = 0) -> int:
    dimension, rank = whole_number(value, "a dimension"), len(view.shape) + extra
    if not -rank <= dimension < rank:
        raise Misuse(f"{view} has no dimension {dimension}", culprit=value)
    return dimension % rank


def _transpose(view: View, dim0: Any, dim1: Any) -> View:
    order = list(range(len(view.shape)))
    first, second = _dimension(view, dim0), _dimension(view, dim1)
    order[first], order[second] = second, first
    return _then(view, "permute", tuple(order))


def _flatten(view: View, start_dim: Any = 0, end_dim: Any = -1) -> View:
    if not view.shape:
        return _then(view, "reshape", (1,))
    first, last = sorted([_dimension(view, start_dim), _dimension(view, end_dim)])
    merged = math.prod(view.shape[first : last + 1])
    return _then(view, "reshape", (*view.shape[:first], merged, *view.shape[last + 1 :]))


def _unsqueeze(view: View, dim: Any) -> View:
    at = _dimension(view, dim, extra=1)
    return _then(view, "reshape", (*view.shape[:at], 1, *view.shape[at:]))


def _squeeze(view: View, dim: Any = None) -> View:
    chosen = range(len(view.shape)) if dim is None else [_dimension(view, dim)]
    return _then(view, "reshape", tuple(s for at, s in enumerate(view.shape) if s != 1 or at not in chosen))


def _last_two_swapped(view: View) -> View:
    return _transpose(view, -2, -1) if len(view.shape) > 1 else view


def _size(view: View, dim: Any = None) -> Any:
    sizes = tuple(Derived(size) for size in view.shape)
    return sizes if dim is None else sizes[_dimension(view, dim)]


METHODS: dict[str, Callable[..., Any]] = {
    "reshape": _with_sizes("reshape"),
    "view": _with_sizes("reshape"),
    "expand": _with_sizes("expand"),
    "permute": _with_sizes("permute"),
    "transpose": _transpose,
    "flatten": _flatten,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "t": _last_two_swapped,
    "contiguous": lambda view: view,  # strides are the compiler's job
    "size": _size,
}

ATTRIBUTES: dict[str, Callable[[View], Any]] = {
    "T": _last_two_swapped,
    "mT": lambda view: _transpose(view, -2, -1),
    "shape": _size,
    "ndim": lambda view: len(view.shape),
    "dtype": lambda view: view.dtype,
}


def attribute(build: Builder, value: Any, name: str) -> Any:
    if name == "shape" and isinstance(value, Node) and isinstance(value.type, Tile) and value.width is not None:
        return tuple(Derived(size) for size in (*build.blocks[value.type.block].row_shape, value.width))
    if name not in ATTRIBUTES:
        raise Misuse(f"there is no attribute `.{name}`", f"The attributes are {_listed(ATTRIBUTES)}.")
    return ATTRIBUTES[name](_viewable(build, value))


def method(build: Builder, value: Any, name: str) -> tuple[Callable[..., Any], View]:
    if name not in METHODS:
        hint = f"The only methods are views: {_listed(METHODS)}. All else is a function, such as `cast(x, bf16)`."
        raise Misuse(f"there is no method `.{name}`", hint)
    return METHODS[name], _viewable(build, value)


def subscript(build: Builder, value: Any, index: Any) -> Any:
    if isinstance(value, tuple):
        if isinstance(index, slice):
            return value[slice(*_bounds(index))]
        position = whole_number(index, "an index")
        if not -len(value) <= position < len(value):
            raise Misuse(f"{{it}} has {len(value)} entries, so there is no entry {position}", culprit=value)
        return value[position]
    view = _viewable(build, value)
    items = list(index) if isinstance(index, tuple) else [index]
    untouched = len(view.shape) - sum(item is not None and item is not Ellipsis for item in items)
    if untouched < 0 or sum(item is Ellipsis for item in items) > 1:
        raise Misuse(f"too many indices for {view}", culprit=value)
    at = 0
    for item in items:
        if item is Ellipsis:
            at += untouched
        elif item is None:
            view, at = _unsqueeze(view, at), at + 1
        elif isinstance(item, slice):
            start, stop, step = _bounds(item)
            view, at = _then(view, "slice", at, start, stop, step or 1), at + 1
            build.note(formula_of(view.shape[at - 1]))
        elif isinstance(item, View | Node):
            hint = "Look up elements with `gather(t, indices)`, or rows with `table(t, positions)` inside a block."
            raise Misuse("a tensor cannot be an index", hint, item)
        else:
            view = _then(view, "select", at, whole_number(item, "an index"))
    return view


def _bounds(item: slice) -> tuple[int | None, int | None, int | None]:
    start, stop = (None if end is None else whole_number(end, "a slice's end") for end in (item.start, item.stop))
    return start, stop, None if item.step is None else whole_number(item.step, "a slice's step", least=1)


def _listed(names: dict[str, Any]) -> str:
    return ", ".join(f"`.{name}`" for name in names)
