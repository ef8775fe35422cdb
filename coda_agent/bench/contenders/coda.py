"""The fused products of coda-kernels, the code of the CODA paper."""

from collections.abc import Callable

import torch
from coda.core.gemm import functional as coda
from torch import Tensor

from coda_agent.bench.contenders import Entrant, Setup
from coda_agent.bench.contenders.cute import gate_up_and_activation, interleaved, tuned

_ROPE_BASE = 10000.0  # as in the task


def enter(name: str, setup: Setup) -> Entrant:
    return tuned(coda, _OPERATORS, setup)


def _swiglu(a: Tensor, w_gate: Tensor, w_up: Tensor) -> Entrant:
    w = interleaved(w_gate, w_up, 0)
    return Entrant({"": lambda: coda.gemm_swiglu(a, w.T)}, gate_up_and_activation)


def _rope(a: Tensor, w: Tensor, cos: Tensor, sin: Tensor) -> Entrant:
    """It takes a frequency for each column, and turns the other way."""
    head = 2 * cos.shape[1]
    positions = torch.arange(len(a), dtype=torch.int32, device=a.device)
    frequencies = -(_ROPE_BASE ** (-torch.arange(0, head, 2, device=a.device) / head))
    frequencies = frequencies.repeat_interleave(2).repeat(len(w) // head)
    note = "it computes the sines and cosines that the others read from tables"
    return Entrant({"": lambda: coda.gemm_rope(a, w.T, positions, frequencies)}, note=note)


def _cross_entropy(a: Tensor, w: Tensor, labels: Tensor) -> Entrant:
    labels = labels.int()
    return Entrant(
        {"": lambda: coda.gemm_lse_select_logits(a, w.T, labels, ignore_index=-100, return_lse=True)},
        lambda result: (result[1], result[0]),
    )


_OPERATORS: dict[str, Callable[..., Entrant]] = {
    "gemm_swiglu": _swiglu,
    "gemm_rope": _rope,
    "gemm_cross_entropy": _cross_entropy,
}
