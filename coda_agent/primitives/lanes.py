"""Which columns a tile's lanes hold, for each value of a block.

A tile on chip is a power of two wide, and must hold whole heads and groups. Where their width is not a power of two,
each run of `period` columns is padded with idle lanes up to the next one. This depends on no choice of tile, so the
verifier can promise that a program fits.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from coda_agent.primitives import ir
from coda_agent.primitives.ir import Block, Node
from coda_agent.primitives.values import Misuse

MAX_SPAN = 256  # the widest head or group that a tile holds whole
MAX_SCALE = 4
_HINT = "`store` the value, and go on in a `tiles` block."
_MISALIGNED = "these values come from heads or groups that do not line up in one tile"


def is_power_of_two(number: int | Fraction) -> bool:
    return number > 0 and (number.numerator * number.denominator).bit_count() == 1


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def padded(period: int) -> int:
    return 1 << (period - 1).bit_length()


@dataclass(frozen=True)
class Lanes:
    scale: Fraction  # lanes, for each lane of the accumulator
    period: int = 1  # 1 where nothing is padded

    @property
    def density(self) -> Fraction:
        """Columns, for each lane of the accumulator."""
        return self.scale * self.period / padded(self.period)

    def count(self, chunk: int) -> int:
        return int(chunk * self.scale)

    def columns(self, chunk: int) -> int:
        """How many columns these lanes hold, in a chunk of that many accumulator lanes."""
        return self.count(chunk) // padded(self.period) * self.period

    def span(self, columns: int) -> int | None:
        """How many lanes a head or group of that many columns takes, if lanes can hold it whole."""
        if self.period > 1 and columns % self.period == 0 and is_power_of_two(columns // self.period):
            return columns // self.period * padded(self.period)
        return columns if is_power_of_two(columns) and (self.period == 1 or self.period % columns == 0) else None


@dataclass
class Placement:
    accumulator: Lanes
    anchored: dict[Node, Lanes]  # the other values are loads and arithmetic on them, which are made in any lanes asked
    width: int
    least_chunk: int  # the fewest accumulator lanes that hold every head and group whole

    def of(self, node: Node) -> Lanes:
        if node in self.anchored:
            return self.anchored[node]
        ratio = Fraction(node.width or 1, self.width or 1) if node.width != self.width else Fraction(1)
        period = self.accumulator.period * ratio if self.accumulator.period > 1 else Fraction(1)
        if not is_power_of_two(ratio) or period.denominator > 1 or (node.width and not self.width):
            raise Misuse(f"a value of {node.width} columns does not line up with a block of {self.width}", _HINT, node)
        return Lanes(ratio, int(period))

    def width_of(self, lanes: Lanes) -> int:
        """The columns of a value in these lanes. A last group counts even if it is short."""
        return math.ceil(int(self.width) * lanes.density / self.accumulator.density)

    def of_operands(self, node: Node) -> Lanes:
        """The lanes that its operands share."""
        met = {self.anchored[operand] for operand in node.operands if operand in self.anchored}
        if len(met) > 1:
            raise Misuse(_MISALIGNED, _HINT, node)
        return met.pop() if met else self.of(node.operands[0])

    def hold(self, node: Node, lanes: Lanes, columns: int) -> int:
        """Require that no chunk cuts a run of so many columns in these lanes. Gives the lanes that a run takes."""
        span = lanes.span(columns)
        if span is None or span > MAX_SPAN * lanes.scale or lanes.scale > MAX_SCALE:
            raise Misuse(f"this block's heads and groups do not nest in one tile of {MAX_SPAN} columns", _HINT, node)
        self.least_chunk = max(self.least_chunk, int(span / lanes.scale))
        return span


def place(block: Block) -> Placement:
    try:
        return _place(block, 1)
    except Misuse:
        # Only a short last group needs a period that does not divide the width.
        for period in sorted(range(MAX_SPAN, 2, -1), key=lambda period: block.width % period > 0):
            if not is_power_of_two(period):
                with suppress(Misuse):
                    return _place(block, period)
        raise


def _place(block: Block, period: int) -> Placement:
    placement = Placement(Lanes(Fraction(1), period), {}, block.width, padded(period))
    anchored = placement.anchored
    for node in ir.walk(block.results):
        if node.op is ir.ACCUMULATOR:
            anchored[node] = placement.accumulator
        elif node.op.lanes:
            anchored[node] = node.op.lanes(placement, node)
            placement.hold(node, anchored[node], anchored[node].period)
        elif any(operand in anchored for operand in node.operands):
            anchored[node] = placement.of_operands(node)
    for node in block.results:
        placement.hold(node, placement.of(node), placement.of(node).period)
    for reduction in block.reductions:
        if len({placement.of(node) for node in reduction.operands}) > 1:
            raise Misuse(_MISALIGNED, _HINT, reduction.value)
    for node, lanes in anchored.items():
        if node.width != placement.width_of(lanes):
            raise Misuse("statistics of groups cannot be joined where the last group is short", _HINT, node)
    return placement
