"""The back end of `torch.compile`: each region becomes one of our ops, and Inductor compiles the rest."""

from coda_agent.graph.backend.compiling import compile_graph

__all__ = ["compile_graph"]
