"""A block that only stores one product, as a call of cuBLAS. It is one more plan for the tuner to time."""

import torch

from coda_agent.compiler.emit.kernels import Gemm, KernelKind
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.ir import ACCUMULATOR, Block, Hints
from coda_agent.primitives.mainloops import Product

PLAN = Plan("cublas", 0, 0, 0, 0, 0)
MOST_ELEMENTS = 2**31 - 1  # of one matrix, with the gaps between its rows: cuBLAS's sizes are 32-bit


def _is_bare(block: Block) -> bool:
    plain = type(block.mainloop) is Product and block.batch == 1 and not block.quantized and block.hints == Hints()
    stored = [store.value.op for store in block.stores]
    return plain and len(block.terms) == 1 and stored == [ACCUMULATOR] and not block.reductions and not block.counts


def _obstacle(work: Workload) -> str:
    if work.target.backend != "cuda":
        return f"{work.target.name} has no cuBLAS"
    gemm = _emit(work, PLAN)
    dtype = gemm.left.dtype
    if dtype.itemsize != 2 or gemm.out.dtype not in (dtype, torch.float32):
        return "its operands are not 16-bit, or its result has neither their dtype nor fp32"
    if any(max(x.shape[1] * x.strides[1], x.shape[2] * x.strides[2]) > MOST_ELEMENTS for x in gemm.tensors):
        return "a matrix is too large for cuBLAS"
    return "" if work.operands_suit_tma and gemm.out.suits_tma else "a matrix is not aligned"


def _emit(work: Workload, plan: Plan) -> Gemm:
    (loop,), (store,) = work.loops, work.block.stores
    return Gemm(loop.left, loop.rights[0], work.memory.find_writable(store.target).in_batches(1))


CUBLAS = KernelKind(_is_bare, lambda work: [PLAN], _emit, _obstacle)
