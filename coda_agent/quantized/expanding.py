"""`coda_agent::dequantize`, which stands for a weight's value in a traced graph, where all tensors are plain."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized import formats
from coda_agent.quantized.formats import Format
from coda_agent.quantized.tensor import QuantizedTensor, blank


def held_by(dtypes: Sequence[torch.dtype], format: Format, group: int, dtype: torch.dtype) -> Quantization:
    """From the op's arguments, where the parts have these `dtypes`."""
    if Quantization(format, group).tabled:
        return formats.tabled(format, group, dtype, len(dtypes) > 2)
    return Quantization(format, group, None if dtype == dtypes[1] else dtype)


def joined(parts: Sequence[Tensor], shape: Sequence[int], held: Quantization) -> QuantizedTensor:
    """The weight that the op's parts stand for, unchecked.

    For FSDP's sake bitsandbytes may keep its codes in a tensor of any dtype, which it pads to a whole element.
    """
    with torch._C.DisableTorchFunctionSubclass():
        parts = [part.clone() if part.storage_offset() * part.itemsize % TMA_ALIGNMENT else part for part in parts]
        if held.tabled:
            codes, count = parts[0].view(-1), -(-math.prod(shape) // 2)
            flat = codes if codes.dtype == torch.uint8 else codes.view(torch.uint8)
            parts[0] = flat[:count] if 0 < flat.shape[0] - count < codes.itemsize else flat
        return QuantizedTensor.unchecked(parts, shape, held)


def checked(
    parts: Sequence[Tensor], shape: Sequence[int], format: Format, group: int, dtype: torch.dtype
) -> QuantizedTensor:
    held = held_by([part.dtype for part in parts], format, group, dtype)
    weight = joined([part.contiguous() for part in parts], shape, held)
    formats.check_parts(weight._parts, shape, held)
    return weight


def _dequantize(
    parts: Sequence[Tensor], shape: Sequence[int], format: Format, group: int, dtype: torch.dtype
) -> Tensor:
    weight = checked(parts, shape, format, group, dtype)
    expansion = _expansion(weight.shape, weight.quantization, dtype, weight.device)
    return expansion.run([weight])[0] if expansion else weight.dequantize()


@functools.cache
def _expansion(shape: torch.Size, held: Quantization, dtype: torch.dtype, device: torch.device) -> Any:
    """Where kernels would be interpreted, PyTorch is faster."""
    if device.type != "cuda":
        return None
    from coda_agent.compiler import Executable, Target  # which reading a task can do without
    from coda_agent.compiler.lowering import lower_expansion

    return Executable.of(lower_expansion(blank(shape, held, dtype), Target.of(device)))


def _empty(parts: Sequence[Tensor], shape: Sequence[int], format: Format, group: int, dtype: torch.dtype) -> Tensor:
    checked([part.new_empty(part.shape) for part in parts], shape, format, group, dtype)
    return parts[0].new_empty(shape, dtype=dtype)


_LIBRARY = torch.library.Library("coda_agent", "FRAGMENT")
_LIBRARY.define("dequantize(Tensor[] parts, int[] shape, str format, int group, ScalarType dtype) -> Tensor")
_LIBRARY.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
torch.library.register_fake("coda_agent::dequantize", _empty, lib=_LIBRARY)
DEQUANTIZE = torch.ops.coda_agent.dequantize.default
