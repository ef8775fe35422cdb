"""A 4-bit expert layer in plain Triton, in the usual style of a fused MoE kernel, as a rival to time.

Rows are sorted by expert into padded tiles. One kernel, launched twice, gathers a tile's rows and widens its weights.
Both launches are tuned for each number of tokens.
"""

# Triton reads a parameter's annotation as part of the kernel's signature.
# ruff: noqa: ANN001, ANN202

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

GROUP = tl.constexpr(64)

CONFIGS = [
    triton.Config({"BLOCK_N": columns, "SWAP": swap}, num_warps=warps, num_stages=stages)
    for columns, swap, warps, stages in [
        (16, False, 2, 5),
        (32, False, 4, 4),
        (64, False, 4, 3),
        (128, False, 4, 3),
        (64, True, 4, 3),
        (64, True, 4, 5),
        (128, True, 4, 3),
        (128, True, 8, 3),
    ]
]


@dataclass(frozen=True)
class Weights:
    codes: Tensor  # [E, N, K / 2]: a byte holds the same place in two neighbouring groups
    scales: Tensor  # [E, K / GROUP, N]
    zeros: Tensor


def pack(codes: Tensor, scales: Tensor, zeros: Tensor) -> Weights:
    low, high = codes.unflatten(-1, (-1, 2, GROUP.value)).unbind(-2)
    return Weights((low | high << 4).flatten(-2), scales.mT.contiguous(), zeros.mT.contiguous())


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _sort(ids, rows, owners, pairs, tiles, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, CHUNK: tl.constexpr):
    """A program lists one expert's rows, padded with -1, and marks its tiles. Tiles that no expert needs get -1."""
    expert, lanes, bins = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, EXPERTS)
    counts = tl.zeros([EXPERTS], tl.int32)
    for start in range(0, pairs, CHUNK):
        inside = start + lanes < pairs
        counts += tl.histogram(tl.load(ids + start + lanes, inside, 0).to(tl.int32), EXPERTS, inside)
    needed = tl.cdiv(counts, BLOCK_M)
    first, last = tl.sum(needed * (bins < expert)), tl.sum(needed * (bins <= expert))
    place = first * BLOCK_M
    for start in range(0, pairs, CHUNK):
        mine = (tl.load(ids + start + lanes, start + lanes < pairs, -1) == expert).to(tl.int32)
        tl.store(rows + place + tl.cumsum(mine) - 1, start + lanes, mine == 1)
        place += tl.sum(mine)
    padding = place + tl.arange(0, BLOCK_M)
    tl.store(rows + padding, -1, padding < last * BLOCK_M)
    for tile in range(first, last):
        tl.store(owners + tile, expert)
    for tile in range(tl.sum(needed) + expert, tiles, EXPERTS):
        tl.store(owners + tile, -1)


@triton.jit
def _add_group(acc, x, codes, scales, zeros, SWAP: tl.constexpr):
    # 0x4300 is 128 in bf16, whose lowest bit counts ones.
    shifted = (codes.to(tl.uint16) | 0x4300).to(tl.bfloat16, bitcast=True)
    w = (shifted - (tl.load(zeros) + 128).to(tl.bfloat16)[:, None]) * tl.load(scales)[:, None]
    return tl.dot(w, x.T, acc) if SWAP else tl.dot(x, w.T, acc)


@triton.jit
def _add_two_groups(acc, x_low, x_high, codes, scales, zeros, N: tl.constexpr, SWAP: tl.constexpr):
    both = tl.load(codes)
    acc = _add_group(acc, x_low, both & 15, scales, zeros, SWAP)
    return _add_group(acc, x_high, both >> 4, scales + N, zeros + N, SWAP)


@triton.autotune(CONFIGS, ["pairs", "N"], do_bench=partial(triton.testing.do_bench, warmup=1, rep=4))
@triton.jit(do_not_specialize=["pairs"])
def _product(
    x, codes, scales, zeros, weights, out, rows, owners, pairs,
    N: tl.constexpr, K: tl.constexpr, SHARED_BY: tl.constexpr, GATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """Gated, it is SwiGLU of the two halves of the weight's N rows. Otherwise each row takes its routing weight."""
    WIDTH: tl.constexpr = N // 2 if GATED else N
    tile, across = tl.program_id(0) // (WIDTH // BLOCK_N), tl.program_id(0) % (WIDTH // BLOCK_N)
    expert = tl.load(owners + tile).to(tl.int64)
    if expert < 0:
        return
    row = tl.load(rows + tile * BLOCK_M + tl.arange(0, BLOCK_M))
    column, depth, real = across * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, GROUP), row[:, None] >= 0
    x += (row // SHARED_BY)[:, None] * K + depth
    codes += (expert * N + column[:, None]) * (K // 2) + depth
    group = expert * (K // GROUP) * N + column
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32) if SWAP else tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = acc
    for step in range(K // (2 * GROUP)):
        low, high = tl.load(x + 2 * step * GROUP, real, 0), tl.load(x + (2 * step + 1) * GROUP, real, 0)
        at, w = group + 2 * step * N, codes + step * GROUP
        acc = _add_two_groups(acc, low, high, w, scales + at, zeros + at, N, SWAP)
        if GATED:
            up = _add_two_groups(up, low, high, w + WIDTH * (K // 2), scales + at + WIDTH, zeros + at + WIDTH, N, SWAP)
    if GATED:
        acc = acc * tl.sigmoid(acc) * up
    result = acc.T if SWAP else acc
    if not GATED:
        result *= tl.load(weights + row[:, None], real)
    tl.store(out + row[:, None] * WIDTH + column, result, real)


def tile_rows(pairs: int, experts: int) -> int:
    """Twice an expert's mean load, so that most experts have one tile."""
    return min(max(triton.next_power_of_2(triton.cdiv(2 * pairs, experts)), 16), 64)


def layer(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Weights, down: Weights) -> Tensor:
    (tokens, chosen), pairs, experts = ids.shape, ids.numel(), len(down.codes)
    height = tile_rows(pairs, experts)
    tiles = pairs // height + min(pairs, experts)
    rows, owners = (ids.new_empty(size, dtype=torch.int32) for size in (tiles * height, tiles))
    _sort[(experts,)](ids, rows, owners, pairs, tiles, experts, height, min(triton.next_power_of_2(pairs), 2048))

    def product(left: Tensor, w: Weights, gated: bool) -> Tensor:
        n = w.codes.shape[1]
        out = left.new_empty(pairs, n // 2 if gated else n)
        launch = _product[lambda config: (tiles * out.shape[1] // config["BLOCK_N"],)]
        sizes = (pairs, n, left.shape[1], chosen if gated else 1, gated, height)
        launch(left, w.codes, w.scales, w.zeros, weights, out, rows, owners, *sizes)
        return out

    return product(product(x, gate_up, True), down, False).view(tokens, chosen, -1).sum(1)


def compilations(counts: Sequence[int], chosen: int, experts: int, width: int, hidden: int) -> list[Callable[[], None]]:
    """A job for each kernel that tuning will run."""
    heights = {tile_rows(tokens * chosen, experts) for tokens in counts}
    products = [(2 * hidden, width, chosen, True), (width, hidden, 1, False)]
    return [
        partial(_compile, (*sizes, height), config.all_kwargs())
        for height in sorted(heights)
        for sizes in products
        for config in CONFIGS
    ]


def _compile(sizes: Sequence[int], options: dict[str, int]) -> None:
    half, byte, number = torch.bfloat16, torch.uint8, torch.int32
    _product.fn.warmup(half, byte, half, byte, torch.float32, half, number, number, 1, *sizes, grid=(1,), **options)
