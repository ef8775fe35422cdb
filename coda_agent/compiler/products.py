"""A block's products, as loops over K."""

from dataclasses import dataclass, field

from coda_agent.compiler.memory import Memory, Packed, Strided
from coda_agent.primitives.ir import Block


@dataclass(frozen=True)
class Loop:
    """The terms that share a left operand, which is then loaded once."""

    left: Strided  # [batch, M, K]
    rights: dict[int, Strided]  # by accumulator: [batch or experts, N, K]
    packed: dict[int, Packed] = field(default_factory=dict)  # the quantized ones, whose `rights` give only a shape

    @property
    def depth(self) -> int:
        return self.left.shape[2]


def loops_of(block: Block, memory: Memory) -> list[Loop]:
    loops: list[Loop] = []
    for index, terms in enumerate(block.accumulators):
        for term in terms:
            left, right = memory.find(term.left), memory.find(term.right).transposed()
            shared = next((loop for loop in loops if loop.left == left and index not in loop.rights), None)
            if not shared:
                loops.append(shared := Loop(left, {}))
            shared.rights[index] = right
            if term.right.buffer.quantization:
                shared.packed[index] = memory.packed(term.right)
    return loops
