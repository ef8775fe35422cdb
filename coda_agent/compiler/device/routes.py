"""Sorting a block's rows by expert into tiles."""

import triton
import triton.language as tl

RUN = tl.constexpr(128)  # rows that are ranked together, each against the others


@triton.jit
def expert_of(ids, index):
    """A bad id becomes the nearest good one, so that nothing is read out of bounds. Past the last row it is 0."""
    pointer, stride, row_count, expert_count = ids
    given = tl.load(pointer + index * stride, index < row_count, 0)
    return tl.minimum(tl.maximum(given, 0), expert_count - 1).to(tl.int32)


@triton.jit
def count_rows(ids, start, end, BINS: tl.constexpr):
    """How many of these rows each expert has."""
    counts = tl.where(tl.arange(0, BINS) == 0, end - start - tl.cdiv(end - start, RUN) * RUN, 0)
    for first in range(start, end, RUN):
        counts += tl.histogram(expert_of(ids, first + tl.arange(0, RUN)), BINS)
    return counts


@triton.jit
def share_of(ids, share):
    """The rows that this program counts and lists."""
    start = tl.minimum(tl.program_id(0), tl.cdiv(ids[2], share)) * share
    return start, tl.minimum(start + share, ids[2])


@triton.jit
def tally(ids, tallies, share, BINS: tl.constexpr):
    start, end = share_of(ids, share)
    tl.store(tallies + tl.program_id(0) * BINS + tl.arange(0, BINS), count_rows(ids, start, end, BINS))


@triton.jit
def add_tallies(tallies, shares, BINS: tl.constexpr, STEP: tl.constexpr):
    """Each expert's rows in the shares before this program's, and in all."""
    before, counts = tl.zeros((STEP, BINS), tl.int32), tl.zeros((STEP, BINS), tl.int32)
    for first in range(0, shares, STEP):
        numbers = first + tl.arange(0, STEP)[:, None]
        loaded = tl.load(tallies + numbers * BINS + tl.arange(0, BINS)[None, :], numbers < shares, 0)
        before += tl.where(numbers < tl.program_id(0), loaded, 0)
        counts += loaded
    return tl.sum(before, 0), tl.sum(counts, 0)


@triton.jit
def list_rows(ids, rows, places, start, end):
    """`places` is where each expert's next row goes."""
    lanes = tl.arange(0, RUN)
    for first in range(start, end, RUN):
        experts = expert_of(ids, first + lanes)
        earlier = (experts[:, None] == experts[None, :]) & (lanes[:, None] < lanes[None, :])
        place = tl.gather(places, experts, 0) + tl.sum(earlier.to(tl.int32), 0)
        tl.store(rows + place, first + lanes, first + lanes < end)
        if first + RUN < end:
            places += tl.histogram(experts, places.shape[0])


@triton.jit
def sort(
    ids,
    route,
    tallies,
    share,
    capacity,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    BINS: tl.constexpr,
    TILES: tl.constexpr,
):
    """Each program lists its share of the rows, and describes some tiles. With only one share there are no tallies."""
    count, experts, sizes, rows = route
    row_count = ids[2]
    if tallies is None:
        before, counts = 0, count_rows(ids, 0, row_count, BINS)
    else:
        before, counts = add_tallies(tallies, tl.cdiv(row_count, share), BINS, TILES)
    tile_counts = (counts + HEIGHT - 1) // HEIGHT
    ends = tl.cumsum(tile_counts, 0)
    firsts = (ends - tile_counts) * HEIGHT
    start, end = share_of(ids, share)
    list_rows(ids, rows, firsts + before, start, end)

    tl.store(count + tl.zeros_like(ends), ends, (tl.arange(0, BINS) == BINS - 1) & (tl.program_id(0) == 0))
    places = tl.arange(0, LANES)[None, :]
    for first in range(tl.program_id(0) * TILES, capacity, tl.num_programs(0) * TILES):
        tiles = first + tl.arange(0, TILES)
        # An idle tile comes after every expert's. It wraps round to expert 0, whose rows all lie before it.
        expert = tl.sum((ends[None, :] <= tiles[:, None]).to(tl.int32), 1) % BINS
        size = tl.minimum(tl.maximum(tl.gather(firsts + counts, expert, 0) - tiles * HEIGHT, 0), HEIGHT)
        tl.store(experts + tiles, expert, tiles < capacity)
        tl.store(sizes + tiles, size, tiles < capacity)
        empty = (tiles < capacity)[:, None] & (places >= size[:, None]) & (places < HEIGHT)
        tl.store(rows + tiles[:, None] * HEIGHT + places, row_count, empty)
