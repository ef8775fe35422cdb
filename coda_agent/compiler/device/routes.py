"""Sorting a block's rows by expert into tiles."""

import triton
import triton.language as tl

MAX_HEIGHT = tl.constexpr(256)


@triton.jit
def expert_of(ids, stride, index, row_count, expert_count):
    """A bad id becomes the nearest good one, so that nothing is read out of bounds. Rows past the end get expert 0."""
    given = tl.load(ids + index * stride, index < row_count, 0)
    return tl.minimum(tl.maximum(given, 0), expert_count - 1).to(tl.int32)


@triton.jit
def sort(ids, stride, row_count, expert_count, height, capacity, route, BINS: tl.constexpr, STEP: tl.constexpr):
    """Each program counts every expert's rows, so none waits for another. Then it lists those of its own experts."""
    count, experts, sizes, rows = route
    bins, lanes, places = tl.arange(0, BINS), tl.arange(0, STEP), tl.arange(0, MAX_HEIGHT)
    counts = tl.where(bins == 0, row_count - tl.cdiv(row_count, STEP) * STEP, 0)
    for first in range(0, row_count, STEP):
        counts += tl.histogram(expert_of(ids, stride, first + lanes, row_count, expert_count), BINS)
    tile_counts = (counts + height - 1) // height

    for expert in range(tl.program_id(0), expert_count, tl.num_programs(0)):
        own = tl.sum(tl.where(bins == expert, counts, 0))
        if own > 0:
            first_tile, own_tiles = tl.sum(tl.where(bins < expert, tile_counts, 0)), tl.cdiv(own, height)
            listed = first_tile * height
            for first in range(0, row_count, STEP):
                index = first + lanes
                chosen = (expert_of(ids, stride, index, row_count, expert_count) == expert) & (index < row_count)
                tl.store(rows + listed + tl.cumsum(chosen.to(tl.int32), 0) - 1, index, chosen)
                listed += tl.sum(chosen.to(tl.int32))
            tl.store(rows + listed + places, row_count, own + places < own_tiles * height)
            for first in range(0, own_tiles, MAX_HEIGHT):
                tiles = first + places
                tl.store(experts + first_tile + tiles, expert, tiles < own_tiles)
                tl.store(sizes + first_tile + tiles, tl.minimum(own - tiles * height, height), tiles < own_tiles)

    used = tl.sum(tile_counts)
    tl.store(count, used, tl.program_id(0) == 0)
    for tile in range(used + tl.program_id(0), capacity, tl.num_programs(0)):
        tl.store(experts + tile, 0)
        tl.store(sizes + tile, 0)
        tl.store(rows + tile * height + places, row_count, places < height)
