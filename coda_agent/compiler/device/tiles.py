"""Finding a tile, and rearranging its columns."""

import triton
import triton.language as tl


@triton.jit
def locate(tile, row_tiles, column_tiles, GROUP):
    """A tile's batch, row and column. GROUP rows are walked together, so that concurrent tiles share operands in L2."""
    batch, tile = tile // (row_tiles * column_tiles), tile % (row_tiles * column_tiles)
    first, within = tile // (GROUP * column_tiles) * GROUP, tile % (GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, GROUP)
    return batch, first + within % height, within // height


@triton.jit
def live(count, size):
    """A count in memory, brought within 0 to `size`."""
    return tl.minimum(tl.maximum(tl.load(count), 0), size).to(tl.int32)


@triton.jit
def padded_columns(first, lanes, width, PERIOD: tl.constexpr, PADDED: tl.constexpr):
    """The column that each lane holds, where PERIOD columns take PADDED lanes. Idle lanes get `width`: out of range."""
    return tl.where(lanes % PADDED < PERIOD, first + lanes // PADDED * PERIOD + lanes % PADDED, width)


@triton.jit
def fill(x, rows, lanes):
    """A scalar, a row or a column, as a whole tile."""
    return tl.broadcast(x, rows[:, None] + lanes[None, :])[0]


@triton.jit
def split(x, HALF: tl.constexpr):
    """The first and second halves of every run of 2 * HALF lanes."""
    ROWS: tl.constexpr = x.shape[0]
    LANES: tl.constexpr = x.shape[1] // 2
    first, second = tl.split(tl.permute(tl.reshape(x, (ROWS, LANES // HALF, 2, HALF)), (0, 1, 3, 2)))
    return tl.reshape(first, (ROWS, LANES)), tl.reshape(second, (ROWS, LANES))


@triton.jit
def join(first, second, HALF: tl.constexpr):
    """The inverse of `split`."""
    ROWS: tl.constexpr = first.shape[0]
    LANES: tl.constexpr = first.shape[1]
    heads = tl.reshape(tl.join(first, second), (ROWS, LANES // HALF, HALF, 2))
    return tl.reshape(tl.permute(heads, (0, 1, 3, 2)), (ROWS, 2 * LANES))


@triton.jit
def groups(x, SPAN: tl.constexpr):
    return tl.reshape(x, (x.shape[0], x.shape[1] // SPAN, SPAN))


@triton.jit
def wrapped(index, span):
    """`index % span`, for an index below twice the span."""
    return tl.where(index < span, index, index - span)


@triton.jit
def places(runs, RUN: tl.constexpr, span, parts, width):
    """Where a run of columns leaves its partials, if a group has room for so many `parts`.

    Gives the place in the group of the run's first column, the next group's first place, and whether it reaches that.
    """
    first = runs * RUN
    group = first // span
    reaches = span - (first - group * span) < tl.minimum(width - first, RUN)
    return group * parts + runs - group * span // RUN, (group + 1) * parts, reaches


@triton.jit
def parts_written(results, RUN: tl.constexpr, span, width):
    """How many runs of columns meet each group, where `results` numbers the groups of all rows."""
    first = results % ((width - 1) // span + 1) * span
    return (first + tl.minimum(span, width - first) - 1) // RUN - first // RUN + 1


@triton.jit
def spread(statistic, wide):
    """Repeat each group's statistic over the lanes that the group has in `wide`."""
    members = groups(wide, wide.shape[1] // statistic.shape[1])
    return tl.reshape(tl.broadcast(statistic[:, :, None], members)[0], wide.shape)
