"""An epilogue's reductions. Those that cross tiles end in partials, which `vectors.py` finishes."""

import math

from coda_agent.compiler.device.statistics import TRAITS
from coda_agent.compiler.emit import partials
from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Value
from coda_agent.compiler.emit.partials import step
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Reduction, Statistic
from coda_agent.primitives.lanes import Lanes


def reduce(epilogue: Epilogue, reduction: Reduction) -> None:
    if epilogue.plan.chunk < epilogue.plan.tile_n and (picked := _picked(epilogue, reduction)):
        _pick(epilogue, reduction, *picked)
    else:
        along = {"row": _along_rows, "column": _down_columns, "group": _within_groups}[reduction.axis]
        along(epilogue, reduction, epilogue.whole(reduction.value))


def fold_groups(epilogue: Epilogue, statistic: Statistic, value: Value, span: int) -> str:
    """The fields of each run of `span` lanes."""
    frame, mask = value.frame, "None"
    if frame.lanes.period > 1:
        rows, lanes = epilogue.rows(frame), epilogue.lanes(frame)
        mask = f"tiles.groups(tiles.fill({epilogue.mask(frame, False, True)}, {rows}, {lanes}), {span})"
    fields = step(statistic, "fields", f"tiles.groups({value.name}, {span})", mask)
    return epilogue.name(epilogue.body, "fields", step(statistic, "fold", fields, 2))


def _fold_chunk(epilogue: Epilogue, reduction: Reduction, value: str, mask: str | None) -> str:
    return epilogue.fold_chunk(reduction, step(reduction.statistic, "fields", value, mask))


def _along_rows(epilogue: Epilogue, reduction: Reduction, value: Value) -> None:
    body, frame, line = epilogue.body, value.frame, reduction.value.line
    masked = _fold_chunk(epilogue, reduction, value.name, epilogue.mask(frame, False, True))
    in_chunks = epilogue.plan.chunk < epilogue.plan.tile_n
    # A branch makes every value wait in fp32, which spills where much else goes on.
    dominant = TRAITS[reduction.statistic.name].sfu or not epilogue.block.stores
    if dominant and epilogue.ragged and frame.lanes.period == 1 and in_chunks:
        # Only chunks at the edge pay for the mask, which is two instructions an element.
        fields = epilogue.parameters.fresh("fields")
        with body.under(f"if (strip + 1) * {epilogue.count(frame)} <= {epilogue.width(frame)}"):
            body.add(f"{fields} = {_fold_chunk(epilogue, reduction, value.name, None)}", line)
        with body.under("else"):
            body.add(f"{fields} = {masked}", line)
    else:
        fields = epilogue.name(body, "fields", masked, line)
    if in_chunks:
        running = epilogue.parameters.fresh("running")
        body.add(f"{running} = {fields} if chunk == 0 else {step(reduction.statistic, 'merge', running, fields)}")
        fields = running
    _store_rows(epilogue, reduction, Value(fields, frame))


def _store_rows(epilogue: Epilogue, reduction: Reduction, fields: Value) -> None:
    epilogue.row_fields[reduction] = fields = epilogue.fold_threads(epilogue.after, reduction, fields)
    tensor = partials.allocate(epilogue.memory, reduction, epilogue.column_tiles, epilogue.block.rows)
    rows = epilogue.rows(fields.frame)
    stored = partials.store(tensor, epilogue.parameters, fields.name, "column_tile", rows, f"{rows} < row_end")
    epilogue.after.add(stored, reduction.value.line)


def _down_columns(epilogue: Epilogue, reduction: Reduction, value: Value) -> None:
    body, line = epilogue.body, reduction.value.line
    masked = _fold_chunk(epilogue, reduction, value.name, epilogue.mask(value.frame, True, False))
    fields = epilogue.fold_threads(body, reduction, Value(epilogue.name(body, "fields", masked, line), value.frame))
    parts = epilogue.block.batch * epilogue.row_tiles * epilogue.plan.sharers
    tensor = partials.allocate(epilogue.memory, reduction, parts, reduction.value.width or 0)
    columns = epilogue.columns(fields.frame)
    inside = f"{columns} < {epilogue.width(fields.frame)}"
    body.add(partials.store(tensor, epilogue.parameters, fields.name, "row_part", columns, inside), line)


def _within_groups(epilogue: Epilogue, reduction: Reduction, value: Value) -> None:
    """Groups of any width: fold the widest runs of lanes that lie within one group, and leave those as partials."""
    value = epilogue.convert(value, epilogue.layout_for(reduction))
    lanes, statistic, span = value.frame.lanes, reduction.statistic, reduction.span
    run = math.gcd(span, epilogue.count(value.frame), lanes.period if lanes.period > 1 else 0)
    frame = Frame(Lanes(lanes.scale / run, max(lanes.period // run, 1)), epilogue.layout_of(reduction))
    fields = epilogue.settled_fields(fold_groups(epilogue, statistic, value, run), frame.layout)
    results = epilogue.block.rows * (reduction.value.width or 0) // span
    tensor = partials.allocate(epilogue.memory, reduction, span // run, results, parts_last=True)
    pointer, field = partials.pointer(tensor, epilogue.parameters)
    rows, width, columns = epilogue.rows(frame), epilogue.width(frame), epilogue.columns(frame)
    address = f"{pointer} + {rows}[:, None].to(tl.int64) * {width} + {columns}[None, :]"
    stored = f"statistics.store_fields({address}, {fields}, {field}, {epilogue.mask(frame, True, True)})"
    epilogue.body.add(stored, reduction.value.line)


def _picked(epilogue: Epilogue, reduction: Reduction) -> tuple[Node, Node] | None:
    """The tile and the label of a `row_sum(where(column_index() == label, tile, 0))`, which is what `pick` is."""
    if (reduction.statistic.name, reduction.axis, reduction.value.op.name) != ("sum", "row", "where"):
        return None
    chosen, tile, other = reduction.value.operands
    if chosen.op.name != "equal" or other.op is not ir.CONSTANT or other.attribute != 0:
        return None
    columns, label = chosen.operands
    by_label = columns.op is ir.COLUMN_INDEX and label.kind == "int" and label.width is None
    unpadded = tile in epilogue.placement.anchored and epilogue.placement.of(tile).period == 1
    return (tile, label) if by_label and unpadded else None


def _pick(epilogue: Epilogue, reduction: Reduction, tile: Node, label: Node) -> None:
    """Each row keeps the chunk with its label, at one instruction an element. Only that one is searched."""
    frame, line = Frame(epilogue.placement.of(tile), epilogue.layout_of(reduction.value)), reduction.value.line
    count, columns = epilogue.count(frame), frame.lanes.count(epilogue.plan.tile_n)
    value, wanted = epilogue.within(tile, frame), epilogue.within(label, frame)
    place = epilogue.name(epilogue.before, "place", f"{wanted} - column_tile * {columns}", line)
    kept = epilogue.parameters.fresh("kept")
    later = f"tl.where({place} >= chunk * {count}, {value}, {kept})"
    epilogue.body.add(f"{kept} = {value} if chunk == 0 else {later}", line)
    inside = f"({place} >= 0) & ({place} < {columns}) & ({wanted} < {epilogue.width(frame)})"
    lane = epilogue.name(epilogue.after, "lane", f"tl.where({inside}, {place} % {count}, -1)", line)
    fields = _fold_chunk(epilogue, reduction, kept, f"{epilogue.lanes(frame)}[None, :] == {lane}")
    _store_rows(epilogue, reduction, Value(epilogue.name(epilogue.after, "fields", fields, line), frame))
