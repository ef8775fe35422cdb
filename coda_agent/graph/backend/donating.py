"""Compiles graphs whose backward pass may run more than once, as with `retain_graph=True`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd import graph_compile

compiler_settings: Any = torch.compiler.config


@contextmanager
def saved_tensors_kept() -> Iterator[None]:
    """No backward graph that is traced here may overwrite what was saved for it.

    PyTorch's `donated_buffer` setting would have to hold during `backward()` too, which is the user's call. Neither of
    its caches knows what a graph may overwrite, so these graphs get keys of their own.
    """
    with (
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
        compiler_settings.patch(cache_key_tag=f"{compiler_settings.cache_key_tag} saved tensors kept"),
    ):
        yield
