"""A linear layer and its cross-entropy, a chunk of rows at a time, so that the logits never exist whole."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.compiler.runtime.executable import capturing
from coda_agent.errors import InputError
from coda_agent.nn import ops
from coda_agent.nn.differentiation import apply, first_order
from coda_agent.nn.launching import Launch, kernel, launch, product_dtype, rehearse

# Each chunk reads and writes the weight's gradient. Over this many rows, the product hides that.
MOST_CHUNK_ROWS = 4096
TILE_ROWS = 128
ROW_ALIGNMENT = 64  # in logits: their rows start on cache lines, whatever the vocabulary


class Options(NamedTuple):
    ignore_index: int
    soft_cap: float | None = None
    z_loss: float = 0.0
    chunk_rows: int | None = None
    scale: float = 1.0  # of the logits, before any cap


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    chunk_rows: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), labels)` in fp32, for `x` of [..., width] and `labels` of [...].

    `soft_cap` turns the logits into `soft_cap * tanh(logits / soft_cap)`. `z_loss` adds that multiple of
    `logsumexp(logits) ** 2` to each loss that is not ignored. At most `chunk_rows` rows of logits exist at a time; by
    default that is never more than 4096.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"there is no reduction {reduction!r}: choose 'mean', 'sum' or 'none'")
    if (chunk_rows is not None and chunk_rows < 1) or (soft_cap is not None and not soft_cap > 0):
        raise InputError(f"`chunk_rows` and `soft_cap` must be positive, but they are {chunk_rows} and {soft_cap}")
    options = Options(ignore_index, soft_cap, z_loss, chunk_rows)
    if reduction == "none":
        return row_losses(x, weight, labels, bias, options)
    return divided_loss(x, weight, labels, bias, 1 if reduction == "sum" else None, options)


def row_losses(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return apply(_Losses, *_flattened(x, weight, bias, labels), options).view(labels.shape)


def divided_loss(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, count: Tensor | float | None, options: Options
) -> Tensor:
    """The rows' sum over `count`, or their mean. Dividing here, not afterwards, spares the gradients a rounding."""
    if count is None:  # as in PyTorch, the mean of no losses is NaN and its gradients are zero
        count = (labels != options.ignore_index).sum()
        return torch.where(count > 0, divided_loss(x, weight, labels, bias, count.clamp(min=1), options), math.nan)
    arguments = _flattened(x, weight, bias, labels)
    share = x.new_ones((), dtype=torch.float32) / (count.to(x.device) if isinstance(count, Tensor) else count)
    # In fp16, small gradients underflow unless the loss scale reaches them first, and only the backward pass has that.
    if not torch.is_grad_enabled() or product_dtype(x) == torch.float16:
        return apply(_Losses, *arguments, options).sum() * share
    return apply(_Total, *arguments, options, share.reshape(())).reshape(share.shape)


def expect_loss(head: torch.nn.Module, labels: Any) -> None:
    """Starts compiling what a plain cross-entropy would run, while the model's layers are still to be traced."""
    if type(head) is torch.nn.Linear and isinstance(labels, Tensor) and labels.is_cuda and torch.is_grad_enabled():
        weight, bias = head.weight, head.bias
        wanted = weight.requires_grad, bias is not None and bias.requires_grad
        dtypes = product_dtype(weight), weight.dtype, None if bias is None else bias.dtype
        with _disable_current_modes():  # a mode that counts operators must see none of these
            _expect(labels.numel(), head.out_features, head.in_features, *dtypes, wanted, labels.device)


@functools.lru_cache
def _expect(
    rows: int, classes: int, width: int, dtype: torch.dtype, parameter_dtype: torch.dtype,
    bias_dtype: torch.dtype | None, wanted: tuple[bool, bool], device: torch.device,
) -> None:  # fmt: skip
    empty = functools.partial(torch.empty, device="meta")
    x, weight = empty(rows, width, dtype=dtype), empty(classes, width, dtype=dtype)
    bias, labels = bias_dtype and empty(classes, dtype=bias_dtype), empty(rows, dtype=torch.int64)
    shares = empty(rows, dtype=torch.float32)
    rehearse(_chunks, device, x, weight, bias, labels, shares, [True, *wanted], parameter_dtype, Options(-100))


def _flattened(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor | None, Tensor, torch.dtype]:
    if weight.ndim != 2 or x.shape != (*labels.shape, weight.shape[1]):
        shapes = f"x {list(x.shape)}, weight {list(weight.shape)} and labels {list(labels.shape)}"
        raise InputError(f"x is [..., width], weight [classes, width] and labels [...], but these are {shapes}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"the bias is {list(bias.shape)}, but there are {weight.shape[0]} classes")
    if labels.dtype not in (torch.int32, torch.int64):
        raise InputError(f"labels are int32 or int64 class numbers, but these are {labels.dtype}")
    rows = x.to(product_dtype(x)).reshape(labels.numel(), x.shape[-1]).contiguous()
    return rows, weight, bias, labels.flatten().contiguous(), product_dtype(weight)


class _Total(torch.autograd.Function):
    """The sum's gradients are known up to a factor, so they are found at once, and no logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor,
        dtype: torch.dtype, options: Options, share: Tensor,
    ) -> Tensor:  # fmt: skip
        wanted, shares = list(ctx.needs_input_grad[:3]), share.expand(labels.shape)
        losses, *gradients = _sweep(x, weight.to(dtype), bias, labels, shares, wanted, weight.dtype, *options)
        ctx.save_for_backward(*gradients)
        ctx.weight_dtype = weight.dtype
        return losses.sum() * share

    @staticmethod
    @first_order
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        (d_x, d_weight, d_bias), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            ops.rescale(d_x, factor, d_x) if wanted[0] else None,
            ops.rescale(d_weight, factor, d_x.new_empty(0, dtype=ctx.weight_dtype)) if wanted[1] else None,
            d_bias * factor if wanted[2] else None,
            *[None] * 4,
        )


class _Losses(torch.autograd.Function):
    """Each row's loss may get its own gradient, so the backward pass computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, dtype: torch.dtype, options: Options
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, labels)
        ctx.options = options
        return _sweep(x, weight.to(dtype), bias, labels, None, [False] * 3, weight.dtype, *options)[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, labels), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        found = _sweep(x, weight.to(x.dtype), bias, labels, d_losses, wanted, weight.dtype, *ctx.options)[1:]
        return *[d if needed else None for d, needed in zip(found, wanted, strict=True)], None, None, None


