"""Weights from the packings of AWQ and GPTQ checkpoints. Each tensor may have a leading dimension of experts."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from coda_agent.errors import InputError
from coda_agent.quantized.codes import check_tensors, from_codes, group_of, holds_for_any
from coda_agent.quantized.tensor import QuantizedTensor

_WORD = 32
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight columns in their word: the even ones fill its low half
_INT8_ZERO = 128


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """The weight [N, K] of a layer in AWQ's GEMM packing, in `dtype` or else that of the scales."""
    _check_types(qweight, qzeros, scales)
    *experts, groups, rows = scales.shape
    depth = qweight.shape[-2]
    if rows % 8 or (qweight.shape, qzeros.shape) != ((*experts, depth, rows // 8), (*experts, groups, rows // 8)):
        raise _misshapen("AWQ's GEMM packing is qweight [K, N/8], qzeros [groups, N/8]", qweight, qzeros, scales)
    codes, zeros = (_fields(words, 4, _AWQ_PLACES).mT for words in (qweight, qzeros))
    return from_codes(codes, scales.mT.to(dtype), zeros, format="int4")


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq",
    sort_columns: bool = False,
    dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """The weight [N, K] of a GPTQ layer in 4 bits, or in 8 with symmetric codes, in `dtype` or that of the scales.

    Act-order scatters each group over a row. `sort_columns` gathers them, and the weight then suits activations in
    the order `g_idx.argsort(stable=True)`.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InputError(f'`checkpoint_format` is "gptq" or "gptq_v2", but this is {checkpoint_format!r}')
    _check_types(qweight, qzeros, scales)
    *experts, groups, rows = scales.shape
    bits, spare = divmod(_WORD * qzeros.shape[-1], rows)
    if spare or qweight.shape != (*experts, qweight.shape[-2], rows) or qzeros.shape[:-1] != (*experts, groups):
        expected = "GPTQ's packing is qweight [K*bits/32, N], qzeros [groups, N*bits/32]"
        raise _misshapen(expected, qweight, qzeros, scales)
    if bits not in (4, 8):
        raise InputError(f"GPTQ weights load in 4 or 8 bits, and the shape of `qzeros` says that this has {bits}")
    places = range(_WORD // bits)
    if checkpoint_format == "gptq":
        # Its writers take one from every zero point of a word in one subtraction, so a 0 borrows from its neighbour.
        qzeros = qzeros + sum(1 << bits * place for place in places)
    codes, zeros = _fields(qweight.mT, bits, places), _fields(qzeros, bits, places).mT
    if g_idx is None:
        group = group_of(codes.shape[-1], groups, "give `g_idx` if the last group is short")
    else:
        codes, group = _in_order(codes, g_idx, groups, sort_columns)
    if bits == 4:
        return from_codes(codes, scales.mT.to(dtype), zeros, format="int4", group=group)
    if holds_for_any(zeros != _INT8_ZERO):
        raise InputError(
            f"int8 has no zero points, so 8-bit GPTQ loads only if all are {_INT8_ZERO}, as `sym=True` makes them. "
            f"Read as {checkpoint_format!r}, these reach from {zeros.min()} to {zeros.max()}"
        )
    return from_codes((codes ^ _INT8_ZERO).view(torch.int8), scales.mT.to(dtype), format="int8", group=group)


def _fields(words: Tensor, bits: int, places: Sequence[int]) -> Tensor:
    """Each word as its fields at these places, counted from its low end, along the last dimension."""
    return torch.stack([(words >> bits * place & (1 << bits) - 1).to(torch.uint8) for place in places], -1).flatten(-2)


def _in_order(codes: Tensor, g_idx: Tensor, groups: int, sort_columns: bool) -> tuple[Tensor, int | None]:
    """The codes with each group's adjacent, and the size of a group where a row has several."""
    check_tensors(qweight=codes, g_idx=g_idx)
    *experts, _, depth = codes.shape
    if g_idx.dtype not in (torch.int32, torch.int64) or g_idx.shape not in ((depth,), (*experts, depth)):
        raise InputError(f"`g_idx` is {depth} integers for each matrix, but this is {g_idx.dtype}{list(g_idx.shape)}")
    if g_idx.is_meta:
        raise InputError("`g_idx` decides the groups, and on the meta device it has no values: leave it out")
    ordered, order = g_idx.sort(stable=True)
    size = max(1, int((ordered == 0).sum(-1).max()))
    if -(-depth // size) != groups or (ordered != torch.arange(depth, device=g_idx.device) // size).any():
        raise InputError(f"`g_idx` does not share {depth} columns equally among the groups 0..{groups - 1} of `scales`")
    if not torch.equal(ordered, g_idx):
        if not sort_columns:
            raise InputError(
                "this layer was quantized with act-order (`desc_act`), so a group's columns are not adjacent. "
                "Load it with `sort_columns=True`, and multiply it by `x[..., g_idx.argsort(stable=True)]`"
            )
        codes = codes.gather(-1, order[..., None, :].expand(codes.shape))
    return codes, size if groups > 1 else None


def _check_types(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> None:
    tensors = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        kind = "floats" if name == "scales" else "int32"
        fits = tensor.is_floating_point() if name == "scales" else tensor.dtype == torch.int32
        if not fits or tensor.ndim not in (2, 3) or not tensor.numel():
            found = f"{tensor.dtype}{list(tensor.shape)}"
            raise InputError(f"`{name}` is a matrix of {kind}, or one for each expert, but this is {found}")


def _misshapen(expected: str, *tensors: Tensor) -> InputError:
    found = ", ".join(str(list(tensor.shape)) for tensor in tensors)
    return InputError(f"{expected} and scales [groups, N], but these are {found}")
