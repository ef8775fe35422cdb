"""What `torch.compile(model, backend="coda")` calls for each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from coda_agent.graph.backend import inductor


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph as a callable."""
    theirs = {name: value for name, value in (options or {}).items() if name not in ("library", "precision")}
    return inductor.compile_with(graph_module, example_inputs, lambda graph, stage: None, "", theirs)
