"""A row's statistic in the block that computes it. Such a block has stages, since no tile sees a whole row."""

from collections.abc import Iterable
from dataclasses import replace
from graphlib import TopologicalSorter

from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Node, Op, Vector

ROW = Op("row")  # attribute: the REDUCED node, of this very block, whose value it has on chip


def waits_for(node: Node, index: int) -> bool:
    """Whether it is a vector that is complete only after the block with this index."""
    return isinstance(node.type, Vector) and node.type.after == index


def reshaped(node: Node) -> Node | None:
    """The computed vector that a node reads, if it reads all of it in order."""
    whole = node.view and all(step == "reshape" for step, _ in node.view.steps)
    return node.view.buffer.computed if node.view and whole else None


def is_of_rows(vector: Node, block: Block, index: int) -> bool:
    """Whether a vector takes from a block only statistics that are one number for each row, and keeps their order."""

    def allowed(leaf: Node) -> bool:
        if leaf.op is ir.REDUCED:
            return leaf.attribute.axis == "row" and leaf.shape == block.row_shape
        return (inner := reshaped(leaf)) is not None and is_of_rows(inner, block, index)

    return all(allowed(node) for node in ir.walk([vector]) if waits_for(node, index) and not node.op.elementwise)


def statistics_in(roots: Iterable[Node]) -> list[Node]:
    """The REDUCED nodes that these values use on chip."""
    return [node.attribute for node in ir.walk(roots) if node.op is ROW]


def stages(block: Block) -> list[Block]:
    """The block's stores and reductions, in parts that each use only the statistics of the parts before."""
    if not statistics_in(block.results):
        return [block]
    found: dict[ir.Reduction, int] = {}

    def stage_of(values: Iterable[Node]) -> int:
        return max((found[used.attribute] + 1 for used in statistics_in(values)), default=0)

    for reduction in _in_order(block):
        found[reduction] = stage_of(reduction.operands)
    stores = {store: stage_of([store.value]) for store in block.stores}
    last, read = max([*found.values(), *stores.values()]), {view.buffer for view in block.reads}
    # A later stage may load a tile again, so one that is overwritten must wait for the last.
    stores |= {store: last for store in block.stores if store.target.buffer in read}
    return [
        replace(
            block,
            stores=[store for store in block.stores if stores[store] == stage],
            reductions=[reduction for reduction in block.reductions if found[reduction] == stage],
        )
        for stage in range(last + 1)
    ]


def _in_order(block: Block) -> list[ir.Reduction]:
    needs = {each: [used.attribute for used in statistics_in(each.operands)] for each in block.reductions}
    return list(TopologicalSorter(needs).static_order())
