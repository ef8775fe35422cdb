"""Follows what a model's own code does to its head's output, for as long as the chunked loss could do the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from coda_agent.nn.launching import product_dtype
from coda_agent.nn.loss import divided_loss, row_losses
from coda_agent.nn.sweeps import Options

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Logits:
    """`outer * tanh(inner * z)`, or `outer * z` if `inner` is None, where `z` is `F.linear(x, weight, bias)`."""

    x: Tensor  # in the product's dtype
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    recorded: bool  # whether autograd was on
    count: Tensor | float | None = None  # what a sum of the losses is likely to be divided by
    inner: float | None = None
    outer: float = 1.0

    @staticmethod
    def of(x: Tensor, weight: Tensor, bias: Tensor | None = None, count: Any = None) -> "Logits | None":
        """None if the chunked loss does not take these operands."""
        dtypes = {product_dtype(operand) for operand in (x, weight, bias) if operand is not None}
        if x.ndim < 2 or weight.ndim != 2 or len(dtypes) > 1 or (dtype := dtypes.pop()) not in DTYPES:
            return None
        if x.shape[-1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        return Logits(x.to(dtype), weight, bias, dtype, torch.is_grad_enabled(), count)

    def then(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Tensor) -> "Logits | None":
        """What the function of this name makes of these logits, or None. The `result` lends its shape and dtype."""
        name, x = function.strip("_"), self.x
        if function.endswith("_") and not function.startswith("_"):  # it writes in place
            return None
        # Inside an autograd function, the gradient is that function's to define.
        if torch.is_grad_enabled() != self.recorded or result.device != x.device or result.ndim < 2:
            return None
        if result.shape[-1] != self.weight.shape[0] or result.dtype not in (x.dtype, torch.float32):
            return None
        if name in ("float", "to", "type_as", "contiguous", "clone"):
            return replace(self, dtype=result.dtype)
        if name in ("view", "reshape", "flatten") and result.dtype == self.dtype:
            return replace(self, x=x.reshape(*result.shape[:-1], x.shape[-1]))
        if name == "getitem":
            index = args[0] if isinstance(args[0], tuple) else (args[0],)
            if not all(item is ... or isinstance(item, slice) for item in index):
                return None
            reaches_classes = len(index) >= x.ndim or any(item is ... for item in index)
            return replace(self, x=x[(*index[:-1], slice(None)) if reaches_classes and index[-1] is not ... else index])
        if name == "tanh" and self.inner is None:
            return replace(self, inner=self.outer, outer=1.0)
        if len(args) == 1 and not kwargs and isinstance(factor := args[0], int | float) and factor > 0:
            if name in ("mul", "rmul"):
                return replace(self, outer=self.outer * factor)
            if name in ("div", "truediv"):
                return replace(self, outer=self.outer / factor)
        return None

    def cross_entropy(
        self, target: Tensor, weight: Any = None, size_average: Any = None, ignore_index: int = -100,
        reduce: Any = None, reduction: str = "mean", label_smoothing: float = 0.0,
    ) -> Tensor | None:  # fmt: skip
        """`F.cross_entropy` of these logits, or None if the chunked loss does not compute that."""
        x = self.x
        if any(option is not None for option in (weight, size_average, reduce)) or not 0 <= label_smoothing <= 1:
            return None
        if x.ndim != 2 or target.shape != x.shape[:1] or target.dtype != torch.int64 or target.device != x.device:
            return None
        if reduction not in ("mean", "sum", "none") or torch.is_grad_enabled() != self.recorded:
            return None
        cap, scale = (None, self.outer) if self.inner is None else (self.outer, self.inner * self.outer)
        operands = x, self.weight, target, self.bias
        options = Options(ignore_index, cap, scale=scale, label_smoothing=float(label_smoothing))
        dtype = torch.float32 if torch.is_autocast_enabled(x.device.type) else self.dtype
        with torch.autocast(x.device.type, x.dtype, enabled=x.dtype != self.weight.dtype):
            if reduction == "none":
                return row_losses(*operands, options).to(dtype)
            if reduction == "mean":
                return divided_loss(*operands, None, options).to(dtype)
            # Gradients that have the count in them already are not rounded a second time when it arrives.
            count = self.count if self.count is not None else 1
            count = count.reshape(()).to(x.device).clamp(min=1) if isinstance(count, Tensor) else max(count, 1)
            return (divided_loss(*operands, count, options) * count).to(dtype)
