"""What Hopper's kernels add to the shared epilogue: each value's register layout, as the inference gives it."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import groupby

from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Value, rule_of
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.emit.source import Code
from coda_agent.compiler.layout.costs import Route, cheapest_route
from coda_agent.compiler.layout.folds import held_bits
from coda_agent.compiler.layout.inference import Layouts, infer
from coda_agent.compiler.layout.registers import COLUMN, Layout, accumulator, bits_of
from coda_agent.compiler.plan import WGMMA_ROWS, Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import Node, Reduction, Store


class HopperEpilogue(Epilogue):
    def __init__(self, work: Workload, plan: Plan) -> None:
        super().__init__(work, plan)
        self.layouts = Code()  # once for the kernel
        self._declared: dict[str, str] = {}
        self._layouts: dict[tuple[str, int], Layout] = {}  # by name and columns

    # What a kernel may replace.

    def anchor(self, rows: int, columns: int) -> Layout:
        """The layout of the accumulators."""
        return accumulator(rows, columns)

    def boxes(self) -> dict[Node | Store, int]:
        """The loads and stores that TMA serves, with the columns of each one's box."""
        return {}

    # Layouts.

    @cached_property
    def inferred(self) -> Layouts:
        return infer(self.block, self.memory, self.plan.rows, self.plan.chunk, self.anchor, self.boxes(), rule_of)

    def swizzle(self, subject: Node | Store) -> int:
        return self.inferred.swizzles[subject]

    def declare(self, layout: Layout) -> str:
        source = in_gluon(layout)
        if source not in self._declared:
            self._declared[source] = self.parameters.fresh("LAYOUT")
            self.layouts.add(f"{self._declared[source]}: gl.constexpr = {source}")
        if layout.rows == self.plan.rows:
            self._layouts[self._declared[source], layout.columns] = layout
        return self._declared[source]

    def layout_in(self, frame: Frame) -> Layout:
        return self._layouts[frame.layout, self.count(frame)]

    def layout_of(self, node: Node | Reduction) -> str:
        return self.declare(self.inferred.held[node])

    def layout_for(self, user: Node | Reduction) -> str:
        return self.declare(self.inferred.taken[user])

    def arange(self, count: int, axis: int, frame: Frame) -> str:
        return f"gl.arange(0, {count}, gl.SliceLayout({1 - axis}, {frame.layout}))"

    def along_rows(self, vector: str, frame: Frame) -> str:
        return f"gl.convert_layout({vector}, gl.SliceLayout(1, {frame.layout}))[:, None]"

    def settled(self, expression: str, layout: str) -> str:
        return f"gl.convert_layout({expression}, {layout}, assert_trivial=True)"

    def convert(self, value: Value, layout: str) -> Value:
        frame = Frame(value.frame.lanes, layout)
        return self.follow(value, cheapest_route(self.layout_in(value.frame), self.layout_in(frame)))

    def follow(self, value: Value, route: Route) -> Value:
        for layout in map(self.declare, route.steps[1:]):
            converted = self.name(self.body, "v", f"gl.convert_layout({value.name}, {layout})")
            value = Value(converted, Frame(value.frame.lanes, layout))
        return value

    # Copies.

    def loaded(self, node: Node, frame: Frame, load: Callable[[Frame, str], str]) -> str:
        copy = self.inferred.loads.get((node, self.layout_in(frame)))
        if copy is None or len(copy.route.steps) == 1:
            return super().loaded(node, frame, load)
        first = Frame(frame.lanes, self.declare(copy.route.steps[-1]))
        return self.follow(Value(super().loaded(node, first, load), first), copy.route.reversed()).name

    def narrowed(self, store: Store, value: Value) -> Value:
        return self.follow(super().narrowed(store, value), self.inferred.stores[store].route)

    # Reductions.

    def fold_chunk(self, reduction: Reduction, fields: str) -> str:
        fold = self.inferred.folds[reduction]
        return _fold_registers(reduction, fields, fold.rounds[0].steps[-1], fold.axis)

    def fold_threads(self, code: Code, reduction: Reduction, fields: Value) -> Value:
        fold, name = self.inferred.folds[reduction], fields.name
        for route in fold.rounds[1:]:
            converted = f"[gl.convert_layout(field, {self.declare(route.steps[-1])}) for field in {name}]"
            folded = _fold_registers(reduction, converted, route.steps[-1], fold.axis)
            name = self.name(code, "fields", folded, reduction.value.line)
        return Value(name, Frame(fields.frame.lanes, self.declare(fold.last)))  # a vector, in a slice of that

    def settled_fields(self, fields: str, layout: str) -> str:
        return f"[{self.settled('field', layout)} for field in {fields}]"


def in_gluon(layout: Layout) -> str:
    """wgmma's layout has a name that fits every width, so values of different widths can share a row's loads."""
    if layout.rows >= WGMMA_ROWS and layout == accumulator(*layout.shape):
        return "gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])"
    # Triton makes a vector only of a thread's first registers.
    run = layout.run(COLUMN)
    registers = sorted(layout.registers, key=lambda bit: (not 0 < bit[COLUMN] < run, sum(bit), bit[COLUMN]))
    bases = ", ".join(str([list(bit) for bit in some]) for some in (registers, layout.lanes, layout.warps))
    return f"gl.DistributedLinearLayout({bases}, [], {list(layout.shape)})"


def _fold_registers(reduction: Reduction, fields: str, layout: Layout, axis: int) -> str:
    """Fold the elements along an axis that share a thread."""
    held, bits = held_bits(layout, axis), bits_of(axis, layout.shape[axis])
    if len(held) == len(bits):
        return step(reduction.statistic, "fold", fields, axis)
    runs = [(folded, 1 << len(list(run))) for folded, run in groupby(reversed(bits), lambda bit: bit in held)]
    runs.insert(0 if axis == COLUMN else len(runs), (False, layout.shape[1 - axis]))
    order = sorted(range(len(runs)), key=lambda at: runs[at][0])
    shape = [size >> len(held) if at == axis else size for at, size in enumerate(layout.shape)]
    sizes, span = [size for _, size in runs], math.prod(size for folded, size in runs if folded)
    regrouped = f"statistics.regroup({fields}, {tuple(sizes)}, {tuple(order)}, {(*shape, span)})"
    return step(reduction.statistic, "fold", regrouped, 2)
