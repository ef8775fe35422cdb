"""The back end of `torch.compile`: each region becomes one of our ops, and Inductor compiles the rest."""

from torch._dynamo import list_backends, register_backend

from coda_agent.graph.backend.compiling import compile_graph

__all__ = ["compile_graph"]

if "coda" not in list_backends():  # a clone that is not installed has no entry point
    register_backend(compile_graph, "coda")
