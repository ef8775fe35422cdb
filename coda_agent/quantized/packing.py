"""Puts codes and scales in the order that kernels read them in, and takes them back out of it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from coda_agent.compiler.device.packing import BLOCK, Order, code_order, scale_order


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [..., N, K], one code in each byte. Of two codes that share a byte, the first has the low bits."""
    padded = pad(codes, (0, -codes.shape[-1] % BLOCK, 0, -codes.shape[-2] % BLOCK))
    blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)).transpose(-2, -3).flatten(-2)
    ordered = blocks[..., _elements(code_order(bits), BLOCK, codes.device)]
    return (ordered[..., ::2] | ordered[..., 1::2] << 4 if bits == 4 else ordered).contiguous()


def unpack_codes(packed: Tensor, bits: int, rows: int, depth: int) -> Tensor:
    ordered = torch.stack((packed & 15, packed >> 4), -1).flatten(-2) if bits == 4 else packed
    blocks = ordered[..., _elements(code_order(bits), BLOCK, packed.device).argsort()]
    return blocks.unflatten(-1, (BLOCK, BLOCK)).transpose(-2, -3).flatten(-2).flatten(-3, -2)[..., :rows, :depth]


def pack_scales(scales: Tensor) -> Tensor:
    """From [..., N, groups], of any dtype: it packs zeros too."""
    blocks = pad(scales, (0, 0, 0, -scales.shape[-2] % BLOCK)).unflatten(-2, (-1, BLOCK)).mT
    return blocks[..., _elements(scale_order(), 1, scales.device)].contiguous()


def unpack_scales(packed: Tensor, rows: int) -> Tensor:
    return packed[..., _elements(scale_order(), 1, packed.device).argsort()].mT.flatten(-3, -2)[..., :rows, :]


def _elements(order: Order, width: int, device: torch.device) -> Tensor:
    """For each position, its element's number in a row-major block of this width."""
    positions = torch.arange(1 << len(order), device=device)
    return torch.stack([(positions >> bit & 1) * (row * width + k) for bit, (row, k) in enumerate(order)]).sum(0)
