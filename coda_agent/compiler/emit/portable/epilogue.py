"""How a portable kernel's epilogue gets its inputs and sends its results."""

from collections.abc import Callable

from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Value
from coda_agent.compiler.emit.portable.mainloops import descriptor
from coda_agent.compiler.emit.source import Code, batch_of
from coda_agent.compiler.memory import Strided
from coda_agent.compiler.plan.portable import MAX_BOX
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Store, Tile

MOST_STORES = 2  # Triton stages them all in one buffer, so each waits until the one before has left


class PointerEpilogue(Epilogue):
    """A chunk's loads come first. Behind a store or a barrier, each would wait for memory in its turn."""

    def open_stage(self) -> None:
        super().open_stage()
        self.loads = self.indices = Code()  # at the start of each chunk

    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        # Beside a whole accumulator there are no registers to hold them.
        early = not self.block.terms or self.plan.chunk < self.plan.tile_n
        return self.name(self.loads, "fetched", load("strip"), node.line) if early else load("strip")


class DescriptorEpilogue(PointerEpilogue):
    """Whole tiles come and go by TMA, where it can move them."""

    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        assert isinstance(node.type, Tile)
        whole = node.op is ir.LOAD and node.type.by_row and not node.type.repeats
        tensor = self.memory.find(node.attribute)
        place = whole and self.box("in", tensor, frame)
        return f"portable.box({place})" if place else super().fetch(node, frame, load)

    def store(self, store: Store, value: Value) -> None:
        target = self.memory.find_writable(store.target)
        if place := len(self.block.stores) <= MOST_STORES and self.box("out", target, value.frame):
            self.body.add(f"portable.send({place}, {self.narrowed(store, value).name})", store.value.line)
        else:
            super().store(store, value)

    def box(self, stem: str, matrix: Strided, frame: Frame) -> str | None:
        """A descriptor and this chunk's coordinates, if TMA can move it."""
        tensor, lanes = matrix.in_batches(self.block.batch), self.count(frame)
        if lanes > MAX_BOX or not tensor.moves_in_boxes(lanes):
            return None
        name = descriptor(self.parameters, stem, tensor, (self.plan.tile_m, lanes))
        return f"{name}, {batch_of(tensor)}, row_tile * {self.plan.tile_m}, strip * {lanes}"
