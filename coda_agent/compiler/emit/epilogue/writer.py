"""An epilogue while it is being written, one chunk of columns at a time: its code, indices and values so far.

The back end defines `first_row`, `row_end`, `row_part`, `column_tile`, and in each chunk `strip`, the chunk's number
across the whole width, and `acc0`, `acc1`.... With experts, `first_row` is a place in the route's list of rows.
As it stands `Epilogue` loads and stores through pointers and leaves layouts to Triton; back ends override those parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from coda_agent.compiler.emit import maps
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.emit.source import TYPES, Code, Parameters
from coda_agent.compiler.layout.inference import LayoutRule
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.sharing import Family
from coda_agent.compiler.plan.stages import Stage
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Op, Reduction, Scalar, Store, View
from coda_agent.primitives.lanes import Lanes, ceil_div, padded
from coda_agent.primitives.mainloops import RoutedProduct


@dataclass(frozen=True)
class Frame:
    """Which columns a value's lanes hold, and how its elements are spread over threads."""

    lanes: Lanes
    layout: str = ""


@dataclass(frozen=True)
class Value:
    name: str
    frame: Frame


class Rule(LayoutRule):
    """How one kind of node is lowered. This one is for maps; `nodes.py` has the others."""

    def source(self, epilogue: "Epilogue", node: Node, frame: Frame) -> str:
        """An expression for the node's value in one chunk."""
        operands = [epilogue.within(operand, frame) for operand in node.operands]
        return maps.expression(node, operands, epilogue.parameters)


_RULES: dict[Op, Rule] = {}


def lowers(*ops: Op) -> Callable[[type[Rule]], type[Rule]]:
    def register(rule: type[Rule]) -> type[Rule]:
        _RULES.update(dict.fromkeys(ops, rule()))
        return rule

    return register


def rule_of(node: Node) -> Rule:
    return _RULES.get(node.op) or Rule()


