"""An op for each program of the block. Each body here only describes the outputs; `programs/` computes them.

An argument named `like` gives its dtype to an output, and is not read.
"""

import torch
from torch import Tensor

from coda_agent.nn.launching import program_op

Bias = Tensor | None


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _side_by_side(x: Tensor) -> Tensor:
    return x.new_empty((x.flatten(0, -2).shape[0], 2 * x.shape[-1]))


def _projected(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@program_op
def begin_norm(hidden: Tensor, gain: Tensor, like: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _like(hidden, like.dtype), _per_row(hidden)


@program_op
def norm(hidden: Tensor, gain: Tensor, like: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _like(hidden, like.dtype), _per_row(hidden)


@program_op
def norm_backward(d_normed: Tensor, hidden: Tensor, gain: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    return _like(hidden), _like(gain)


@program_op
def residual(x: Tensor, weight: Tensor, bias: Bias, stream: Tensor) -> Tensor:
    return _like(stream)


@program_op
def residual_begin_norm(
    x: Tensor, weight: Tensor, bias: Bias, stream: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return _like(stream), _like(stream, x.dtype), _per_row(stream)


@program_op
def swiglu(
    x: Tensor, scale: Tensor, w_gate: Tensor, w_up: Tensor, gate_bias: Bias, up_bias: Bias
) -> tuple[Tensor, Tensor]:
    return _projected(x, w_gate), _projected(x, w_up)


@program_op
def swiglu_backward(d_out: Tensor, w_down: Tensor, gate: Tensor, activated: Tensor) -> tuple[Tensor, Tensor]:
    return _side_by_side(gate), _per_row(gate)


@program_op
def fp16_swiglu(
    x: Tensor, scale: Tensor, w_gate: Tensor, w_up: Tensor, gate_bias: Bias, up_bias: Bias
) -> tuple[Tensor, Tensor, Tensor]:
    return _projected(x, w_gate), _projected(x, w_up), _projected(x, w_up)


@program_op
def fp16_swiglu_backward(d_out: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _side_by_side(gate), _like(up), _per_row(up)


@program_op
def without_biases(overlap: Tensor, d_gate: Tensor, d_up: Tensor, gate_bias: Bias, up_bias: Bias) -> Tensor:
    return _like(overlap)


@program_op
def gate_up_backward(
    d_gate: Tensor, d_up: Tensor, w_gate: Tensor, w_up: Tensor,
    hidden: Tensor, gain: Tensor, rstd: Tensor, overlap: Tensor, d_stream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _like(hidden), _like(hidden, d_gate.dtype), _like(gain)


@program_op
def qkv_backward(
    d_q: Tensor, d_k: Tensor, d_v: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor,
    hidden: Tensor, gain: Tensor, rstd: Tensor, overlap: Tensor, d_stream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _like(hidden), _like(hidden, d_q.dtype), _like(gain)


@program_op
def qkv_rope(
    x: Tensor, scale: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor,
    q_bias: Bias, k_bias: Bias, v_bias: Bias, cos: Tensor, sin: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _projected(x, w_q), _projected(x, w_k), _projected(x, w_v)


@program_op
def rope_backward(
    d_rotated_q: Tensor, d_rotated_k: Tensor, d_v: Tensor, q: Tensor, k: Tensor, v: Tensor,
    q_bias: Bias, k_bias: Bias, v_bias: Bias, cos: Tensor, sin: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return _like(q), _like(k), _per_row(q)


@program_op
def qkv_norm_rope(
    x: Tensor, scale: Tensor, w_q: Tensor, w_k: Tensor, w_v: Tensor,
    q_bias: Bias, k_bias: Bias, v_bias: Bias, cos: Tensor, sin: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    return _projected(x, w_q), _projected(x, w_k), _projected(x, w_v), _projected(x, w_q), _projected(x, w_k)


@program_op
def norm_rope_backward(
    d_rotated_q: Tensor, d_rotated_k: Tensor, d_v: Tensor, raw_q: Tensor, raw_k: Tensor, v: Tensor,
    q_bias: Bias, k_bias: Bias, v_bias: Bias, cos: Tensor, sin: Tensor, q_gain: Tensor, k_gain: Tensor, eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    return _like(raw_q), _like(raw_k), _per_row(raw_q), _like(q_gain), _like(k_gain)


@program_op
def column_sums(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[-1:], dtype=torch.float32)


@program_op
def rescale(x: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    return _like(x, like.dtype)
