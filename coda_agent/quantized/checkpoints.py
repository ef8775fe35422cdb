"""Weights from the tensors of quantized checkpoints. Each tensor may have a leading dimension of experts."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from coda_agent.compiler.device.packing import LEVELS, NEST
from coda_agent.errors import InputError
from coda_agent.quantized import formats
from coda_agent.quantized.codes import check_tensors, from_codes, group_of, holds_for_any
from coda_agent.quantized.expanding import checked
from coda_agent.quantized.tabled import scales_of
from coda_agent.quantized.tensor import QuantizedTensor

_WORD = 32
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight columns in their word: the even ones fill its low half
_INT8_ZERO = 128


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """The weight [N, K] of a layer in AWQ's GEMM packing, in `dtype` or else that of the scales."""
    _check_types(qweight=qweight, qzeros=qzeros, scales=scales)
    *experts, groups, rows = scales.shape
    depth = qweight.shape[-2]
    if rows % 8 or (qweight.shape, qzeros.shape) != ((*experts, depth, rows // 8), (*experts, groups, rows // 8)):
        expected = "AWQ's GEMM packing is qweight [K, N/8], qzeros [groups, N/8] and scales [groups, N]"
        raise _misshapen(expected, qweight, qzeros, scales)
    codes, zeros = (_fields(words, 4, _AWQ_PLACES).mT for words in (qweight, qzeros))
    return from_codes(codes, scales.mT.to(dtype), zeros, format="int4")


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor | None,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: Literal["gptq", "gptq_v2"] = "gptq",
    bits: int | None = None,
    sort_columns: bool = False,
    dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """The weight [N, K] of a GPTQ layer in 4 bits, or in 8 with symmetric codes, in `dtype` or that of the scales.

    Act-order scatters each group over a row. `sort_columns` gathers them, and the weight then suits activations in
    the order `g_idx.argsort(stable=True)`. A symmetric layer may have no `qzeros`. If it has no `g_idx` either, its
    shapes do not tell its `bits`, which are then 4 by default.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise InputError(f'`checkpoint_format` is "gptq" or "gptq_v2", but this is {checkpoint_format!r}')
    qzeros, g_idx = _unless_empty(qzeros), _unless_empty(g_idx)
    _check_types(qweight=qweight, **({} if qzeros is None else {"qzeros": qzeros}), scales=scales)
    *experts, groups, rows = scales.shape
    if qzeros is not None:
        bits = bits or _WORD * qzeros.shape[-1] // rows
    elif isinstance(g_idx, Tensor) and g_idx.ndim:
        bits = bits or _WORD * qweight.shape[-2] // g_idx.shape[-1]
    bits = 4 if bits is None else bits
    fits = qzeros is None or qzeros.shape == (*experts, groups, rows * bits / _WORD)
    if not fits or qweight.shape != (*experts, qweight.shape[-2], rows):
        expected = "GPTQ's packing is qweight [K*bits/32, N], qzeros [groups, N*bits/32] and scales [groups, N]"
        raise _misshapen(expected, qweight, qzeros, scales)
    if bits not in (4, 8):
        raise InputError(f"GPTQ weights load in 4 or 8 bits, and this one has {bits}")
    if qzeros is not None and checkpoint_format == "gptq":
        # Its writers take one from every zero point of a word in one subtraction, so a 0 borrows from its neighbour.
        qzeros = qzeros + sum(1 << shift for shift in range(0, _WORD, bits))
    codes, zeros = _fields(qweight.mT, bits), None if qzeros is None else _fields(qzeros, bits).mT
    if g_idx is None:
        group = group_of(codes.shape[-1], groups, "give `g_idx` if the last group is short")
    else:
        codes, group = _in_order(codes, g_idx, groups, sort_columns)
    return _from_unsigned(codes, scales.mT.to(dtype), zeros, bits, group=group)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor | Sequence[int],
    weight_zero_point: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    group: int | None = None,
    sort_columns: bool = False,
    dtype: torch.dtype | None = None,
) -> QuantizedTensor:
    """The weight [N, K] of a layer in compressed-tensors' "pack-quantized" format, in 4 bits or symmetric in 8.

    `group` is needed if the last group is short. `sort_columns` is as in `from_gptq`.
    """
    zeros, g_idx = _unless_empty(weight_zero_point), _unless_empty(weight_g_idx)
    _check_types(weight_packed=weight_packed)
    others = {"weight_scale": weight_scale, "weight_zero_point": zeros, "weight_g_idx": g_idx}
    check_tensors(weight_packed=weight_packed, **{name: x for name, x in others.items() if x is not None})
    *experts, rows, words = weight_packed.shape
    sizes = torch.as_tensor(weight_shape).flatten()[-2:].tolist()  # stacked experts repeat it
    bits = next((bits for bits in (4, 8) if sizes[:-1] == [rows] and words == -(-sizes[1] * bits // _WORD)), None)
    if bits is None:
        found = f"{list(weight_packed.shape)} for a `weight_shape` of {sizes}"
        raise InputError(f"`weight_packed` is [N, K*bits/32] with 4 or 8 bits, but this is {found}")

    def as_matrix(factor: Tensor) -> Tensor:
        return factor.reshape(*experts, 1, 1) if factor.numel() == math.prod(experts) else factor

    codes, scales = _fields(weight_packed, bits)[..., : sizes[1]], as_matrix(weight_scale)
    if zeros is not None and zeros.dtype == torch.int32:  # packed along N
        zeros = _fields(as_matrix(zeros).mT, bits).mT[..., : scales.shape[-2], :]
    elif zeros is not None:
        zeros = as_matrix(zeros).int() + 2 ** (bits - 1)
    if g_idx is not None and not holds_for_any(g_idx == -1):  # which stands for columns in their own order
        codes, group = _in_order(codes, g_idx, scales.shape[-1], sort_columns)
    return _from_unsigned(codes, scales, zeros, bits, group=group, dtype=dtype)


def from_bitsandbytes(weight: Tensor, quant_state: Any = None, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
    """The weight [N, K] of a 4-bit layer, in `dtype` or else the one that it was quantized from. Nothing is copied.

    `quant_state` is a `QuantState`, by default the weight's own; or else the tensors that a checkpoint has beside the
    weight, by their names.
    """
    state = _bitsandbytes_state(getattr(weight, "quant_state", None) if quant_state is None else quant_state)
    nested = ("nested_absmax", "nested_quant_map") * ("nested_absmax" in state)
    needed = "quant_type", "shape", "blocksize", "dtype", "absmax", *nested, *["nested_offset"] * bool(nested)
    if missing := [name for name in needed if state.get(name) is None]:
        raise InputError(f"this `quant_state` lacks {', '.join(missing)}")
    format, shape, group = state["quant_type"], tuple(state["shape"]), state["blocksize"]
    if format not in LEVELS:
        raise InputError(f"bitsandbytes' weights load in {' or '.join(LEVELS)}, and this one is in {format!r}")
    formats.check_group(group)
    formats.check_weight(shape, dtype := dtype or vars(torch).get(state["dtype"], state["dtype"]))
    tensors = {"weight": weight} | {name: state[name] for name in ("absmax", *nested)}
    check_tensors(**tensors)
    levels = state.get("quant_map")
    if levels is not None and holds_for_any((levels - levels.new_tensor(LEVELS[format])).abs() > 1e-6):
        raise InputError(f"this weight's `quant_map` is not that of {format}")
    parts = [tensor.detach().as_subclass(Tensor) for tensor in tensors.values()]
    if nested:
        if state.get("nested_blocksize") != NEST:
            raise InputError(
                f"nested scales load in blocks of {NEST}, and these are in {state.get('nested_blocksize')}"
            )
        parts.append(torch.tensor(state["nested_offset"], dtype=torch.float32, device=weight.device))
    found = checked(parts, shape, format, group, dtype)
    if holds_for_any(~scales_of(found.parts()).isfinite()):
        raise InputError("some of these scales are infinite or NaN")
    return found


def _bitsandbytes_state(given: Any) -> dict[str, Any]:
    """By the last word of each name. A checkpoint has whatever is no tensor in one JSON text, as bytes."""
    if getattr(given, "packing_format_for_cpu", False):
        raise InputError("bitsandbytes has repacked this weight for the CPU: the layer's `state_dict()` undoes that")
    entries = given.as_dict() if hasattr(given, "as_dict") else given
    if not isinstance(entries, Mapping):
        raise InputError(f"`quant_state` is a QuantState or a layer's tensors by name, but this is {given!r:.40}")
    state = {name.rpartition(".")[2]: value for name, value in entries.items()}
    if len(state) < len(entries):
        raise InputError("`quant_state` has the tensors of several layers: give only this weight's")
    for name in [name for name in state if name.startswith("bitsandbytes__")]:
        try:
            state |= json.loads(bytes(state[name].tolist()))
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"`quant_state.{name}` is not the bytes of a JSON object: {error}") from None
    return state


def _from_unsigned(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, **options: Any) -> QuantizedTensor:
    """Checkpoints count codes from 0, and a symmetric one has its zero points in the middle of their range."""
    if bits == 4:
        return from_codes(codes, scales, zeros, format="int4", **options)
    if zeros is not None and holds_for_any(zeros != _INT8_ZERO):
        raise InputError(
            f"int8 has no zero points, so a layer in 8 bits loads only if all are {_INT8_ZERO}, as in a symmetric one. "
            f"These reach from {zeros.min()} to {zeros.max()}"
        )
    return from_codes((codes ^ _INT8_ZERO).view(torch.int8), scales, format="int8", **options)


def _unless_empty(tensor: Tensor | None) -> Tensor | None:
    """Some writers save an empty tensor for one that a layer lacks."""
    return None if isinstance(tensor, Tensor) and not tensor.numel() else tensor


def _fields(words: Tensor, bits: int, places: Sequence[int] = ()) -> Tensor:
    """Each word as its fields along the last dimension: those at these places from its low end, or all in order."""
    places = places or range(_WORD // bits)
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


def _check_types(**tensors: Tensor) -> None:
    check_tensors(**tensors)
    for name, tensor in tensors.items():
        kind = "floats" if name == "scales" else "int32"
        fits = tensor.is_floating_point() if name == "scales" else tensor.dtype == torch.int32
        if not fits or tensor.ndim not in (2, 3) or not tensor.numel():
            found = f"{tensor.dtype}{list(tensor.shape)}"
            raise InputError(f"`{name}` is a matrix of {kind}, or one for each expert, but this is {found}")


def _misshapen(expected: str, *tensors: Tensor | None) -> InputError:
    found = ", ".join("none" if tensor is None else str(list(tensor.shape)) for tensor in tensors)
    return InputError(f"{expected}, but these are {found}")
