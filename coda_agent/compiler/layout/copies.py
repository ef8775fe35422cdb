"""Chooses the instructions that copy a tile between registers and memory.

A copy can go as the tile lies, however narrow its accesses are; after shuffles that give each thread longer runs; or
after a conversion to the anchor or, for a store, to a coalesced layout. The cheapest wins.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from coda_agent.compiler.layout.costs import Route, cheapest_route, wavefronts
from coda_agent.compiler.layout.registers import COLUMN, ROW, SAME, Basis, Layout, bits_of, over_threads
from coda_agent.compiler.layout.shared import LINE_BYTES, VECTOR_BYTES, SharedLayout, arrangements, copy_cycles
from coda_agent.compiler.memory import Strided

SECTOR_BYTES = 32  # what L2 takes from a multiprocessor in a cycle, however little of it is written
ALIGNED = 8  # elements: the least alignment of a size or a stride that a kernel is told of


@dataclass(frozen=True)
class Copy:
    route: Route  # from the value's layout to the one that meets memory
    cycles: int  # with the route's
    shared: SharedLayout | None = None  # None where it goes through pointers

    @property
    def layout(self) -> Layout:
        """Of the registers that meet memory. With TMA, of one box."""
        return _one_box(self.route.steps[-1], self.shared.columns) if self.shared else self.route.steps[-1]


@dataclass(frozen=True)
class Addressing:
    """As much of a matrix in global memory as costs depend on. Its sizes are left out, so one kernel serves many."""

    itemsize: int
    axis: int | None  # along which its elements are adjacent
    vector: int  # the most elements in one access
    broadcast: bool = False  # adjacent rows are mostly one row in memory

    @staticmethod
    def of(tensor: Strided) -> "Addressing":
        itemsize, (row_stride, column_stride) = tensor.dtype.itemsize, tensor.strides
        if column_stride != 1:
            return Addressing(itemsize, ROW if row_stride == 1 else None, 1, tensor.reads_like_a_vector)
        aligned = tensor.aligned and row_stride % ALIGNED == tensor.shape[1] % ALIGNED == 0
        vector = min(ALIGNED, VECTOR_BYTES // itemsize) if aligned else 1
        return Addressing(itemsize, COLUMN, vector, tensor.reads_like_a_vector)


def through_shared(
    layouts: Sequence[Layout], anchor: Layout, box: int, itemsize: int
) -> tuple[SharedLayout, list[Copy]]:
    """One arrangement of a box for all the layouts that meet it, and a copy for each. Of equals, the widest swizzle."""
    boxes = anchor.columns // box

    def copy(layout: Layout, shared: SharedLayout) -> Copy:
        routes = [*_lengthened(layout, VECTOR_BYTES // itemsize, itemsize), cheapest_route(layout, anchor, itemsize)]
        whole = [route for route in routes if route.steps[-1].registers >= _between_boxes(layout, box)]
        copies = (Copy(r, r.cycles + boxes * copy_cycles(_one_box(r.steps[-1], box), shared), shared) for r in whole)
        return min(copies, key=lambda copy: copy.cycles)

    options = {
        shared: [copy(layout, shared) for layout in layouts] for shared in arrangements(anchor.rows, box, itemsize)
    }
    best = min(options, key=lambda shared: boxes * shared.tma_cycles + sum(copy.cycles for copy in options[shared]))
    return best, options[best]


@cache
def through_pointers(layout: Layout, tensor: Addressing, storing: bool) -> Copy:
    routes = list(_lengthened(layout, 1 if tensor.broadcast else tensor.vector, tensor.itemsize))
    # L1 already merges a load's narrow accesses, and a pass through shared memory measured no faster.
    if storing and tensor.axis is not None:
        routes.append(cheapest_route(layout, _coalesced(layout, tensor.axis, tensor.vector), tensor.itemsize))
    copies = (Copy(route, route.cycles + _pointer_cycles(route.steps[-1], tensor, storing)) for route in routes)
    return min(copies, key=lambda copy: copy.cycles)


def _lengthened(layout: Layout, vector: int, itemsize: int) -> Iterator[Route]:
    """The layout itself, then after each round of shuffles that doubles a thread's runs of columns."""
    steps = [layout]
    yield Route((layout,), itemsize)
    while (run := steps[-1].run(COLUMN)) < vector and (0, run) in steps[-1].lanes:
        spare = [bit for bit in sorted(steps[-1].registers) if bit[COLUMN] > run]
        if not spare:
            return
        steps.append(steps[-1].traded((0, run), spare[0]))
        yield Route(tuple(steps), itemsize)


def _coalesced(layout: Layout, axis: int, vector: int) -> Layout:
    """Lanes lie along the contiguous axis, a vector apart. Where they can, warps keep the elements that they have."""
    order = bits_of(axis, layout.shape[axis])[vector.bit_length() - 1 :] + bits_of(1 - axis, layout.shape[1 - axis])
    order += [SAME] * len(layout.lanes + layout.warps)
    lanes, rest = order[: len(layout.lanes)], order[len(layout.lanes) :]
    keeps = all(basis in rest for basis in layout.warps)
    return over_threads(*layout.shape, lanes, layout.warps if keeps else rest[: len(layout.warps)])


def _pointer_cycles(layout: Layout, tensor: Addressing, storing: bool) -> int:
    """A load takes a wavefront for each line that a warp touches, and a store a cycle for each sector."""
    vector = min(tensor.vector, layout.run(COLUMN))
    unit = (SECTOR_BYTES if storing else LINE_BYTES) // tensor.itemsize
    within = [] if tensor.axis is None else bits_of(tensor.axis, unit)
    within += bits_of(ROW, layout.rows) if tensor.broadcast else []
    touched = 1 << len({*layout.lanes} - {*within, SAME})
    accesses = layout.elements // vector
    return accesses + wavefronts(layout, accesses * touched)


def _between_boxes(layout: Layout, box: int) -> set[Basis]:
    return {*bits_of(COLUMN, layout.columns)} - {*bits_of(COLUMN, box)}


def _one_box(layout: Layout, box: int) -> Layout:
    return layout.without(_between_boxes(layout, box))
