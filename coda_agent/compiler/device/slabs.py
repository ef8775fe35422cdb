"""From the swapped kernel's transposed products to its epilogue, which takes a slab of whole rows at a time.

They pass through shared memory, or through global memory where the programs of a cluster each have a share of K.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from coda_agent.compiler.device import marks, tiles
from coda_agent.compiler.device.hopper import log2
from coda_agent.compiler.device.versions import reinterpret


@gluon.constexpr_function
def staging_layout():
    """A warp writes 8 columns of every other row at once, so each pair of rows moves to the next 8 banks."""
    return gl.SwizzledSharedLayout(8, 2, 4, [1, 0])


@gluon.jit
def untransposed(product):
    """As one tile of [tokens, columns]. No data moves."""
    parts = ()
    for index in gl.static_range(len(product)):
        parts += (gl.permute(product[index], (1, 0)),)
    for _ in gl.static_range(log2(len(product))):
        wider = ()
        for index in gl.static_range(0, len(parts), 2):
            wider += (tiles.join(parts[index], parts[index + 1], parts[index].shape[1]),)
        parts = wider
    return parts[0]


@gluon.jit
def stage(product, ROWS: gl.constexpr):
    """Its slabs, in shared memory."""
    tile = untransposed(product)
    memory = gl.allocate_shared_memory(gl.float32, tile.shape, staging_layout(), tile)
    return reinterpret(memory, gl.float32, [tile.shape[0] // ROWS, ROWS, tile.shape[1]], staging_layout())


@gluon.jit
def hand_over(product, sums, size):
    tile = untransposed(product)
    LAYOUT: gl.constexpr = tile.type.layout
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(sums + rows * tile.shape[1] + columns, tile, rows < size)


@gluon.jit
def meet(SHARES: gl.constexpr):
    """Wait for the other programs of the cluster. What they have stored is then visible."""
    marks.begin("meet", SHARES)
    marks.end()


@gluon.jit
def stay_away():
    """A cluster's barrier counts every thread. A producer has no part in the meeting, so it arrives beforehand."""
    gl.inline_asm_elementwise("barrier.cluster.arrive.relaxed.aligned; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def add_shares(sums, first, size, SHAPE: gl.constexpr, TILE: gl.constexpr, SHARES: gl.constexpr, PITCH: gl.constexpr):
    """One slab, always added up in the same order."""
    rows = first + gl.arange(0, SHAPE[0], gl.SliceLayout(1, TILE))[:, None]
    pointers = sums + rows * SHAPE[1] + gl.arange(0, SHAPE[1], gl.SliceLayout(0, TILE))[None, :]
    total = gl.load(pointers, rows < size, 0.0, cache_modifier=".cg")
    for share in gl.static_range(1, SHARES):
        total += gl.load(pointers + share * PITCH, rows < size, 0.0, cache_modifier=".cg")
    return total
