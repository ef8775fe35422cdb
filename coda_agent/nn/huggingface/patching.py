"""Gives a model's modules our `forward` methods, and takes them back. No class is changed."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, cast

from torch import nn
from transformers import modeling_layers

from coda_agent.errors import InputError
from coda_agent.nn.huggingface import families
from coda_agent.nn.huggingface.families import Family
from coda_agent.nn.huggingface.forwards import causal_lm_forward, head_forward, layer_forward, norm_forward

Forward = Callable[..., Any]
# A part of a model, the methods that fuse it, and what prevents that.
Part = tuple[nn.Module, dict[nn.Module, Forward], str]

HAD_HUB_KERNELS = "_coda_had_hub_kernels"
FORWARDS: tuple[Forward, ...] = (layer_forward, norm_forward, head_forward, causal_lm_forward)
for _forward in FORWARDS:
    _forward.__name__ = "forward"  # a method is pickled by name, so a pickled model loads as the original


def fuse(model: nn.Module, loss: bool) -> None:
    names = {module: name for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
    if not any(part for module in names for part in _parts(module, loss)):
        raise InputError(f"cannot fuse a {type(model).__name__}: it holds no Llama, Mistral, Qwen2 or Qwen3 model")
    # Under another name the cache would reach attention unused, and `generate` would be silently wrong.
    if not families.cache_argument():
        raise InputError("`fuse` does not know how this transformers passes a layer its cache: install 5.17 to 5.27")
    _restore_forwards(model)
    for module in names:
        # Kernels from the Hub, which are on by default in 5.27, take the norms' `forward` at every change of mode.
        if getattr(module, "use_kernels", False) and hasattr(type(module), "reset_kernels"):
            vars(module)[HAD_HUB_KERNELS] = cast(Any, module).reset_kernels()
    parts = [part for module in names for part in _parts(module, loss)]
    left = defaultdict(list)
    for part, methods, obstacle in parts:
        if obstacle:
            left[obstacle].append(names[part])
            continue
        for module, forward in methods.items():
            module.forward = MethodType(forward, module)
    for obstacle, listed in left.items():
        warnings.warn(f"left {', '.join(listed)} unfused: {obstacle}", stacklevel=3)


def unfuse(model: nn.Module) -> None:
    _restore_forwards(model)
    for module in model.modules():
        if vars(module).pop(HAD_HUB_KERNELS, False):
            cast(Any, module).set_use_kernels(True)


def _restore_forwards(model: nn.Module) -> None:
    for module in model.modules():
        if any(families.runs(module, forward) for forward in FORWARDS):
            del module.forward


def _parts(module: nn.Module, loss: bool) -> Iterator[Part]:
    family = families.family_of(module)
    if family and isinstance(module, family.model):
        yield from _decoder_parts(module, family)
    if family and isinstance(module, family.causal_lm) and loss:
        yield _loss_part(module, family)


def _decoder_parts(model: Any, family: Family) -> Iterator[Part]:
    for entry in model.layers:
        # A wrapper, as for activation checkpointing, holds the layer and calls it.
        layer = next((inner for inner in entry.modules() if isinstance(inner, family.layer)), entry)
        obstacle = _taken("rotary_emb", model.rotary_emb, family.rotary)
        obstacle = obstacle or _taken("layer", layer, family.layer, layer_forward)
        yield layer, {layer: layer_forward}, obstacle or families.layer_obstacle(layer, family, sharded=True)
    norm = model.norm
    obstacle = _taken("norm", norm, family.norm, norm_forward)
    yield norm, {norm: norm_forward}, obstacle or families.weight_obstacle("norm", norm.weight, sharded=True)


def _loss_part(model: Any, family: Family) -> Part:
    head = model.lm_head
    obstacle = _taken(type(model).__name__, model, family.causal_lm, causal_lm_forward)
    obstacle = obstacle or _taken("lm_head", head, nn.Linear, head_forward) or families.loss_obstacle(model)
    return head, {model: causal_lm_forward, head: head_forward}, obstacle


def _taken(name: str, module: nn.Module, kind: type[nn.Module], ours: Forward | None = None) -> str:
    free = families.is_stock(module, kind) or (ours is not None and families.runs(module, ours))
    return "" if free or _inherits_forward(module, kind) else families.replacement(name, module)


def _inherits_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Transformers may wrap the `forward` of each subclass of a layer, such as FSDP's, in order to checkpoint it."""
    forward: Any = getattr(module.forward, "__func__", None)
    wraps_stock = getattr(forward, "__wrapped__", None) is kind.forward and kind.forward.__module__ == kind.__module__
    return wraps_stock and forward.__code__.co_filename == modeling_layers.__file__
