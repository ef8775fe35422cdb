"""Logits that are computed only if something reads them. A cross-entropy does not: it becomes the chunked loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from coda_agent.errors import InputError
from coda_agent.nn.logits import Logits

aten = torch.ops.aten
# What may come between a head and its loss, and the copies and casts that wrappers make of all outputs.
_PUT_OFF = {
    getattr(aten, name)
    for name in ("clone", "_to_copy", "detach", "alias", "view", "_unsafe_view", "slice", "mul", "div", "tanh")
}
# These change a tensor, or wait for its gradient, and never reach the dispatcher.
_CHANGE, _WATCH = ("detach_", "requires_grad_", "__set__"), ("register_hook", "retain_grad")
_REMEDY = "fuse the model with `loss=False`"


@dataclass
class Product:
    """The linear map that some deferred tensors come from."""

    operands: list[Any]
    read: bool = False  # from then on, any of those tensors may have been written to
    kept: bool = False  # from then on, the weights themselves may have changed
    bypassed: bool = False  # by a chunked loss, whose gradient does not pass through those tensors

    def __post_init__(self) -> None:
        self._version = _version(self.operands[0])

    def require_unwritten(self) -> None:
        if _version(self.operands[0]) != self._version:
            raise InputError(f"the head's input was changed in place before its logits were used: {_REMEDY}")

    def __call__(self) -> Tensor:
        self.require_unwritten()
        self.read, x = True, self.operands[0]
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(*tree_map_only(Tensor, lambda operand: operand.to(x.dtype), self.operands))

    def keep(self) -> None:
        """Take copies, since FSDP frees weights and optimizers change them."""
        self.kept, dtype = True, self.operands[0].dtype
        if _version(self.operands[0]) == self._version:  # or else reading them is an error
            self.operands = tree_map_only(Tensor, lambda operand: operand.to(dtype, copy=True), self.operands)
            self._version = _version(self.operands[0])


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _only_keeps_time(hook: Any) -> bool:
    """FSDP and PyTorch's module trackers hook every output, to learn when the backward pass gets there."""
    origin = getattr(getattr(hook, "func", hook), "__module__", "")
    return str(origin).startswith(("torch.distributed.", "torch.autograd."))


def _on_value(method: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._value, method)(*args, **kwargs)


class Deferred(Tensor):
    """Autograd treats it as any tensor, so it is right wherever it goes. An operation that is not put off reads it."""

    meaning: Logits | None = None  # what it equals, while that is known

    def __new__(cls, product: Product, like: Tensor, *_: Any) -> "Deferred":
        layout = like.shape, like.stride(), like.storage_offset()
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=product.operands[0].device)

    def __init__(self, product: Product, like: Tensor, afresh: Callable[[], Tensor], view: Any = None) -> None:
        """`like` is on the meta device. A `view` gives the value as a view of another's, so that they share writes."""
        self.product, self._like, self._afresh, self._view = product, like, afresh, view

    @functools.cached_property
    def _value(self) -> Tensor:
        return (self._view or self._afresh)()

    # These bypass the dispatcher, and would find no memory.
    numpy, tolist = _on_value("numpy"), _on_value("tolist")
    data_ptr, untyped_storage, __dlpack__ = _on_value("data_ptr"), _on_value("untyped_storage"), _on_value("__dlpack__")
    __reduce_ex__, __deepcopy__ = _on_value("__reduce_ex__"), _on_value("__deepcopy__")

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        logits = (
            first.meaning if isinstance(first, Deferred) and not (first.product.read or first.product.kept) else None
        )
        with torch._C.DisableTorchFunctionSubclass():
            if logits and func is F.cross_entropy:
                first.product.require_unwritten()
                if (loss := logits.cross_entropy(*args[1:], **kwargs)) is not None:
                    first.product.bypassed = True
                    return loss
            name = getattr(func, "__name__", "") if isinstance(first, Deferred) else ""
            if name in _WATCH and not any(map(_only_keeps_time, args[1:])):
                if first.product.bypassed:
                    raise InputError(f"`{name}` would miss the chunked loss's gradient of these logits: {_REMEDY}")
                first.product.read = True
            result = func(*args, **kwargs)
            if name in _CHANGE:
                first.product.read = True
                if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                    first._value = args[1]._value
            if logits and isinstance(result, Deferred) and result is not first:
                result.meaning = logits.then(func.__name__, args[1:], kwargs, result)
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (first, *rest) = kwargs or {}, args
        if isinstance(first, Deferred) and not first.product.read and not any(isinstance(x, Tensor) for x in rest):
            plain = func.overloadpacket in _PUT_OFF and "out" not in kwargs
            if plain and kwargs.get("device") in (None, first.device):

                def step(x: Tensor) -> Tensor:
                    return func(x, *rest, **{name: value for name, value in kwargs.items() if name != "device"})

                afresh, view = first._afresh, (lambda: step(first._value)) if func.is_view else None
                return Deferred(first.product, step(first._like), lambda: step(afresh()), view)
            if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):  # in inference mode
                return func.decompose(*args, **kwargs)
        args, kwargs = tree_map_only(Deferred, lambda deferred: deferred._value, (args, kwargs))
        return func(*args, **kwargs)


class DeferredLinear(torch.autograd.Function):
    """`F.linear` in the dtype of `x`, with its gradients."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        product = Product(tree_map_only(Tensor, Tensor.detach, [x, weight, bias]))
        return Deferred(product, torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta"), product)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.set_materialize_grads(False)  # DistributedDataParallel runs the backward pass of outputs that went unused

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_out is None:
            return None, None, None
        (x, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, d_out.flatten(0, -2)
        return (
            d_out @ weight.to(d_out.dtype) if wanted[0] else None,
            rows.T @ x.flatten(0, -2) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class Computed(torch.autograd.Function):
    """A deferred tensor as a plain one."""

    @staticmethod
    def forward(ctx: Any, deferred: Deferred) -> Tensor:
        ctx.set_materialize_grads(False)
        return deferred._value.detach()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None) -> Tensor | None:
        return d_out
