"""A solved run as a Python module with a `torch.library` op, and its backward pass."""

from coda_agent.runs.export.module import Solved, function_name, module_source, read_solved

__all__ = ["Solved", "function_name", "module_source", "read_solved"]
