"""The autograd functions in `trl.kernels`, on our losses. Parameters have TRL's names, in TRL's order."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from coda_agent.nn.fusing import obstacles
from coda_agent.nn.launching import product_dtype
from coda_agent.nn.loss import kl_statistics, token_statistics
from coda_agent.nn.sweeps import MOST_CHUNK_ROWS, Options
from coda_agent.primitives.lanes import padded

MASKED = -100
FEWEST_ROWS = 128
_EXTRAS = {"entropy": "entropy", "mean_logits": "mean_logit", "is_top1": "is_top"}


class Unlike(Exception):
    """Our loss does not compute what TRL's would."""


def require_alike(theirs: Any, ours: Callable[..., Any], args: Sequence[Any]) -> None:
    if not _is_known(theirs, theirs.forward, ours):
        raise Unlike(f"`{theirs.__name__}` is not the function that TRL was released with")
    if obstacle := obstacles.anywhere(args):
        raise Unlike(obstacle)
    for tensor in (x for x in args if isinstance(x, Tensor)):
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Unlike(f"it is given a {type(tensor).__name__}, which is not a plain tensor")
        if hasattr(tensor, "ds_id"):  # the backward pass would have to gather it again
            raise Unlike("DeepSpeed has partitioned the head")


@functools.cache
def _is_known(theirs: type, forward: Any, ours: Callable[..., Any]) -> bool:
    is_own = all(x.__module__.startswith("trl.kernels.") for x in (theirs, forward))
    return is_own and [*inspect.signature(forward).parameters] == ["ctx", *inspect.signature(ours).parameters]


def log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, chunk_size: int,
    final_logit_softcapping: float | None, logit_scale: float, outputs: Sequence[str],
    support_ids: Tensor | None, score_ids: Tensor | None, vocab_size: int | None,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    """Each row's log-probability, entropy, log of summed squared probabilities, mean logit, and whether it is right."""
    if support_ids is not None or score_ids is not None:
        raise Unlike("it is asked about a set of tokens in each row, as `support_ids` or `score_ids`")
    x, tokens = _padded(hidden), _padded(targets, MASKED)
    weight, bias = _head(hidden, weight, bias, vocab_size)

    def statistics(temperature: float, *extras: str) -> dict[str, Tensor]:
        options = _options(logit_scale, final_logit_softcapping, temperature)
        found = token_statistics(x, weight, tokens, bias, options, extras)
        return {name: values[: len(hidden)] for name, values in found.items()}

    found = statistics(temperature, *[ours for theirs, ours in _EXTRAS.items() if theirs in outputs])
    squares = None
    if "log_sum_sq_probs" in outputs:
        with torch.no_grad():  # at half the temperature, a probability is its square over the sum of all squares
            squares = statistics(temperature / 2)["loss"] - 2 * found["loss"]
    is_top = found["is_top"].bool() if "is_top" in found else None
    return -found["loss"], found.get("entropy"), squares, found.get("mean_logit"), is_top, None


def divergence(
    student_hidden: Tensor, student_weight: Tensor, student_bias: Tensor | None,
    teacher_hidden: Tensor, teacher_weight: Tensor, teacher_bias: Tensor | None, beta: float, temperature: float,
    student_logit_scale: float, student_final_logit_softcapping: float | None,
    teacher_logit_scale: float, teacher_final_logit_softcapping: float | None, vocab_size: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each row's KL divergence, which is KL(student ‖ teacher) if `beta` is 1, and the student's entropy."""
    if beta not in (0, 1):
        raise Unlike(f"with a `beta` of {beta} it is a Jensen-Shannon divergence")
    if student_final_logit_softcapping != teacher_final_logit_softcapping:
        raise Unlike("the student and the teacher cap their logits differently")
    if product_dtype(student_hidden) != product_dtype(teacher_hidden):
        raise Unlike("the student and the teacher run in different dtypes")
    options = _options(student_logit_scale, student_final_logit_softcapping, temperature)
    student = _padded(student_hidden), *_head(student_hidden, student_weight, student_bias, vocab_size)
    with torch.no_grad():
        if (ratio := teacher_logit_scale / student_logit_scale) != 1:  # one scale serves both heads
            teacher_hidden, teacher_bias = tree_map_only(Tensor, lambda x: x * ratio, (teacher_hidden, teacher_bias))
        teacher = _padded(teacher_hidden), *_head(teacher_hidden, teacher_weight, teacher_bias, vocab_size)
    teacher = tree_map_only(Tensor, Tensor.detach, teacher)
    (x, weight, bias), (other_x, other_weight, other_bias) = (teacher, student) if beta else (student, teacher)
    entropy, rows = "teacher_entropy" if beta else "student_entropy", len(student_hidden)
    mask = torch.arange(len(x), device=x.device) < rows
    found = kl_statistics(x, weight, other_x, other_weight, bias, other_bias, mask, options, (entropy,))
    return found["loss"][:rows], found[entropy][:rows]


def _options(scale: float, cap: float | None, temperature: float) -> Options:
    """TRL scales the logits, then caps them, and then divides them by the temperature."""
    if not (scale > 0 and temperature > 0 and (cap is None or cap > 0)):
        raise Unlike("the logits' scale, cap or temperature is not positive")
    return Options(MASKED, cap and cap / temperature, scale=scale / temperature)


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> tuple[Tensor, Tensor | None]:
    if classes is not None:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    return weight if product_dtype(weight) == product_dtype(hidden) else weight.to(hidden.dtype), bias


def _padded(x: Tensor, value: int = 0) -> Tensor:
    """Each step has another number of unmasked rows. A new number costs a lowering, and a masked row no product."""
    rows = min(padded(max(len(x), FEWEST_ROWS)), -(-max(len(x), 1) // MOST_CHUNK_ROWS) * MOST_CHUNK_ROWS)
    return F.pad(x, (*[0, 0] * (x.ndim - 1), 0, rows - len(x)), value=value)
