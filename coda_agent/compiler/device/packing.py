"""The order of quantized weights in memory, derived from the layout in which wgmma takes them from registers.

A matrix [N, K] is padded to blocks of 64 x 64. Within a block, each bit of a code's position is one bit of its row or
its k. A thread's codes come first, 16 bytes of them, and then the lanes and the warps. So a warp's loads are one
contiguous run, which has no bank conflicts, and each code arrives in the thread that multiplies it.

A tabled weight stays as bitsandbytes has it: row after row with no padding, and the first of a byte's codes in its
high bits. If its scales are nested, each is `scale_levels[scale] * outer_scale + scale_offset`, rounded twice in fp32.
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

# fmt: off
LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)),
}
# fmt: on
NEST = 256  # nested scales that share an outer one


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
