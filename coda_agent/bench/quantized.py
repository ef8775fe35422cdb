"""`bench quantized`: products with 4-bit and 8-bit weights, and a layer of experts, beside PyTorch's kernels.

A contender is a list of calls that read different weights, so that none of them stays in the L2 cache.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_agent.bench.check import Wrong
from coda_agent.bench.figures import Row, Tables, fill_caches
from coda_agent.compiler import Kernel, Target, precompile
from coda_agent.compiler.runtime.timer import race
from coda_agent.evaluator.machine import Machine
from coda_agent.primitives import parse, verify
from coda_agent.quantized import QuantizedTensor, quantize
from coda_agent.quantized.formats import Format, Group
from coda_agent.tasks import builtin_solution, draw, load_task, meta_arguments

WIDTH, GROUP = 8192, 128
FORMATS: dict[Format, Group] = {"int4": GROUP, "nf4": 64, "int8": "channel", "fp8": "channel"}
TOKENS, LAYER_TOKENS = (1, 16, 128, 256, 512, 1024, 4096, 16384), (1, 16, 256, 4096)
CUBLAS = "cuBLAS bf16"
# An input's gradient. Like the product's own, its program is the same for every format.
ALONG_N = "def kernel(dy, w):\n    with gemm(dy, w) as acc:\n        dx = store(acc)\n    return dx\n"
LAYER = {"D": 7168, "H": 256, "E": 256, "k": 8}
COLD_BYTES = 256 << 20  # read between two uses of a weight: five times an H100's L2 cache
BURST = 0.01
TOLERANCE = 0.015  # of any one row's norm. A few roundings to bf16 cost about a third of that

Calls = Mapping[str, Sequence[Callable[[], Tensor]]]


def measure(machine: Machine, counts: Sequence[int]) -> Tables:
    target, counts, layer_counts = Target.of(machine.device), counts or TOKENS, counts or LAYER_TOKENS
    jobs = [partial(_compile_layer, name, count, target) for name in ("moe_int4", "moe_bf16") for count in layer_counts]
    jobs += [partial(_compile_products, name, count, target) for name in FORMATS for count in counts]
    fill_caches(jobs)
    torch.manual_seed(0)
    with machine.lock.exclusive():
        rate = _copy_rate(machine)
        along_k, along_n = (list(_products(machine, counts, rate, along_n)) for along_n in (False, True))
        layers = list(_layers(machine, layer_counts, rate))
    return {
        f"Microseconds for a product with {WIDTH} x {WIDTH} weights; a copy moves {rate / 1e6:.2f} TB/s": along_k,
        "Microseconds for its input's gradient": along_n,
        "Microseconds for a layer of width {D}, with {k} of {E} experts of width {H}".format(**LAYER): layers,
    }


def _held(weight: Tensor, format: Format) -> QuantizedTensor:
    return quantize(weight, format, FORMATS[format], nested=format == "nf4")


def _compile_products(format: Format, tokens: int, target: Target) -> None:
    x, weight = (torch.empty(rows, WIDTH, dtype=torch.bfloat16, device="meta") for rows in (tokens, WIDTH))
    for source in (builtin_solution("gemm_int4"), ALONG_N):
        precompile(verify(parse(source), arguments := [x, _held(weight, format)]), arguments, target)


def _compile_layer(task: str, tokens: int, target: Target) -> None:
    arguments = meta_arguments(load_task(task), LAYER | {"T": tokens})
    precompile(verify(parse(builtin_solution(task)), arguments), arguments, target)


def _microseconds(calls: Calls, machine: Machine, right: Mapping[str, Tensor]) -> dict[str, float]:
    """Each contender's time, once the first call of each in `right` has given that result."""
    for name, expected in right.items():
        error = ((calls[name][0]() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
        if not error <= TOLERANCE:
            raise Wrong(f"{name} is wrong at {len(expected)} tokens: a row is off by {error:.3g} of its norm")
    assert machine.clock
    return {name: timing.us for name, timing in race(calls, machine.clock, BURST).items()}


def _copy_rate(machine: Machine) -> float:
    """The bytes read and written in a microsecond, by the faster of the driver's copy and a kernel's."""
    source, target = torch.randn(2, COLD_BYTES, device=machine.device)
    ways = {"driver": [partial(target.copy_, source)], "kernel": [partial(torch.neg, source, out=target)]}
    return 2 * source.nbytes / min(_microseconds(ways, machine, {}).values())


def _products(machine: Machine, counts: Sequence[int], rate: float, along_n: bool) -> Iterator[Row]:
    weight = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device=machine.device) / WIDTH**0.5
    held = {name: _held(weight, name) for name in FORMATS}
    int4, kernel = held["int4"], Kernel(ALONG_N if along_n else builtin_solution("gemm_int4"))
    # Each one's function, copies of its weight's tensors, and the weight that they stand for.
    contenders: dict[str, tuple[Callable[..., Tensor], list[list[Tensor]], Tensor]] = {
        **{name: (kernel, _cold_copies(w), w.dequantize()) for name, w in held.items()},
        CUBLAS: (torch.mm if along_n else F.linear, _cold_copies(weight), weight),
    }
    if not along_n:
        contenders["int4pack_mm"] = _int4pack_mm, _cold_copies(*_int4pack(int4)), int4.dequantize()
    for tokens in counts:
        x = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device=machine.device)
        turns = 1 + COLD_BYTES // (2 * x.nbytes)  # many tokens drive a weight out of the cache by themselves
        calls = {name: [partial(f, x, *w) for w in copies[:turns]] for name, (f, copies, _) in contenders.items()}
        right = {name: x.float() @ (w if along_n else w.T).float() for name, (*_, w) in contenders.items()}
        us = _microseconds(calls, machine, right)
        row: Row = {"tokens": tokens, **us, f"nf4 over {CUBLAS}": us[CUBLAS] / us["nf4"]}
        yield row | _of_int4(us, [name for name in us if name not in held], int4.nbytes + 2 * x.nbytes, rate)


