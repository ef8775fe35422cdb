"""Lets layers share a graph although each one updates its own entry in a cache of transformers'.

`cache.update(keys, values, self.layer_idx)` would put the index into the graph's guards. So the entry is looked up
before the graph runs, and the graph never reads the index.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable

_CACHES = "transformers.cache_utils"
_READ_OTHER_ENTRIES = ("get_mask_sizes", "get_seq_length", "get_query_offset", "prefetch", "offload")


class _Entry:
    """Takes over a cache's methods, until it is closed."""

    def __init__(self, cache: Any, index: int, methods: Mapping[str, int]) -> None:
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
            cache.layers.append(cache.layer_class_to_replicate())
        self.cache, self.layer, self.methods = cache, cache.layers[index], methods
        self.was_initialized = getattr(self.layer, "is_initialized", True)
        self.alone = object.__new__(type(cache))  # a cache of this entry alone
        vars(self.alone).update(vars(cache), layers=[self.layer])
        vars(cache).update({name: functools.partial(self.call, name, at) for name, at in methods.items()})

    def call(self, name: str, at: int, *args: Any, **kwargs: Any) -> Any:
        method, is_own = getattr(type(self.cache), name), False
        comptime(_see_whether_own)
        if not is_own:
            return method(self.cache, *args, **kwargs)
        if at < len(args):
            return method(self.alone, *args[:at], 0, *args[at + 1 :], **kwargs)
        return method(self.alone, *args, **kwargs | {"layer_idx": 0})

    def close(self) -> None:
        for name in self.methods:
            delattr(self.cache, name)
        # A static cache does this for CUDA graphs when it makes its tensors, but not while it is being traced.
        if not self.was_initialized and getattr(self.layer, "is_compileable", False):
            for value in vars(self.layer).values():
                if isinstance(value, Tensor):
                    torch._dynamo.mark_static_address(value)


def _see_whether_own(context: Any) -> None:
    """While Dynamo traces `call`: whether the index is a `layer_idx` of the part's, which its origin tells."""
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    args, at = variables["args"].items, variables["at"].as_python_constant()
    named = {key.vt.as_python_constant(): value for key, value in variables["kwargs"].items.items()}
    source: Any = getattr(args[at] if at < len(args) else named.get("layer_idx"), "source", None)
    root = source
    while hasattr(root, "base"):
        root = root.base
    is_own = getattr(source, "member", None) == "layer_idx" and getattr(root, "local_name", None) == "part"
    variables["is_own"] = ConstantVariable.create(is_own)


@functools.cache
def _methods(kind: Any, base: type) -> dict[str, int]:
    """Those of the base class's that are about one entry, each with the place of its index."""
    inherited = {name: x for name, x in vars(base).items() if inspect.isfunction(x) and getattr(kind, name) is x}
    parameters = {name: list(inspect.signature(x).parameters)[1:] for name, x in inherited.items()}
    return {
        name: names.index("layer_idx")
        for name, names in parameters.items()
        if "layer_idx" in names and name not in _READ_OTHER_ENTRIES
    }


def among(arguments: Sequence[Any]) -> list[Any]:
    base: Any = getattr(sys.modules.get(_CACHES), "Cache", ())
    return [x for x in arguments if isinstance(x, base)]


@contextmanager
def narrowed(modules: Sequence[nn.Module], arguments: Sequence[Any]) -> Iterator[None]:
    """Within this, a cache among the arguments has the entry of these modules' layer at hand."""
    entries = []
    for cache in {getattr(x, "self_attention_cache", x) for x in among(arguments)}:
        methods = _methods(cache.__class__, sys.modules[_CACHES].Cache)
        indices = {vars(module).get("layer_idx") for module in modules} - {None}
        plain = "update" in methods and vars(cache).keys().isdisjoint(methods) and not cache.offloading
        index = indices.pop() if len(indices) == 1 else None
        # A new entry is made early, and a model's own class of cache may go by how many there are.
        may_grow = cache.layer_class_to_replicate and type(cache).__module__ == _CACHES
        if plain and isinstance(index, int) and (index < len(cache.layers) or may_grow):
            entries.append(_Entry(cache, index, methods))
    try:
        yield
    finally:
        for entry in entries:
            entry.close()
