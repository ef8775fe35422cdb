"""The rule for each kind of node that is not a map: its source and, if it moves columns, its layout on Hopper."""

from collections.abc import Sequence

from coda_agent.compiler.emit.epilogue import loads, reductions
from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Rule, lowers
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.layout.inference import Inference
from coda_agent.compiler.layout.registers import COLUMN, SAME, Layout
from coda_agent.primitives import ir
from coda_agent.primitives.dropout import KEPT
from coda_agent.primitives.fitting import WIDEN
from coda_agent.primitives.groups import GROUP, SPREAD
from coda_agent.primitives.ir import Node
from coda_agent.primitives.pairs import JOIN, SPLIT
from coda_agent.primitives.rows import ROW


@lowers(ir.ACCUMULATOR)
class Accumulator(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        return epilogue.settled(f"acc{node.attribute}", frame.layout)


@lowers(ir.ROW_INDEX)
class RowIndex(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        return f"{epilogue.rows(frame)}[:, None]"


@lowers(ir.COLUMN_INDEX)
class ColumnIndex(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        return f"{epilogue.columns(frame)}[None, :]"


@lowers(ir.LOAD, ir.LOAD_GROUPS)
class Load(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        def load(frame: Frame, strip: str) -> str:
            return loads.through_pointers(epilogue, node, frame, strip)

        return f"arithmetic.widen({load(frame, 'strip') if node.width is None else epilogue.loaded(node, frame, load)})"


@lowers(KEPT)
class Kept(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        seed, p = (epilogue.within(operand, frame) for operand in node.operands)
        keys = epilogue.name(epilogue.before, "keys", f"arithmetic.dropout_keys({seed}, {p})", node.line)
        (height, width), held = node.attribute, epilogue.count(frame)
        # Two adjacent columns share a counter. Where LLVM can see that, a thread that holds both hashes it once.
        step = 2 if width % 2 == held % 2 == 0 and frame.lanes.period == 1 else 1
        pitch = epilogue.parameters.add(
            (node, step), "pitch", "i32" if height * width < 2**31 else "i64", width // step
        )
        start = epilogue.name(epilogue.before, "start", f"({epilogue.rows(frame)} * {pitch})[:, None]", node.line)
        if step == 1:
            return f"arithmetic.kept({keys}, {start} + {epilogue.columns(frame)}[None, :])"
        lanes = f"{epilogue.lanes(frame)}[None, :]"
        return f"arithmetic.kept_half({keys}, {start} + strip * {held // 2} + ({lanes} >> 1), {lanes})"


@lowers(ROW)
class Row(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        reduction = node.attribute.attribute
        fields = epilogue.row_fields[epilogue.servers[reduction]]
        return epilogue.along_rows(step(reduction.statistic, "result", fields.name), frame)


@lowers(WIDEN)
class Widen(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        return epilogue.within(node.operands[0], frame)  # which broadcasts


@lowers(SPLIT)
class Split(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        (half, side), whole = node.attribute, epilogue.filled(node.operands[0], epilogue.layout_for(node))
        both = f"tiles.split({whole.name}, {whole.frame.lanes.span(half)})"
        return epilogue.settled(f"{epilogue.name(epilogue.body, 'halves', both, node.line)}[{side}]", frame.layout)

    def forward(self, inference: Inference, node: Node, layout: Layout) -> Layout:
        """One thread must have both halves. It gives up a later column for that, where it has one."""
        half = node.attribute[0]
        later = [bit for bit in sorted(layout.registers) if bit[COLUMN] > half]
        together = layout.traded((0, half), later[0] if later else max(layout.registers, default=SAME))
        return inference.take(node, node.operands, together, "halves that lie in different threads").split(half)

    def backward(self, node: Node, layout: Layout) -> Layout | None:
        return layout.joined(node.attribute[0])


@lowers(JOIN)
class Join(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        anchors = [operand for operand in node.operands if operand in epilogue.placement.anchored]
        halves = Frame(epilogue.placement.of((anchors or node.operands)[0]), epilogue.layout_for(node))
        first, second = (
            name if operand in anchors else epilogue.fill(name, halves)
            for operand in node.operands
            for name in [epilogue.within(operand, halves)]
        )
        return epilogue.settled(f"tiles.join({first}, {second}, {halves.lanes.span(node.attribute)})", frame.layout)

    def forward(self, inference: Inference, node: Node, layout: Layout) -> Layout:
        return super().forward(inference, node, layout).joined(node.attribute)

    def backward(self, node: Node, layout: Layout) -> Layout | None:
        return layout.split(node.attribute) if (0, node.attribute) in layout.registers else None


@lowers(GROUP)
class Group(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        statistic, columns = node.attribute
        members = [epilogue.filled(operand, epilogue.layout_for(node)) for operand in node.operands]
        fields = reductions.fold_groups(
            epilogue, statistic, members, members[0].frame.lanes.span(columns) or 0, columns
        )
        return epilogue.settled(step(statistic, "result", fields), frame.layout)

    def forward(self, inference: Inference, node: Node, layout: Layout) -> Layout:
        statistic, columns = node.attribute
        foldable = inference.foldable(node.operands[0], layout, columns)
        return inference.take(node, node.operands, foldable, f"group_{statistic.name}").folded(columns)

    def backward(self, node: Node, layout: Layout) -> Layout | None:
        return None


@lowers(SPREAD)
class Spread(Rule):
    def source(self, epilogue: Epilogue, node: Node, frame: Frame) -> str:
        statistic = epilogue.filled(node.operands[0], epilogue.layout_for(node))
        wide = epilogue.filled(node.operands[1], frame.layout)
        members = f"tiles.groups({wide.name}, {epilogue.count(wide.frame) // epilogue.count(statistic.frame)})"
        sliced = epilogue.settled(statistic.name, f"gl.SliceLayout(2, {members}.type.layout)")
        return epilogue.settled(f"tiles.spread({sliced}, {wide.name})", wide.frame.layout)

    def leaders(self, node: Node) -> Sequence[Node]:
        return node.operands[1:]

    def forward(self, inference: Inference, node: Node, layout: Layout) -> Layout:
        statistic, wide = node.operands[0], super().forward(inference, node, layout)
        folded = wide.folded(wide.columns // inference.anchor(statistic).columns)
        inference.take(node, [statistic], folded, "a statistic to spread")
        return wide
