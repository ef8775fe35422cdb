"""A block that only stores one product, as a call of cuBLAS. It is one more plan for the tuner to time."""

from dataclasses import dataclass

import torch

from coda_agent.compiler.memory import Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import ir
from coda_agent.primitives.mainloops import Product

PLAN = Plan("cublas", 0, 0, 0, 0, 0)
MOST_ELEMENTS = 2**31 - 1  # of one matrix, with the gaps between its rows: cuBLAS's sizes are 32-bit


@dataclass(frozen=True)
class Gemm:
    """`out = left @ right.T`. Each is [1, rows, columns]. The rows of `out` are contiguous."""

    left: Strided
    right: Strided
    out: Strided


def suits(work: Workload) -> bool:
    block = work.block
    plain = type(block.mainloop) is Product and block.batch == 1 and not block.quantized and block.hints == ir.Hints()
    if work.target.backend != "cuda" or not plain or len(block.terms) != 1 or len(block.results) != 1:
        return False
    if not block.stores or block.stores[0].value.op is not ir.ACCUMULATOR:
        return False
    gemm = emit(work)
    dtype, tensors = gemm.left.dtype, (gemm.left, gemm.right, gemm.out)
    typed = dtype.itemsize == 2 and gemm.right.dtype == dtype and gemm.out.dtype in (dtype, torch.float32)
    small = all(max(x.shape[1] * x.strides[1], x.shape[2] * x.strides[2]) <= MOST_ELEMENTS for x in tensors)
    return typed and small and work.operands_suit_tma and gemm.out.suits_tma


def emit(work: Workload) -> Gemm:
    (loop,), (store,) = work.loops, work.block.stores
    return Gemm(loop.left, loop.rights[0], work.memory.find_writable(store.target).in_batches(1))
