"""The sweeps as PyTorch sees them: ops that torch.compile can hold, and the autograd functions that call those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.runtime.executable import capturing
from coda_agent.nn import ops, sweeps
from coda_agent.nn.differentiation import first_order
from coda_agent.nn.launching import launch, rehearse
from coda_agent.nn.sweeps import Options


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


def _op(
    name: str,
    sweep: Callable[..., list[Tensor]],
    outputs: Callable[..., list[Tensor]],
    own: str,
    results: int,
    checks: bool = False,
) -> Any:
    """A sweep as an op, whose arguments end with the fields of `Options`. `own` declares the two after the labels."""
    schema = (
        f"(Tensor?[] operands, Tensor labels, {own}, bool[] wanted, ScalarType parameter_dtype, SymInt ignore_index, "
        f"float? soft_cap, float z_loss, SymInt? chunk_rows, float scale, float label_smoothing)"
        f" -> ({', '.join(['Tensor'] * results)})"
    )

    def gathered(given: Sequence[Any]) -> tuple[Any, ...]:
        return *given[: -len(Options._fields)], Options(*given[-len(Options._fields) :])

    def run(*given: Any) -> tuple[Tensor, ...]:
        operands, labels, *_, options = arguments = gathered(given)
        finish_check = _check_labels(labels, len(operands[1]), options.ignore_index) if checks else None
        rehearse(sweep, labels.device, *arguments)
        found = sweep(launch, *arguments)
        if finish_check:
            finish_check()
        return tuple(found)

    op = torch.library.custom_op(f"coda_agent::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(lambda *given: tuple(outputs(*gathered(given))))
    return op


_FORWARD, _BACKWARD = "Tensor? share, str extras", "Tensor statistics, Tensor upstream"
cross_entropy = _op("cross_entropy", sweeps.by_rows, sweeps.rows_outputs, _FORWARD, 5, checks=True)
kl = _op("kl", sweeps.by_rows, sweeps.rows_outputs, _FORWARD, 5)
loss_backward = _op("loss_backward", sweeps.by_classes, sweeps.classes_outputs, _BACKWARD, 3)


def _forward(
    operands: Sequence[Any], labels: Tensor, share: Tensor | None, extras: str, wanted: list[bool], options: Options
) -> Any:
    op, weight = cross_entropy if operands[3] is None else kl, operands[4 if any(wanted[3:]) else 1]
    return op(_multiplied(operands), labels, share, extras, wanted, weight.dtype, *options)


def _multiplied(operands: Sequence[Any]) -> list[Tensor | None]:
    """With each weight in its input's dtype, which autocast may have changed."""
    return [x.to(operands[at - 1].dtype) if at % 3 == 1 and x is not None else x for at, x in enumerate(operands)]


class Total(torch.autograd.Function):
    """The sum's gradients are known up to a factor, so they are found at once, and no logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, teacher: Any, w_teacher: Any, teacher_bias: Any,
        labels: Tensor, options: Options, share: Tensor,
    ) -> Tensor:  # fmt: skip
        operands, wanted = [x, weight, bias, teacher, w_teacher, teacher_bias], list(ctx.needs_input_grad[:6])
        statistics, *kept = _forward(operands, labels, share, "", wanted, options)
        ctx.save_for_backward(*kept)
        ctx.weight_dtype = (w_teacher if any(wanted[3:]) else weight).dtype
        return statistics[:, 0].sum() * share

    @staticmethod
    @first_order
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        (places, d_x, d_weight, d_bias), wanted = ctx.saved_tensors, ctx.needs_input_grad
        first = 3 if any(wanted[3:6]) else 0
        return (
            *[None] * first,
            ops.restore_rows(d_x, places, factor, d_x) if wanted[first] else None,
            ops.rescale(d_weight, factor, d_x.new_empty(0, dtype=ctx.weight_dtype)) if wanted[first + 1] else None,
            d_bias * factor if wanted[first + 2] else None,
            *[None] * (6 - first),
        )


class Rows(torch.autograd.Function):
    """Each row's loss and entropy may get gradients of their own, so the backward pass computes the logits again.

    A frozen head does not need them: a loss's gradient only scales its row of the input's, which is found `early`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, teacher: Any, w_teacher: Any, teacher_bias: Any,
        labels: Tensor, options: Options, extras: str, early: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        operands, wanted = [x, weight, bias, teacher, w_teacher, teacher_bias], list(ctx.needs_input_grad[:6])
        ctx.options, ctx.early = options, early and not any(wanted[1:3] + wanted[4:])
        statistics, places, d_x, *_ = _forward(
            operands, labels, None, extras, [ctx.early and each for each in wanted], options
        )
        ctx.save_for_backward(*operands, labels, statistics, places, d_x)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        columns = sweeps.columns_of(teacher is not None, extras.split())
        ctx.has_entropy = "entropy" in columns
        entropy = statistics[:, columns.index("entropy") if ctx.has_entropy else 0]
        return statistics[:, 0].clone(), entropy.clone(), statistics.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, d_losses: Any, d_entropy: Any, _: Any) -> tuple[Tensor | None, ...]:
        (*operands, labels, statistics, places, unit_d_x), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:6])
        d_losses = statistics.new_zeros(labels.shape) if d_losses is None else d_losses
        through_entropy = ctx.has_entropy and d_entropy is not None
        upstream = torch.stack([d_losses, d_entropy] if through_entropy else [d_losses], 1)

        def afresh(first: int, upstream: Tensor) -> Any:
            own = [needed and first <= at < first + 3 for at, needed in enumerate(wanted)]
            given = labels, statistics, upstream, own, operands[first + 1].dtype, *ctx.options
            return loss_backward(_multiplied(operands), *given)

        found: list[Any] = []
        for first in (0, 3):
            if not any(wanted[first : first + 3]):
                found += [None] * 3
            elif not ctx.early:
                found += afresh(first, upstream)
            else:
                d_x = ops.restore_rows(unit_d_x, places, d_losses.contiguous(), operands[first])
                if through_entropy:  # a compiled graph passes zeros for no gradient, and those rows are skipped
                    again = d_entropy[:, None] != 0
                    d_x = torch.where(again, afresh(first, upstream * again)[0], d_x)
                found += [d_x, None, None]
        return *[d if needed else None for d, needed in zip(found, wanted, strict=True)], None, None, None, None
