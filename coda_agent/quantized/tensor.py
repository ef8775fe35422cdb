"""The tensor subclass."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.compiler.device import packing
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized import formats
from coda_agent.quantized.packing import unpack_codes, unpack_scales

aten = torch.ops.aten

_PARTS = ("_codes", "_scales", "_zeros")
_PIECE = 1 << 26  # elements that are widened to fp32 at once


class QuantizedTensor(Tensor):
    """A read-only weight of [N, K] or [E, N, K], whose value is (code - zero) * scale, rounded once to its dtype.

    Copying it, moving it to a device and indexing its experts keep it quantized. Any other operation gets its value.
    """

    _quantization: Quantization
    _parts: tuple[Tensor, ...]  # each is also an attribute of its own, where torch.compile looks for it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parts: Sequence[Tensor], shape: Sequence[int], quantization: Quantization) -> QuantizedTensor:
        formats.check_parts(parts, shape, quantization)
        dtype = quantization.rounded_to or parts[1].dtype
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts[1].device)

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int], quantization: Quantization) -> None:
        self._quantization, self._parts = quantization, tuple(parts)
        vars(self).update(zip(_PARTS, parts, strict=False))

    @property
    def quantization(self) -> Quantization:
        return self._quantization

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._parts)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        raise _read_only("setting `data`")  # that would change its shape, and not its parts

    def parts(self) -> tuple[Tensor, ...]:
        """The codes, the scales and, for int4, the zero points, as kernels read them.

        These are aliases, so that resizing one cannot shrink what a kernel is handed.
        """
        return tuple(part.detach() for part in self._parts)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes [..., N, K], the scales [..., N, groups] and any zero points, as `from_codes` takes them."""
        (rows, depth), held = self.shape[-2:], self.quantization
        codes = unpack_codes(self._parts[0], held.bits, rows, depth).view(formats.CODE_DTYPES[held.format])
        scales, *zeros = (unpack_scales(part, rows)[..., : -(-depth // held.group)] for part in self._parts[1:])
        return codes, scales, zeros[0] if zeros else None

    def dequantize(self) -> Tensor:
        value = self._parts[1].new_empty(self.shape, dtype=self.dtype)
        for piece, packed in () if self.is_meta else pieces(self.shape):
            parts = [part[packed] for part in self._parts]
            codes, scales, zeros = QuantizedTensor(parts, value[piece].shape, self.quantization).unpack()
            levels = in_groups(codes.float(), self.quantization.group)
            levels = levels if zeros is None else levels - zeros[..., None]
            value[piece] = (levels * scales.float()[..., None]).flatten(-2)[..., : self.shape[-1]]
        return value

    def with_parts(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        parts = [change(part) for part in self._parts]
        return QuantizedTensor(parts, (*parts[0].shape[:-3], *self.shape[-2:]), self.quantization)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _read_only("assigning to its entries")

    def __repr__(self) -> str:  # type: ignore[override]
        held = self.quantization
        dtype = f"{self.dtype} with fp32 scales" if held.rounded_to else self.dtype
        return f"QuantizedTensor({held.format}{list(self.shape)}, group={held.group}, {dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        held = self.quantization
        return restore, (self._parts, tuple(self.shape), held.format, held.group, _order(held), held.rounded_to)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __tensor_flatten__(self) -> tuple[list[str], Quantization]:
        return list(_PARTS[: len(self._parts)]), self.quantization

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], held: Quantization, shape: Sequence[int], _: Any) -> Tensor:
        return QuantizedTensor([parts[name] for name in _PARTS if name in parts], shape, held)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, `to` and its like arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not (args and isinstance(args[0], cls)):
            return _on_values(func, args, kwargs)
        # In inference mode, a view is an inference tensor only if its base is.
        views = func.is_view and torch.is_inference_mode_enabled()
        with torch.inference_mode(args[0].is_inference()) if views else nullcontext():
            result = _on_parts(func, args[0], args[1:], kwargs)
            return _on_values(func, args, kwargs) if result is None else result


def _on_parts(func: Any, weight: QuantizedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operation that keeps a weight quantized, or None for any other."""
    if func in (aten.detach.default, aten.alias.default, aten.clone.default):
        return weight.with_parts(func)
    if func is aten._to_copy.default and kwargs.get("dtype") in (None, weight.dtype):
        moving = {name: kwargs[name] for name in ("device", "non_blocking") if name in kwargs}
        return weight.with_parts(lambda part: func(part, **moving))
    if func in (aten.select.int, aten.slice.Tensor) and weight.ndim == 3 and tuple(args[:1]) in ((), (0,), (-3,)):
        return weight.with_parts(lambda part: func(part, 0, *args[1:], **kwargs).contiguous())
    if func is aten.copy_.default and isinstance(source := args[0], QuantizedTensor):  # as in `load_state_dict`
        if (source.shape, source.dtype, source.quantization) != (weight.shape, weight.dtype, weight.quantization):
            raise InputError(f"{source} cannot be copied into {weight}")
        for ours, theirs in zip(weight._parts, source._parts, strict=True):
            func(ours, theirs, *args[1:], **kwargs)
        return weight
    return None


def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
    if any(isinstance(value, QuantizedTensor) for value in tree_leaves(written)):
        raise _read_only(func)
    args, kwargs = tree_map_only(QuantizedTensor, QuantizedTensor.dequantize, (args, kwargs))
    return func(*args, **kwargs)


def dequantized(values: Iterable[Any]) -> tuple[Any, ...]:
    """With each quantized weight among them as a plain tensor."""
    return tuple(value.dequantize() if isinstance(value, QuantizedTensor) else value for value in values)


def pieces(shape: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Runs of experts, or of a matrix's blocks of rows, that need little memory: in the value, and in the parts."""
    unit = packing.BLOCK if len(shape) == 2 else 1
    step = max(1, _PIECE // max(1, unit * math.prod(shape[1:])))
    for first in range(0, -(-shape[0] // unit), step):
        yield slice(first * unit, (first + step) * unit), slice(first, first + step)


def in_groups(values: Tensor, group: int) -> Tensor:
    """[..., K] as [..., groups, group], with zeros after a short last group."""
    return pad(values, (0, -values.shape[-1] % group)).unflatten(-1, (-(-values.shape[-1] // group), group))


def restore(
    parts: Sequence[Tensor], shape: Sequence[int], format: Any, group: int, order: Any, rounded_to: Any = None
) -> QuantizedTensor:
    """Saved files name this function, so it stays here and keeps its parameters."""
    weight = QuantizedTensor(parts, shape, Quantization(format, group, rounded_to))
    if order != _order(weight.quantization):
        raise InputError("this quantized weight was saved in an order of codes that this version does not know")
    return weight


def _order(held: Quantization) -> tuple[packing.Order, packing.Order]:
    return packing.code_order(held.bits), packing.scale_order()


def _read_only(writer: object) -> InputError:
    return InputError(f"a quantized weight is read-only, and {writer} would write to it")


torch.serialization.add_safe_globals([restore])
