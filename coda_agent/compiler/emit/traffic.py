"""The bytes that a kernel must read and write, for its roofline."""

import math

from coda_agent.compiler.emit.kernels import Gemm
from coda_agent.compiler.memory import Memory, Strided
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.toolchain.emitted import Descriptor, Emitted
from coda_agent.primitives.ir import LOAD, Block, View, walk


def of(kernel: Emitted) -> int:
    """Each tensor that it is given, once."""
    return sum(tensor.bytes for tensor in tensors_of(kernel))


def of_block(work: Workload, kernel: Emitted | Gemm) -> tuple[int, int]:
    """The bytes, with rows spread evenly over any experts; and how many fewer they are if one expert gets every row."""
    block, memory = work.block, work.memory
    rights = {term.right for term in block.terms if work.experts or term.right.buffer.quantization}
    slots = {memory.find(right).slot for right in rights}
    others = sum(tensor.bytes for tensor in tensors_of(kernel) if tensor.slot not in slots)
    weights = sum(_weight_bytes(right, memory) for right in rights)
    usual = least = weights
    if work.experts:
        usual = round(weights * work.experts_met(block.rows) / work.experts)
        least = min(usual, weights // work.experts)
    return others + usual - _rows_not_looked_up(block, memory), usual - least


def tensors_of(kernel: Emitted | Gemm) -> list[Strided]:
    if isinstance(kernel, Gemm):
        return kernel.tensors
    values = [p.value.tensor if isinstance(p.value, Descriptor) else p.value for p in kernel.parameters]
    return list({(v.slot, v.part, v.offset): v for v in values if isinstance(v, Strided)}.values())


def _weight_bytes(view: View, memory: Memory) -> int:
    dense = memory.find(view).bytes
    if not view.buffer.quantization:
        return dense
    packed = memory.whole(view.buffer)
    whole = sum(part.bytes for part in packed.parts)
    return whole * dense // max(math.prod(packed.shape) * view.dtype.itemsize, 1)


def _rows_not_looked_up(block: Block, memory: Memory) -> int:
    """In bytes. A block reads no more rows of a table than it has rows itself."""
    tables = {memory.find(node.attribute) for node in walk(block.results) if node.op is LOAD and node.operands}
    return sum(
        table.bytes - table.bytes * block.rows // table.shape[0] for table in tables if table.shape[0] > block.rows
    )
