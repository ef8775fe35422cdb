"""QuACK's fused products."""

from collections.abc import Callable
from typing import Any

import torch
from quack import gemm_interface as quack
from torch import Tensor

from coda_agent.bench.contenders import Entrant, Setup
from coda_agent.bench.contenders.cute import gate_up_and_activation, interleaved, tuned


def enter(name: str, setup: Setup) -> Entrant:
    return tuned(quack, _OPERATORS, setup)


def _residual_rmsnorm(a: Tensor, w: Tensor, stream: Tensor, gain: Tensor, eps: float) -> Entrant:
    def run() -> tuple[Tensor, ...]:
        hidden = torch.empty_like(stream)
        return hidden, *quack.gemm_rms(a, w.T, stream, gain, premult_out=hidden, eps=eps)

    return Entrant({"": run})


def _rmsnorm(a: Tensor, w: Tensor, r: Tensor) -> Entrant:
    return Entrant({"": lambda: quack.gemm_norm_act(a, w.T, r)[1]})


def _swiglu(a: Tensor, w_gate: Tensor, w_up: Tensor) -> Entrant:
    w = interleaved(w_gate, w_up, 0)
    return Entrant({"": lambda: quack.gemm_act(a, w.T, activation="swiglu")}, gate_up_and_activation)


def _rmsnorm_swiglu(a: Tensor, w_gate: Tensor, w_up: Tensor, r: Tensor) -> Entrant:
    w = interleaved(w_gate, w_up, 0)
    return Entrant(
        {"": lambda: quack.gemm_norm_act(a, w.T, r, activation="swiglu", store_preact=True)}, gate_up_and_activation
    )


def _swiglu_backward(dy: Tensor, w_down: Tensor, gate: Tensor, up: Tensor) -> Entrant:
    gate_up = interleaved(gate, up, 1)

    def run() -> Any:
        return quack.gemm_dact(dy, w_down, gate_up, "swiglu", colvec_reduce=True, dynamic_scheduler=False)

    def outputs(result: tuple[Tensor, ...]) -> tuple[Tensor | None, ...]:
        d_gate, d_up, activated = gate_up_and_activation((result[0], result[1]))
        return d_up, d_gate, activated, None

    return Entrant({"": run}, outputs, "its row sum is of d * silu(gate) * up, which takes a product fewer than q")


_OPERATORS: dict[str, Callable[..., Entrant]] = {
    "gemm_residual_rmsnorm": _residual_rmsnorm,
    "gemm_rmsnorm": _rmsnorm,
    "gemm_swiglu": _swiglu,
    "gemm_rmsnorm_swiglu": _rmsnorm_swiglu,
    "gemm_swiglu_backward": _swiglu_backward,
}
