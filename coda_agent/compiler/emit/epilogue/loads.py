"""The addresses and masks of an epilogue's loads."""

from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Tile
from coda_agent.primitives.lanes import MAX_SPAN


def through_pointers(epilogue: Epilogue, node: Node, frame: Frame, strip: str) -> str:
    assert isinstance(node.type, Tile)
    looked_up = [epilogue.within(operand, frame) for operand in node.operands]
    tensor, parameters = epilogue.memory.find(node.attribute), epilogue.parameters
    first, lanes, inside = (None, None, None) if node.width is None else _source_columns(epilogue, node, frame, strip)
    if not node.type.by_row:
        # As a matrix of one row, a thread would load each entry again for every row that it holds.
        loaded = f"tl.load({parameters.address('in', tensor, None, (first, lanes))}, {inside})"
        return f"{loaded}[None, :]" if lanes else loaded
    row, other = f"{epilogue.rows(frame)}[:, None]", ""
    masks = [epilogue.mask(frame, True, False), *([f"({inside})[None, :]"] if inside else [])]
    if looked_up:
        row, height = looked_up[0], parameters.add((node, "height"), "height", "i64", tensor.shape[0])
        masks.append(f"({row} >= 0) & ({row} < {height})")
        other = ', float("nan")' if node.kind == "float" else ", 0"
    address = parameters.address("in", tensor, row, (first, lanes and f"{lanes}[None, :]"))
    return f"tl.load({address}, {' & '.join(masks)}{other})"


def _source_columns(epilogue: Epilogue, node: Node, frame: Frame, strip: str) -> tuple[str | None, ...]:
    """Which column of a load's tensor each lane reads, as a scalar plus a vector, and any mask that it needs.

    Kept apart, the vector becomes constant offsets in the load instructions, and takes no registers.
    """
    parameters = epilogue.parameters
    length, held = node.attribute.shape[1], frame.lanes.columns(epilogue.plan.chunk)
    width = epilogue.placement.width_of(frame.lanes)
    unpadded, repeats = frame.lanes.period == 1, node.op is ir.LOAD and length < width
    if unpadded and repeats and held % length == 0:
        return None, f"({epilogue.lanes(frame)} % {length})", None  # the same in every strip
    if unpadded and repeats and length % held == 0:
        strips = parameters.add((node, held), "strips", "i32", length // held)
        return f"{strip} % {strips} * {held}", epilogue.lanes(frame), None
    if unpadded and node.op is ir.LOAD_GROUPS and node.span % held == 0:
        # The whole strip lies in one group, so a row needs one load.
        strips = parameters.add((node, held), "strips", "i32", node.span // held)
        last = parameters.add((node, "last"), "last_group", "i32", length - 1)
        return f"tl.minimum({strip} // {strips}, {last})", None, None
    inside = f"{epilogue.columns(frame, strip)} < {epilogue.width(frame)}" if epilogue.ragged else None
    if length == width and unpadded:
        return f"{strip} * {held}", epilogue.lanes(frame), inside
    if length == width:
        return None, epilogue.columns(frame, strip), inside
    operator, divisor = ("%", length) if repeats else ("//", node.span)
    operand = divisor if divisor <= MAX_SPAN else parameters.add((node, width), "period", "i32", divisor)
    return None, f"({epilogue.columns(frame, strip)} {operator} {operand})", inside
