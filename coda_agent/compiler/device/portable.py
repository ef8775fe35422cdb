"""The parts of portable kernels that do not vary."""

import triton
import triton.language as tl

from coda_agent.compiler.device import arithmetic, statistics, tiles


@triton.jit
def chunks(tile, WIDTH: tl.constexpr):
    """A tile as a tuple of narrower ones, from left to right."""
    if tile.shape[1] == WIDTH:
        return (tile,)
    else:
        left, right = tiles.split(tile, tile.shape[1] // 2)
        return chunks(left, WIDTH) + chunks(right, WIDTH)


@triton.jit
def box(descriptor, batch, row, column):
    loaded = descriptor.load([batch, row, column])
    return tl.reshape(loaded, (loaded.shape[1], loaded.shape[2]))


@triton.jit
def send(descriptor, batch, row, column, tile):
    descriptor.store([batch, row, column], tl.reshape(tile, (1, tile.shape[0], tile.shape[1])))


@triton.jit
def dot_in_slices(left, right, products, precision: tl.constexpr):
    """Each of `products` takes its own slice of K, and so its own warp: a small tile has no other work to share."""
    SLICES: tl.constexpr = products.shape[0]
    lefts = tl.permute(tl.reshape(left, (left.shape[0], SLICES, left.shape[1] // SLICES)), (1, 0, 2))
    rights = tl.reshape(right, (SLICES, right.shape[0] // SLICES, right.shape[1]))
    return arithmetic.dot(lefts, rights, products, precision)


@triton.jit
def gather_codes(blocks, positions, mask, BITS: tl.constexpr):
    """The code at each position of a block, from a pointer to that block's bytes."""
    loaded = tl.load(blocks + positions // (8 // BITS), mask, 0).to(tl.int32)
    return loaded >> (positions % (8 // BITS) * BITS) & (2**BITS - 1)


@triton.jit
def dequantize(codes, scales, zeros, inside, FORMAT: tl.constexpr, dtype: tl.constexpr):
    """The product is exact in fp32, so a weight is rounded once."""
    if FORMAT == "fp8":
        # Not every GPU converts e4m3. Its fields are fp16's, but for an exponent bias that is less by 8.
        bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif FORMAT == "int8":
        values = ((codes ^ 0x80) - 0x80).to(tl.float32)
    else:
        values = codes.to(tl.float32)
    if zeros is not None:
        values -= zeros.to(tl.float32)
    return arithmetic.narrow(statistics.masked(values * arithmetic.widen(scales), inside, 0.0), dtype)
