"""Infers the layout of every value in a block's epilogue, from the anchor that its accumulators are in.

Layouts spread forward from the accumulators. A value that no accumulator feeds is free to suit its first consumer, so
there they spread backward. Where two layouts meet, the cheaper conversion is made. What one kind of node does
to a layout is a `LayoutRule`, which stands beside that node's lowering.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.layout.copies import Addressing, Copy, through_pointers, through_shared
from coda_agent.compiler.layout.costs import Route, cheapest_route
from coda_agent.compiler.layout.folds import Fold, group_run, plan_fold, suits_triton
from coda_agent.compiler.layout.registers import COLUMN, ROW, Anchor, Layout
from coda_agent.compiler.memory import Memory
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Node, Reduction, Store, Tile
from coda_agent.primitives.lanes import place


@dataclass(frozen=True)
class Conversion:
    """One that the program forces."""

    line: int
    reason: str
    route: Route


@dataclass(frozen=True)
class Layouts:
    """Of one chunk of columns, in one warpgroup."""

    rows: int
    chunk: int
    # The layout of each value that has one of its own, and of the result of each reduction of groups.
    held: dict[Node | Reduction, Layout] = field(default_factory=dict)
    # The layout in which each of those takes its operands. A spread takes its statistic in it.
    taken: dict[Node | Reduction, Layout] = field(default_factory=dict)
    # Loads, and arithmetic on them alone, are made once in each layout that wants them.
    made: dict[Node, list[Layout]] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)
    loads: dict[tuple[Node, Layout], Copy] = field(default_factory=dict)
    stores: dict[Store, Copy] = field(default_factory=dict)
    folds: dict[Reduction, Fold] = field(default_factory=dict)
    swizzles: dict[Node | Store, int] = field(default_factory=dict)


class LayoutRule:
    """How layouts pass through one kind of node. This one is for a node whose elements stay where they are."""

    def leaders(self, node: Node) -> Sequence[Node]:
        """The operands that must share one layout, from which the node's follows."""
        return node.operands

    def forward(self, inference: "Inference", node: Node, layout: Layout) -> Layout:
        """Takes the operands, in this layout if it will do, and gives the node's own."""
        return inference.take(node, self.leaders(node), layout, f"an operand of {node.op.name}")

    def backward(self, node: Node, layout: Layout) -> Layout | None:
        """The operands' layout that gives the node this one, where there is just one."""
        return layout


Rules = Callable[[Node], LayoutRule]


def infer(
    block: Block, memory: Memory, rows: int, chunk: int, anchor: Anchor, boxes: Mapping[Node | Store, int], rules: Rules
) -> Layouts:
    """`boxes` has the loads and stores that TMA serves, with the columns of each one's box."""
    inference = Inference(block, Layouts(rows, chunk), anchor, rules)
    inference.propagate()
    for reduction in block.reductions:
        inference.reduce(reduction)
    for store in block.stores:
        inference.store(store, memory, boxes.get(store))
    for node in inference.found.made:
        if node.op is ir.LOAD and node.width and isinstance(node.type, Tile) and node.type.by_row:
            inference.load(node, memory, boxes.get(node))
    return inference.found


