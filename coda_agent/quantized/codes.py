"""A quantized weight from plain codes, scales and zero points."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from coda_agent.compiler.device.packing import LEVELS
from coda_agent.errors import InputError
from coda_agent.quantized import formats
from coda_agent.quantized.formats import Format, Group
from coda_agent.quantized.packing import pack_codes, pack_scales
from coda_agent.quantized.tensor import QuantizedTensor, pieces

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_RANGES = {"int4": (0, 15), "int8": (-128, 127)}
_MIDDLE = 8
_USUAL_BLOCK = 128  # rows, and columns, that share a scale in checkpoints with block scales


def from_codes(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: Format,
    group: int | None = None,
    dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """The weight (codes - zeros) * scales, of the codes' shape [N, K] or [E, N, K], in `dtype` or that of the scales.

    Scales are 0-d, or [..., N, groups] with 1 for any size that they are shared along, or one for each square block
    of `group` rows and columns. Only int4 has zero points, shaped like scales, and by default in the middle of the
    codes' range. `group` is needed where the last group is short, and for blocks of another size than 128.
    """
    formats.check_format(format)
    if format in LEVELS:
        raise InputError(f"a weight in {format} comes from `from_bitsandbytes` or `quantize`")
    check_tensors(codes=codes, scales=scales, **({} if zeros is None else {"zeros": zeros}))
    formats.check_weight(codes.shape, scales.dtype)
    if dtype not in (None, scales.dtype):  # rounding the scales as well as their products would change the value
        formats.check_weight(codes.shape, dtype)
        scales = scales.float()
    if format == "int4" and codes.dtype == torch.int8:
        codes, zeros = _unsigned(codes, zeros)
    if format != "fp8":
        _check_integers(f"{format} codes", codes, *_RANGES[format])
    elif codes.dtype != torch.float8_e4m3fn:
        raise InputError(f"fp8 codes are torch.float8_e4m3fn, but these are {codes.dtype}")
    elif holds_for_any(codes.view(torch.uint8) & 0x7F == 0x7F):
        raise InputError("some of these fp8 codes are NaN")
    if holds_for_any(~scales.isfinite()):
        raise InputError(f"some of these scales are infinite or NaN in {scales.dtype}")
    if scales.ndim == codes.ndim and scales.shape[-2] not in (1, codes.shape[-2]):
        group = _USUAL_BLOCK if group is None else group
        formats.check_group(group)
        scales = _for_each_row(scales, codes.shape[-2], group)
        zeros = zeros if zeros is None or not zeros.ndim else _for_each_row(zeros, codes.shape[-2], group)
    elif group is None and format == "fp8" and scales.shape[-2:] == _blocks_of_one_row(codes.shape):
        group = _USUAL_BLOCK
        if codes.shape[-1] % group and not codes.shape[-1] % (scales.shape[-1] * formats.LEAST_GROUP):
            raise InputError(f"these scales may be for equal groups, or for blocks of {group}: give `group`")
    if group is None:
        hint = "scales are [..., N, groups], and `group` is needed if the last group is short"
        group = group_of(codes.shape[-1], scales.shape[-1] if scales.ndim else 1, hint)
    size: Group = "channel" if group is None else group
    formats.check_group(size)
    shape = (*codes.shape[:-1], -(-codes.shape[-1] // size) if isinstance(size, int) else 1)
    factors = [_spread("scales", scales.detach(), shape)]
    if format == "int4":
        zeros = torch.full((), _MIDDLE, device=codes.device) if zeros is None else zeros
        _check_integers("zero points", zeros, *_RANGES[format])
        factors.append(_spread("zero points", zeros.to(torch.uint8), shape))
    elif zeros is not None:
        raise InputError(f"only int4 has zero points, and this is {format}")
    return pack(codes.detach().to(formats.CODE_DTYPES[format]), factors, format, size, dtype)


def pack(
    codes: Tensor, factors: Sequence[Tensor], format: Format, group: Group, dtype: torch.dtype | None = None
) -> QuantizedTensor:
    """From valid codes, and scales and any zero points of [..., N, groups]."""
    depth = codes.shape[-1]
    held = replace(formats.held_as(format, group, depth), rounded_to=None if dtype == factors[0].dtype else dtype)
    (codes_shape, _), (scales_shape, _), *_ = formats.part_types(codes.shape, factors[0].dtype, held).values()
    parts = [torch.empty(codes_shape, dtype=torch.uint8, device=codes.device)]
    for piece, packed in pieces(codes.shape) if codes.numel() else ():
        parts[0][packed] = pack_codes(codes[piece].view(torch.uint8), held.bits)
    for factor in factors:
        if isinstance(group, int) and held.group < group < depth:
            factor = factor.repeat_interleave(group // held.group, -1)
        factor = factor[..., : -(-depth // held.group)]
        parts.append(pack_scales(pad(factor, (0, scales_shape[-2] - factor.shape[-1]))))
    return QuantizedTensor(parts, codes.shape, held)


def _for_each_row(factor: Tensor, rows: int, height: int) -> Tensor:
    """From a scale or zero point for each block of `height` rows, where the last block may be short."""
    if factor.ndim < 2 or factor.shape[-2] != -(-rows // height):
        needs = f"one for each of {rows} rows, or for each block of {height} rows"
        raise InputError(f"these codes need scales and zero points with {needs}, but one is {list(factor.shape)}")
    return factor.repeat_interleave(height, -2)[..., :rows, :]


def _blocks_of_one_row(shape: Sequence[int]) -> tuple[int, int] | None:
    """The shape of a weight's block scales, if it is so low that they look like one row's."""
    return (1, -(-shape[-1] // _USUAL_BLOCK)) if 1 < shape[-2] <= _USUAL_BLOCK < shape[-1] else None


def group_of(depth: int, groups: int, hint: str) -> int | None:
    """The size of equal groups, where a row has several."""
    if groups <= 1:
        return None
    if not depth or depth % (groups * formats.LEAST_GROUP):
        cause = f"{groups} scales do not split a row of {depth} into equal multiples of {formats.LEAST_GROUP}"
        raise InputError(f"{cause}: {hint}")
    return depth // groups


def check_tensors(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InputError(f"`{name}` is a tensor, but this is a {type(tensor).__name__}")
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"`{name}` on {tensor.device}" for name, tensor in tensors.items())
        raise InputError(f"a weight's tensors are on one device, but these are {places}")


def holds_for_any(condition: Tensor) -> bool:
    return not condition.is_meta and bool(condition.any())


def _unsigned(codes: Tensor, zeros: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """compressed-tensors holds int4 codes and zero points in int8, from -8 to 7. Others count from 0 to 15."""
    given = {"codes": codes} if zeros is None else {"codes": codes, "zero points": zeros}
    if not any(holds_for_any(values < 0) for values in given.values()):
        if zeros is None and codes.numel() and not codes.is_meta and codes.max() < _MIDDLE:
            raise InputError("these int8 codes lie in 0..7, so they may be signed or not: give `zeros`, as 0 or as 8")
        return codes, zeros
    for name, values in given.items():
        _check_integers(f"signed int4 {name}", values, -_MIDDLE, _MIDDLE - 1)
    return codes + _MIDDLE, None if zeros is None else zeros + _MIDDLE


def _check_integers(name: str, values: Tensor, least: int, most: int) -> None:
    if values.dtype not in _INTEGERS:
        raise InputError(f"{name} are integers, but these are {values.dtype}")
    if values.numel() and not values.is_meta:
        low, high = map(int, values.aminmax())
        if low < least or high > most:
            raise InputError(f"{name} lie in {least}..{most}, but these reach from {low} to {high}")


def _spread(name: str, factor: Tensor, shape: tuple[int, ...]) -> Tensor:
    fits = factor.ndim == len(shape) and all(size in (1, full) for size, full in zip(factor.shape, shape, strict=True))
    if factor.ndim and not fits:
        raise InputError(f"these codes need {name} of {list(shape)}, but they are {list(factor.shape)}")
    return factor.expand(shape)
