"""The swapped kernel's rings and products.

A product is a tuple of transposed accumulators, each of 64 columns a warpgroup by the tile's tokens. The warps fill
their own rings by cp.async, which unlike TMA can gather rows. A masked copy writes zeros, so what lies past K's end
adds nothing. `depth` is K, or None where the steps divide it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from coda_agent.compiler.device import marks, widening
from coda_agent.compiler.device.hopper import await_all, fetch, product_layout
from coda_agent.compiler.device.versions import barrier
from coda_agent.compiler.device.widening import BLOCK

async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.constexpr_function
def copy_layout(rows, columns, bits, warps):
    """16 bytes a thread. Threads spread over rows once they fill a 128-byte line, so that each needs few pointers."""
    vector = 128 // bits
    across = min(columns // vector, 128 if columns > 512 else max(8, 32 * warps // rows))
    lanes = min(across, 32)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps * lanes // across, across // lanes], [1, 0])


@gluon.jit
def copy_indices(ring):
    """The rows and the columns of a copy into one of the ring's slots."""
    LAYOUT: gl.constexpr = copy_layout(ring.shape[1], ring.shape[2], ring.dtype.primitive_bitwidth, gl.num_warps())
    rows = gl.arange(0, ring.shape[1], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, ring.shape[2], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def operand_rows(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """The rows of a copy into a ring of 16-bit floats."""
    return gl.arange(0, ROWS, gl.SliceLayout(1, copy_layout(ROWS, COLUMNS, 16, gl.num_warps())))[:, None]


@gluon.jit
def operand_ring(dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [STAGES, ROWS, COLUMNS], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def plain_ring(dtype: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [STAGES, ROWS, COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def tabled_ring(STAGES: gl.constexpr, ROWS: gl.constexpr, WORDS: gl.constexpr, ALONG_N: gl.constexpr):
    """A warp reads the same words of several rows, which the swizzle moves to other banks within one operand."""
    CHUNKS: gl.constexpr = gl.num_warps() // 2 if ALONG_N else 2
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(4, 4 if WORDS == 8 else 2, CHUNKS, [1, 0])
    return gl.allocate_shared_memory(gl.int32, [STAGES, ROWS, WORDS], LAYOUT)


@gluon.jit
def copy(ring, slot, pointers, inside):
    async_load(ring.index(slot), pointers, inside, cache_modifier=".cg")


@gluon.jit
def fetch_rows(ring, slot, step, depth, starts, inside):
    """A step of a matrix whose rows start at these pointers."""
    _, ks = copy_indices(ring)
    first = step * ring.shape[2]
    if depth is not None:
        if inside is None:
            inside = ks < depth - first
        else:
            inside &= ks < depth - first
    copy(ring, slot, starts + ks + first, inside)


@gluon.jit
def fetch_columns(ring, slot, step, depth, start, stride, width):
    """A step of weights that are contiguous along N, of which `width` columns remain."""
    ks, columns = copy_indices(ring)
    first, inside = step * ring.shape[1], columns < width
    if depth is not None:
        inside &= ks < depth - first
    copy(ring, slot, start + ks * stride + columns + first * stride, inside)


@gluon.jit
def fetch_codes(ring, slot, step, depth, start, stride, width, STEP: gl.constexpr):
    """A slot has a row of 16-bit words for each block of the weights' rows. Those beyond `width` repeat the last."""
    block, words = copy_indices(ring)
    inside = None
    if depth is not None:
        inside = words // (ring.shape[2] * BLOCK // STEP) * BLOCK < depth - step * STEP
    starts = (start + gl.minimum(block, (width - 1) // BLOCK) * stride).to(gl.pointer_type(gl.int16))
    copy(ring, slot, starts + words + step * ring.shape[2], inside)


@gluon.jit
def fetch_factors(ring, slot, step, depth, start, stride, width, STEP: gl.constexpr, GROUP: gl.constexpr):
    """Scales or zero points. A slot has a row for each equal span of a step. GROUP is None for one scale a row."""
    SPANS: gl.constexpr = ring.shape[1]
    SPAN: gl.constexpr = STEP // SPANS
    spans, rows = copy_indices(ring)
    pointers = start + gl.minimum(rows // BLOCK, (width - 1) // BLOCK) * stride + rows % BLOCK
    inside = None
    if GROUP == SPAN:
        pointers = pointers + spans * BLOCK + step * (SPANS * BLOCK)
    elif GROUP is not None:
        pointers += (step * SPANS + spans) // (GROUP // SPAN) * BLOCK
    if depth is not None:
        inside = spans * SPAN < depth - step * STEP
    copy(ring, slot, pointers, inside)


@gluon.jit
def fetch_box(ring, slot, step, depth, start, stride, height, width, DOWN: gl.constexpr):
    """Each step's box lies below the last, or else beside it, in a matrix of which `height` x `width` remains."""
    rows, columns = copy_indices(ring)
    pointers = start + rows * stride + columns
    if DOWN:
        pointers += step * ring.shape[1] * stride
        height -= step * ring.shape[1]
    else:
        pointers += step * ring.shape[2]
        width -= step * ring.shape[2]
    copy(ring, slot, pointers, (rows < height) & (columns < width))


@gluon.jit
def await_step(IN_FLIGHT: gl.constexpr):
    async_copy.wait_group(IN_FLIGHT)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def await_products(IN_FLIGHT: gl.constexpr):
    # The wait wants a tensor to depend on. An accumulator would make it wait for that one too.
    LAYOUT: gl.constexpr = gl.SliceLayout(1, product_layout(8, gl.num_warps()))
    hopper.warpgroup_mma_wait(IN_FLIGHT, (gl.zeros((16 * gl.num_warps(),), gl.int32, LAYOUT),))


@gluon.jit
def release(IN_FLIGHT: gl.constexpr):
    """After this, a slot that only earlier products read may be filled again."""
    await_products(IN_FLIGHT)
    barrier()


@gluon.jit
def drain():
    """After this the rings' memory may have other uses."""
    async_copy.wait_group(0)
    barrier()


@gluon.jit
def claim(ring, step):
    """A producer's slot for this step. A warp frees it as it ends the step after the slot's last."""
    _, empty = ring
    mbarrier.wait(empty.index((step + 1) % empty.shape[0]), (step + 1) // empty.shape[0] & 1 ^ 1)
    return step % empty.shape[0]


@gluon.jit
def fetch_tokens(memory, slot, step, depth, ring, descriptor, batch, row):
    """A producer's tokens come by TMA, which leaves `cp.async` only the weights' codes. It reads zeros beyond K."""
    full, _ = ring
    BOXES: gl.constexpr = memory.shape[2] // BLOCK
    mbarrier.expect(full.index(slot), 2 * memory.shape[1] * memory.shape[2])
    for box in gl.static_range(BOXES):
        fetch(descriptor, batch, row, (step * BOXES + box) * BLOCK, full.index(slot), memory, slot * BOXES + box)


@gluon.jit
def announce(ring, slot):
    """Each of the producer's threads arrives once its copies have landed."""
    full, _ = ring
    async_copy.mbarrier_arrive(full.index(slot), increment_count=False)


@gluon.jit
def take(ring, step):
    """A consumer's slot. Until `give_back` no warp waits for another, so one warpgroup widens while one multiplies."""
    full, _ = ring
    marks.begin("warp_by_warp", 0)
    mbarrier.wait(full.index(step % full.shape[0]), step // full.shape[0] & 1)
    return step % full.shape[0]


@gluon.jit
def give_back(ring, slot, IN_FLIGHT: gl.constexpr):
    """Says that the step before is done with. This step's IN_FLIGHT products keep running."""
    _, empty = ring
    await_products(IN_FLIGHT)
    mbarrier.arrive(empty.index(slot))
    marks.end()


@gluon.jit
def retire(ring):
    """A barrier's memory may have other uses only once it is invalidated."""
    full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    for index in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(index))
        mbarrier.invalidate(empty.index(index))
    barrier()


@gluon.jit
def zeros(TOKENS: gl.constexpr, COLUMNS: gl.constexpr):
    ROWS: gl.constexpr = 16 * gl.num_warps()
    product = ()
    for _ in gl.static_range(COLUMNS // ROWS):
        product += (gl.zeros((ROWS, TOKENS), gl.float32, product_layout(TOKENS, gl.num_warps())),)
    return product


@gluon.jit
def start(product):
    started = ()
    for index in gl.static_range(len(product)):
        started += (hopper.warpgroup_mma_init(product[index]),)
    return started


finish, level_of_lane = await_all, widening.level_of_lane


@gluon.jit
def multiply_dense(product, weights, tokens, K_MAJOR: gl.constexpr):
    ROWS: gl.constexpr = 16 * gl.num_warps()
    started = ()
    for index in gl.static_range(len(product)):
        if K_MAJOR:
            operand = weights.slice(index * ROWS, ROWS, 0)
        else:
            operand = weights.slice(index * ROWS, ROWS, 1).permute((1, 0))
        started += (hopper.warpgroup_mma(operand, tokens.permute((1, 0)), product[index], is_async=True),)
    return started


@gluon.jit
def load_packed(tokens, codes, scales, zeros=None):
    """For each of a step's operands, its codes, scales and zero points. All are asked for before any is needed."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    PARTS: gl.constexpr = tokens.shape[1] // BLOCK
    WORDS: gl.constexpr = codes.shape[1] // PARTS
    SPANS: gl.constexpr = scales.shape[0]
    GROUPS: gl.constexpr = (SPANS + PARTS - 1) // PARTS
    loaded = ()
    for index in gl.static_range(scales.shape[1] // ROWS):
        for part in gl.static_range(PARTS):
            if part * SPANS % PARTS == 0:
                scale = factors(scales, index, part * SPANS // PARTS, GROUPS, tokens)
                zero = scale  # a tuple cannot hold None
                if zeros is not None:
                    zero = factors(zeros, index, part * SPANS // PARTS, GROUPS, tokens)
            words = codes.slice(index * ROWS // BLOCK, ROWS // BLOCK, 0).slice(part * WORDS, WORDS, 1)
            loaded += ((widening.load_words(words), scale, zero),)
    return loaded


@gluon.jit
def factors(memory, INDEX: gl.constexpr, FIRST: gl.constexpr, GROUPS: gl.constexpr, tokens):
    ROWS: gl.constexpr = 16 * gl.num_warps()
    some = memory.slice(FIRST, GROUPS, 0).slice(INDEX * ROWS, ROWS, 1)
    return widening.load_factors(some, tokens.dtype, tokens.shape[0])


@gluon.jit
def load_along_n(COUNT: gl.constexpr, FORMAT: gl.constexpr, tokens, codes, scales, zeros=None):
    """As `load_packed`, for COUNT operands side by side. Each slot has a row for each block of the weight's rows."""
    WORDS: gl.constexpr = codes.shape[1] // COUNT
    PARTS: gl.constexpr = codes.shape[0]
    loaded = ()
    for index in gl.static_range(COUNT):
        for part in gl.static_range(PARTS):
            scale = factors_along_n(scales, index, COUNT, part, tokens)
            zero = scale
            if zeros is not None:
                zero = factors_along_n(zeros, index, COUNT, part, tokens)
            words = codes.slice(part, 1, 0).slice(index * WORDS, WORDS, 1)
            loaded += ((widening.load_in_order(words, FORMAT, True), scale, zero),)
    return loaded


@gluon.jit
def factors_along_n(memory, INDEX: gl.constexpr, COUNT: gl.constexpr, PART: gl.constexpr, tokens):
    SPANS: gl.constexpr = memory.shape[1] // BLOCK
    some = memory.slice(PART, 1, 0).slice(INDEX * SPANS // COUNT * BLOCK, (SPANS + COUNT - 1) // COUNT * BLOCK, 1)
    loaded = widening.as_floats(widening.load_in_order(some, "factors", True), tokens.dtype)
    return widening.repeated(loaded, "factors", tokens.shape[0], True)


@gluon.jit
def multiply_packed(product, loaded, tokens, FORMAT: gl.constexpr, ALONG_N: gl.constexpr = False):
    """Each operand is widened while the tensor core has the one before."""
    PARTS: gl.constexpr = tokens.shape[1] // BLOCK
    started = ()
    for index in gl.static_range(len(product)):
        accumulator = product[index]
        for part in gl.static_range(PARTS):
            words, scale, zero = loaded[index * PARTS + part]
            weights = widening.decode(words, FORMAT, tokens.dtype, tokens.shape[0], ALONG_N)
            if FORMAT == "int4":
                weights = widening.pairwise("sub", weights, zero)
            if scale.dtype == gl.float32:
                weights = (weights.to(gl.float32) * scale).to(tokens.dtype)
            else:
                weights = widening.pairwise("mul", weights, scale)
            accumulator = multiply_part(accumulator, weights, tokens, part)
        started += (accumulator,)
    return started


@gluon.jit
def multiply_tabled(product, tokens, codes, scales, level, ALONG_N: gl.constexpr):
    """The slots have a box of the weight's codes, and its scales as [blocks of K, rows]."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    started = ()
    for index in gl.static_range(len(product)):
        accumulator = product[index]
        for part in gl.static_range(tokens.shape[1] // BLOCK):
            if ALONG_N:
                words, factors = corner(codes, scales, part * BLOCK, BLOCK, index * ROWS, ROWS)
            else:
                words, factors = corner(codes, scales, index * ROWS, ROWS, part * BLOCK, BLOCK)
            weights = widening.look_up(words, factors, level, tokens.shape[0], ALONG_N)
            accumulator = multiply_part(accumulator, weights.to(tokens.dtype), tokens, part)
        started += (accumulator,)
    return started


@gluon.jit
def corner(codes, scales, ROW: gl.constexpr, HEIGHT: gl.constexpr, K: gl.constexpr, WIDTH: gl.constexpr):
    words = codes.slice(ROW, HEIGHT, 0).slice(K // 8, WIDTH // 8, 1)
    return words, scales.slice(K // BLOCK, WIDTH // BLOCK, 0).slice(ROW, HEIGHT, 1)


@gluon.jit
def multiply_part(accumulator, weights, tokens, PART: gl.constexpr):
    right = tokens.permute((1, 0)).slice(PART * BLOCK, BLOCK, 0)
    accumulator = hopper.warpgroup_mma(weights, right, accumulator, is_async=True)
    await_products(1)
    return accumulator
