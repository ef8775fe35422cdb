"""The few calls of CUDA's driver API that load and launch a kernel. Names and numbers are those of `cuda.h`."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
FUNC_CACHE_PREFER_SHARED = 1
LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
TENSOR_MAP_INTERLEAVE_NONE, TENSOR_MAP_L2_PROMOTION_128B, TENSOR_MAP_FILL_ZERO = 0, 2, 0
TENSOR_MAP_BYTES = 128
DEFAULT_SHARED_BYTES = 48 * 1024
ERROR_NOT_READY = 600


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    """A Python int is passed as a C int, so anything wider needs its ctypes type."""
    if status := getattr(library(), name)(*arguments):
        raise error(name, status)


def error(function: str, status: int) -> RuntimeError:
    """It may come from an earlier kernel and have spoilt the context, so it has the type of PyTorch's CUDA errors."""
    found = c_char_p()
    library().cuGetErrorName(status, byref(found))
    name = found.value.decode() if found.value else f"error {status}"
    return RuntimeError(f"the CUDA driver's {function} failed with {name}")


def is_busy(stream: int) -> bool:
    status = library().cuStreamQuery(c_void_p(stream))
    if status not in (0, ERROR_NOT_READY):
        raise error("cuStreamQuery", status)
    return status == ERROR_NOT_READY


@functools.cache
def _primary_context(device_index: int) -> int | None:
    device, context = c_int(), c_void_p()
    call("cuDeviceGet", byref(device), device_index)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context.value


class Context:
    """PyTorch's context on a device. A thread that has not yet used the device, such as autograd's, has none."""

    def __init__(self, device_index: int) -> None:
        self._primary, self._found = _primary_context(device_index), (c_void_p * 1)()
        self._find = functools.partial(library().cuCtxGetCurrent, self._found)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._find()
        if self._found[0] == self._primary:
            return function(*arguments)
        call("cuCtxPushCurrent_v2", c_void_p(self._primary))
        try:
            return function(*arguments)
        finally:
            call("cuCtxPopCurrent_v2", self._found)


@functools.cache
def load_function(cubin: bytes, name: str, shared_bytes: int, device_index: int) -> c_void_p:
    """It is never unloaded, since a CUDA graph may still launch it."""
    module, function = c_void_p(), c_void_p()

    def load() -> None:
        call("cuModuleLoadData", byref(module), cubin)
        call("cuModuleGetFunction", byref(function), module, name.encode())
        if shared_bytes > DEFAULT_SHARED_BYTES:
            call("cuFuncSetCacheConfig", function, FUNC_CACHE_PREFER_SHARED)
        call("cuFuncSetAttribute", function, FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)

    Context(device_index).call(load)
    return function


def launch_config(grid: int, threads: int, shared_bytes: int, dependent: bool) -> LaunchConfig:
    """A kernel's clusters need no attribute: the driver takes their size from its `.reqnctapercluster`."""
    attribute = LaunchAttribute(LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    return LaunchConfig((grid, 1, 1), (threads, 1, 1), shared_bytes, None, ctypes.pointer(attribute), int(dependent))


def aligned_bytes(size: int) -> ctypes.Array[ctypes.c_char]:
    """Zeroed host memory, on the boundary that a tensor map needs."""
    memory = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % TENSOR_MAP_BYTES)


@functools.cache
def version() -> int:
    found = c_int()
    call("cuDriverGetVersion", byref(found))
    return found.value


class TensorMap:
    """Encodes a TMA descriptor, for tensors that differ only in their address. `tiling` is Triton's record of it."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], tiling: Mapping[str, Any]) -> None:
        rank, item = len(shape), tiling["elem_size"]
        self._encoded, self._address = aligned_bytes(TENSOR_MAP_BYTES), c_void_p()
        self._arguments = (
            self._encoded,
            TMA_DTYPE_DEVICE_TO_HOST[tiling["elem_type"]],
            rank,
            self._address,
            # The driver lists dimensions from the innermost, whose stride it leaves out.
            (c_uint64 * rank)(*shape[::-1]),
            (c_uint64 * rank)(*(stride * item for stride in strides[-2::-1])),
            (c_uint32 * rank)(*tiling["block_size"][::-1]),
            (c_uint32 * rank)(*[1] * rank),
            TENSOR_MAP_INTERLEAVE_NONE,
            tiling["swizzle"],
            TENSOR_MAP_L2_PROMOTION_128B,
            TENSOR_MAP_FILL_ZERO,
        )
        # With drivers up to 13.1, bit 85 must be cleared for tensors under 128 KB, as CUTLASS and Triton 3.7 do.
        span = 1 + item * sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self._needs_repair = span < 128 * 1024 and version() <= 13010
        self._words = (c_uint64 * 2).from_buffer(self._encoded)

    def at(self, address: int) -> bytes:
        self._address.value = address
        call("cuTensorMapEncodeTiled", *self._arguments)
        if self._needs_repair:
            self._words[1] &= ~(1 << 21)
        return self._encoded.raw