class Epilogue:
    def __init__(self, work: Workload, plan: Plan) -> None:
        block, memory = work.block, work.memory
        self.work, self.block, self.memory, self.placement = work, block, memory, work.placement
        self.plan, self.parameters = plan, Parameters()
        self.tile_columns = self.placement.accumulator.columns(plan.tile_n)
        self.route = memory.route(block.mainloop, plan.tile_m) if isinstance(block.mainloop, RoutedProduct) else None
        self.row_tiles = self.route.capacity if self.route else ceil_div(block.height, plan.tile_m)
        self.column_tiles = work.column_tiles(plan)
        self.opening, self.closing = Code(), Code()  # before a sweep's first tile, and after its last
        self.ragged = block.width % self.tile_columns != 0 or self.placement.accumulator.period > 1
        self.row_fields: dict[Reduction, Value] = {}  # of each row's statistic, over all the columns that are on chip
        self.servers: Family = {}  # for each reduction so far, the one whose fields give its result
        self._anchored: dict[Node, Value] = {}
        self._free: dict[tuple[Node, object], str] = {}
        self._named: dict[str, tuple[str, Code]] = {}
        self.open_stage()

    @property
    def row_parts(self) -> int:
        """How many partials each column's statistic has."""
        parts = self.block.batch * self.row_tiles * self.plan.sharers
        return min(parts, self.plan.sweepers * self.work.target.multiprocessors) if self.plan.sweepers else parts

    def live(self, count: View, size: str) -> str:
        """An expression for one of the block's counts, which is at most `size`."""
        return f"tiles.live({self.parameters.pointer('count', self.memory.find(count))}, {size})"

    def name(self, code: Code, stem: str, expression: str, line: int = 0) -> str:
        """The variable that holds an expression, defined at its first use."""
        if expression not in self._named:
            self._named[expression] = self.parameters.fresh(stem), code
            code.add(f"{self._named[expression][0]} = {expression}", line)
        return self._named[expression][0]

    def forget_chunk(self, codes: Sequence[Code], kept: dict[Node, Value]) -> None:
        """After a loop over chunks has run these codes, only what it kept is at hand."""
        self._anchored = kept
        self._free = {key: name for key, name in self._free.items() if key[0].width is None}
        self._named = {expression: entry for expression, entry in self._named.items() if entry[1] not in codes}

    # What a back end may replace.

    def open_stage(self) -> None:
        self.before, self.body, self.after = Code(), Code(), Code()  # for each tile; for each chunk; for each tile
        self.indices = self.body  # where each chunk's columns are worked out

    def next_stage(self, stage: Stage) -> None:
        """Ends this stage, and completes its row statistics. As it stands, a tile is one chunk of whole rows."""
        self.open_stage()

    def along_rows(self, vector: str, frame: Frame) -> str:
        """A vector with a number for each row, so that it broadcasts against the tiles of a frame."""
        return f"{vector}[:, None]"

    def arange(self, count: int, axis: int, frame: Frame) -> str:
        return f"tl.arange(0, {count})"

    def convert(self, value: Value, layout: str) -> Value:
        return value

    def layout_of(self, node: Node | Reduction) -> str:
        """The layout of a whole tile, or of a reduction's groups."""
        return ""

    def layout_for(self, user: Node | Reduction) -> str:
        """The layout in which it takes its operands."""
        return ""

    def settled(self, expression: str, layout: str) -> str:
        """A rearranged tile, under the name of the layout that it is already in."""
        return expression

    def settled_fields(self, fields: str, layout: str) -> str:
        return fields

    def narrowed(self, store: Store, value: Value) -> Value:
        """A value in its target's dtype, and in the layout that it is stored from."""
        narrowed = f"arithmetic.narrow({value.name}, {TYPES[store.target.dtype][1]})"
        return Value(self.name(self.body, "narrowed", narrowed, store.value.line), value.frame)

    def fold_chunk(self, reduction: Reduction, fields: str) -> str:
        """The first part of a row's or a column's reduction. `fold_threads` does whatever this leaves."""
        return step(reduction.statistic, "fold", fields, int(reduction.axis == "row"))

    def fold_threads(self, code: Code, reduction: Reduction, fields: Value) -> Value:
        return fields

    def loaded(self, node: Node, frame: Frame, load: Callable[[Frame, str], str]) -> str:
        """The elements of a load that has columns; `load` gives the expression for any frame and strip."""
        return self.fetch(node, frame, partial(load, frame))

    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        """The same, in the frame in which they leave memory."""
        return load("strip")

    def store(self, store: Store, value: Value) -> None:
        target, value = self.memory.find_writable(store.target), self.narrowed(store, value)
        rows, columns = f"{self.rows(value.frame)}[:, None]", f"{self.columns(value.frame)}[None, :]"
        address = self.parameters.address("out", target, rows, columns)
        self.body.add(f"tl.store({address}, {value.name}, {self.mask(value.frame, True, True)})", store.value.line)

    # Indices and masks.

    def count(self, frame: Frame) -> int:
        return frame.lanes.count(self.plan.chunk)

    def rows(self, frame: Frame) -> str:
        rows = f"first_row + {self.arange(self.plan.rows, 0, frame)}"
        if self.route:
            rows = f"tl.load({self.parameters.pointer('rows_of_route', self.route.rows)} + {rows})"
        return self.name(self.before, "rows", rows)

    def lanes(self, frame: Frame) -> str:
        return self.name(self.before, "lanes", self.arange(self.count(frame), 1, frame))

    def width(self, frame: Frame) -> str:
        ratio = Fraction(frame.lanes.columns(self.plan.chunk), self.placement.accumulator.columns(self.plan.chunk))
        name = "N" if ratio == 1 else f"N_times_{ratio.numerator}_over_{ratio.denominator}"
        return self.parameters.size(name, self.placement.width_of(frame.lanes), aligned=True)

    def columns(self, frame: Frame, strip: str = "strip") -> str:
        first, period = f"{strip} * {frame.lanes.columns(self.plan.chunk)}", frame.lanes.period
        lanes = self.lanes(frame)
        expression = f"({first} + {lanes})"
        if period > 1:
            expression = f"tiles.padded_columns({first}, {lanes}, {self.width(frame)}, {period}, {padded(period)})"
        return self.name(self.indices, "columns", expression) if strip == "strip" else expression

    def mask(self, frame: Frame, by_row: bool, by_column: bool) -> str:
        terms = [f"({self.rows(frame)} < row_end)[:, None]"] if by_row else []
        if by_column and self.ragged:
            terms.append(f"({self.columns(frame)} < {self.width(frame)})[None, :]")
        return " & ".join(terms) or "None"

    # Values.

    def whole(self, node: Node) -> Value:
        """A value as a whole tile, in its own frame."""
        anchored = self.placement.anchored
        if node not in anchored:
            return self.filled(node, self.layout_of(node))
        for inner in ir.walk([node], lambda inner: inner in self._anchored or inner not in anchored):
            frame = Frame(anchored[inner], self.layout_of(inner))
            self._anchored[inner] = Value(self._compute(self.body, inner, frame), frame)
        return self._anchored[node]

    def filled(self, node: Node, layout: str) -> Value:
        """A value as a whole tile, in any layout."""
        if node in self.placement.anchored:
            return self.convert(self.whole(node), layout)
        frame = Frame(self.placement.of(node), layout)
        return Value(self.name(self.body, "v", self.fill(self.within(node, frame), frame), node.line), frame)

    def fill(self, expression: str, frame: Frame) -> str:
        return f"tiles.fill({expression}, {self.rows(frame)}, {self.lanes(frame)})"

    def within(self, root: Node, frame: Frame) -> str:
        """A value that broadcasts against the tiles of a frame. Loads are made in whichever frame wants them."""
        if root in self.placement.anchored:
            return self.convert(self.whole(root), frame.layout).name

        def key(node: Node) -> tuple[Node, object]:
            return node, None if isinstance(node.type, Scalar) else frame.layout if node.width is None else frame

        for node in ir.walk([root], lambda node: key(node) in self._free):
            self._free[key(node)] = self._compute(self.before if node.width is None else self.body, node, frame)
        return self._free[key(root)]

    def _compute(self, code: Code, node: Node, frame: Frame) -> str:
        expression = rule_of(node).source(self, node, frame)
        return expression if expression.isidentifier() else self.name(code, "v", expression, node.line)
