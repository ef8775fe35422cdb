"""From packed codes in shared memory to wgmma's register operand, two weights an instruction.

Each format's codes become 16-bit floats exactly, by moving bits. The one rounding is the product with the scale. An
operand has one block of 64 x 64 weights for each warpgroup.

Codes lie in the operand's own order only for a product along K of a weight that is not tabled. Otherwise each thread
loads the words that hold its codes, wherever they are, under a layout that is worked out from their order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from coda_agent.compiler.device import expanding, packing
from coda_agent.compiler.device.hopper import log2, product_layout

BLOCK = gl.constexpr(packing.BLOCK)
NIBBLE_ORDER, BYTE_ORDER = gl.constexpr(packing.code_order(4)), gl.constexpr(packing.code_order(8))
SCALE_ORDER = gl.constexpr(packing.scale_order())
REGISTERS, THREADS = gl.constexpr((packing.PAIR, *packing.REGISTERS)), gl.constexpr(packing.THREADS)


@gluon.constexpr_function
def bias(dtype):
    """In both halves of a word, the float whose last place is worth one, so that a small integer can be ORed in."""
    return hex(0x43004300 if dtype == gl.bfloat16 else 0x64006400)


@gluon.constexpr_function
def on_pairs(operation, dtype, operands):
    return f"{operation}.rn.{'bf16x2' if dtype == gl.bfloat16 else 'f16x2'} {operands};"


@gluon.constexpr_function
def decoder(format, dtype):
    """PTX that turns a word of codes, its last operand, into pairs of floats. An int4 code comes out with its bias."""

    def masked(result, mask, more):
        return f"lop3.b32 {result}, a, {hex(mask * 0x10001)}, {more}, 0xea;"  # a & mask | more

    one, count, lines = bias(dtype), 4 if format == "int4" else 2, []
    for index in range(count):
        result = f"${index}"
        if format == "int4":
            lines += [f"shr.b32 a, ${count}, {4 * index};", masked(result, 0xF, one)]
        elif format == "int8":  # the low seven bits, less 128 times the sign
            lines += [f"shr.b32 a, ${count}, {8 * index};", masked("b", 0x80, one), masked("a", 0x7F, one)]
            lines += [on_pairs("sub", dtype, f"{result}, a, b")]
        else:  # the same fields, subnormals too, and then a power of two for the difference in the exponents' bias
            gap, power = (4, 0x7B807B80) if dtype == gl.bfloat16 else (1, 0x5C005C00)
            lines += [f"shl.b32 a, ${count}, {8 - 8 * index};", "and.b32 b, a, 0x80008000;", f"shr.b32 a, a, {gap};"]
            lines += [masked("a", 0x7F00 >> gap, "b"), f"mov.b32 b, {hex(power)};"]
            lines += [on_pairs("mul", dtype, f"{result}, a, b")]
    return "{ .reg .b32 a, b; " + " ".join(lines) + " }"


@gluon.constexpr_function
def biaser(dtype):
    """PTX that turns two zero points, a byte each, into a pair of floats with the codes' bias."""
    return f"{{ .reg .b32 a; cvt.u32.u16 a, $1; prmt.b32 $0, a, {bias(dtype)}, 0x5150; }}"


@gluon.constexpr_function
def bit_axes(size):
    """A shape with an axis for each bit of a position."""
    return [2] * log2(size)


