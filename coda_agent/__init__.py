"""Fast, checked GPU kernels from a language model."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coda_agent.errors import InputError
from coda_agent.text import read_text

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from coda_agent.compiler import Kernel
    from coda_agent.graph.backend.explanation import Explanation

__all__ = ["explain", "load"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """`coda_agent.nn` needs no import of its own, and costs nothing until it is used."""
    if name != "nn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.nn")


def explain(
    model: Callable[..., Any], /, *inputs: Any, options: Mapping[str, Any] | None = None, **keywords: Any
) -> Explanation:
    """What `torch.compile(model, backend="coda", options=options)` would fuse in this call, what not, and why.

    It is about training unless gradients are off. The model, the inputs and the random generators stay as they were.
    """
    from coda_agent.graph.backend import explanation

    return explanation.explain(model, inputs, keywords, options)


def load(path: str | Path, *, backend: str | None = None, check_indices: bool = True) -> Kernel:
    """A program file, or a run's best program, as a callable on tensors in the task's input order.

    It is differentiable: the first call that needs a gradient derives a backward program.
    A run refuses inputs whose ranks or sizes its task does not declare.
    One output comes back bare, several as a tuple. `backend="portable"` keeps it off the Hopper back end.
    `check_indices=False` never waits for the GPU: an index out of range then gives NaN instead of an error.
    """
    from coda_agent.compiler.runtime.differentiable import (
        Loaded,
    )  # here, so that importing the package imports no torch

    path = Path(path)
    if path.suffix in (".yaml", ".yml") and not path.is_dir():
        raise InputError(f"{path} is a task: solve it with `coda-agent solve {path} --out RUN`, and then load RUN")
    if path.is_dir() or (path.name == "best.py" and path.with_name("run.json").exists()):
        from coda_agent.runs.winner import read_winner

        source, guards, derivatives, refused = read_winner(path if path.is_dir() else path.parent)
        return Loaded(source, backend, check_indices, guards, derivatives, _derive, __version__, refused)
    return Loaded(read_text(path), backend, check_indices, derive=_derive, version=__version__)


def _derive(*request: Any) -> Any:
    from coda_agent.graph.derivatives import derive  # here, so that a call with no gradient imports no rewriter

    return derive(*request)
