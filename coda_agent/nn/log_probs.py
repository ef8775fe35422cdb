"""A linear layer, the log-probabilities of given tokens and the entropy, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from coda_agent.errors import InputError
from coda_agent.nn.differentiation import first_order
from coda_agent.nn.launching import kernel, launch
from coda_agent.nn.loss import _check_labels, _chunk_rows, _flattened


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    tokens: Tensor,
    temperature: float = 1.0,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability under `softmax(F.linear(x, weight, bias) / temperature)`, and that row's entropy."""
    if not temperature > 0:
        raise InputError(f"`temperature` must be positive, but it is {temperature}")
    *tensors, dtype = _flattened(x, weight, bias, tokens)
    settings = 1 / temperature, soft_cap and soft_cap / temperature, ignore_index
    log_probs, entropy = _LogProbs.apply(*tensors, dtype, settings)
    return log_probs.view(tokens.shape), entropy.view(tokens.shape)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, dtype: torch.dtype, settings: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight, bias, tokens)
        ctx.settings = settings
        _check_labels(tokens, len(weight), settings[2])()
        log_probs, entropy = x.new_empty(2, len(x), dtype=torch.float32)
        for rows, _, found in _chunks(x, weight.to(dtype), bias, tokens, settings):
            log_probs[rows], entropy[rows] = found[:2]
        return log_probs.clone(), entropy.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, d_log_probs: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, tokens), wanted = ctx.saved_tensors, ctx.needs_input_grad
        d_x, d_bias, weight = torch.empty_like(x), x.new_zeros(len(weight), dtype=torch.float32), weight.to(x.dtype)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if wanted[1] else None
        program = kernel("scaled" if ctx.settings[1] is None else "soft_cap", "log_probs_backward")
        for rows, logits, found in _chunks(x, weight, bias, tokens, ctx.settings):
            upstream = d_log_probs[rows].contiguous(), d_entropy[rows].contiguous()
            d_logits = launch(program, logits, *found[2:], tokens[rows], *upstream, *ctx.settings)
            torch.mm(d_logits, weight, out=d_x[rows])
            if wanted[1]:
                launch(kernel("add_weight_gradient"), d_logits, x[rows], d_weight, None)
            if wanted[2]:
                d_bias += launch(kernel("column_sums"), d_logits)
        return d_x, d_weight, d_bias if wanted[2] else None, None, None, None


def _chunks(x: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor, settings: Any) -> Any:
    step, program = _chunk_rows(*x.shape), kernel("scaled" if settings[1] is None else "soft_cap", "log_probs")
    scratch = x.new_empty(min(len(x), step), -(-len(weight) // 64) * 64)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        logits = scratch[: len(x[rows]), : len(weight)]
        yield rows, logits, launch(program, x[rows], weight, bias, tokens[rows], logits, *settings)
