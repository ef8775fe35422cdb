"""The tensor subclass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.compiler.layout import packing
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized import formats

aten = torch.ops.aten

_PARTS = ("_codes", "_scales", "_zeros")
_PIECE = 1 << 26  # elements that are widened to fp32 at once


class QuantizedTensor(Tensor):
    """A read-only weight of [N, K] or [E, N, K], whose value is (code - zero) * scale, rounded once to its dtype.

    Copying it, moving it to a device and indexing its experts keep it quantized. Any other operation gets its value.
    """

    _quantization: Quantization
    _parts: tuple[Tensor, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parts: Sequence[Tensor], shape: Sequence[int], quantization: Quantization) -> QuantizedTensor:
        _check(parts, shape, quantization)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=parts[1].dtype, device=parts[1].device)

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int], quantization: Quantization) -> None:
        self._quantization, self._parts = quantization, tuple(parts)
        vars(self).update(zip(_PARTS, parts, strict=False))

    @property
    def quantization(self) -> Quantization:
        return self._quantization

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._parts)

    def parts(self) -> tuple[Tensor, ...]:
        """The codes, the scales and, for int4, the zero points, in the order in which kernels read them."""
        return self._parts

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes [..., N, K], the scales [..., N, groups] and any zero points, as `from_codes` takes them."""
        (rows, depth), held = self.shape[-2:], self.quantization
        codes = packing.unpack_codes(self._parts[0], held.bits, rows, depth).view(formats.CODE_DTYPES[held.format])
        scales, *zeros = (packing.unpack_scales(part, rows)[..., : -(-depth // held.group)] for part in self._parts[1:])
        return codes, scales, zeros[0] if zeros else None

    def dequantize(self) -> Tensor:
        value = self._parts[1].new_empty(self.shape)
        for piece in () if self.is_meta else pieces(self.shape):
            codes, scales, zeros = self._piece(piece).unpack()
            levels = in_groups(codes.float(), self.quantization.group)
            levels = levels if zeros is None else levels - zeros[..., None]
            value[piece] = (levels * scales.float()[..., None]).flatten(-2)[..., : self.shape[-1]]
        return value

    def with_parts(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        parts = [change(part) for part in self._parts]
        return QuantizedTensor(parts, (*parts[0].shape[:-3], *self.shape[-2:]), self.quantization)

    def _piece(self, piece: slice) -> QuantizedTensor:
        return self.with_parts(lambda part: part[piece]) if self.ndim == 3 else self

    def __repr__(self) -> str:  # type: ignore[override]
        held = self.quantization
        return f"QuantizedTensor({held.format}{list(self.shape)}, group={held.group}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], Quantization]:
        return list(_PARTS[: len(self._parts)]), self.quantization

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], held: Quantization, shape: Sequence[int], _: Any) -> Tensor:
        return QuantizedTensor([parts[name] for name in _PARTS if name in parts], shape, held)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, weight = kwargs or {}, args[0] if args else None
        if isinstance(weight, cls):
            if func in (aten.detach.default, aten.alias.default, aten.clone.default):
                return weight.with_parts(func)
            if func is aten._to_copy.default and kwargs.get("dtype") in (None, weight.dtype):
                moving = {name: kwargs[name] for name in ("device", "non_blocking") if name in kwargs}
                return weight.with_parts(lambda part: func(part, **moving))
            if weight.ndim == 3 and func in (aten.select.int, aten.slice.Tensor) and args[1:2] in ((), (0,), (-3,)):
                return weight.with_parts(lambda part: func(part, 0, *args[2:], **kwargs).contiguous())
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in func._schema.arguments if argument.is_write]
        if any(isinstance(value, cls) for value in tree_leaves(written)):
            raise InputError(f"a quantized weight is read-only, and {func} would write to it")
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def dequantized(values: Iterable[Any]) -> tuple[Any, ...]:
    """With each quantized weight among them as a plain tensor."""
    return tuple(value.dequantize() if isinstance(value, QuantizedTensor) else value for value in values)


def pieces(shape: Sequence[int]) -> Iterator[slice]:
    """Runs of experts, so that a layer of hundreds needs little memory to work on. A matrix is one piece."""
    if len(shape) == 2:
        yield slice(None)
        return
    step = max(1, _PIECE // max(1, shape[1] * shape[2]))
    yield from (slice(first, first + step) for first in range(0, max(shape[0], 1), step))


def in_groups(values: Tensor, group: int) -> Tensor:
    """[..., K] as [..., groups, group], with zeros after a short last group."""
    return pad(values, (0, -values.shape[-1] % group)).unflatten(-1, (-(-values.shape[-1] // group), group))


def _check(parts: Sequence[Tensor], shape: Sequence[int], held: Quantization) -> None:
    """All that a kernel relies on to stay within the parts."""
    formats.check_format(held.format)
    formats.check_group(held.group)
    if held.group % packing.BLOCK and packing.BLOCK % held.group:
        raise InputError(f"a packed group divides {packing.BLOCK} or is a multiple of it, but this is {held.group}")
    if len(parts) != (count := 3 if held.format == "int4" else 2):
        raise InputError(f"a weight in {held.format} has {count} parts, but this has {len(parts)}")
    formats.check_weight(shape, parts[1].dtype)
    types = formats.part_types(shape, parts[1].dtype, held)
    for part, (name, (sizes, dtype)) in zip(parts, types.items(), strict=True):
        if (part.shape, part.dtype, part.device) != (sizes, dtype, parts[1].device) or not part.is_contiguous():
            raise InputError(
                f"the packed {name} of {held.format}{list(shape)} are a contiguous {dtype}{list(sizes)} on "
                f"{parts[1].device}, but these are {part.dtype}{list(part.shape)} on {part.device}"
            )
