"""Calls the cuBLAS that PyTorch has loaded. Names and numbers are those of `cublas_api.h`.

`torch.mm` would let cuBLAS round partial sums to 16 bits, unless a setting of the whole process forbids it.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import torch

from coda_agent.compiler.emit.kernels import Gemm
from coda_agent.compiler.memory import Strided
from coda_agent.compiler.runtime.launcher import Launcher, Values

TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
OP_N, OP_T = 0, 1
COMPUTE_32F, GEMM_DEFAULT_TENSOR_OP = 68, 99
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16


@functools.cache
def library() -> Any:
    """A name is also looked for in the libraries that this one needs."""
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))


def launcher(gemm: Gemm) -> Launcher:
    """cuBLAS's matrices are column-major, so it is asked for the transpose: `out.T = right @ left.T`."""
    (_, rows, depth), columns, cublas = gemm.left.shape, gemm.right.shape[1], library()
    operations = OP_T if gemm.right.suits_tma else OP_N, OP_N if gemm.left.suits_tma else OP_T
    right, left, out = map(_Matrix, (gemm.right, gemm.left, gemm.out))
    arguments = (
        *(*operations, columns, rows, depth),
        *(byref(c_float(1)), *right.arguments, *left.arguments, byref(c_float(0)), *out.arguments),
        *(COMPUTE_32F, GEMM_DEFAULT_TENSOR_OP),
    )
    mode = c_int()

    def launch(values: Values) -> None:
        for matrix in (right, left, out):
            matrix.address.value = values[matrix.slot] + matrix.offset
        handle = c_void_p(torch._C._cuda_getCurrentBlasHandle())  # this thread's, on the current stream
        cublas.cublasGetMathMode(handle, byref(mode))
        cublas.cublasSetMathMode(handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)
        status = cublas.cublasGemmEx(handle, *arguments)
        cublas.cublasSetMathMode(handle, mode)
        if status:
            raise RuntimeError(f"cublasGemmEx failed with status {status}")

    return launch


class _Matrix:
    def __init__(self, tensor: Strided) -> None:
        self.slot, self.offset, self.address = tensor.slot, tensor.offset, c_void_p()
        stored = tensor if tensor.suits_tma else tensor.transposed()
        pitch = stored.strides[1] if stored.shape[1] > 1 else stored.shape[2]  # one row may have any stride
        self.arguments = self.address, TYPES[tensor.dtype], pitch
