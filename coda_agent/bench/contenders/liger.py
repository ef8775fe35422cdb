"""cuBLAS, then Liger's kernel. Its backward kernels give other outputs than the tasks', so they take no part."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from liger_kernel.ops import cross_entropy, fused_add_rms_norm, rope, swiglu
from torch import Tensor

from coda_agent.bench.contenders import Entrant, Setup, operator


def enter(name: str, setup: Setup) -> Entrant:
    return operator(_OPERATORS, setup)


def _residual_rmsnorm(a: Tensor, w: Tensor, stream: Tensor, gain: Tensor, eps: float) -> Entrant:
    def run() -> Any:
        return fused_add_rms_norm.fused_add_rms_norm_forward(a @ w.T, stream, gain, eps, 0.0, "gemma")

    def outputs(result: Any) -> tuple[Tensor, ...]:
        normed, hidden, rstd, *_ = result
        return hidden, normed / rstd[:, None], rstd

    return Entrant({"": run}, outputs)


def _swiglu(a: Tensor, w_gate: Tensor, w_up: Tensor, r: Tensor | None = None) -> Entrant:
    def run() -> Any:
        x = _scaled(a, r)
        return swiglu.swiglu_forward(x @ w_gate.T, x @ w_up.T)

    return Entrant({"": run})


def _rope(a: Tensor, w: Tensor, cos: Tensor, sin: Tensor, r: Tensor | None = None) -> Entrant:
    """Liger's faster kernel pairs the halves of a head, so the weight's rows are put in that order."""
    rows, head = len(a), 2 * cos.shape[1]
    w = w.unflatten(0, (-1, head // 2, 2)).transpose(1, 2).flatten(0, 2)
    cos, sin = cos.repeat(1, 2)[None], sin.repeat(1, 2)[None]

    def run() -> Any:
        heads = (_scaled(a, r) @ w.T).view(1, rows, -1, head).transpose(1, 2)
        # It rotates queries and keys in one launch, and needs some of each: the keys are one spare head.
        return rope.rope_forward(heads, keys, cos, sin)[0]

    def outputs(heads: Tensor) -> tuple[Tensor]:
        return (heads[0].transpose(0, 1).unflatten(2, (2, -1)).transpose(2, 3).flatten(1),)

    keys = a.new_zeros(1, rows, 1, head).transpose(1, 2)
    return Entrant({"": run}, outputs)


def _cross_entropy(a: Tensor, w: Tensor, labels: Tensor, r: Tensor | None = None) -> Entrant:
    """The kernel itself, launched as Liger's wrapper does: that reads from the GPU, which no graph can hold."""
    block = min(cross_entropy.MAX_FUSED_SIZE, triton.next_power_of_2(len(w)))

    def run() -> Tensor:
        logits, loss = _scaled(a, r) @ w.T, torch.zeros(len(a), device=a.device)
        cross_entropy.liger_cross_entropy_kernel[(len(a),)](
            X_ptr=logits, X_stride=len(w), Y_ptr=labels, Y_stride=1, loss_ptr=loss, loss_stride=1,
            n_cols=len(w), n_non_ignore=len(a), sum_non_ignore_weight=len(a), ignore_index=-100, reduction="none",
            BLOCK_SIZE=block, num_warps=32, **_NO_EXTRAS,
        )  # fmt: skip
        return loss

    return Entrant({"": run}, lambda loss: (None, loss), "it gives the loss, but not the logsumexp")


def _scaled(a: Tensor, r: Tensor | None) -> Tensor:
    """Where Liger's RMSNorm would pass over the input, once."""
    return a if r is None else _scale(a, r)


@torch.compile(dynamic=False, fullgraph=True)
def _scale(a: Tensor, r: Tensor) -> Tensor:
    return (a * r[:, None]).to(a.dtype)


_NO_EXTRAS = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr", "softcap"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
    **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
    **dict.fromkeys(["HAS_WEIGHT", "HAS_SOFTCAPPING", "HAS_GRADIENTS"], False),
}
_OPERATORS: dict[str, Callable[..., Entrant]] = {
    "gemm_residual_rmsnorm": _residual_rmsnorm,
    "gemm_swiglu": _swiglu,
    "gemm_rmsnorm_swiglu": _swiglu,
    "gemm_rope": _rope,
    "gemm_rmsnorm_rope": lambda a, w, r, cos, sin: _rope(a, w, cos, sin, r),
    "gemm_cross_entropy": _cross_entropy,
    "gemm_rmsnorm_cross_entropy": lambda a, w, r, labels: _cross_entropy(a, w, labels, r),
}
