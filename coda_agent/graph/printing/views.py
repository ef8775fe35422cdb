"""Spells a layout as the slices, transposes and reshapes that an author would write."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coda_agent.graph.layout import Layout, Piece, Shape, box, dense, moving, split
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.printing.spelling import width
from coda_agent.primitives.forms import branches
from coda_agent.primitives.sizes import Size, formula_of


@dataclass(frozen=True)
class Tensor:
    """Source text for a tensor in memory. `number` spells the sizes in its views."""

    text: str
    shape: Shape
    number: Callable[[int], str] = str

    def then(self, view: str, shape: Sequence[int]) -> "Tensor":
        return Tensor(self.text + view, tuple(shape), self.number)

    def call(self, method: str, arguments: Sequence[int], shape: Sequence[int]) -> "Tensor":
        return self.then(f".{method}({', '.join(map(self.number, arguments)) or '()'})", shape)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    old, shape = tensor.shape, tuple(shape)
    if old == shape:
        return tensor
    for at in range(len(shape) + 1):
        if shape == (*old[:at], 1, *old[at:]) and len(shape) > 1:
            return tensor.call("unsqueeze", [at], shape)
        if old == (*shape[:at], 1, *shape[at:]) and shape:
            return tensor.call("squeeze", [at], shape)
    if len(shape) == 1:
        return tensor.then(".flatten()", shape)
    for first in range(len(shape) if len(shape) < len(old) else 0):
        last = first + len(old) - len(shape)
        if shape == (*old[:first], math.prod(old[first : last + 1]), *old[last + 1 :]):
            return tensor.call("flatten", [first, last], shape)
    return tensor.call("reshape", shape, shape)


def viewed(tensor: Tensor, layout: Layout, shape: Sequence[int], broadcasts: bool = False) -> Tensor:
    """If its reader `broadcasts`, the result may have a size of 1 where the shape only repeats it."""
    ways = (_repeated(way, layout, tuple(shape), broadcasts) for way in selected(tensor, layout))
    return min(ways, key=lambda way: width(way.text))


def _repeated(tensor: Tensor, layout: Layout, shape: Shape, broadcasts: bool) -> Tensor:
    if not layout.repeats:
        return reshaped(tensor, shape)
    dimensions = split(layout, shape)
    if dimensions is None or any(len(set(dimension.pattern)) > 1 for dimension in dimensions):
        # A dimension that both moves and repeats is made of its runs.
        dimensions = [Layout((run,)) for each in dimensions or [layout] for run in each.runs]
    small = [moving(dimension).size for dimension in dimensions]
    full = [dimension.size for dimension in dimensions]
    if tuple(small) != (1,) * (len(small) - len(tensor.shape)) + tensor.shape:
        tensor = reshaped(tensor, small)
    return tensor if broadcasts and tuple(full) == shape else reshaped(tensor.call("expand", full, full), shape)


def selected(tensor: Tensor, layout: Layout) -> list[Tensor]:
    """Ways to take the layout's elements without its repeats, in its order and in any shape."""
    if moving(layout) == dense(math.prod(tensor.shape)):
        return [tensor]
    boxes = [box(tensor.shape, layout), box([math.prod(tensor.shape)], layout)]
    if boxes[0] is None:
        raise CannotRewrite("the rewriter has no rule for a view whose strides do not nest")
    # Flattening first spares a whole tensor from moving dimensions one by one that stay together.
    whole = moving(layout).size == math.prod(tensor.shape)
    return [_sliced(tensor, *found) for found in boxes[: 1 + whole] if found]


def _sliced(tensor: Tensor, shape: Shape, starts: list[int], pieces: list[Piece]) -> Tensor:
    walk = {piece.dimension: piece for piece in pieces if piece.dimension is not None}
    indices = []
    for dimension, (start, size) in enumerate(zip(starts, shape, strict=True)):
        if dimension not in walk:
            indices.append(tensor.number(start) if start < size - 1 or not isinstance(size, Size) else "-1")
            continue
        _, extent, step = walk[dimension]
        stop = start + extent * step
        short = stop < size or (step > 1 and branches(formula_of(size - stop)))  # as it may be at other sizes
        if short and step == 1 and isinstance(size, Size) and formula_of(size - stop).expand().is_number:
            stop = int(stop - size)
        ends = [start or None, stop if short else None, *([step] if step > 1 else [])]
        indices.append(":".join("" if end is None else tensor.number(end) for end in ends))
    if len(indices) > 2 and set(indices[:-1]) == {":"} != set(indices):
        indices[:-1] = ["..."]
    while indices and indices[-1] == ":":
        indices.pop()
    tensor, kept = reshaped(tensor, shape), sorted(walk)
    if indices:
        tensor = tensor.then(f"[{', '.join(indices)}]", [walk[dimension].extent for dimension in kept])
    order, rank = [kept.index(dimension) for dimension in walk], len(kept)
    result = tuple(piece.extent for piece in walk.values())
    if order == sorted(order):
        return tensor
    if order == [*range(rank - 2), rank - 1, rank - 2]:
        return tensor.then(".T" if rank == 2 else ".mT", result)
    moved = [index for index in range(rank) if order[index] != index]
    return tensor.call("transpose", moved, result) if len(moved) == 2 else tensor.call("permute", order, result)
