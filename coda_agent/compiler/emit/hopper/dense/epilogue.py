"""How the dense kernel's epilogue gets its inputs and sends its results: by TMA where it can."""

from collections.abc import Callable
from dataclasses import replace

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.emit.epilogue.writer import Frame, Value
from coda_agent.compiler.emit.hopper.epilogue import HopperEpilogue
from coda_agent.compiler.emit.maps import literal
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.emit.source import TYPES, Code
from coda_agent.compiler.plan.dense.geometry import Geometry
from coda_agent.compiler.plan.stages import Stage
from coda_agent.primitives.ir import Node, Store


class TmaEpilogue(HopperEpilogue):
    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry.work, geometry.plan)
        self.geometry = geometry
        if self.plan.multicast:  # the last pair's lower tile may lie outside the block
            self.row_tiles += self.row_tiles % 2
        self.input_names = {node: f"inputs{index}" for index, node in enumerate(geometry.tma_inputs)}

    def open_stage(self) -> None:
        super().open_stage()
        self.landed, self.prefetches = Code(), Code()  # at the start of each chunk
        # At the end of each chunk. With no barrier amid the arithmetic, a value waits only as packed 16-bit pairs.
        self.sends = Code()

    def next_stage(self, stage: Stage) -> None:
        """What the stage keeps of each chunk stays in registers, while the team shares its row statistics."""
        kept = {self.parameters.fresh("chunks"): (node, self.whole(node)) for node in stage.kept}
        for name, (node, value) in kept.items():
            self.before.add(f"{name} = ()")
            self.body.add(f"{name} += ({value.name},)", node.line)
        values = {node: Value(f"{name}[chunk]", value.frame) for name, (node, value) in kept.items()}
        self.forget_chunk([self.landed, self.body], values)
        self.open_stage()
        if self.geometry.members > 1:
            self.share(stage)

    def share(self, stage: Stage) -> None:
        code, first, everyones = self.before, 0, self.parameters.fresh("everyones")
        fields = " + ".join(self.row_fields[each].name for each in stage.shared)
        blanks = "".join(f"{literal(number)}, " for number in stage.identity)
        code.add("meetings += 1")
        code.add(f"{everyones} = teams.share({fields}, ({blanks}), mail, member, meetings, MEMBERS, PITCH, WORDS)")
        for reduction in stage.shared:
            end, name = first + len(traits_of(reduction.statistic).identity), self.parameters.fresh("whole")
            folded = step(reduction.statistic, "fold", f"{everyones}[{first}:{end}]", 1)
            code.add(f"{name} = {folded}", reduction.value.line)
            self.row_fields[reduction], first = replace(self.row_fields[reduction], name=name), end

    def source(self, node: Node, row: str, strip: str) -> str:
        """A descriptor and coordinates for one chunk of an input."""
        item = self.geometry.tma_inputs[node]
        descriptor = self.parameters.descriptor("in", item.tensor, (self.plan.rows, item.lanes), self.swizzle(node))
        column = f"({strip}) * {item.lanes}" + f" % {item.tensor.shape[-1]}" * item.repeats
        return f"{descriptor}, batch, {row}, {column}"

    def boxes(self) -> dict[Node | Store, int]:
        inputs = [(node, item.lanes) for node, item in self.geometry.tma_inputs.items()]
        return dict([*inputs, *self.geometry.store_boxes.items()])

    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        item = self.geometry.tma_inputs.get(node)
        if item and item.lanes == self.count(frame):
            box = f"{self.input_names[node]}.index(slot)"
            if self.plan.ring_inputs:
                shape = f"{TYPES[item.tensor.dtype][1]}, {self.plan.rows}, {item.lanes}, {self.swizzle(node)}"
                box = f"hopper.box(rights0, {self.geometry.ring_box(item, 'FIRST_SHARE')}, {shape})"
            return self.name(self.landed, "landed", f"{box}.load({frame.layout})", node.line)
        if not self.plan.prefetch:
            return load("strip")
        first, following = load("first_strip"), load("(strip + 1)")
        if first == following:
            return self.name(self.before, "fetched", first, node.line)
        ahead, current = self.parameters.fresh("ahead"), self.parameters.fresh("fetched")
        self.before.add(f"{ahead} = {first}", node.line)
        self.prefetches.add(f"{current} = {ahead}")
        with self.prefetches.under(f"if chunk < {self.geometry.chunks - 1}"):
            self.prefetches.add(f"{ahead} = {following}", node.line)
        return current

    def store(self, store: Store, value: Value) -> None:
        if store not in self.geometry.store_boxes:
            super().store(store, value)
            return
        target = self.memory.find_writable(store.target).in_batches(self.block.batch)
        box = self.plan.rows, self.geometry.store_boxes[store]
        descriptor = self.parameters.descriptor("out", target, box, self.swizzle(store))
        tile = self.narrowed(store, value).name
        place = f"batch, row, strip * {self.count(value.frame)}"
        self.sends.add(f"sent = hopper.send({descriptor}, {place}, {tile}, staging, sent)", store.value.line)
