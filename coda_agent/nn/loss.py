"""Linear heads and their losses, computed a chunk at a time, so that the logits never exist whole."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.errors import InputError
from coda_agent.nn import sweeps
from coda_agent.nn.differentiation import apply
from coda_agent.nn.launching import product_dtype, rehearse
from coda_agent.nn.sweep_ops import Rows, Total
from coda_agent.nn.sweeps import Options

Reduction = Literal["mean", "sum", "none"]


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    soft_cap: float | None = None,
    z_loss: float = 0.0,
    chunk_rows: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight, bias), labels)` in fp32, for `x` of [..., width] and `labels` of [...].

    `soft_cap` turns the logits into `soft_cap * tanh(logits / soft_cap)`, and then they are divided by `temperature`.
    `z_loss` adds that multiple of `logsumexp(logits) ** 2` to each loss that is not ignored. At most `chunk_rows` rows
    of logits exist at a time; by default that is never more than 4096.
    """
    if label_smoothing is None or not 0 <= label_smoothing <= 1:
        raise InputError(f"`label_smoothing` must be from 0 to 1, but it is {label_smoothing}")
    options = _options(ignore_index, temperature, soft_cap, chunk_rows, float(z_loss), float(label_smoothing))
    return _reduced(_tokens(x, weight, labels, bias, options), reduction)


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    soft_cap: float | None = None,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability under `softmax(F.linear(x, weight, bias) / temperature)`, and its row's entropy.

    Both are fp32, shaped like `tokens`, and differentiable. They are 0 where the token is `ignore_index`. The other
    arguments are as for `linear_cross_entropy`.
    """
    options = _options(ignore_index, temperature, soft_cap, chunk_rows)
    found = token_statistics(x, weight, tokens, bias, options, ("entropy",))
    return 0.0 - found["loss"], found["entropy"]


def linear_kl(
    student: Tensor,
    w_student: Tensor,
    teacher: Tensor,
    w_teacher: Tensor,
    temperature: float = 1.0,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    reduction: Reduction = "none",
    soft_cap: float | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """KL(teacher || student) for each row, in fp32, between the softmaxes of two heads' logits over `temperature`.

    Rows where `mask` is false or 0 count for nothing. Both heads are differentiable, so the reverse KL is the same call
    with the two swapped. The other arguments are as for `linear_cross_entropy`.
    """
    options = _options(0, temperature, soft_cap, chunk_rows)
    return _reduced(_pair(student, w_student, teacher, w_teacher, student_bias, teacher_bias, mask, options), reduction)


def token_statistics(
    x: Tensor, weight: Tensor, tokens: Tensor, bias: Tensor | None, options: Options, extras: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Each row's "loss", and any of "entropy", "mean_logit" and "is_top". The last two have no gradient."""
    return _statistics(_tokens(x, weight, tokens, bias, options), extras)


def kl_statistics(
    student: Tensor, w_student: Tensor, teacher: Tensor, w_teacher: Tensor, student_bias: Tensor | None,
    teacher_bias: Tensor | None, mask: Tensor | None, options: Options, extras: Sequence[str] = (),
) -> dict[str, Tensor]:  # fmt: skip
    """Each row's KL divergence as "loss", and any of "student_entropy" and "teacher_entropy", with no gradient."""
    return _statistics(_pair(student, w_student, teacher, w_teacher, student_bias, teacher_bias, mask, options), extras)


