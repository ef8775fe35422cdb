"""The tensor subclass."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.compiler.device import packing
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized import formats, tabled
from coda_agent.quantized.packing import unpack_codes, unpack_scales
from coda_agent.quantized.tabled import in_groups

aten = torch.ops.aten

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
        return cls.unchecked(parts, shape, quantization)

    @classmethod
    def unchecked(cls, parts: Sequence[Tensor], shape: Sequence[int], held: Quantization) -> QuantizedTensor:
        """For parts that are laid out like some that have been checked."""
        weight = Tensor._make_wrapper_subclass(cls, shape, dtype=formats.dtype_of(parts, held), device=parts[1].device)
        vars(weight).update(zip(_attributes(held), parts, strict=True), _quantization=held, _parts=tuple(parts))
        return weight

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
        """The codes, the scales and any zero points or factors of nested scales, as kernels read them.

        These are aliases, so that resizing one cannot shrink what a kernel is handed.
        """
        return tuple(part.detach() for part in self._parts)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes [..., N, K], the scales [..., N, groups] and any zero points, as `from_codes` takes them.

        The scales of nf4 and fp4 are one fp32 vector, since a group may reach into the next row.
        """
        (rows, depth), held = self.shape[-2:], self.quantization
        if held.tabled:
            codes = tabled.codes_of(self._parts[0])[: rows * depth].view(rows, depth)
            return codes, tabled.scales_of(self.parts()).clone(), None
        codes = unpack_codes(self._parts[0], held.bits, rows, depth).view(formats.CODE_DTYPES[held.format])
        scales, *zeros = (unpack_scales(part, rows)[..., : -(-depth // held.group)] for part in self._parts[1:])
        return codes, scales, zeros[0] if zeros else None

    def dequantize(self) -> Tensor:
        value = self._parts[1].new_empty(self.shape, dtype=self.dtype)
        if self.quantization.tabled and not self.is_meta:
            tabled.fill(value, self._parts, self.quantization)
            return value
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

    def share_memory_(self) -> QuantizedTensor:
        """PyTorch's own method would read this tensor's storage, which has no memory."""
        for part in self._parts:
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _read_only("assigning to its entries")

    def __repr__(self) -> str:  # type: ignore[override]
        held = self.quantization
        scales = " with nested scales" if held.nested else " with fp32 scales" if held.rounded_to else ""
        return (
            f"QuantizedTensor({held.format}{list(self.shape)}, group={held.group}, {self.dtype}{scales}, {self.device})"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        held = self.quantization
        return restore, (self._parts, tuple(self.shape), held.format, held.group, _order(held), held.rounded_to)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return torch.nn.Parameter(self.clone(), False) if isinstance(self, torch.nn.Parameter) else self.clone()

    def __tensor_flatten__(self) -> tuple[list[str], Quantization]:
        return list(_attributes(self.quantization)), self.quantization

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], held: Quantization, shape: Sequence[int], _: Any) -> Tensor:
        return QuantizedTensor([parts[name] for name in _attributes(held)], shape, held)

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
    args, kwargs = tree_map_only(QuantizedTensor, _value_of, (args, kwargs))
    return func(*args, **kwargs)


def _value_of(weight: QuantizedTensor) -> Tensor:
    """A traced graph gets one op, which our back end can move into a product."""
    if not is_fake(weight):
        return weight.dequantize()
    held = weight.quantization
    return torch.ops.coda_agent.dequantize.default(weight._parts, weight.shape, held.format, held.group, weight.dtype)


@functools.cache
def _attributes(held: Quantization) -> tuple[str, ...]:
    return tuple(f"_{name}" for name in formats.part_names(held))


def blank(
    shape: Sequence[int], held: Quantization, dtype: torch.dtype, device: torch.device | str = "meta"
) -> QuantizedTensor:
    """A weight of zeros."""
    types = formats.part_types(shape, torch.float32 if held.rounded_to else dtype, held).values()
    return QuantizedTensor([torch.zeros(sizes, dtype=each, device=device) for sizes, each in types], shape, held)


def dequantized(values: Iterable[Any]) -> tuple[Any, ...]:
    """With each quantized weight among them as a plain tensor."""
    return tuple(value.dequantize() if isinstance(value, QuantizedTensor) else value for value in values)


def pieces(shape: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Runs of experts, or of a matrix's blocks of rows, that need little memory: in the value, and in the parts."""
    unit = packing.BLOCK if len(shape) == 2 else 1
    step = max(1, _PIECE // max(1, unit * math.prod(shape[1:])))
    for first in range(0, -(-shape[0] // unit), step):
        yield slice(first * unit, (first + step) * unit), slice(first, first + step)


def restore(
    parts: Sequence[Tensor], shape: Sequence[int], format: Any, group: int, order: Any, rounded_to: Any = None
) -> QuantizedTensor:
    """Saved files name this function, so it stays here and keeps its parameters."""
    weight = QuantizedTensor(
        parts, shape, Quantization(format, group, rounded_to, format in packing.LEVELS and len(parts) > 2)
    )
    if order != _order(weight.quantization):
        raise InputError("this quantized weight was saved in an order of codes that this version does not know")
    return weight


def _order(held: Quantization) -> tuple[packing.Order, packing.Order] | None:
    return None if held.tabled else (packing.code_order(held.bits), packing.scale_order())


def _read_only(writer: object) -> InputError:
    return InputError(f"a quantized weight is read-only, and {writer} would write to it")


torch.serialization.add_safe_globals([restore])
