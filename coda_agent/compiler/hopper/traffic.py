"""How the dense kernel's epilogue gets its inputs and sends its results: by TMA where it can."""

from collections.abc import Callable

from coda_agent.compiler.epilogue import Frame, Value
from coda_agent.compiler.hopper.epilogue import HopperEpilogue
from coda_agent.compiler.hopper.geometry import Geometry
from coda_agent.compiler.source import TYPES, Code, Parameters
from coda_agent.primitives.ir import Node, Store


class TmaEpilogue(HopperEpilogue):
    def __init__(self, geometry: Geometry, parameters: Parameters) -> None:
        super().__init__(geometry.block, geometry.plan, geometry.memory, parameters)
        self.geometry = geometry
        self.ring_reads, self.prefetches = Code(), Code()  # at the start of each chunk
        # At the end of each chunk. With no barrier amid the arithmetic, a value waits only as packed 16-bit pairs.
        self.sends = Code()

    def boxes(self) -> dict[Node | Store, int]:
        return {**{node: item.lanes for node, item in self.geometry.ring_inputs.items()}, **self.geometry.store_boxes}

    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        if item := self.geometry.ring_inputs.get(node):
            index = self.geometry.input_box(item, "chunk", "SHARE")
            box = f"hopper.box(rights0, {index}, {TYPES[item.tensor.dtype][1]}, {self.plan.rows}, {item.lanes})"
            return self.name(self.ring_reads, "landed", f"{box}.load({frame.layout})", node.line)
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
        descriptor = self.parameters.descriptor("out", target, (self.plan.rows, self.geometry.store_boxes[store]))
        tile = self.narrowed(store, value).name
        place = f"batch, row, strip * {self.count(value.frame)}"
        self.sends.add(f"sent = hopper.send({descriptor}, {place}, {tile}, staging, sent, CONSUMER)", store.value.line)
