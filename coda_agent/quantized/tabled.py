"""The parts of a weight in NF4 or FP4, as bitsandbytes lays them out: from a value, and back to one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from coda_agent.compiler.device.packing import LEVELS, NEST
from coda_agent.primitives.ir import Quantization

PIECE = 1 << 24  # entries that are widened at once


def codes_of(packed: Tensor) -> Tensor:
    return torch.stack((packed >> 4, packed & 15), -1).flatten()


def scales_of(parts: Sequence[Tensor]) -> Tensor:
    """In fp32, one for each group."""
    _, scales, *nesting = parts
    if not nesting:
        return scales
    outer, levels, offset = nesting
    return levels[scales.int()] * outer.repeat_interleave(NEST)[: len(scales)] + offset


def fill(value: Tensor, parts: Sequence[Tensor], held: Quantization) -> None:
    """Writes the weight into a contiguous tensor."""
    flat, scales, step = value.view(-1), scales_of(parts), max(PIECE, held.group)
    levels = torch.tensor(LEVELS[held.format], dtype=torch.float32, device=value.device)
    for first in range(0, len(flat), step):
        piece = flat[first : first + step]
        groups = in_groups(levels[codes_of(parts[0][first // 2 : (first + step) // 2]).int()], held.group)
        piece.copy_((groups * scales[first // held.group :][: len(groups), None]).flatten()[: len(piece)])


def rounded(weight: Tensor, held: Quantization) -> list[Tensor]:
    """The parts. A group's scale is its largest size, and an entry's code is that of the nearest level."""
    pieces = weight.flatten().split(max(PIECE, held.group))
    scales = torch.cat([in_groups(piece, held.group).abs().amax(-1) for piece in pieces]).float()
    factors = _nested(scales) if held.nested else [scales]
    divisors = scales_of([weight, *factors]).split(max(PIECE // held.group, 1))
    levels, order = torch.tensor(LEVELS[held.format], dtype=torch.float32, device=weight.device).sort(stable=True)
    codes = [
        order.byte()[_nearest(in_groups(piece.float(), held.group), some, levels)]
        for piece, some in zip(pieces, divisors, strict=True)
    ]
    pairs = torch.cat(codes).view(-1, 2)[: -(-weight.numel() // 2)]
    return [pairs[:, 0] << 4 | pairs[:, 1], *factors]


def _nested(scales: Tensor) -> list[Tensor]:
    """Most scales are near their mean, so the levels are closest there."""
    offset, steps = scales.mean(), torch.linspace(-1, 1, 256, dtype=torch.float32, device=scales.device)
    groups, levels = in_groups(scales - offset, NEST), steps * steps.abs()
    outer = groups.abs().amax(-1)
    return [_nearest(groups, outer, levels).flatten()[: len(scales)].byte(), outer, levels, offset]


def _nearest(groups: Tensor, scales: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(
        groups / scales.where(scales != 0, 1)[:, None], (levels[1:] + levels[:-1]) / 2, out_int32=True
    )


def in_groups(values: Tensor, group: int) -> Tensor:
    """[..., K] as [..., groups, group], with zeros after a short last group."""
    return pad(values, (0, -values.shape[-1] % group)).unflatten(-1, (-(-values.shape[-1] // group), group))
