"""Thread blocks that work together: a pair that shares its right operand, or several that share a K or a row."""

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


@gluon.jit
def locate(tile, row_tiles, SIZE: gl.constexpr, BATCHED: gl.constexpr):
    """A tile's batch, row and column, where each cluster takes a row of tiles."""
    row, batch = (tile.to(gl.uint32) // SIZE).to(gl.int32), 0
    if BATCHED:
        batch = (row.to(gl.uint32) // row_tiles.to(gl.uint32)).to(gl.int32)
    return batch, row - batch * row_tiles, tile - row * SIZE


@gluon.jit
def mailbox(BYTES: gl.constexpr, SIZE: gl.constexpr):
    """Two barriers and then two buffers, which a consumer's meetings with the others of its cluster use in turn."""
    memory = gl.allocate_shared_memory(gl.int64, [BYTES // 8, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(2):
        mbarrier.init(memory.index(index), SIZE)
    return memory


@gluon.jit
def address_of(memory):
    """Gluon has no word for another thread block's shared memory, so a mailbox is reached by its address."""
    marks.begin("address", 0)
    mbarrier.arrive(memory.index(0))
    address = gl.inline_asm_elementwise("// coda: into $0", "=r", [], gl.int32, is_pure=False, pack=1)
    marks.end()
    return address


@gluon.jit
def meet(mailbox, turn, SIZE: gl.constexpr):
    """Returns once this consumer of every thread block has come here `turn` times before, and now again."""
    barrier()
    marks.begin("arrive_everywhere", SIZE)
    mbarrier.arrive(mailbox.index(turn & 1))
    marks.end()
    mbarrier.wait(mailbox.index(turn & 1), turn >> 1 & 1)


@gluon.jit
def post(fields, mailbox, address, turn, SIZE: gl.constexpr):
    """Leave each row's fields for the cluster to read, and wait for the others'. Gives the address of this turn's.

    The buffer was last read two turns ago, and everyone had finished with it before coming to the turn in between.
    """
    address += 16 + (turn & 1) * (mailbox.shape[0] * 4 - 8)
    for index in gl.static_range(len(fields)):
        rows = gl.arange(0, fields[index].shape[0], fields[index].type.layout)
        places = address + 4 * (index * fields[index].shape[0] + rows)
        gl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", [places, fields[index]], gl.int32, False, 1)
    marks.statement("fence.release.sync_restrict::shared::cta.cluster;")
    meet(mailbox, turn, SIZE)
    marks.statement("fence.acquire.sync_restrict::shared::cluster.cluster;")
    return address


@gluon.constexpr_function
def gathered_layout(size):
    """Rows lie as in an accumulator, and thread blocks across the four lanes that share a row."""
    ranks = max(4, 1 << (size - 1).bit_length())
    registers = [[8, 0], *([0, bit] for bit in (4, 8) if bit < ranks)]
    lanes, warps = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [64, ranks])


@gluon.jit
def gather(own, address, FIRST: gl.constexpr, IDENTITY: gl.constexpr, SIZE: gl.constexpr):
    """One statistic's posted fields, each as [rows, thread blocks]. Every thread block gets them in the same order."""
    ROWS: gl.constexpr = own[0].shape[0]
    LAYOUT: gl.constexpr = gathered_layout(SIZE)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    ranks = gl.arange(0, LAYOUT.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    READ: gl.constexpr = (
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, $1, $2; ld.shared::cluster.b32 $0, [there]; }"
    )
    fields = ()
    for index in gl.static_range(len(own)):
        places = [address + 4 * ((FIRST + index) * ROWS + rows), gl.minimum(ranks, SIZE - 1)]
        field = gl.inline_asm_elementwise(READ, "=r,r,r", places, own[index].dtype, False, 1)
        fields += (gl.where(ranks < SIZE, field, IDENTITY[index]),)
    return fields
