"""Reading a tabled weight in plain Triton. `packing.py` says how one lies."""

import triton
import triton.language as tl

from coda_agent.compiler.device import arithmetic, packing

NEST = tl.constexpr(packing.NEST)


@triton.jit
def levels_of(codes, LEVELS: tl.constexpr):
    """Too slow for each weight. It makes the table that they are looked up in."""
    levels = (codes * 0).to(tl.float32)
    for code in tl.static_range(16):
        levels = tl.where(codes == code, LEVELS[code], levels)
    return levels


@triton.jit
def scales_at(groups, inside, scales, outer_scales=None, scale_levels=None, scale_offset=None):
    found = tl.load(scales + groups, inside, 0)
    if outer_scales is not None:
        found = tl.load(scale_levels + found.to(tl.int32)) * tl.load(outer_scales + groups // NEST, inside, 0.0)
        found = tl.where(inside, found + tl.load(scale_offset), 0.0)
    return found


@triton.jit
def write_words(out, codes, words, scales, count, byte_count, LEVELS: tl.constexpr):
    """A thread takes a word of eight codes at a time, which makes one store of 16 bytes."""
    WORDS: tl.constexpr = words.shape[0]
    places = words[:, None] * 4 + tl.arange(0, 4)[None, :]
    pairs = tl.load(codes + places, places < byte_count, 0).to(tl.int32)
    nibbles = tl.reshape(tl.join(pairs >> 4, pairs & 15), (WORDS * 8,))
    levels = tl.reshape(tl.gather(levels_of(tl.arange(0, 16), LEVELS), nibbles, 0), (WORDS, 8))
    entries = words[:, None] * 8 + tl.arange(0, 8)[None, :]
    tl.store(out + entries, arithmetic.narrow(levels * scales[:, None], out.dtype.element_ty), entries < count)