@torch.library.custom_op("coda_agent::cross_entropy", mutates_args=())
def _sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor,
    d_losses: Tensor | None, wanted: list[bool], parameter_dtype: torch.dtype,
    ignore_index: int, soft_cap: float | None, z_loss: float, chunk_rows: int | None, scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Each row's loss, and the `wanted` gradients of `x`, `weight` and `bias`."""
    finish_check = _check_labels(labels, len(weight), ignore_index)
    options = Options(ignore_index, soft_cap, z_loss, chunk_rows, scale)
    arguments = x, weight, bias, labels, d_losses, wanted, parameter_dtype, options
    rehearse(_chunks, x.device, *arguments)
    found = _chunks(launch, *arguments)
    finish_check()
    return found


def _chunks(
    launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor,
    d_losses: Tensor | None, wanted: list[bool], parameter_dtype: torch.dtype, options: Options,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    ignore_index, soft_cap, z_loss, chunk_rows, scale = options
    classes, chunk_rows = len(weight), chunk_rows or _chunk_rows(*x.shape)
    losses, d_x, d_weight, d_bias = _outputs(x, weight, bias, labels, d_losses, wanted, parameter_dtype)
    d_bias.zero_()
    if not len(x):
        d_weight.zero_()
    rest = torch.empty_like(d_weight) if d_weight.dtype == torch.bfloat16 and len(x) > chunk_rows else None
    shares = None if d_losses is None else d_losses.contiguous()
    cap = "soft_cap" if soft_cap is not None else "no_cap" if scale == 1 else "scaled"
    scratch = x.new_empty(min(len(x), chunk_rows), -(-classes // ROW_ALIGNMENT) * ROW_ALIGNMENT)
    for start in range(0, len(x), chunk_rows):
        rows = slice(start, start + chunk_rows)
        chunk, settings = x[rows], (scale, soft_cap, z_loss, ignore_index)
        logits = scratch[: len(chunk), :classes]
        losses[rows], lse = launch(kernel(cap, "cross_entropy"), chunk, weight, bias, labels[rows], logits, *settings)
        if shares is None or not any(wanted):
            continue
        d_logits = launch(kernel(cap, "cross_entropy_backward"), logits, lse, labels[rows], shares[rows], *settings)
        if wanted[0]:
            torch.mm(d_logits, weight, out=d_x[rows])
        if wanted[1]:
            _add_product(launch, d_logits, chunk, d_weight, rest, first=start == 0, last=rows.stop >= len(x))
        if wanted[2]:
            d_bias += launch(kernel("column_sums"), d_logits)
    return losses, d_x, d_weight, d_bias


def _outputs(
    x: Tensor, weight: Tensor, bias: Any, labels: Tensor, d_losses: Any, wanted: list[bool],
    parameter_dtype: torch.dtype, *options: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """An op cannot return None, so a gradient that is not wanted is empty."""
    in_bf16 = parameter_dtype == weight.dtype == torch.bfloat16
    return (
        x.new_empty(labels.shape, dtype=torch.float32),
        x.new_empty(x.shape if wanted[0] else (0,)),
        x.new_empty(weight.shape if wanted[1] else (0,), dtype=torch.bfloat16 if in_bf16 else torch.float32),
        x.new_empty(weight.shape[:1] if wanted[2] else (0,), dtype=torch.float32),
    )


_sweep.register_fake(_outputs)


def _chunk_rows(rows: int, width: int) -> int:
    """One chunk, unless three need less memory, although they need a sum as large as `2 * width` rows of logits."""
    chunks = max(1 if 2 * rows <= 3 * width else 3, -(-rows // MOST_CHUNK_ROWS))
    return max(-(-rows // (chunks * TILE_ROWS)), 1) * TILE_ROWS


def _add_product(
    launch: Launch, d_logits: Tensor, x: Tensor, total: Tensor, rest: Tensor | None, first: bool, last: bool
) -> None:
    """Add a chunk's part to the weight's gradient. Between chunks, `rest` keeps what a bf16 total has rounded away.

    The two are as large as one sum in fp32, but that would need a third tensor to be rounded into.
    """
    if rest is not None and not last:
        launch(kernel("split_weight_gradient" if first else "add_split_weight_gradient"), d_logits, x, total, rest)
    elif first:
        launch(kernel("weight_gradient"), d_logits, x, total)
    else:
        launch(kernel("add_weight_gradient"), d_logits, x, total, rest)


def _check_labels(labels: Tensor, classes: int, ignore_index: int) -> Callable[[], None]:
    """Send the labels to the host. What is returned checks them, and waits for no kernel that is queued meanwhile.

    A CUDA graph cannot wait: there the loss is NaN.
    """
    if capturing(labels.device):
        return lambda: None
    copy = labels.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None

    def finish() -> None:
        if arrived is not None:
            arrived.synchronize()
        wrong = copy[((copy < 0) | (copy >= classes)) & (copy != ignore_index)]
        if len(wrong):
            raise IndexError(f"label {wrong[0].item()} is out of range for {classes} classes")

    return finish
