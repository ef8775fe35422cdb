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


def finished_by(work: Workload, plan: Plan, wanted: Sequence[View]) -> list[Buffer]:
    """The wanted vectors that are arithmetic on the block's own row statistics, and on nothing else in memory."""
    block = work.block
    if block.terms or work.whole_rows or work.column_tiles(plan) != 1:
        return []

    def at_hand(node: Node) -> bool:
        if node.op is ir.REDUCED:
            return node.attribute in block.reductions and node.attribute.axis == "row" and node.shape == block.row_shape
        return node.op.elementwise or isinstance(node.type, Scalar)

    def finished(vector: Node) -> bool:
        nodes = list(ir.walk([vector]))
        return all(map(at_hand, nodes)) and any(node.op is ir.REDUCED for node in nodes)

    buffers = dict.fromkeys(view.buffer for view in wanted if math.prod(view.buffer.shape) == block.rows)
    return [buffer for buffer in buffers if buffer.computed and finished(buffer.computed)]


def finish_rows(epilogue: Epilogue) -> None:
    code, parameters, names = epilogue.after, epilogue.parameters, dict[Node, str]()
    for buffer in epilogue.work.vectors:
        assert buffer.computed
        for node in ir.walk([buffer.computed], names.__contains__):
            if node.op is ir.REDUCED:
                fields = epilogue.row_fields[epilogue.servers[node.attribute]]
                expression, rows = step(node.attribute.statistic, "result", fields.name), epilogue.rows(fields.frame)
            else:
                expression = maps.expression(node, [names[operand] for operand in node.operands], parameters)
            names[node] = parameters.fresh("v")
            code.add(f"{names[node]} = {expression}", node.line)
        out = parameters.pointer("out", epilogue.memory.find_writable(View(buffer, buffer.shape)))
        narrowed = f"arithmetic.narrow({names[buffer.computed]}, {TYPES[buffer.dtype][1]})"
        code.add(f"tl.store({out} + {rows}, {narrowed}, {rows} < row_end)", buffer.computed.line)
