"""What a program can save for its backward pass, and the program with those values as further outputs.

A value's name, such as `store 0`, `accumulator 1` or `row_logsumexp 0`, counts those of its kind through the whole
program, from 0 and without what no output needs. Exports and runs hold these names, so the counting must not change.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Buffer, Node, Program, Store, Tile, View
from coda_agent.primitives.sizes import formula_of


@dataclass(frozen=True)
class Savable:
    """A value of a block, and the tensor that holds it once it is saved."""

    block: Block
    source: Store | Node  # a store, an accumulator or a statistic
    view: View


def savable(program: Program) -> dict[str, Savable]:
    counts, found = Counter[str](), {}
    for kind, value in _values(program):
        found[f"{kind} {counts[kind]}"] = value
        counts[kind] += 1
    return found


def _values(program: Program) -> Iterator[tuple[str, Savable]]:
    for block in program.blocks:
        for store in block.stores:
            yield "store", Savable(block, store, View(store.target.buffer, store.target.buffer.shape))
    for block in program.blocks:
        # Before its scale, an accumulator may be beyond fp16's range.
        shape, dtype = (*block.row_shape, block.width), torch.float32 if block.dtype == torch.float16 else block.dtype
        accumulators = (node for node in ir.walk(block.results) if node.op is ir.ACCUMULATOR)
        for node in sorted(accumulators, key=lambda node: node.attribute):
            yield "accumulator", Savable(block, node, View(Buffer(shape, dtype), shape))
    returned = {view.buffer.computed: view.buffer for view in program.outputs}
    for node in program.statistics:
        block = next(block for block in program.blocks if node.attribute in block.reductions)
        buffer = returned.get(node) or Buffer(node.shape, ir.DEFAULT_DTYPES[node.kind], computed=node)
        yield f"{node.attribute.axis}_{node.attribute.statistic.name}", Savable(block, node, View(buffer, node.shape))


def worth_saving(program: Program) -> list[str]:
    """The values that a backward pass should read, if it needs them, and not compute again."""
    writes = Counter(store.target.buffer for block in program.blocks for store in block.stores)

    def stores_its_product(block: Block) -> bool:
        """One that only reduces its product, as a loss does its logits, was written to keep that out of memory."""
        tiles = (store.value for store in block.stores if not _is_pooled(store.value))
        return any(node.op is ir.ACCUMULATOR for node in ir.walk(tiles))

    def is_worth(value: Savable) -> bool:
        source, buffer = value.source, value.view.buffer
        if isinstance(source, Store):
            return buffer.argument is None and writes[buffer] == 1 and source.target.is_whole
        if source.op is ir.ACCUMULATOR:
            return stores_its_product(value.block)
        statistic = source.attribute.statistic
        if statistic.kind == "int" or statistic.name in ("sum", "var", "topk"):
            return True
        # The gradient of a maximum or a softmax sets the statistic against its own elements, so both must come from the
        # same values: to the last bit for a maximum, and unrounded for a softmax.
        return statistic.name in ("logsumexp", "sumexp", "expectation") and not stores_its_product(value.block)

    return [name for name, value in savable(program).items() if is_worth(value)]


def _is_pooled(node: Node) -> bool:
    return isinstance(node.type, Tile) and node.type.grouped is not None


def places(program: Program, names: Sequence[str]) -> list[int]:
    """Which output of `saving(program, names)` holds each value. One that the program returns is not returned again."""

    def identity(view: View) -> object:
        return view.buffer, view.steps, tuple(map(formula_of, view.shape))

    values, outputs = savable(program), list(map(identity, program.outputs))
    outputs += [found for name in names if (found := identity(values[name].view)) not in outputs]
    return [outputs.index(identity(values[name].view)) for name in names]


def saving(program: Program, names: Sequence[str]) -> Program:
    """The program, with a store added for each of these values that needs one, and the values after its outputs."""
    if not names:
        return program
    values, blocks, outputs = savable(program), {block: block for block in program.blocks}, list(program.outputs)
    for value, place in zip(map(values.__getitem__, names), places(program, names), strict=True):
        outputs += [value.view] * (place >= len(program.outputs))
        if isinstance(value.source, Node) and value.source.op is ir.ACCUMULATOR:
            block = blocks[value.block]
            store = Store(value.source, value.view.then("reshape", (block.rows, block.width)))
            blocks[value.block] = replace(block, stores=[*block.stores, store])
    return replace(program, blocks=tuple(blocks.values()), outputs=tuple(outputs))


def arguments_read(program: Program) -> set[int]:
    """The tensor arguments whose values the program uses, and not only their shapes."""
    views = [*program.outputs, *(check.indices for check in program.checks)]
    views += [view for block in program.blocks for view in block.reads]
    return {view.buffer.argument for view in ir.views_behind(views) if view.buffer.argument is not None}