@gluon.constexpr_function
def order_of(kind, size, along_n, span):
    """What each bit of a position adds to an operand's row and to its k, from the lowest.

    `kind` is a format or "tabled", for codes; or "factors" or "spread", for scales that each serve `span` entries.
    """
    height, width = (BLOCK.value, size // BLOCK.value) if along_n else (size // BLOCK.value, BLOCK.value)
    rows, ks = [(1 << bit, 0) for bit in range(log2(height))], [(0, 1 << bit) for bit in range(log2(width))]
    within, shared = log2(BLOCK.value), log2(span)
    if kind == "factors":
        order = [*ks[:shared], *SCALE_ORDER.value, *ks[shared:], *rows[within:]]
    elif kind == "spread":
        order = [*ks[:shared], *rows, *ks[shared:]]
    elif kind == "tabled":
        order = [*ks, *rows]
    else:
        order = [*(NIBBLE_ORDER if kind == "int4" else BYTE_ORDER).value, *ks[within:], *rows[within:]]
    return [basis[::-1] if along_n else basis for basis in order]


@gluon.constexpr_function
def row_major(kind, size, along_n, span):
    """The permutation of those axes that puts the bits of the row first, and then those of k."""
    order = order_of(kind, size, along_n, span)
    return sorted(range(len(order)), key=lambda axis: order[-1 - axis], reverse=True)


@gluon.constexpr_function
def layout_of(kind, along_n, height, width, last, warps):
    """Of [height, width, last] in that order, such that each entry is in the thread that multiplies it."""
    order = order_of(kind, height * width * last, along_n, last)

    def places(bases):
        positions = [1 << order.index(basis) for basis in bases]
        return [[at // (width * last), at // last % width, at % last] for at in positions]

    threads = [*THREADS.value, (BLOCK.value, 0)][: 5 + log2(warps)]
    registers = places(REGISTERS.value)
    return gl.DistributedLinearLayout(registers, places(threads[:5]), places(threads[5:]), [], [height, width, last])


@gluon.jit
def as_operand(
    packed, KIND: gl.constexpr, TOKENS: gl.constexpr, ALONG_N: gl.constexpr = False, SPAN: gl.constexpr = BLOCK
):
    """From the order of its kind. No data moves, which Triton checks."""
    SIZE: gl.constexpr = packed.numel
    ordered = gl.permute(gl.reshape(packed, bit_axes(SIZE)), row_major(KIND, SIZE, ALONG_N, SPAN).value)
    tile = gl.reshape(ordered, (SIZE // BLOCK, BLOCK))
    return gl.convert_layout(tile, gl.DotOperandLayout(0, product_layout(TOKENS, gl.num_warps()), 2), True)


@gluon.jit
def load_in_order(memory, KIND: gl.constexpr, ALONG_N: gl.constexpr):
    """An operand's words of codes, or its factors. Each serves several of its entries."""
    EACH: gl.constexpr = 16 * gl.num_warps() * BLOCK // (memory.shape[0] * memory.shape[1])
    LAYOUT: gl.constexpr = layout_of(KIND, ALONG_N, memory.shape[0], memory.shape[1], EACH, gl.num_warps())
    return memory.load(gl.SliceLayout(2, LAYOUT))


@gluon.jit
def repeated(factors, KIND: gl.constexpr, TOKENS: gl.constexpr, ALONG_N: gl.constexpr):
    EACH: gl.constexpr = 16 * gl.num_warps() * BLOCK // factors.numel
    spread = factors[:, :, None].broadcast_to(factors.shape[0], factors.shape[1], EACH)
    return as_operand(spread, KIND, TOKENS, ALONG_N, EACH)


@gluon.jit
def load_words(memory):
    """An operand's codes, from [blocks, 16-bit words]."""
    return memory.load(gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps() // 4, 4], [1, 0]))


@gluon.jit
def decode(words, FORMAT: gl.constexpr, dtype: gl.constexpr, TOKENS: gl.constexpr, ALONG_N: gl.constexpr):
    PTX: gl.constexpr = decoder(FORMAT, dtype)
    if FORMAT == "int4":
        a, b, c, d = gl.inline_asm_elementwise(PTX, "=&r,=&r,=&r,=&r,r", [words], (dtype.value,) * 4, True, 2)
        floats = gl.join(gl.join(a, c), gl.join(b, d))
    else:
        a, b = gl.inline_asm_elementwise(PTX, "=&r,=&r,r", [words], (dtype.value,) * 2, True, 2)
        floats = gl.join(a, b)
    return as_operand(floats, FORMAT, TOKENS, ALONG_N)


@gluon.jit
def as_floats(factors, dtype: gl.constexpr):
    if factors.dtype == gl.uint8:
        factors = gl.inline_asm_elementwise(biaser(dtype), "=r,h", [factors], dtype.value, True, 2)
    return factors


@gluon.jit
def load_factors(memory, dtype: gl.constexpr, TOKENS: gl.constexpr):
    """An operand's scales, or its zero points with their bias, from [groups, rows]."""
    GROUPS: gl.constexpr = memory.shape[0]
    ROWS: gl.constexpr = memory.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2, 2], [1, 8, 4], [1, gl.num_warps(), 1], [2, 1, 0])
    loaded = as_floats(memory.load(gl.SliceLayout(2, LAYOUT)), dtype)
    spread = gl.permute(loaded[:, :, None].broadcast_to(GROUPS, ROWS, BLOCK // GROUPS), (1, 0, 2))
    return as_operand(spread, "factors", TOKENS)


@gluon.jit
def pairwise(OPERATION: gl.constexpr, first, second):
    PTX: gl.constexpr = on_pairs(OPERATION, first.dtype, "$0, $1, $2")
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [first, second], first.dtype, True, 2)


@gluon.jit
def level_of_lane(LEVELS: gl.constexpr):
    """Each half of a warp holds the table, one level in each thread."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    return expanding.levels_of(lane & 15, LEVELS)


@gluon.jit
def look_up(codes, scales, level, TOKENS: gl.constexpr, ALONG_N: gl.constexpr):
    """An operand in fp32, from tabled codes in words of eight. A shuffle reads only the low five bits of its index."""
    words, spread = load_in_order(codes, "tabled", ALONG_N)[:, :, None], load_in_order(scales, "spread", ALONG_N)
    places = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, words.type.layout)))[None, :][:, None, :]
    lanes = as_operand(words >> 4 * (places ^ 1), "tabled", TOKENS, ALONG_N)
    PTX: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    levels = gl.inline_asm_elementwise(PTX, "=r,r,r", [level, lanes], gl.float32, True, 1)
    return levels * repeated(spread, "spread", TOKENS, ALONG_N)
