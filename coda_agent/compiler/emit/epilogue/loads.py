"""The addresses and masks of an epilogue's loads."""

from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame
from coda_agent.compiler.emit.source import Index
from coda_agent.compiler.memory import Strided
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Tile
from coda_agent.primitives.lanes import MAX_SPAN


def through_pointers(epilogue: Epilogue, node: Node, frame: Frame, strip: str) -> str:
    assert isinstance(node.type, Tile)
    looked_up = [epilogue.within(operand, frame) for operand in node.operands]
    tensor, parameters = epilogue.memory.find(node.attribute), epilogue.parameters
    first, lanes, inside = (None, None, None) if node.width is None else _source_columns(epilogue, node, frame, strip)

    def address(row: str | None, columns: Index) -> str:
        pointer = parameters.pointer("in", tensor)
        offsets = [*parameters.offsets(pointer, tensor, 0, row)]
        if tensor.digits and offsets:  # their divisions are made once, and not for each chunk
            offsets = [epilogue.name(epilogue.before, "start", " + ".join(offsets), node.line)]
        return " + ".join([pointer, *offsets, *parameters.offsets(pointer, tensor, 1, columns)])

    if not node.type.by_row or (node.width and not looked_up and _one_row_serves(epilogue, tensor)):
        # As a matrix of one row, a thread would load each entry again for every row that it holds.
        shared = "tl.minimum(first_row, row_end - 1)" if node.type.by_row and tensor.strides[0] else None
        loaded = f"tl.load({address(shared, (first, lanes))}, {inside})"
        return f"{loaded}[None, :]" if lanes else loaded
    row, other = f"{epilogue.rows(frame)}[:, None]", ""
    masks = [epilogue.mask(frame, True, False), *([f"({inside})[None, :]"] if inside else [])]
    if looked_up:
        row, height = looked_up[0], parameters.add((node, "height"), "height", "i64", tensor.shape[0])
        masks.append(f"({row} >= 0) & ({row} < {height})")
        other = ', float("nan")' if node.kind == "float" else ", 0"
    return f"tl.load({address(row, (first, lanes and f'{lanes}[None, :]'))}, {' & '.join(masks)}{other})"


def _one_row_serves(epilogue: Epilogue, tensor: Strided) -> bool:
    """Whether all the rows of any one run of the epilogue are one row in memory, as within a long sequence."""
    block, rows = epilogue.block, epilogue.plan.rows
    in_step = not epilogue.route and (block.batch == 1 or block.height % rows == 0) and tensor.alike_rows % rows == 0
    return tensor.reads_like_a_vector and (in_step or not tensor.strides[0])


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
