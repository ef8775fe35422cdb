"""A block's epilogue as source, which both back ends share.

`writer.py` holds what is being written, `nodes.py` has the rule for each kind of node, and `loads.py` and
`reductions.py` have the two long cases.
"""

import copy
from typing import TypeVar

from coda_agent.compiler.emit.epilogue import nodes, reductions  # noqa: F401  (importing the rules registers them)
from coda_agent.compiler.emit.epilogue.writer import Epilogue
from coda_agent.compiler.plan.sharing import Family, families
from coda_agent.compiler.plan.stages import Stage
from coda_agent.primitives.ir import Store, walk

Writer = TypeVar("Writer", bound=Epilogue)


def write_epilogue(epilogue: Writer) -> list[Writer]:
    """Gives a copy of it for each stage, with that stage's `before`, `body` and `after`. Most blocks have one stage."""
    order = {node: position for position, node in enumerate(walk(epilogue.block.results))}
    for node in order:
        if node.view:
            epilogue.memory.find(node.view)
    stages, written = epilogue.work.stages, []
    for stage in stages:
        late = [store for store in stage.sinks.stores if _overwrites_an_input(epilogue, stage, store)]
        sinks: list[Store | Family] = [store for store in stage.sinks.stores if store not in late]
        sinks += families(stage.sinks.reductions)
        # Each result leaves as early as it can, which frees its registers.
        for sink in sorted(
            sinks, key=lambda sink: order[(sink if isinstance(sink, Store) else next(iter(sink))).value]
        ):
            if isinstance(sink, Store):
                epilogue.store(sink, epilogue.whole(sink.value))
            else:
                reductions.reduce(epilogue, sink)
        values = [epilogue.whole(store.value) for store in late]
        if late:  # an element's old value may have gone to another thread than the one that stores it
            epilogue.body.add("tl.debug_barrier()")
        for store, value in zip(late, values, strict=True):
            epilogue.store(store, value)
        written.append(copy.copy(epilogue))
        if stage is not stages[-1]:
            epilogue.next_stage(stage)
    return written


def _overwrites_an_input(epilogue: Epilogue, stage: Stage, store: Store) -> bool:
    """Whether another result loads the store's target, other than through a value that is made before the store."""
    made = epilogue.placement.anchored.keys() & walk([store.value], stage.given.__contains__)
    others = list(epilogue.block.results)
    others.remove(store.value)
    return any(node.view == store.target for node in walk(others, made.__contains__))
