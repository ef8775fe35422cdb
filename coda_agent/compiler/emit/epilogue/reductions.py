"""An epilogue's reductions. Those that cross tiles end in partials, which `vectors.py` finishes."""

from collections.abc import Sequence

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.emit import partials
from coda_agent.compiler.emit.epilogue.writer import Epilogue, Frame, Value
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.layout.folds import group_run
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


def fold_groups(
    epilogue: Epilogue, statistic: Statistic, values: Sequence[Value], run: int, span: int, chosen: str = ""
) -> str:
    """The fields of each `run` of lanes, whose `chosen` lanes, or else all, lie within one group of `span` columns."""
    frame = values[0].frame

    def in_runs(expression: str) -> str:
        return f"tiles.groups({epilogue.fill(expression, frame)}, {run})"

    idle = frame.lanes.period > 1 or epilogue.placement.width_of(frame.lanes) % run
    mask = " & ".join(filter(None, [chosen, epilogue.mask(frame, False, True) if idle else ""]))
    operands = [f"tiles.groups({value.name}, {run})" for value in values]
    fields = partials.fields_of(
        statistic, operands, lambda: in_runs(_in_group(epilogue, frame, span)), in_runs(mask) if mask else None
    )
    return epilogue.name(epilogue.body, "fields", step(statistic, "fold", fields, 2))


def _span(epilogue: Epilogue, frame: Frame, span: int) -> str:
    """A group's width. One too wide to have its statistic at once arrives as a parameter."""
    columns = min(span, epilogue.placement.width_of(frame.lanes))
    return str(span) if span <= MAX_SPAN else epilogue.parameters.add(("span", columns), "span", "i32", columns)


def _in_group(epilogue: Epilogue, frame: Frame, span: int) -> str:
    """The position of each lane's column within its group."""
    divisor, count = _span(epilogue, frame, span), epilogue.count(frame)
    within = f"{epilogue.columns(frame)} % {divisor}"
    if span > max(count, MAX_SPAN) and frame.lanes.period == 1:  # one division for the chunk, and none for each lane
        within = f"tiles.wrapped(strip * {count} % {divisor} + {epilogue.lanes(frame)}, {divisor})"
    return epilogue.name(epilogue.body, "within", f"({within})[None, :]")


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
    traits = [traits_of(reduction.statistic) for reduction in reductions]
    # A branch makes every value wait in fp32, which spills where much else goes on.
    dominant = any(each.sfu for each in traits) or not epilogue.block.stores
    # LLVM would join the two sides of a search at its comparisons, of which there are more than predicate registers.
    searches = any(each.positions for each in traits)
    if dominant and not searches and epilogue.ragged and frame.lanes.period == 1 and in_chunks:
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
    tensor = partials.allocate(epilogue.memory, reduction, epilogue.row_parts, reduction.value.width or 0)
    columns = epilogue.columns(fields.frame)
    inside = f"{columns} < {epilogue.width(fields.frame)}"
    name, code = fields.name, body
    if epilogue.plan.sweepers:
        name, code = epilogue.parameters.fresh("running"), epilogue.closing
        epilogue.opening.add(f"{name} = {partials.blank(reduction.statistic, epilogue.count(fields.frame))}", line)
        body.add(f"{name} = {step(reduction.statistic, 'merge', name, fields.name)}", line)
    code.add(partials.store(tensor, epilogue.parameters, name, "row_part", columns, inside), line)


def _within_groups(epilogue: Epilogue, reduction: Reduction) -> None:
    """Groups of any width: each run of lanes leaves a partial, and a second one if a new group starts inside it."""
    values = [epilogue.convert(epilogue.whole(node), epilogue.layout_for(reduction)) for node in reduction.operands]
    wide, span, width, body = values[0].frame, reduction.span, reduction.value.width or 0, epilogue.body
    run = group_run(span, epilogue.count(wide), wide.lanes.period)
    frame = Frame(Lanes(wide.lanes.scale / run, max(wide.lanes.period // run, 1)), epilogue.layout_of(reduction))
    groups, parts = ceil_div(width, span), ceil_div(span - 1, run) + 1 if span % run else span // run
    tensor = partials.allocate(epilogue.memory, reduction, parts, epilogue.block.rows * groups, parts_last=True)
    pointer, field = partials.pointer(tensor, epilogue.parameters)
    runs, pitch = epilogue.columns(frame), epilogue.width(frame)
    if span % run or width % span:  # some groups then leave some of their parts unwritten
        epilogue.memory.runs[tensor] = run
        pitch = epilogue.parameters.stride(f"{pointer}_row", groups * parts, aligned=False)

    def leave(place: str, chosen: str = "", where: str = "") -> None:
        fields = fold_groups(epilogue, reduction.statistic, values, run, span, chosen)
        address = f"{pointer} + {epilogue.rows(frame)}[:, None].to(tl.int64) * {pitch} + {place}[None, :]"
        settled, mask = epilogue.settled_fields(fields, frame.layout), epilogue.mask(frame, True, True) + where
        body.add(f"statistics.store_fields({address}, {settled}, {field}, {mask})", reduction.value.line)

    if not span % run:
        return leave(runs)
    sizes = f"{_span(epilogue, wide, span)}, {epilogue.parameters.size(f'{pointer}_parts', parts)}"
    places = epilogue.name(body, "places", f"tiles.places({runs}, {run}, {sizes}, {epilogue.width(wide)})")
    early = f"({_in_group(epilogue, wide, span)} >= ({epilogue.lanes(wide)} % {run})[None, :])"
    leave(f"{places}[0]", early)
    leave(f"{places}[1]", f"~{early}", f" & {places}[2][None, :]")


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
