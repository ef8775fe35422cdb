"""The order of quantized weights in memory, derived from the layout in which wgmma takes them from registers.

A matrix [N, K] is padded to blocks of 64 x 64. Within a block, each bit of a code's position is one bit of its row or
its k. A thread's codes come first, 16 bytes of them, and then the lanes and the warps. So a warp's loads are one
contiguous run, which has no bank conflicts, and each code arrives in the thread that multiplies it.
"""

from collections.abc import Sequence

Basis = tuple[int, int]  # what one bit adds to the row and to k
Order = tuple[Basis, ...]  # the bits of a position, from the lowest

BLOCK = 64  # rows, and values of k
ROW, K = 0, 1  # the axes of a basis
VECTOR_BITS = 128  # a thread's widest load
# wgmma's register operand: the two 16-bit halves of a register, a thread's registers, and its lanes and then its warps.
PAIR: Basis = (0, 1)
REGISTERS: Order = ((8, 0), (0, 8), (0, 16), (0, 32))
THREADS: Order = ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0), (16, 0), (32, 0))


def code_order(bits: int) -> Order:
    """A register's two codes lie 16 bits apart, so that one shift and one mask put both in place."""
    registers = list(REGISTERS)
    registers.insert(_log2(16 // bits), PAIR)
    vector = _log2(VECTOR_BITS // bits)
    return (*registers[:vector], *THREADS, *registers[vector:])


def scale_order() -> Order:
    """Of one group's scales, or zeros, for a block's rows. A thread's are adjacent."""
    return tuple(basis for basis in (*REGISTERS, *THREADS) if basis[ROW])


def codes_shape(shape: Sequence[int], bits: int) -> tuple[int, ...]:
    """Of the bytes that hold the codes of weights [..., N, K]."""
    return (*shape[:-2], _blocks(shape[-2]), _blocks(shape[-1]), BLOCK * BLOCK * bits // 8)


def scales_shape(shape: Sequence[int], groups: int) -> tuple[int, ...]:
    """Of the scales, or the zeros, of weights [..., N, K] with this many groups in a row."""
    return (*shape[:-2], _blocks(shape[-2]), groups, BLOCK)


def position(order: Order, axis: int, index: str) -> str:
    """Source for what a row, or a k, adds to a position within its block."""
    masks: dict[int, int] = {}  # bits that move by the same distance move together
    for bit, basis in enumerate(order):
        if basis[axis]:
            distance = bit - _log2(basis[axis])
            masks[distance] = masks.get(distance, 0) | basis[axis]
    terms = (f"({index} & {mask}) {'<<' if by >= 0 else '>>'} {abs(by)}" for by, mask in masks.items())
    return f"({' | '.join(terms)})"


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _log2(number: int) -> int:
    return number.bit_length() - 1
