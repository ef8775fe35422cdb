"""Thread blocks that work together: a pair that shares its right operand, or several that share one tile's K."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from coda_agent.compiler.device import hopper, marks
from coda_agent.compiler.device.versions import barrier


@gluon.jit
def start(SIZE: gl.constexpr):
    """Returns once every thread block of the cluster has set up its barriers."""
    if SIZE > 1:
        barrier()
    marks.begin("cluster", SIZE)
    marks.end()


@gluon.jit
def fetch_for_pair(descriptor, batch, row, column, landed, memory, index):
    marks.begin("multicast", 2)
    hopper.fetch(descriptor, batch, row, column, landed, memory, index)
    marks.end()


@gluon.jit
def outlast_partner(ring, turn):
    """A thread block must not end while its partner may still signal its barriers."""
    _, empty = ring
    for later in range(turn, turn + empty.shape[0]):
        mbarrier.wait(empty.index(later % empty.shape[0]), later // empty.shape[0] & 1 ^ 1)


@gluon.jit
def offsets_of(tile):
    """Strips of eight columns, one after another, so that a warp's access is one contiguous run."""
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None] * 8 + (columns // 8 * (8 * tile.shape[0]) + columns % 8)[None, :]


@gluon.jit
def hand_over(products, sums, handed):
    """Leave this block's share of a split product at `sums`, and tell the cluster's first block."""
    for index in gl.static_range(len(products)):
        gl.store(sums + index * products[0].numel + offsets_of(products[0]), products[index])
    barrier()
    marks.begin("publish", 0)
    mbarrier.arrive(handed.index(0))
    marks.end()


@gluon.jit
def collect(products, sums, handed, OTHERS: gl.constexpr, PITCH: gl.constexpr):
    """Add the other blocks' shares, in a fixed order."""
    mbarrier.wait(handed.index(0), 0)
    marks.statement("fence.acq_rel.cluster;")
    totals = ()
    for index in gl.static_range(len(products)):
        total = products[index]
        for other in gl.static_range(OTHERS):
            total += gl.load(sums + other * PITCH + index * total.numel + offsets_of(total), cache_modifier=".cg")
        totals += (total,)
    return totals
