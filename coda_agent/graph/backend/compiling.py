"""What `torch.compile(model, backend="coda")` calls for each graph."""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo.exc import RestartAnalysis, SkipFrame

from coda_agent.graph.backend import inductor
from coda_agent.graph.backend.deciding import Decider, describe
from coda_agent.graph.backend.inductor import Pass
from coda_agent.graph.backend.matching import Watch
from coda_agent.graph.backend.op import Fused
from coda_agent.graph.backend.options import Options
from coda_agent.graph.backend.remembering import Record, record_path
from coda_agent.graph.regions import cut, replace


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
    decider, met = Decider(given.library), dict[Pass, list[list[str]]]()

    def fuse(graph: fx.GraphModule, pass_name: Pass) -> None:
        places = cut(graph).places
        met.setdefault(pass_name, []).extend([pass_name, place.region.key] for place in places)
        emitters = {}
        for place in places:
            if chosen := decider.decide(place).programs:
                region = place.region
                numbers = [at for at, argument in enumerate(region.arguments) if argument.shape is None]
                fused = Fused(region.key, chosen, region.code, numbers)
                emitters[place] = functools.partial(fused.emit, outputs=len(region.outputs))
        replace(graph, emitters)

    try:
        record = Record.at(path := record_path(graph_module, given.library))
        run = inductor.compile_with(graph_module, example_inputs, fuse, record.token, given.settings, finish)
        if met:  # or else it came from the cache
            record = Record(
                record.token, [pair for some in met.values() for pair in some], record.timed | decider.timed
            )
            # What failed is tried again by the next process, which so warns again.
            (Record() if decider.warnings else record).store(path)
    except (RestartAnalysis, SkipFrame):
        raise
    except Exception as error:  # if it is none of ours, it is raised again here
        run = inductor.compile_plainly(graph_module, example_inputs, given.settings, finish)
        warnings.warn(f"a graph is left unfused, since coda-agent failed on it ({describe(error)})", stacklevel=1)
        return run
    for message in decider.warnings:
        warnings.warn(message, stacklevel=1)
    return Watch.of(given.library).follow(run, record.met, options) if given.library else run


def _reset() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
