"""A pass whose tiles hold whole rows finishes their statistics itself, which saves the launch after it."""

import math
from collections.abc import Sequence

from coda_agent.compiler.emit import maps
from coda_agent.compiler.emit.epilogue.writer import Epilogue
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.emit.source import TYPES
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Buffer, Node, Scalar, View
from coda_agent.primitives.lanes import padded


def finished_by(work: Workload, plan: Plan, wanted: Sequence[View]) -> list[Buffer]:
    """The wanted vectors that are arithmetic on the block's own row statistics, and on nothing else in memory."""
    block = work.block
    if block.terms or work.column_tiles(plan) != 1:
        return []

    def at_hand(node: Node) -> bool:
        if node.op is ir.REDUCED:
            return node.attribute in block.reductions and node.attribute.axis == "row"
        return node.op.elementwise or isinstance(node.type, Scalar)

    def finished(vector: Node) -> bool:
        nodes = list(ir.walk([vector]))
        return all(map(at_hand, nodes)) and any(node.op is ir.REDUCED for node in nodes)

    buffers = dict.fromkeys(view.buffer for view in wanted)
    return [buffer for buffer in buffers if buffer.computed and finished(buffer.computed)]


def finish_rows(epilogue: Epilogue) -> None:
    code, parameters, names = epilogue.after, epilogue.parameters, dict[Node, str]()
    for buffer in epilogue.work.vectors:
        assert buffer.computed
        for node in ir.walk([buffer.computed], names.__contains__):
            if node.op is ir.REDUCED:
                fields = epilogue.row_fields[epilogue.servers[node.attribute]]
                expression = step(node.attribute.statistic, "result", fields.name)
            else:
                expression = maps.expression(node, [names[operand] for operand in node.operands], parameters)
            names[node] = parameters.fresh("v")
            code.add(f"{names[node]} = {expression}", node.line)
        out = parameters.pointer("out", epilogue.memory.find_writable(View(buffer, buffer.shape)))
        narrowed = f"arithmetic.narrow({names[buffer.computed]}, {TYPES[buffer.dtype][1]})"
        index, end = epilogue.rows(fields.frame), "row_end"
        entries = math.prod(buffer.shape[len(epilogue.block.row_shape) :])
        if entries > 1:  # a list has a padded run of lanes
            first, end = (f"{row}.to(tl.int64) * {entries}" for row in ("first_row", "row_end"))
            lanes = f"tl.arange(0, {epilogue.plan.rows * padded(entries)})"
            index = epilogue.name(
                code, "index", f"tiles.padded_columns({first}, {lanes}, {end}, {entries}, {padded(entries)})"
            )
        code.add(f"tl.store({out} + {index}, {narrowed}, {index} < {end})", buffer.computed.line)
