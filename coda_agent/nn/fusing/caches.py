"""Lets layers share a graph although each one updates its own entry in a cache of transformers'.

`cache.update(keys, values, self.layer_idx)` would put the index into the graph's guards. So the entry is looked up
before the graph runs, and the graph never reads the index.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

_CACHES = "transformers.cache_utils"


class _Entry:
    def __init__(self, cache: Any, index: int) -> None:
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        self.cache, self.layer = cache, cache.layers[index]
        self.was_initialized = getattr(self.layer, "is_initialized", True)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        is_own = False
        comptime(_see_whether_own)
        if is_own:
            return self.layer.update(key_states, value_states, *args, **kwargs)
        return type(self.cache).update(self.cache, key_states, value_states, layer_idx, *args, **kwargs)

    def close(self) -> None:
        del self.cache.update
        # A static cache does this for CUDA graphs when it makes its tensors, but not while it is being traced.
        if not self.was_initialized and getattr(self.layer, "is_compileable", False):
            for value in vars(self.layer).values():
                if isinstance(value, Tensor):
                    torch._dynamo.mark_static_address(value)


def _see_whether_own(context: Any) -> None:
    """While Dynamo traces `update`: whether the index is a `layer_idx` of the part's, which its origin tells."""
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    source = root = variables["layer_idx"].source
    while hasattr(root, "base"):
        root = root.base
    is_own = getattr(source, "member", None) == "layer_idx" and getattr(root, "local_name", None) == "part"
    variables["is_own"] = ConstantVariable.create(is_own)


@contextmanager
def narrowed(modules: Sequence[nn.Module], arguments: Sequence[Any]) -> Iterator[None]:
    """Within this, a cache among the arguments has the entry of these modules' layer at hand."""
    entries = []
    kind: Any = getattr(sys.modules.get(_CACHES), "Cache", ())
    for cache in {getattr(x, "self_attention_cache", x) for x in arguments if isinstance(x, kind)}:
        indices = {vars(module).get("layer_idx") for module in modules} - {None}
        plain = type(cache).update is kind.update and "update" not in vars(cache) and not cache.offloading
        index = indices.pop() if len(indices) == 1 else None
        if plain and isinstance(index, int) and (index < len(cache.layers) or cache.layer_class_to_replicate):
            entries.append(_Entry(cache, index))
            cache.update = entries[-1].update
    try:
        yield
    finally:
        for entry in entries:
            entry.close()
