"""Copies of a call's arguments, for a timer to take in turn.

Inputs that fit in the L2 cache would stay there from call to call, as they never do in a model.
"""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from coda_agent.primitives.ir import Argument, quantization_of

MOST_SETS, MOST_BYTES = 16, 4 << 30


def cold_sets(
    arguments: Sequence[Argument],
    moved: float = math.inf,
    which: Collection[int | None] | None = None,
    most_bytes: int = MOST_BYTES,
) -> list[Sequence[Argument]]:
    """The arguments, and enough copies that the calls together read twice what the cache holds.

    A call may move fewer bytes than its arguments have: the experts of a few tokens, say. Only the arguments with the
    indices `which` are copied, by default all, and the copies take at most `most_bytes`.
    """
    tensors = {at: x for at, x in enumerate(arguments) if isinstance(x, Tensor) and (which is None or at in which)}
    size = max(1, sum(x.nbytes if quantization_of(x) else _span(x) * x.itemsize for x in tensors.values()))
    cache = max((cache_bytes(x.device) for x in tensors.values()), default=0)
    count = min(MOST_SETS, math.ceil(2 * cache / max(1, min(moved, size))), 1 + most_bytes // size)
    return [arguments, *([copy(x) if at in tensors else x for at, x in enumerate(arguments)] for _ in range(count - 1))]


def cache_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0


def copy(tensor: Argument) -> Tensor:
    """With the same strides, which its kernels were written for."""
    assert isinstance(tensor, Tensor)
    if quantization_of(tensor):
        return tensor.clone()
    return tensor.detach().as_strided([_span(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())


def _span(tensor: Tensor) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in steps)
