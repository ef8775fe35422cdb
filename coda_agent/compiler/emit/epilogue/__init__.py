"""A block's epilogue as source, which both back ends share.

`writer.py` holds what is being written, `nodes.py` has the rule for each kind of node, and `loads.py` and
`reductions.py` have the two long cases.
"""

import copy
from typing import TypeVar

from coda_agent.compiler.emit.epilogue import nodes, reductions  # noqa: F401  (importing the rules registers them)
from coda_agent.compiler.emit.epilogue.writer import Epilogue
from coda_agent.compiler.plan.sharing import Family, families
from coda_agent.primitives.ir import Store, walk

Writer = TypeVar("Writer", bound=Epilogue)


def write_epilogue(epilogue: Writer) -> list[Writer]:
    """Fills in its `before`, `body` and `after`, and gives it as it stood with each stage's. Most blocks have one."""
    order = {node: position for position, node in enumerate(walk(epilogue.block.results))}
    for node in order:
        if node.view:
            epilogue.memory.find(node.view)
    stages, written = epilogue.work.stages, []
    for stage in stages:
        sinks: list[Store | Family] = [*stage.sinks.stores, *families(stage.sinks.reductions)]
        # Each result leaves as early as it can, which frees its registers.
        for sink in sorted(
            sinks, key=lambda sink: order[(sink if isinstance(sink, Store) else next(iter(sink))).value]
        ):
            if isinstance(sink, Store):
                epilogue.store(sink, epilogue.whole(sink.value))
            else:
                reductions.reduce(epilogue, sink)
        written.append(copy.copy(epilogue))
        if stage is not stages[-1]:
            epilogue.next_stage(stage)
    return written
