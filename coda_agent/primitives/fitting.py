"""When values of different widths or shapes may meet in one elementwise operation."""

import math
from collections.abc import Sequence

import torch

from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Op, Tile
from coda_agent.primitives.values import Misuse


def repeat_to(x: torch.Tensor, width: int) -> torch.Tensor:
    x = torch.atleast_2d(x)
    return x.expand(-1, width) if x.shape[1] in (1, width) else x.repeat(1, width // x.shape[1])


WIDEN = Op("widen", repeat_to)  # gives a width to a value that has none, or repeats


def must_spread(node: Node, others: Sequence[Node]) -> bool:
    """Whether a value with one column a group meets one that has a column for each member."""
    if not isinstance(node.type, Tile) or not node.type.grouped or not node.type.width:
        return False
    groups, span, columns = node.type.width, node.span, node.type.grouped.width
    for other in others:
        if not isinstance(other.type, Tile) or other.type.width is None:
            continue
        if other.type.repeats and other.type.width == groups == span > 1:
            hint = (
                "Write `spread(...)` around the statistic for the first, or load with `per_group(v, 1)` for the second."
            )
            raise Misuse(f"{groups} entries could be one for each member of a group, or one for each group", hint)
        if other.type.width not in (1, groups) if other.type.repeats else other.type.width > groups:
            return True
        # A narrow row has as few columns, or narrower groups, as it has of these groups.
        if other.definite and _coverage(other) < _coverage(node) and (other.type.grouped or groups == columns):
            return True
    return False


def _coverage(node: Node) -> int:
    """How many columns each of its own stands for, where it is a statistic of groups, or of groups of those."""
    return node.span * _coverage(node.type.grouped) if isinstance(node.type, Tile) and node.type.grouped else 1


def broadcast(shapes: Sequence[ir.Shape]) -> ir.Shape:
    listed = " and ".join(str(list(shape)) for shape in shapes if shape)
    rank = max(len(shape) for shape in shapes)
    sizes = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(choices) > 1 for choices in sizes):
        raise Misuse(f"shapes {listed} do not broadcast", "Between blocks, vectors combine as they do in PyTorch.")
    shape = tuple(next(iter(choices), 1) for choices in sizes)
    if math.prod(shape) > max(math.prod(shape) for shape in shapes):
        hint = "Combine them inside a block, as `per_row(...)` and `per_column(...)`."
        raise Misuse(f"shapes {listed} would make a matrix between blocks", hint)
    return shape


def divides(part: int, whole: int) -> bool:
    return whole % part == 0 if part else whole == 0
