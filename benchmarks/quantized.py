"""An 8192 x 8192 product with 4-bit and 8-bit weights, beside cuBLAS in bf16 and PyTorch's own 4-bit kernel.

    python -m benchmarks.quantized --compile 8      # optional: compile beforehand, in parallel
    python -m benchmarks.quantized --json quantized.json

Each contender is checked first. It then takes its copies of the weight in turn, so that none is in the L2 cache.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.quantized_common import COLD_BYTES, Row, Run, blank, check, compile_program, main, microseconds
from coda_agent.compiler import Kernel
from coda_agent.quantized import QuantizedTensor, quantize

WIDTH, GROUP = 8192, 128
FORMATS = {"int4": GROUP, "int8": "channel", "fp8": "channel"}
TOKENS = (1, 4, 8, 16, 64, 256, 4096)
PROGRAM = """
def kernel(x, w):
    with gemm(x, w.T) as acc:
        out = store(acc)
    return out
"""


def int4pack(weight: QuantizedTensor) -> tuple[Tensor, Tensor]:
    """The same weight for `torch._weight_int4pack_mm`, which computes `(code - 8) * scale + offset`."""
    codes, scales, zeros = weight.unpack()
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    offsets = (8 - zeros.to(scales.dtype)) * scales
    return packed, torch.stack([scales.T, offsets.T], -1).contiguous()


def int4pack_mm(x: Tensor, packed: Tensor, scales_and_offsets: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, packed, GROUP, scales_and_offsets)


def cold_copies(*tensors: Tensor) -> list[list[Tensor]]:
    count = 1 + COLD_BYTES // sum(tensor.nbytes for tensor in tensors)
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def measure(counts: Sequence[int], bandwidth: float) -> Iterator[Row]:
    weight = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda") / WIDTH**0.5
    held = {name: quantize(weight, name, group) for name, group in FORMATS.items()}
    int4, kernel = held["int4"], Kernel(PROGRAM)
    # Each one's function, copies of its weight's tensors, and the weight that they stand for.
    contenders: dict[str, tuple[Callable[..., Tensor], list[list[Tensor]], Tensor]] = {
        **{name: (kernel, cold_copies(w), w.dequantize()) for name, w in held.items()},
        "cuBLAS bf16": (torch.nn.functional.linear, cold_copies(weight), weight),
        "int4pack_mm": (int4pack_mm, cold_copies(*int4pack(int4)), int4.dequantize()),
    }
    for tokens in counts:
        x = torch.randn(tokens, WIDTH, dtype=torch.bfloat16, device="cuda")
        calls = {}
        for name, (function, copies, dense) in contenders.items():
            # With this many tokens, the activations alone drive a weight out of the cache.
            calls[name] = [partial(function, x, *tensors) for tensors in copies[: 1 + COLD_BYTES // (2 * x.nbytes)]]
            check(name, calls[name][0](), torch.mm(x, dense.T, out_dtype=torch.float32))
        us = microseconds(calls)
        yield {
            "tokens": tokens,
            **us,
            "int4's speed-up on cuBLAS": us["cuBLAS bf16"] / us["int4"],
            "on int4pack_mm": us["int4pack_mm"] / us["int4"],
            "% of copy bandwidth": 100 * (int4.nbytes + 2 * x.nbytes) / us["int4"] / bandwidth,
        }


def compilations(counts: Sequence[int]) -> list[Run]:
    return [
        partial(compile_program, PROGRAM, [blank(tokens, WIDTH)], [blank(WIDTH, WIDTH)], name, group)
        for name, group in FORMATS.items()
        for tokens in counts
    ]


if __name__ == "__main__":
    main(__doc__, TOKENS, compilations, measure)