def _of_int4(us: Mapping[str, float], rivals: Sequence[str], least_bytes: float, rate: float) -> Row:
    speedups: Row = {f"int4 over {rival}": us[rival] / us["int4"] for rival in rivals}
    return speedups | {"int4, % of a copy's rate": 100 * least_bytes / us["int4"] / rate}


def _cold_copies(*tensors: Tensor) -> list[list[Tensor]]:
    count = 1 + COLD_BYTES // sum(tensor.nbytes for tensor in tensors)
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def _int4pack(weight: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """The same weight for `torch._weight_int4pack_mm`, which computes `(code - 8) * scale + offset`."""
    codes, scales, zeros = weight.unpack()
    assert zeros is not None
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    offsets = (8 - zeros.to(scales.dtype)) * scales
    return packed, torch.stack([scales.T, offsets.T], -1).contiguous()


def _int4pack_mm(x: Tensor, packed: Tensor, scales_and_offsets: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, packed, GROUP, scales_and_offsets)


def _layers(machine: Machine, counts: Sequence[int], rate: float) -> Iterator[Row]:
    task, experts, chosen, device = load_task("moe_int4"), LAYER["E"], LAYER["k"], machine.device
    int4: Sequence[Any] = draw(task, LAYER | {"T": 1}, device=device)[3:]
    dense, expert_bytes = [w.dequantize() for w in int4], sum(w.nbytes for w in int4) / experts
    layers: dict[str, tuple[Callable[..., Tensor], Sequence[Tensor]]] = {
        "int4": (Kernel(builtin_solution("moe_int4")), int4),
        "bf16": (Kernel(builtin_solution("moe_bf16")), dense),
        "grouped bf16": (_grouped_layer, [torch.cat(dense[:2], 1), dense[2]]),
    }
    for tokens in counts:
        x = torch.randn(tokens, LAYER["D"], dtype=torch.bfloat16, device=device)
        shares = torch.randn(tokens, chosen, device=device).softmax(-1)
        # One uniform routing, under several numberings of the experts. Each starts where the last left off.
        used, ids = torch.rand(tokens, experts, device=device).topk(chosen).indices.unique(return_inverse=True)
        turns, order = 1 + math.ceil(COLD_BYTES / (len(used) * expert_bytes)), torch.randperm(experts, device=device)
        routings = [order[(ids + turn * len(used)) % experts].int() for turn in range(turns)]
        calls = {name: [partial(f, x, ids, shares, *w) for ids in routings] for name, (f, w) in layers.items()}
        (right,) = task.reference(x.float(), routings[0], shares, *(w.float() for w in dense))
        us = _microseconds(calls, machine, dict.fromkeys(layers, right))
        least_bytes = len(used) * expert_bytes + 2 * x.nbytes + routings[0].nbytes + shares.nbytes
        yield {"tokens": tokens, "experts used": len(used), **us} | _of_int4(us, ["grouped bf16"], least_bytes, rate)


def _grouped_layer(x: Tensor, ids: Tensor, shares: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    """Leaner than the task's baseline: one product has gate and up, and one kernel gathers, weights and sums."""
    experts, order = ids.flatten().sort()
    every = torch.arange(len(w_down), dtype=ids.dtype, device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = F.grouped_mm(x.index_select(0, order // ids.shape[1]), w_gate_up.mT, offs=ends).chunk(2, -1)
    results = F.grouped_mm(F.silu(gate) * up, w_down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return F.embedding_bag(places.view_as(ids), results, mode="sum", per_sample_weights=shares.to(x.dtype))
