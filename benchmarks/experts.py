"""An expert layer with 4-bit and bf16 weights, beside PyTorch's grouped product and a plain Triton 4-bit kernel.

    python -m benchmarks.experts --compile 8      # optional: compile beforehand, in parallel
    python -m benchmarks.experts --json experts.json

All contenders hold the same values, and each is checked first. Routing is uniform. Successive calls go to other
experts, so that no weight is in the L2 cache.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import experts_triton
from benchmarks.quantized_common import COLD_BYTES, Row, Run, blank, check, compile_program, main, microseconds
from coda_agent.compiler import Kernel
from coda_agent.quantized import QuantizedTensor, quantize
from coda_agent.tasks import builtin_solution

WIDTH, HIDDEN, EXPERTS, CHOSEN, GROUP = 7168, 256, 256, 8, 64
TOKENS = (1, 16, 32, 64, 128, 256, 1024, 4096)
# Three weights of 4-bit codes, with a 16-bit scale and a 4-bit zero point a group.
EXPERT_BYTES = 3 * WIDTH * HIDDEN * (4 + (16 + 4) / GROUP) / 8


def expected(x: Tensor, ids: Tensor, weights: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The layer in fp32."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        token, slot = torch.where(ids == expert)
        gate, up = (x[token].float() @ w[expert].float().T for w in (w_gate, w_up))
        out.index_add_(0, token, (F.silu(gate) * up) @ w_down[expert].float().T * weights[token, slot, None])
    return out


def sort_rows(x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in their experts' order, where each expert's rows end, and where each row came from."""
    experts, order = ids.flatten().sort()
    every = torch.arange(EXPERTS, dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    return x.index_select(0, order // CHOSEN), ends, order


def grouped_layer(x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    rows, ends, order = sort_rows(x, ids)
    gate, up = F.grouped_mm(rows, w_gate_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, w_down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    # One kernel gathers, weights and sums.
    return F.embedding_bag(places.view_as(ids), results, mode="sum", per_sample_weights=weights.to(x.dtype))


def grouped_products(x: Tensor, ids: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Run:
    """The two products alone: what the grouped layer would take if all else were free."""
    rows, ends, _ = sort_rows(x, ids)
    hidden = rows[:, :HIDDEN].contiguous()
    return lambda: (F.grouped_mm(rows, w_gate_up.mT, offs=ends), F.grouped_mm(hidden, w_down.mT, offs=ends))


def routings(tokens: int) -> list[Tensor]:
    """One random routing under several numberings of the experts, each of which starts where the last left off."""
    touched, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(CHOSEN).indices.unique(return_inverse=True)
    calls, shuffled = 1 + math.ceil(COLD_BYTES / (len(touched) * EXPERT_BYTES)), torch.randperm(EXPERTS, device="cuda")
    return [shuffled[(ids + call * len(touched)) % EXPERTS].int() for call in range(calls)]


def random_weight(n: int, k: int) -> QuantizedTensor:
    return quantize(torch.randn(EXPERTS, n, k, dtype=torch.bfloat16, device="cuda") / k**0.5, "int4", GROUP)


def measure(counts: Sequence[int], bandwidth: float) -> Iterator[Row]:
    int4 = [random_weight(HIDDEN, WIDTH), random_weight(HIDDEN, WIDTH), random_weight(WIDTH, HIDDEN)]
    dense = [weight.dequantize() for weight in int4]
    joined = [torch.cat(dense[:2], 1), dense[2]]
    gate, up, down = (weight.unpack() for weight in int4)
    gate_up = [torch.cat(parts, 1) for parts in zip(gate, up, strict=True)]
    layers = {
        "int4": (Kernel(builtin_solution("moe_int4")), int4),
        "bf16": (Kernel(builtin_solution("moe_bf16")), dense),
        "grouped bf16": (grouped_layer, joined),
        "Triton int4": (experts_triton.layer, [experts_triton.pack(*gate_up), experts_triton.pack(*down)]),
    }
    for tokens in counts:
        x, every = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device="cuda"), routings(tokens)
        weights = torch.randn(tokens, CHOSEN, device="cuda").softmax(-1)
        calls = {name: [partial(layer, x, ids, weights, *w) for ids in every] for name, (layer, w) in layers.items()}
        right = expected(x, every[0], weights, *dense)
        for name in layers:
            check(name, calls[name][0](), right)
        us = microseconds(calls | {"grouped products alone": [grouped_products(x, ids, *joined) for ids in every]})
        touched = len(every[0].unique())
        moved = touched * EXPERT_BYTES + 2 * x.nbytes + every[0].nbytes + weights.nbytes
        yield {
            "tokens": tokens,
            "experts used": touched,
            "MB to move": moved / 1e6,
            **us,
            "int4's % of copy bandwidth": 100 * moved / us["int4"] / bandwidth,
            "speed-up on grouped": us["grouped bf16"] / us["int4"],
            "on its products": us["grouped products alone"] / us["int4"],
            "on Triton": us["Triton int4"] / us["int4"],
        }


def compilations(counts: Sequence[int]) -> list[Run]:
    weights = [blank(EXPERTS, HIDDEN, WIDTH), blank(EXPERTS, HIDDEN, WIDTH), blank(EXPERTS, WIDTH, HIDDEN)]
    ours = [
        partial(
            compile_program,
            builtin_solution(name),
            [blank(tokens, WIDTH), *(blank(tokens, CHOSEN, dtype=dtype) for dtype in (torch.int32, torch.float32))],
            weights,
            *quantization,
        )
        for name, *quantization in [("moe_int4", "int4", GROUP), ("moe_bf16",)]
        for tokens in counts
    ]
    return ours + experts_triton.compilations(counts, CHOSEN, EXPERTS, WIDTH, HIDDEN)


if __name__ == "__main__":
    main(__doc__, TOKENS, compilations, measure)