class Inference:
    def __init__(self, block: Block, found: Layouts, anchor: Anchor, rules: Rules) -> None:
        self.block, self.found, self.placement, self._anchor = block, found, place(block), anchor
        self.anchored, self.held, self._rules = self.placement.anchored, found.held, rules
        self._converted: set[tuple[Node, Layout]] = set()

    def anchor(self, node: Node) -> Layout:
        """At this value's width."""
        return self._anchor(self.found.rows, self.placement.of(node).count(self.found.chunk))

    def propagate(self) -> None:
        bound: set[Node] = set()
        for node in ir.walk(self.block.results):
            if node.op is ir.ACCUMULATOR or not bound.isdisjoint(node.operands):
                bound.add(node)
                self.assign(node, None)
        for node in self.block.results:
            self.settle(node, self.anchor(node))
            if node not in self.anchored:
                self.held[node] = self.anchor(node)
                self.demand(node, self.anchor(node), node)

    def settle(self, root: Node, wish: Layout) -> None:
        """Give layouts to a value that no accumulator feeds, and to its operands, so that it comes out as wished."""
        nodes = list(ir.walk([root], lambda node: node in self.held or node not in self.anchored))
        wishes: dict[Node, Layout | None] = {root: wish}  # for each value
        passed_on: dict[Node, Layout | None] = {}  # for its operands
        for node in reversed(nodes):
            rule, wanted = self._rules(node), wishes.get(node)
            passed_on[node] = rule.backward(node, wanted) if wanted else None
            for operand in rule.leaders(node):
                wishes.setdefault(operand, passed_on[node])
        for node in nodes:
            self.assign(node, passed_on[node])

    def assign(self, node: Node, wish: Layout | None) -> None:
        """`wish` is for its operands, and counts only if none of them has a layout."""
        if node.op is ir.ACCUMULATOR:
            self.held[node] = self.anchor(node)
            return
        operands = self._rules(node).leaders(node)
        layouts = [self.held[operand] for operand in operands if operand in self.anchored and operand in self.held]
        first = next((operand for operand in operands if operand in self.anchored), operands[0])
        layout = min(
            layouts or [wish or self.anchor(first)],
            key=lambda target: sum(cheapest_route(source, target).cycles for source in layouts),
        )
        self.held[node] = self._rules(node).forward(self, node, layout)

    def take(self, user: Node, operands: Sequence[Node], layout: Layout, reason: str) -> Layout:
        """Have these operands in a layout, which it returns. Authors read `reason` if that forces a conversion."""
        for operand in operands:
            self.demand(operand, layout, user, reason)
        self.found.taken[user] = layout
        return layout

    def foldable(self, node: Node, layout: Layout, span: int) -> Layout:
        return layout if suits_triton(layout, span) else self.anchor(node)

    def demand(self, node: Node, layout: Layout, user: Node, reason: str = "") -> None:
        """Have a value in a layout: by converting it if it has one of its own, else by making it there."""
        if node not in self.anchored:
            for inner in ir.walk([node]):
                if isinstance(inner.type, Tile):
                    shaped = layout if inner.type.by_row else layout.folded_rows()
                    shaped = shaped if inner.width else shaped.folded(shaped.columns)
                    if shaped not in self.found.made.setdefault(inner, []):
                        self.found.made[inner].append(shaped)
            return
        self.settle(node, layout)
        if self.held[node] != layout and (node, layout) not in self._converted:
            self._converted.add((node, layout))
            self.found.conversions.append(Conversion(user.line, reason, cheapest_route(self.held[node], layout)))

    def reduce(self, reduction: Reduction) -> None:
        value, statistic = reduction.value, reduction.statistic.name
        layout = self.held[value]
        if reduction.axis == "group":
            span = group_run(reduction.span, layout.columns)
            layout = self.foldable(value, layout, span)
            self.held[reduction], self.found.taken[reduction] = layout.folded(span), layout
        else:
            axis = COLUMN if reduction.axis == "row" else ROW
            self.found.folds[reduction] = plan_fold(layout, axis, traits_of(reduction.statistic).words)
        for operand in reduction.operands:
            self.demand(operand, layout, value, f"{reduction.axis}_{statistic}")

    def store(self, store: Store, memory: Memory, box: int | None) -> None:
        layout = self.held[store.value]
        if box:
            (copy,) = self.boxed(store, [layout], box, store.target.dtype.itemsize)
        else:
            copy = through_pointers(layout, Addressing.of(memory.find_writable(store.target)), storing=True)
        self.found.stores[store] = copy

    def load(self, node: Node, memory: Memory, box: int | None) -> None:
        tensor, layouts = memory.find(node.attribute), self.found.made[node]
        boxed = [layout for layout in layouts if layout.columns == box]
        copies = dict(zip(boxed, self.boxed(node, boxed, box, tensor.dtype.itemsize), strict=True)) if box else {}
        addressing = Addressing.of(tensor)
        for layout in layouts:
            self.found.loads[node, layout] = copies.get(layout) or through_pointers(layout, addressing, storing=False)

    def boxed(self, subject: Node | Store, layouts: list[Layout], box: int, itemsize: int) -> list[Copy]:
        anchor = self._anchor(self.found.rows, layouts[0].columns if layouts else box)
        shared, copies = through_shared(layouts, anchor, box, itemsize)
        self.found.swizzles[subject] = shared.swizzle
        return copies