def row_losses(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return token_statistics(x, weight, labels, bias, options)["loss"]


def divided_loss(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, count: Tensor | float | None, options: Options
) -> Tensor:
    """The rows' sum over `count`, or their mean. Dividing here, not afterwards, spares the gradients a rounding."""
    return _divided(_tokens(x, weight, labels, bias, options), count)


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
    operands = [x, weight, bias_dtype and empty(classes, dtype=bias_dtype), None, None, None]
    labels, share, flags = empty(rows, dtype=torch.int64), empty((), dtype=torch.float32), [True, *wanted, *[False] * 3]
    rehearse(sweeps.by_rows, device, operands, labels, share, "", flags, parameter_dtype, Options(-100))


class _Call(NamedTuple):
    operands: list[Any]  # as `sweeps` takes them, but for the weights' dtype
    labels: Tensor
    options: Options


def _options(
    ignore_index: int, temperature: float, soft_cap: float | None, chunk_rows: int | None,
    z_loss: float = 0.0, label_smoothing: float = 0.0,
) -> Options:  # fmt: skip
    if isinstance(temperature, Tensor):
        advice = "To learn one, or to have one for each row, divide the head's input by it"
        raise InputError(f"`temperature` must be a positive number, but it is a tensor. {advice}")
    if ignore_index is None:
        raise InputError("`ignore_index` must be an integer: to ignore nothing, give one that no label has")
    if temperature is None or not 0 < temperature < math.inf:
        raise InputError(f"`temperature` must be a positive number, but it is {temperature}")
    if soft_cap is not None and not 0 < soft_cap < math.inf:
        raise InputError(f"`soft_cap` must be positive and finite, or None, but it is {soft_cap}")
    if chunk_rows is not None and (isinstance(chunk_rows, float) or chunk_rows < 1):
        raise InputError(f"`chunk_rows` must be positive and an integer, but it is {chunk_rows}")
    cap = None if soft_cap is None else soft_cap / temperature
    return Options(ignore_index, cap, z_loss, chunk_rows, 1 / temperature, label_smoothing)


def _tokens(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, options: Options) -> _Call:
    _require_tensors(x=x, weight=weight, labels=labels)
    if weight.ndim != 2 or x.shape != (*labels.shape, weight.shape[1]):
        shapes = f"x {list(x.shape)}, weight {list(weight.shape)} and labels {list(labels.shape)}"
        raise InputError(f"x is [..., width], weight [classes, width] and labels [...], but these are {shapes}")
    if labels.dtype not in (torch.int32, torch.int64):
        raise InputError(f"labels are int32 or int64 class numbers, but these are {labels.dtype}")
    return _Call([*_head(x, weight, bias, labels), None, None, None], labels, options)


def _pair(
    student: Tensor, w_student: Tensor, teacher: Tensor, w_teacher: Tensor,
    student_bias: Tensor | None, teacher_bias: Tensor | None, mask: Tensor | None, options: Options,
) -> _Call:  # fmt: skip
    """Its labels are 1 for a row that counts, and 0, which is ignored, for the others."""
    _require_tensors(student=student, w_student=w_student, teacher=teacher, w_teacher=w_teacher)
    rows, heads = student.shape[:-1], ((student, w_student), (teacher, w_teacher))
    if any(w.ndim != 2 or x.shape != (*rows, w.shape[1]) or w.shape[0] != w_student.shape[0] for x, w in heads):
        shapes = " and ".join([f"{list(x.shape)} with {list(w.shape)}" for x, w in heads])
        form = "student and teacher are [..., width] with [classes, width], and only their widths may differ"
        raise InputError(f"{form}, but these are {shapes}")
    if mask is not None and (mask.shape != rows or mask.is_floating_point()):
        raise InputError(f"the mask is bools or integers of {list(rows)}, but this is {mask.dtype} {list(mask.shape)}")
    labels = student.new_ones(rows, dtype=torch.int32) if mask is None else (mask != 0).int()
    first, second = _head(student, w_student, student_bias, labels), _head(teacher, w_teacher, teacher_bias, labels)
    # Dynamo takes no tensor twice in one autograd function, and two models may well share their head.
    second = [None if operand is None else operand[:] for operand in second]
    return _Call([*first, *second], labels, Options(0, options.soft_cap, 0.0, options.chunk_rows, options.scale))


def _require_tensors(**given: Any) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise InputError(f"`{name}` must be a tensor, but it is a {type(value).__name__}")


def _head(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> list[Tensor | None]:
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InputError(f"the bias is {list(bias.shape)}, but there are {weight.shape[0]} classes")
    if not weight.shape[0]:
        raise InputError("the weight has no classes")
    if product_dtype(x) != product_dtype(weight):
        raise InputError(f"a head's input and weight share one floating dtype, but are {x.dtype} and {weight.dtype}")
    if x.dtype == torch.float64:
        raise InputError("a head's input and weight are bf16, fp16 or fp32, but these are fp64")
    if any(other is not None and other.device != x.device for other in (weight, bias, labels)):
        raise InputError(f"a loss's tensors lie on one device, but some are on {x.device} and some are not")
    return [x.to(product_dtype(x)).reshape(labels.numel(), x.shape[-1]), weight, bias]


def _reduced(call: _Call, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"there is no reduction {reduction!r}: choose 'mean', 'sum' or 'none'")
    return _statistics(call)["loss"] if reduction == "none" else _divided(call, 1 if reduction == "sum" else None)


def _early(operands: Sequence[Any]) -> bool:
    """Whether the forward pass can find gradients. It finds only one head's.

    In fp16, small gradients underflow unless the loss scale reaches them first, and only the backward pass has that.
    """
    if torch._C._are_functorch_transforms_active():  # they would throw the gradients away, and may hide who wants one
        return False
    trained = [any(x is not None and x.requires_grad for x in head) for head in (operands[:3], operands[3:])]
    in_fp16 = any(x is not None and x.dtype == torch.float16 for x in operands[::3])
    return torch.is_grad_enabled() and not all(trained) and not in_fp16


def _statistics(call: _Call, extras: Sequence[str] = ()) -> dict[str, Tensor]:
    operands, labels, options = call
    losses, entropy, others = apply(Rows, *operands, labels.flatten(), options, " ".join(extras), _early(operands))
    columns = sweeps.columns_of(operands[3] is not None, extras)
    found = {name: entropy if name == "entropy" else others.detach()[:, columns.index(name)].clone() for name in extras}
    return {name: value.view(labels.shape) for name, value in ({"loss": losses} | found).items()}


def _divided(call: _Call, count: Tensor | float | None) -> Tensor:
    operands, labels, options = call
    if count is None:  # as in PyTorch, the mean of no losses is NaN and its gradients are zero
        count = (labels != options.ignore_index).sum()
        return torch.where(count > 0, _divided(call, count.clamp(min=1)), math.nan)
    share = labels.new_ones((), dtype=torch.float32) / (count.to(labels.device) if isinstance(count, Tensor) else count)
    if not _early(operands):
        return _statistics(call)["loss"].sum() * share
    return apply(Total, *operands, labels.flatten(), options, share.reshape(())).reshape(share.shape)
