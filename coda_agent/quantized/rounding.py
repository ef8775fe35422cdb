"""Quantizing a weight, by rounding to the nearest code."""

import torch
from torch import Tensor

from coda_agent.errors import InputError
from coda_agent.quantized import formats, tabled
from coda_agent.quantized.codes import check_tensors, pack
from coda_agent.quantized.formats import Format, Group
from coda_agent.quantized.tabled import in_groups
from coda_agent.quantized.tensor import QuantizedTensor, blank, pieces

_LARGEST = {"int4": 15, "int8": 127, "fp8": 448}


def quantize(weight: Tensor, format: Format, group: Group | None = None, *, nested: bool = False) -> QuantizedTensor:
    """`weight` is [N, K] or [E, N, K]. One scale serves `group` entries of a row, a "channel" (a row) or a "tensor"
    (a matrix). By default that is 128 entries for int4, which has zero points too, a channel for int8 and fp8, and
    64 entries for nf4 and fp4. With `nested`, the scales of those two are quantized in turn."""
    formats.check_format(format)
    group = formats.DEFAULT_GROUPS[format] if group is None else group
    formats.check_group(group)
    check_tensors(weight=weight)
    formats.check_weight(weight.shape, weight.dtype)
    formats.check_tabled(format, group, weight.ndim, nested)
    held = formats.held_as(format, group, weight.shape[-1])
    held = formats.tabled(format, int(group), weight.dtype, nested) if held.tabled else held
    if weight.is_meta or not weight.numel():
        return blank(weight.shape, held, weight.dtype, weight.device)
    if not torch.stack(weight.detach().aminmax()).isfinite().all():
        raise InputError("a weight with infinite or NaN entries cannot be quantized")
    if held.tabled:
        return QuantizedTensor(tabled.rounded(weight.detach(), held), weight.shape, held)
    whole = group == "tensor" and weight.ndim == 2  # its rows share one scale
    runs = [slice(None)] if whole else [piece for piece, _ in pieces(weight.shape)]
    packed = [_quantize(weight.detach()[piece], format, group) for piece in runs]
    parts = [torch.cat(same) for same in zip(*(piece.parts() for piece in packed), strict=True)]
    return QuantizedTensor(parts, weight.shape, packed[0].quantization)


def _quantize(weight: Tensor, format: Format, group: Group) -> QuantizedTensor:
    depth, largest = weight.shape[-1], _LARGEST[format]
    values = in_groups(weight.float(), depth if isinstance(group, str) else min(group, depth))
    shared = (-3, -1) if group == "tensor" else (-1,)
    low, high = values.amin(shared, keepdim=True).clamp(max=0), values.amax(shared, keepdim=True).clamp(min=0)
    needed = high / largest - low / largest if format == "int4" else torch.maximum(high, -low) / largest
    # Rounded up, so that the codes span the group.
    scales = needed.to(weight.dtype)
    scales = torch.where(scales < needed, scales.nextafter(torch.full_like(scales, torch.inf)), scales)
    divisors = torch.where(scales > 0, scales, 1).float()
    levels, factors = values / divisors, [scales]
    if format == "int4":
        zeros = (-low / divisors).round()
        levels = (levels.round() + zeros).clamp(0, largest)
        factors.append(zeros.to(torch.uint8))
    else:
        levels = (levels.round() if format == "int8" else levels).clamp(-largest, largest)
    codes = levels.flatten(-2)[..., :depth].to(formats.CODE_DTYPES[format])
    return pack(codes, [factor[..., 0].expand(values.shape[:-1]) for factor in factors], format, group)
