"""Memory that shows what a kernel did to it: unwritten elements read as NaN, and stray writes leave a mark."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from coda_agent.quantized import QuantizedTensor

_TILE_ROWS = 256
_LEAST_BAND, _MOST_BAND = 1 << 16, 1 << 24
# Each is a NaN in bf16, in fp16 and, twice over, in fp32. Tensors take them in turn, because a NaN keeps its bits
# through arithmetic, and one that strays from band to band must still leave a mark.
_NANS = range(0x7FC1, 0x7FFF)


class GuardedMemory:
    def __init__(self) -> None:
        self._bands: list[tuple[str, Tensor, int]] = []
        self._nans = itertools.cycle(_NANS)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
        word, fill = (torch.int16, next(self._nans)) if dtype.is_floating_point else (torch.int8, -1)
        size = math.prod(shape) * dtype.itemsize
        # As far as a tile that lost its masks would reach.
        band = min(max(_TILE_ROWS * math.prod(shape[-1:]) * dtype.itemsize, _LEAST_BAND), _MOST_BAND)
        lengths = [length // word.itemsize for length in (band, size, band)]
        before, inside, after = torch.full((sum(lengths),), fill, dtype=word, device=device).split(lengths)
        self._bands.append((f"before a tensor of {list(shape)}", before, fill))
        self._bands.append((f"after a tensor of {list(shape)}", after, fill))
        return inside.view(dtype).view(tuple(shape))

    def copy(self, tensor: Tensor) -> Tensor:
        """The same values between guard bands, so that a read past either end finds NaN."""
        if isinstance(tensor, QuantizedTensor):
            return tensor.with_parts(self.copy)
        return self.allocate(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)

    def breach(self) -> str | None:
        return next((f"A kernel wrote {place}." for place, band, fill in self._bands if (band != fill).any()), None)
