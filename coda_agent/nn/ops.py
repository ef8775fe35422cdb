"""An op for each program of the block. `programs/` gives its parameters and computes its outputs.

The function beside each name only describes those outputs, for `torch.compile`, given the arguments `a` by name. An
argument named `like` gives its dtype to an output, and is not read.
"""

import torch
from torch import Tensor

from coda_agent.nn.launching import program_op


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _side_by_side(x: Tensor) -> Tensor:
    return x.new_empty((x.flatten(0, -2).shape[0], 2 * x.shape[-1]))


def _projected(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in weights]


begin_norm = program_op("begin_norm", lambda a: [_like(a.hidden, a.like.dtype), _per_row(a.hidden)])
norm = program_op("norm", lambda a: [_like(a.hidden, a.like.dtype), _per_row(a.hidden)])
norm_backward = program_op("norm_backward", lambda a: [_like(a.hidden), _like(a.gain)])
residual = program_op("residual", lambda a: [_like(a.stream)])
residual_begin_norm = program_op(
    "residual_begin_norm", lambda a: [_like(a.stream), _like(a.stream, a.x.dtype), _per_row(a.stream)]
)

swiglu = program_op("swiglu", lambda a: _projected(a.x, a.w_gate, a.w_up))
swiglu_backward = program_op("swiglu_backward", lambda a: [_side_by_side(a.gate), _per_row(a.gate)])
fp16_swiglu = program_op("fp16_swiglu", lambda a: _projected(a.x, a.w_gate, a.w_up, a.w_up))
fp16_swiglu_backward = program_op(
    "fp16_swiglu_backward", lambda a: [_side_by_side(a.gate), _like(a.up), _per_row(a.up)]
)
without_biases = program_op("without_biases", lambda a: [_like(a.overlap)])
gate_up_backward = program_op(
    "gate_up_backward", lambda a: [_like(a.hidden), _like(a.hidden, a.d_gate.dtype), _like(a.gain)]
)

qkv_rope = program_op("qkv_rope", lambda a: _projected(a.x, a.w_q, a.w_k, a.w_v))
qkv_norm_rope = program_op("qkv_norm_rope", lambda a: _projected(a.x, a.w_q, a.w_k, a.w_v, a.w_q, a.w_k))
rope_backward = program_op("rope_backward", lambda a: [_like(a.q), _like(a.k), _per_row(a.q)])
norm_rope_backward = program_op(
    "norm_rope_backward",
    lambda a: [_like(a.raw_q), _like(a.raw_k), _per_row(a.raw_q), _like(a.q_gain), _like(a.k_gain)],
)
qkv_backward = program_op("qkv_backward", lambda a: [_like(a.hidden), _like(a.hidden, a.d_q.dtype), _like(a.gain)])

column_sums = program_op("column_sums", lambda a: [a.x.new_empty(a.x.shape[-1:], dtype=torch.float32)])
rescale = program_op("rescale", lambda a: [_like(a.x, a.like.dtype)])
restore_rows = program_op("restore_rows", lambda a: [_like(a.moved, a.like.dtype)])
