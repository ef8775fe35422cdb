"""The formats, the group sizes, and the shapes that a weight's parts have."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from coda_agent.compiler.device import packing
from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization, Shape

Format = Literal["int4", "int8", "fp8", "nf4", "fp4"]
Group = int | Literal["channel", "tensor"]

CODE_DTYPES: dict[Format, torch.dtype] = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
CODE_DTYPES |= {"nf4": torch.uint8, "fp4": torch.uint8}
DEFAULT_GROUPS: dict[Format, Group] = {"int4": 128, "int8": "channel", "fp8": "channel", "nf4": 64, "fp4": 64}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
LEAST_GROUP = 16  # the depth of one tensor core instruction


def check_format(format: Any) -> None:
    if not isinstance(format, str) or format not in CODE_DTYPES:
        raise InputError(f"the formats are {', '.join(CODE_DTYPES)}, and {format!r} is not one")


def check_group(group: Any) -> None:
    if group not in ("channel", "tensor") and not (type(group) is int and group > 0 and group % LEAST_GROUP == 0):
        raise InputError(f'a group is a multiple of {LEAST_GROUP}, "channel" or "tensor", but this is {group!r}')


def check_weight(shape: Sequence[int], dtype: torch.dtype) -> None:
    if len(shape) not in (2, 3):
        raise InputError(f"a quantized weight is [N, K] or [E, N, K], but this is {list(shape)}")
    if dtype not in FLOATS:
        raise InputError(f"a quantized weight and its scales are bf16, fp16 or fp32, but these are {dtype}")


def check_tabled(format: Format, group: Group, rank: int, nested: bool) -> None:
    """What only the tabled formats may have, and what they may not."""
    if format not in packing.LEVELS:
        if nested:
            raise InputError(f"only {' and '.join(packing.LEVELS)} have nested scales, and this is {format}")
    elif isinstance(group, str) or group & (group - 1):
        raise InputError(f"a group of {format} is a power of two, but this is {group!r}")
    elif rank != 2:
        raise InputError(f"a weight in {format} is [N, K], but this has {rank} dimensions")


def tabled(format: Format, group: int, dtype: torch.dtype, nested: bool) -> Quantization:
    """Its scales are fp32, whatever its own dtype."""
    return Quantization(format, group, None if dtype == torch.float32 else dtype, nested)


def dtype_of(parts: Sequence[Tensor], held: Quantization) -> torch.dtype:
    return held.rounded_to or (torch.float32 if held.tabled else parts[1].dtype)


def held_as(format: Format, group: Group, depth: int) -> Quantization:
    """Kernels need a group to be whole blocks, or to divide one. Any other is held as several with equal scales."""
    if isinstance(group, str) or group >= depth:
        return Quantization(format, max(_padded(depth), packing.BLOCK))
    return Quantization(format, math.gcd(group, packing.BLOCK) if group % packing.BLOCK else group)


def part_names(held: Quantization) -> tuple[str, ...]:
    others = ("zeros",) if held.format == "int4" else ("outer_scales", "scale_levels", "scale_offset") * held.nested
    return "codes", "scales", *others


def part_types(shape: Sequence[int], dtype: torch.dtype, held: Quantization) -> dict[str, tuple[Shape, torch.dtype]]:
    """There are scales for the padding too, so that a kernel reads whole blocks."""
    types: list[tuple[Shape, torch.dtype]]
    if held.tabled:
        count, groups = -(-math.prod(shape) // 2), -(-math.prod(shape) // held.group)
        types = [((count,), torch.uint8), ((groups,), torch.uint8 if held.nested else torch.float32)]
        shapes: list[Shape] = [(-(-groups // packing.NEST),), (256,), ()]
        return dict(zip(part_names(held), types + [(each, torch.float32) for each in shapes], strict=False))
    scales = packing.scales_shape(shape, -(-_padded(shape[-1]) // held.group))
    types = [(packing.codes_shape(shape, held.bits), torch.uint8), (scales, dtype), (scales, torch.uint8)]
    return dict(zip(part_names(held), types, strict=False))


def check_parts(parts: Sequence[Tensor], shape: Sequence[int], held: Quantization) -> None:
    """All that a kernel relies on to stay within the parts."""
    check_format(held.format)
    check_group(held.group)
    if isinstance(held.group, str) or (held.group % packing.BLOCK and packing.BLOCK % held.group):
        raise InputError(f"a packed group is 16, 32 or a multiple of {packing.BLOCK}, but this is {held.group}")
    check_tabled(held.format, held.group, len(shape), held.nested)
    names = part_names(held)
    if len(parts) != len(names) or not all(isinstance(part, Tensor) for part in parts):
        found = ", ".join(type(part).__name__ for part in parts)
        raise InputError(f"the parts of {held.format} are the tensors {', '.join(names)}, but these are ({found})")
    check_weight(shape, scales := torch.float32 if held.tabled else parts[1].dtype)
    if held.rounded_to and (held.rounded_to not in FLOATS[:2] or scales != torch.float32):
        raise InputError(f"scales of {scales} cannot serve a weight of {held.rounded_to}")
    for part, (name, (sizes, dtype)) in zip(parts, part_types(shape, parts[1].dtype, held).items(), strict=True):
        if (part.shape, part.dtype, part.device) != (sizes, dtype, parts[1].device):
            raise InputError(
                f"the packed {name} of {held.format}{list(shape)} are {dtype}{list(sizes)} on {parts[1].device}, "
                f"but these are {part.dtype}{list(part.shape)} on {part.device}"
            )
        if not part.is_contiguous() or part.storage_offset() * dtype.itemsize % TMA_ALIGNMENT:
            raise InputError(f"these packed {name} are not contiguous, or not on a {TMA_ALIGNMENT}-byte boundary")


def _padded(depth: int) -> int:
    return depth + -depth % packing.BLOCK
