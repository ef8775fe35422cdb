"""Looking up single elements at indices that an earlier block found, as a router does for its chosen experts."""

import math
from typing import Any

from coda_agent.primitives import blocks, ir, maps
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Node, View
from coda_agent.primitives.loads import checked_indices, row_index, table
from coda_agent.primitives.registry import primitive
from coda_agent.primitives.stores import store
from coda_agent.primitives.values import Derived, Misuse


@primitive("between blocks")
def gather(build: Builder, t: Any, indices: Any) -> View:
    """`t.gather(-1, indices)`, or `t[indices]` if `t` is a vector: the floats at the indices that `row_topk` gave, for
    example. It is a small `tiles` block of its own."""
    if build.open:
        hint = "Inside a block, `pick` takes one element of each row, and `table` looks up a whole row."
        raise Misuse("`gather` works only between blocks", hint)
    source, wanted = build.memory(t), build.memory(indices)
    if not source.shape or ir.kind_of(source.dtype) != "float":
        raise Misuse(f"`gather` reads a vector or rows of floats, but {{it}} is {source}", "", t)
    if not wanted.shape or (len(source.shape) > 1 and wanted.shape[:-1] != source.shape[:-1]):
        raise Misuse(f"{{it}} is {wanted}, but {source} needs a list of indices for each of its rows", "", indices)
    blocks.open_block(build, blocks.tiles(build, wanted.then("reshape", (*wanted.shape, 1))))  # a row for each index
    elements = source.then("reshape", (math.prod(source.shape), 1))
    positions = indices if len(source.shape) == 1 else _flat(build, indices, wanted.shape[-1], source.shape[-1])
    result = store(build, table(build, elements, positions), source.dtype)
    build.open = False
    return result.then("reshape", wanted.shape)


def _flat(build: Builder, indices: Any, count: int, width: int) -> Node:
    """Places among all the rows' elements, for `count` indices a row. An index outside its row gives -1."""
    index = checked_indices(build, indices, width, None)
    row = maps.floor_divide(build, row_index(build), maps.maximum(build, Derived(count), 1))
    valid = maps.both(build, maps.greater_equal(build, index, 0), maps.less(build, index, Derived(width)))
    return maps.where(build, valid, maps.add(build, maps.multiply(build, row, Derived(width)), index), -1)
