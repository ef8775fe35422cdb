"""How a tile lies in shared memory, between TMA on one side and a warpgroup's registers on the other."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

from coda_agent.compiler.layout.costs import wavefronts, words
from coda_agent.compiler.layout.registers import Layout

BANKS, BANK_BYTES = 32, 4
LINE_BYTES = BANKS * BANK_BYTES
VECTOR_BYTES = 16  # a thread's widest access, and the unit that a swizzle moves
TMA_SWIZZLES = (128, 64, 32)  # in bytes


@dataclass(frozen=True)
class SharedLayout:
    """What TMA demands: strips of `swizzle` bytes of columns, one after another, each in row-major order."""

    rows: int
    columns: int
    itemsize: int
    swizzle: int

    def offset(self, row: int, column: int) -> int:
        """In bytes. It is linear over GF(2): the number of a 128-byte line is XORed into that of a vector."""
        strip, within = divmod(column * self.itemsize, self.swizzle)
        plain = (strip * self.rows + row) * self.swizzle + within
        return plain ^ (plain // LINE_BYTES * VECTOR_BYTES % self.swizzle)

    @property
    def tma_cycles(self) -> int:
        """TMA moves one row of one strip at a time, however narrow."""
        return self.rows * self.columns * self.itemsize // self.swizzle


def arrangements(rows: int, columns: int, itemsize: int) -> list[SharedLayout]:
    """Every swizzled layout in which TMA can move this tile, widest first."""
    return [SharedLayout(rows, columns, itemsize, size) for size in TMA_SWIZZLES if size <= columns * itemsize]


def vector_bytes(layout: Layout, shared: SharedLayout) -> int:
    """The most that a thread can move in one instruction."""
    offsets, size = {shared.offset(*basis) for basis in layout.registers}, shared.itemsize
    while size < VECTOR_BYTES and size in offsets:
        size *= 2
    return size


def bank_conflicts(layout: Layout, shared: SharedLayout) -> int:
    """The extra passes that each wavefront of a copy takes. A wavefront is the lanes that move 128 bytes, or all 32."""
    offsets = [0]
    for basis in layout.lanes:
        offsets += [offset ^ shared.offset(*basis) for offset in offsets]
    wavefront = offsets[: LINE_BYTES // vector_bytes(layout, shared)]
    held = {offset // BANK_BYTES for offset in wavefront}
    return max(Counter(word % BANKS for word in held).values()) - 1


def moves_as_matrices(layout: Layout, shared: SharedLayout) -> bool:
    """`ldmatrix` and `stmatrix` move four words of each thread at once, where four lanes fill 16 bytes."""
    quad = [shared.offset(*basis) for basis in layout.lanes[:2]]
    return vector_bytes(layout, shared) == BANK_BYTES and quad == [BANK_BYTES, 2 * BANK_BYTES]


@cache
def copy_cycles(layout: Layout, shared: SharedLayout) -> int:
    """Between one box and the registers."""
    vector = vector_bytes(layout, shared)
    accesses = layout.elements * shared.itemsize // vector
    instructions = max(1, words(layout, shared.itemsize) // 4) if moves_as_matrices(layout, shared) else accesses
    passes = accesses * max(1, vector // BANK_BYTES) * (1 + bank_conflicts(layout, shared))
    return instructions + wavefronts(layout, passes)
