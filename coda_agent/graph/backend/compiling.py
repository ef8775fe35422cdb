"""What `torch.compile(model, backend="coda")` calls for each graph."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from coda_agent.compiler.toolchain.binaries import start_workers
from coda_agent.errors import one_line
from coda_agent.graph.backend import inductor, weights
from coda_agent.graph.backend.deciding import Decider, Decision
from coda_agent.graph.backend.floats import steady_floats_fixed
from coda_agent.graph.backend.inductor import Pass
from coda_agent.graph.backend.matching import Watch
from coda_agent.graph.backend.op import Fused
from coda_agent.graph.backend.options import Options
from coda_agent.graph.backend.remembering import Record, record_path
from coda_agent.graph.regions import Place, replace
from coda_agent.graph.regions.replacing import Emit


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    finish: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph as a callable. `finish` stands in for Inductor, and gets each graph with our ops in it."""
    given = Options.read(options, mode)
    decider, visits = Decider(given.library), list[list[list[str]]]()

    def fuse(graphs: Mapping[Pass, fx.GraphModule]) -> None:
        places = {pass_name: decider.cut(graph).places for pass_name, graph in graphs.items()}
        visits.append([[pass_name, place.region.key] for pass_name, some in places.items() for place in some])
        for pass_name, graph in graphs.items():
            chosen = {place: decider.decide(place) for place in places[pass_name]}
            replace(
                graph, {place: _emitter(place, decision) for place, decision in chosen.items() if decision.programs}
            )
            weights.erase_folded(graph)

    try:
        record = Record.at(path := record_path(graph_module, given.library))
        with steady_floats_fixed(graph_module):
            if not path.exists() and any(isinstance(x, Tensor) and x.is_cuda for x in example_inputs):
                start_workers()  # which get ready while the graph is traced
            run = inductor.compile_with(graph_module, example_inputs, fuse, record.token, given.settings, finish)
        if visits:  # or else it came from the cache
            record = Record(record.token, [pair for met in visits for pair in met], record.timed | decider.timed)
            # What failed is tried again by the next process, which so warns again.
            (Record() if decider.warnings else record).store(path)
    except (RestartAnalysis, SkipFrame):
        raise
    except Exception as error:  # if it is none of ours, it is raised again here
        run = inductor.compile_plainly(graph_module, example_inputs, given.settings, finish)
        warnings.warn(f"a graph is left unfused, since coda-agent failed on it ({one_line(error)})", stacklevel=1)
        return run
    for message in decider.warnings:
        warnings.warn(message, stacklevel=1)
    return Watch.of(given.library).follow(run, record.met, options) if given.library else run


def _emitter(place: Place, decision: Decision) -> Emit:
    region, parts = place.region, {at: node.args[0] for at, node in weights.sources(place).items()}
    numbers = [at for at, argument in enumerate(region.arguments) if argument.shape is None]
    fused = Fused(region.key, decision.programs, region.code, numbers, decision.packed)
    return functools.partial(fused.emit, outputs=len(region.outputs), parts=parts)


def _reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
