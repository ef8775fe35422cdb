"""The last step of verifying: keep what the outputs need, and check the rules that concern a whole program."""

import math
from collections.abc import Sequence
from itertools import takewhile

import torch

from coda_agent.primitives import ir
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.groups import group_count
from coda_agent.primitives.ir import Block, Buffer, Node, Program, Tile, View
from coda_agent.primitives.lanes import place
from coda_agent.primitives.rows import statistics_in
from coda_agent.primitives.strides import may_overlap
from coda_agent.primitives.syntax import Syntax
from coda_agent.primitives.values import Misuse


def assemble(build: Builder, outputs: Sequence[View], syntax: Syntax) -> Program:
    needed: set[Buffer] = set()
    vectors: dict[Node, None] = {}

    def need(items: Sequence[View | Node]) -> None:
        pending = list(items)
        while pending:
            item = pending.pop()
            if isinstance(item, View):
                needed.add(item.buffer)
                pending += [item.buffer.computed] if item.buffer.computed else []
                continue
            for node in ir.walk([item], vectors.__contains__):
                vectors[node] = None
                pending += [node.view] if node.view else []
                if node.op is ir.REDUCED and isinstance(node.attribute.value.type, Tile):
                    build.blocks[node.attribute.value.type.block].reductions.append(node.attribute)
                elif node.op is ir.REDUCED:
                    pending += node.attribute.operands

    need([*outputs, *(check.indices for check in build.checks)])
    for block in reversed(build.blocks):
        block.stores = [s for s in block.stores if s.target.buffer in needed or s.target.buffer.argument is not None]
        while used := [node for node in statistics_in(block.results) if node not in vectors]:
            need(used)
        need(block.reads if block.results else [])
    blocks = tuple(block for block in build.blocks if block.results)
    for block in blocks:
        _check_overlaps(block, syntax)
        if block.live_rows and any(reduction.axis == "column" for reduction in block.reductions):
            hint = "Leave it out, and reduce `where(row_index() < count, x, 0.0)`."
            raise syntax.error_at(block.line, "a block with `live_rows` cannot reduce its columns", hint)
        try:
            place(block)
        except Misuse as misuse:
            raise syntax.error_at(misuse.culprit.line, misuse.cause, misuse.hint) from None
    _check_vector_reads(blocks, list(vectors), syntax)
    checks, guards, branches = tuple(build.checks), tuple(build.guards), tuple(build.branches.items())
    statistics = tuple(node for node in build.statistics if node in vectors and node.attribute.axis != "vector")
    return Program(blocks, tuple(outputs), checks, guards, branches, statistics)


def _check_overlaps(block: Block, syntax: Syntax) -> None:
    """Tiles run in any order, so a block may read only the very elements that each tile then overwrites."""
    in_place = {node.view for node in ir.walk(block.results) if node.op is ir.LOAD and not node.operands and node.width}
    operands = {*block.mainloop.operands, *block.counts}
    for index, store in enumerate(block.stores):
        reads = [view for view in block.reads if view != store.target or view not in in_place or view in operands]
        for other in reads + [earlier.target for earlier in block.stores[:index]]:
            if may_overlap(other, store.target):
                hint = "Store to a new tensor, or read it only as `tile(...)` of the very view that you store into."
                raise syntax.error_at(block.line, "this block writes memory that its other tiles read or write", hint)


def _check_vector_reads(blocks: Sequence[Block], vectors: Sequence[Node], syntax: Syntax) -> None:
    statistics = {block.rows for block in blocks} | {
        block.rows * group_count(reduction.value.width or 0, reduction.span)
        for block in blocks
        for reduction in block.reductions
        if reduction.axis == "group"
    }
    statistics |= {math.prod(node.shape) for node in vectors if node.op is ir.REDUCED}
    last_write = {store.target.buffer: block.line for block in blocks for store in block.stores}
    writes = [store.target.buffer for block in blocks for store in block.stores]
    for node in (node for node in vectors if node.op is ir.READ):
        view: View = node.attribute
        unexpanded = View(view.buffer, (), tuple(takewhile(lambda step: step[0] != "expand", view.steps)))
        size = min(math.prod(view.shape), unexpanded.of(torch.empty(view.buffer.shape, device="meta")).numel())
        stored = view.buffer.argument is None and not view.buffer.computed and size == math.prod(view.buffer.shape)
        if stored and size > max(view.buffer.shape, default=1) and size not in statistics:
            hint = (
                "Do it before the `store`, where it costs no pass through memory, or on `tile(...)` in a later block."
            )
            raise syntax.error_at(node.line, f"arithmetic on a whole stored {view} matrix between blocks", hint)
        if view.buffer in last_write and (view.buffer.argument is not None or writes.count(view.buffer) > 1):
            cause = f"arithmetic between blocks on a tensor that the block at line {last_write[view.buffer]} overwrites"
            raise syntax.error_at(node.line, cause, "Read it inside a block.")
