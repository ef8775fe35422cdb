"""Thread-value layouts, as linear maps over GF(2) from the bits of (register, lane, warp) to a row and a column."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

Basis = tuple[int, int]  # what one bit adds to the row and the column
SAME: Basis = (0, 0)  # threads that differ in such a bit hold copies
ROW, COLUMN = 0, 1
LANE_BITS = 5


@dataclass(frozen=True)
class Layout:
    """Of a tile over one warpgroup. Each basis is one bit of a row or a column, or else SAME."""

    rows: int
    columns: int
    registers: frozenset[Basis]  # in no order, since renaming registers is free
    lanes: tuple[Basis, ...]
    warps: tuple[Basis, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns

    @property
    def elements(self) -> int:
        """In each thread."""
        return 1 << len(self.registers)

    def run(self, axis: int) -> int:
        """How many neighbours along an axis each thread holds."""
        length = 1
        while along(axis, length) in self.registers:
            length *= 2
        return length

    def without(self, bits: Collection[Basis]) -> "Layout":
        """The tile that is left when these bits are taken out of its indices. Threads that had one hold copies."""

        def move(basis: Basis) -> Basis:
            row, column = (size >> sum(0 < bit[axis] < size for bit in bits) for axis, size in enumerate(basis))
            return SAME if basis in bits else (row, column)

        return self._mapped(*move(self.shape), move)

    def folded(self, span: int) -> "Layout":
        """One value for each run of `span` columns, in every thread that held any of the run."""
        return self.without(bits_of(COLUMN, span))

    def folded_rows(self) -> "Layout":
        return self.without(bits_of(ROW, self.rows))

    def split(self, half: int) -> "Layout":
        """Of either half of every run of 2 * `half` columns. Both halves must be in the same thread."""
        assert (0, half) in self.registers
        return self.without([(0, half)])

    def joined(self, half: int) -> "Layout":
        """The inverse of `split`."""
        return self._mapped(self.rows, self.columns * 2, lambda basis: (basis[ROW], basis[1] << (basis[1] >= half)))

    def traded(self, taken: Basis, given: Basis) -> "Layout":
        """Registers take a bit from the threads, which get one of the registers' bits for it, or SAME."""
        return self._mapped(self.rows, self.columns, lambda basis: given if basis == taken else basis)

    def _mapped(self, rows: int, columns: int, move: Callable[[Basis], Basis]) -> "Layout":
        return over_threads(rows, columns, map(move, self.lanes), map(move, self.warps))

    def __str__(self) -> str:
        def names(bases: Iterable[Basis]) -> str:
            return " ".join(f"r{row}" if row else f"c{column}" if column else "-" for row, column in bases) or "-"

        threads = f"lanes {names(self.lanes)}, warps {names(self.warps)}"
        return f"{self.rows}x{self.columns}: {threads}, registers {names(sorted(self.registers))}"


Anchor = Callable[[int, int], Layout]  # the layout that a product leaves, for any rows and columns


def along(axis: int, size: int) -> Basis:
    return (0, size) if axis == COLUMN else (size, 0)


def bits_of(axis: int, size: int) -> list[Basis]:
    """The bits of an index below `size`, from the lowest."""
    return [along(axis, 1 << bit) for bit in range(size.bit_length() - 1)]


def over_threads(rows: int, columns: int, lanes: Iterable[Basis], warps: Iterable[Basis]) -> Layout:
    """Threads beyond the tile's edge hold copies, and registers take every bit that the threads leave."""
    bits = {*bits_of(ROW, rows), *bits_of(COLUMN, columns)}
    lanes, warps = (tuple(basis if basis in bits else SAME for basis in bases) for bases in (lanes, warps))
    return Layout(rows, columns, frozenset(bits - {*lanes, *warps}), lanes, warps)


def accumulator(rows: int, columns: int) -> Layout:
    """wgmma's: a warp has 16 rows of every 64, and four lanes share a row, two adjacent columns of every eight each."""
    return over_threads(rows, columns, [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(16, 0), (32, 0)])


def row_major(rows: int, columns: int, vector: int, warps: int = 4) -> Layout:
    """Each thread has `vector` adjacent columns. Lanes go along a row and then down, and warps further down."""
    across = bits_of(COLUMN, max(columns // vector, 1))[:LANE_BITS]
    threads = [(0, column * vector) for _, column in across] + bits_of(ROW, warps << LANE_BITS - len(across))
    return over_threads(rows, columns, threads[:LANE_BITS], threads[LANE_BITS:])
