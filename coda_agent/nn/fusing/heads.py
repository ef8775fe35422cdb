"""The chunked loss in a model's own `forward`.

The head gives deferred logits, and the model's code goes on as it was written. If that only scales, caps, shifts and
reshapes them on their way to a cross-entropy, they are never computed. If it does anything else, they are.
"""

import inspect
import itertools
import warnings
import weakref
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.nn import standins
from coda_agent.nn.deferred import Computed, Deferred, DeferredLinear, Product
from coda_agent.nn.fusing import finding, obstacles, outer
from coda_agent.nn.logits import Logits
from coda_agent.nn.loss import expect_loss
from coda_agent.nn.standins import STATE

# On a model: its head's path, and the place of `labels` among its arguments, which is None for a plain module.
HEAD = "_coda_head"


@dataclass
class _Call(TorchFunctionMode):
    """One call of a model. As a mode, it defers whichever linear maps the head's own code applies."""

    head: nn.Module
    count: Any
    frees_weights: bool  # before the loss, as FSDP does if the head is a group of its own
    products: list[Product] = field(default_factory=list)
    # A checkpoint inside the call changes these. It runs the head again after the call, and both runs must agree.
    saving: Any = field(default_factory=lambda: _saving_hooks())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch._C._nn.linear or kwargs or not all(type(x) in _PLAIN for x in args):
            return func(*args, **kwargs or {})
        x, weight, bias = args[0], args[1], args[2] if len(args) == 3 else None
        if self.frees_weights:
            weight, bias = tree_map_only(Tensor, Tensor.clone, (weight, bias))
        if (logits := Logits.of(x, weight, bias, self.count)) is None:
            return func(*args)
        deferred = DeferredLinear.apply(logits.x, weight, bias)
        deferred.meaning = logits
        self.products.append(deferred.product)
        return deferred


_PLAIN = (Tensor, nn.Parameter, type(None))
_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


def install(model: nn.Module, path: str) -> None:
    if found := finding.head(model):
        name, head = found
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        vars(model)[HEAD] = name, names.index("labels") if finding.is_pretrained(model) else None
        standins.install(head, _head_forward, finding.joined(path, name))


def lineage(model: nn.Module) -> list[nn.Module]:
    """The modules from the model's child down to its head."""
    return list(itertools.accumulate(vars(model)[HEAD][0].split("."), getattr, initial=model))[1:]


def with_chunked_loss(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    forward, place = type(model).forward, getattr(model, HEAD)[1]
    labels = None if place is None else args[place] if place < len(args) else kwargs.get("labels")
    # Trainer, which passes this count, does not say whether it or its subclass will read the logits.
    count, compiling = kwargs.get("num_items_in_batch"), torch.compiler.is_dynamo_compiling()
    defers = place is None or (count is not None and not compiling)
    if not (model.training if place is None else labels is not None and (model.training or defers)):
        return forward(model, *args, **kwargs)
    if compiling:
        outputs = forward(model, *args, **kwargs)
        return outputs if defers else _without_logits(outputs)
    return _observed(model, args, kwargs, labels, count, defers)


def _observed(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], labels: Any, count: Any, defers: bool
) -> Any:
    (path, place), above = vars(model)[HEAD], lineage(model)
    head = above[-1]
    # A model around this one may be watching the same head.
    if vars(head).get(STATE) is None or getattr(_CALL.get(), "head", None) is head:
        return type(model).forward(model, *args, **kwargs)
    if obstacle := _obstacle(head, path):
        _warn(model, obstacle)
        return type(model).forward(model, *args, **kwargs)
    expect_loss(head, labels)
    is_number = isinstance(count, int | float) or (isinstance(count, Tensor) and count.numel() == 1)
    call = _Call(head, count if is_number else None, any(map(obstacles.hooks, above)))
    token = _CALL.set(call)
    try:
        outputs = type(model).forward(model, *args, **kwargs)
    finally:
        _CALL.reset(token)
    unread = bool(call.products) and not any(product.read for product in call.products)
    references, call.products = [weakref.ref(product) for product in call.products], []
    if place is not None and not unread:
        _warn(model, "its head is more than a linear map, as with an adapter, or its loss more than a cross-entropy")
    if not unread or (place is None and not any(_is_scalar(x) for x in tree_leaves(outputs))):
        outputs = tree_map_only(Deferred, Computed.apply, outputs)
    elif not defers:
        outputs = _without_logits(outputs)
    for reference in references:  # whatever still holds deferred logits may read them at any time
        if (product := reference()) is not None:
            product.keep()
    return outputs


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 0


def _obstacle(head: nn.Module, name: str) -> str:
    if obstacle := obstacles.anywhere([next(head.parameters(), None)]):
        return obstacle
    # FSDP's own hooks are no obstacle. Another may wait for the logits' gradient, which never exists.
    origins = [str(getattr(hook, "__module__", "")) for hook in obstacles.hooks(head)]
    if not all(origin.startswith("torch.distributed.fsdp") for origin in origins):
        return f"`{name}` has hooks"
    # PyTorch hands a tensor subclass whatever has this name, so a wrapper would be applied twice.
    is_original = getattr(F.cross_entropy, "__globals__", None) is vars(F)
    return "" if is_original else "`torch.nn.functional.cross_entropy` has been patched"


def _head_forward(head: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        outer.chunk_losses(head)
    elif (call := _CALL.get()) is not None and call.head is head and call.saving == _saving_hooks():
        with call:
            return type(head).forward(head, *args, **kwargs)
    return type(head).forward(head, *args, **kwargs)


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _without_logits(outputs: Any) -> Any:
    if isinstance(outputs, tuple):
        at = next((at for at, x in enumerate(outputs) if isinstance(x, Tensor) and x.ndim > 1), None)
        return outputs if at is None else (*outputs[:at], None, *outputs[at + 1 :])
    if isinstance(outputs, dict) and "logits" in outputs:
        outputs["logits"] = None  # which keeps its place, so that `loss, logits = outputs[:2]` gets no other field
    return outputs


def _warn(model: nn.Module, obstacle: str) -> None:
    warnings.warn(f"the loss of {standins.name_of(model)} runs unfused: {obstacle}", stacklevel=2)
