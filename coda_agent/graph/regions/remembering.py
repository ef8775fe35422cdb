"""Keeps what was worked out about a region, in memory and on disk, for as long as our code and PyTorch are the same."""

import functools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._guards import tracing
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.compiler.toolchain import cache

_KNOWN: dict[Path, Any] = {}


def remembered(folder: str, key: object, work: Callable[[], Any]) -> Any:
    """`work` gives what JSON can hold."""
    path = cache.entry(folder, (code_digest(), str(torch.__version__), key), ".json")
    if path not in _KNOWN:
        if (text := cache.load(path)) is None:
            with outside_any_trace():
                cache.store(path, text := json.dumps(work()))
        _KNOWN[path] = json.loads(text)
    return _KNOWN[path]


@functools.cache
def code_digest() -> str:
    root = Path(__file__).parents[2]
    files = sorted(path for package in ("primitives", "compiler", "graph") for path in (root / package).rglob("*.py"))
    return cache.digest(b"".join(path.read_bytes() for path in files))


@contextmanager
def outside_any_trace() -> Iterator[None]:
    """torch.compile calls us under its fake tensors, and perhaps under the user's autocast or default device."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
        tracing(None),
        ExitStack() as popped,
    ):
        for _ in range(torch._C._len_torch_function_stack()):
            popped.enter_context(_pop_mode_temporarily())
        yield
