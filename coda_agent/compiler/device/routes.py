"""Sorting a block's rows by expert into tiles."""

import triton
import triton.language as tl

RUN = tl.constexpr(128)  # rows that are ranked together, each against the others


@triton.jit
def expert_of(ids, index):
    """A bad id becomes the nearest good one, so that nothing is read out of bounds. Where no row is, it is 0."""
    pointer, stride, row_count, expert_count = ids
    given = tl.load(pointer + index * stride, (index >= 0) & (index < row_count), 0)
    return tl.minimum(tl.maximum(given, 0), expert_count - 1).to(tl.int32)


@triton.jit
def count_rows(ids, start, BINS: tl.constexpr, STEP: tl.constexpr):
    """Each expert's rows: those before `start`, and all. The steps are placed so that one begins at `start`."""
    row_count, lanes, is_zero = ids[2], tl.arange(0, STEP), tl.arange(0, BINS) == 0
    lowest = start - tl.cdiv(start, STEP) * STEP
    counts = tl.where(is_zero, lowest, 0)
    before, coming = counts, expert_of(ids, lowest + lanes)
    for first in range(lowest, row_count, STEP):
        before = tl.where(first == start, counts, before)
        experts, coming = coming, expert_of(ids, first + STEP + lanes)
        counts += tl.histogram(experts, BINS)
    overhang = lowest + tl.cdiv(row_count - lowest, STEP) * STEP - row_count
    return before, counts - tl.where(is_zero, overhang, 0)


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
    share,
    capacity,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    TILES: tl.constexpr,
):
    """Each program counts all the rows, so none waits for another. It lists `share` rows, and describes some tiles."""
    count, experts, sizes, rows = route
    row_count = ids[2]
    start = tl.minimum(tl.program_id(0), tl.cdiv(row_count, share)) * share
    before, counts = count_rows(ids, start, BINS, STEP)
    tile_counts = (counts + HEIGHT - 1) // HEIGHT
    ends = tl.cumsum(tile_counts, 0)
    firsts = (ends - tile_counts) * HEIGHT
    list_rows(ids, rows, firsts + before, start, tl.minimum(start + share, row_count))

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
