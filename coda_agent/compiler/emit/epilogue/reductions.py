"""An epilogue's reductions. Those that cross tiles end in partials, which `vectors.py` finishes."""

import math
from collections.abc import Sequence

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.emit import partials
from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Value
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.plan.sharing import Family, computed
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Node, Reduction, Statistic
from coda_agent.primitives.lanes import MAX_SPAN, Lanes, ceil_div


def reduce(epilogue: Epilogue, family: Family) -> None:
    along_rows = []
    for reduction in computed(family):
        if epilogue.plan.chunk < epilogue.plan.tile_n and (picked := _picked(epilogue, reduction)):
            _pick(epilogue, reduction, *picked)
        elif reduction.axis == "row":
            along_rows.append(reduction)
        else:
            (_down_columns if reduction.axis == "column" else _within_groups)(epilogue, reduction)
    if along_rows:
        for reduction, fields in zip(along_rows, _along_rows(epilogue, along_rows), strict=True):
            _store_rows(epilogue, reduction, fields)
    epilogue.servers |= family
    epilogue.memory.partials |= {member: epilogue.memory.partials[server] for member, server in family.items()}


def fold_groups(epilogue: Epilogue, statistic: Statistic, values: Sequence[Value], run: int, span: int) -> str:
    """The fields of each `run` of lanes, which lies within one group of `span` columns."""
    frame = values[0].frame

    def in_runs(expression: str) -> str:
        return f"tiles.groups({epilogue.fill(expression, frame)}, {run})"

    def positions() -> str:
        divisor = span if span <= MAX_SPAN else epilogue.parameters.add(("span", span), "span", "i32", span)
        return in_runs(f"({epilogue.columns(frame)} % {divisor})[None, :]")

    idle = frame.lanes.period > 1 or epilogue.placement.width_of(frame.lanes) % run
    mask = in_runs(epilogue.mask(frame, False, True)) if idle else None
    fields = partials.fields_of(statistic, [f"tiles.groups({value.name}, {run})" for value in values], positions, mask)
    return epilogue.name(epilogue.body, "fields", step(statistic, "fold", fields, 2))


def _fold_chunk(epilogue: Epilogue, reduction: Reduction, masked: bool) -> str:
    """Of a row's or a column's reduction. Its operands are written to the body, in the layout of the first."""
    value, by_row = epilogue.whole(reduction.value), reduction.axis == "row"
    frame = value.frame
    operands = [value.name, *(epilogue.filled(node, frame.layout).name for node in reduction.payload)]

    def positions() -> str:
        return f"{epilogue.columns(frame)}[None, :]" if by_row else f"{epilogue.rows(frame)}[:, None]"

    mask = epilogue.mask(frame, not by_row, by_row) if masked else None
    return epilogue.fold_chunk(reduction, partials.fields_of(reduction.statistic, operands, positions, mask))


def _along_rows(epilogue: Epilogue, reductions: Sequence[Reduction]) -> list[Value]:
    """The fields of the tile's rows, for reductions of one value. They share a branch, and so their common work."""
    body, frame, line = epilogue.body, epilogue.whole(reductions[0].value).frame, reductions[0].value.line
    masked = [_fold_chunk(epilogue, reduction, True) for reduction in reductions]
    in_chunks = epilogue.plan.chunk < epilogue.plan.tile_n
    # A branch makes every value wait in fp32, which spills where much else goes on.
    traits = [traits_of(reduction.statistic) for reduction in reductions]
    dominant = any(each.sfu for each in traits) or not epilogue.block.stores
    # LLVM would join the two sides of a search at its comparisons, of which there are more than predicate registers.
    if dominant and not any(each.positions for each in traits) and epilogue.ragged and frame.lanes.period == 1 and in_chunks:
        # Only chunks at the edge pay for the mask, which is two instructions an element.
        names = [epilogue.parameters.fresh("fields") for _ in reductions]
        unmasked = [_fold_chunk(epilogue, reduction, False) for reduction in reductions]
        inside = f"if (strip + 1) * {epilogue.count(frame)} <= {epilogue.width(frame)}"
        for header, folds in ((inside, unmasked), ("else", masked)):
            with body.under(header):
                for name, fold in zip(names, folds, strict=True):
                    body.add(f"{name} = {fold}", line)
    else:
        names = [epilogue.name(body, "fields", fold, line) for fold in masked]
    for at, reduction in enumerate(reductions if in_chunks else ()):
        fields, names[at] = names[at], epilogue.parameters.fresh("running")
        body.add(f"{names[at]} = {fields} if chunk == 0 else {step(reduction.statistic, 'merge', names[at], fields)}")
    return [Value(name, frame) for name in names]


def _store_rows(epilogue: Epilogue, reduction: Reduction, fields: Value) -> None:
    epilogue.row_fields[reduction] = fields = epilogue.fold_threads(epilogue.after, reduction, fields)
    tensor = partials.allocate(epilogue.memory, reduction, epilogue.column_tiles, epilogue.block.rows)
    rows = epilogue.rows(fields.frame)
    stored = partials.store(tensor, epilogue.parameters, fields.name, "column_tile", rows, f"{rows} < row_end")
    epilogue.after.add(stored, reduction.value.line)


def _down_columns(epilogue: Epilogue, reduction: Reduction) -> None:
    body, line = epilogue.body, reduction.value.line
    folded = epilogue.name(body, "fields", _fold_chunk(epilogue, reduction, True), line)
    fields = epilogue.fold_threads(body, reduction, Value(folded, epilogue.whole(reduction.value).frame))
    parts = epilogue.block.batch * epilogue.row_tiles * epilogue.plan.sharers
    tensor = partials.allocate(epilogue.memory, reduction, parts, reduction.value.width or 0)
    columns = epilogue.columns(fields.frame)
    inside = f"{columns} < {epilogue.width(fields.frame)}"
    body.add(partials.store(tensor, epilogue.parameters, fields.name, "row_part", columns, inside), line)


def _within_groups(epilogue: Epilogue, reduction: Reduction) -> None:
    """Groups of any width: fold the widest runs of lanes that lie within one group, and leave those as partials."""
    values = [epilogue.convert(epilogue.whole(node), epilogue.layout_for(reduction)) for node in reduction.operands]
    lanes, statistic, span = values[0].frame.lanes, reduction.statistic, reduction.span
    run = math.gcd(span, epilogue.count(values[0].frame), lanes.period if lanes.period > 1 else 0)
    frame = Frame(Lanes(lanes.scale / run, max(lanes.period // run, 1)), epilogue.layout_of(reduction))
    fields = epilogue.settled_fields(fold_groups(epilogue, statistic, values, run, span), frame.layout)
    groups, parts = ceil_div(reduction.value.width or 0, span), span // run
    tensor = partials.allocate(epilogue.memory, reduction, parts, epilogue.block.rows * groups, parts_last=True)
    pointer, field = partials.pointer(tensor, epilogue.parameters)
    rows, width, columns = epilogue.rows(frame), epilogue.width(frame), epilogue.columns(frame)
    if (reduction.value.width or 0) % span:  # a short group has room for all its parts, and leaves some unwritten
        width = epilogue.parameters.stride(f"{pointer}_row", groups * parts, aligned=False)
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
    picked = step(reduction.statistic, "fields", kept, f"{epilogue.lanes(frame)}[None, :] == {lane}")
    fields = epilogue.fold_chunk(reduction, picked)
    _store_rows(epilogue, reduction, Value(epilogue.name(epilogue.after, "fields", fields, line), frame))
