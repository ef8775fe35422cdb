"""The epilogue of a portable kernel that has descriptors: whole tiles come and go by TMA where it can move them."""

from collections.abc import Callable

from coda_agent.compiler.epilogue import Epilogue, Frame, Value
from coda_agent.compiler.memory import TMA_ALIGNMENT, Strided
from coda_agent.compiler.portable.operands import MAX_BOX, descriptor
from coda_agent.compiler.source import TYPES
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Store, Tile

NARROWEST_BOX_BYTES = 32


class DescriptorEpilogue(Epilogue):
    def fetch(self, node: Node, frame: Frame, load: Callable[[str], str]) -> str:
        assert isinstance(node.type, Tile)
        whole = node.op is ir.LOAD and node.type.by_row and not node.type.repeats
        place = whole and self.box("in", self.memory.find(node.attribute), frame)
        return f"portable.box({place})" if place else load("strip")

    def store(self, store: Store, value: Value) -> None:
        target = self.memory.find_writable(store.target)
        if place := self.box("out", target, value.frame):
            narrowed = f"arithmetic.narrow({value.name}, {TYPES[target.dtype][1]})"
            self.body.add(f"portable.send({place}, {narrowed})", store.value.line)
        else:
            super().store(store, value)

    def box(self, stem: str, matrix: Strided, frame: Frame) -> str | None:
        """A descriptor and this chunk's coordinates, if TMA can move it."""
        tensor, lanes, size = matrix.in_batches(self.block.batch), self.count(frame), matrix.dtype.itemsize
        fits = tensor.shape[-1] * size % TMA_ALIGNMENT == 0 and lanes * size >= NARROWEST_BOX_BYTES and lanes <= MAX_BOX
        if not (fits and tensor.suits_tma and tensor.dtype.is_floating_point):
            return None
        name = descriptor(self.parameters, stem, tensor, (self.plan.tile_m, lanes))
        batch = "batch" if tensor.shape[0] > 1 and tensor.strides[0] else "0"
        return f"{name}, {batch}, row_tile * {self.plan.tile_m}, strip * {lanes}"
