"""Turns generated source into machine code, with or without the GPU that it is for."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import struct
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, cast

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITFunction, mangle_type

from coda_agent.compiler import device
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import cache, hooks, ptx, workers
from coda_agent.errors import CompilerError, MachineError

if TYPE_CHECKING:  # the workers import this module, and no PyTorch
    from coda_agent.compiler.toolchain.emitted import Descriptor, Emitted, Parameter

# The interpreter patches Triton's language while it runs, so nothing may compile meanwhile.
TRITON_LANGUAGE = threading.RLock()
_FRONT_END = threading.RLock()
_EXECUTABLE = 4  # ELF's SHF_EXECINSTR
_REWRITER = cache.digest(Path(ptx.__file__).read_bytes())


@dataclass(frozen=True)
class Resources:
    registers: int  # for each thread, at launch
    spill_bytes: int
    shared_bytes: int
    serialized_wgmma: bool
    code_bytes: int


def tensor_descriptor(descriptor: Descriptor) -> TensorDescriptor:
    """Triton's record of its type and geometry. The launcher supplies the address."""
    import torch

    tensor, (rows, columns) = descriptor.tensor, descriptor.box
    (batch, height, width), (batch_stride, row_stride, _) = tensor.shape, tensor.strides
    # A dimension of one entry may have any stride, but TMA wants an aligned one all the same.
    row_stride = row_stride if height > 1 else -(-width // 8) * 8
    if batch == 1 or batch_stride == 0:
        batch, batch_stride = 1, height * row_stride
    layout = NVMMASharedLayout(descriptor.swizzle, 8 * tensor.dtype.itemsize, rank=3)
    base = torch.empty(0, dtype=tensor.dtype, device="meta")
    return TensorDescriptor(base, [batch, height, width], [batch_stride, row_stride, 1], [1, rows, columns], layout)


@functools.lru_cache(maxsize=1024)
def import_kernel(source: str) -> Any:
    """Triton reads a kernel's source back from its file, so there has to be one."""
    path = cache.entry("kernels", source, ".py")
    if cache.read(path) != source.encode():
        cache.write(path, source)
    spec = importlib.util.spec_from_file_location("coda_kernel", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), module.__dict__)
    return module.kernel


def compile_all(kernels: Sequence[Emitted], target: Target) -> list[Any]:
    """Compile side by side. The results are kept on disk."""
    requests = [_request(kernel, target) for kernel in kernels]
    workers.finish(_compile_one, requests)
    return _compile_here(requests)


def start_workers() -> None:
    workers.start(_get_ready)


def compile_ahead(kernels: Sequence[Emitted], target: Target) -> None:
    """Hands them to the workers, if those were started, and does not wait."""
    for kernel in kernels:
        workers.begin(_compile_one, *_request(kernel, target))


def _request(kernel: Emitted, target: Target) -> tuple[Any, ...]:
    return kernel.source, _signature(kernel), kernel.options, target


def _get_ready() -> None:
    """What a process's first compilation would begin with."""
    _compile_here([])
    triton_key()


def _compile_one(*request: Any) -> None:
    _compile_here([request])


def _compile_here(requests: Sequence[tuple[Any, ...]]) -> list[Any]:
    distinct = list(dict.fromkeys(requests))
    with TRITON_LANGUAGE, hooks.installed(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        _hash_device_functions()
        for source, *_ in distinct:
            import_kernel(source)
        compiled = dict(zip(distinct, pool.map(lambda request: _compile(*request), distinct), strict=True))
    return [compiled[request] for request in requests]


@functools.cache
def _hash_device_functions() -> list[str]:
    """Triton's hash of a function depends on which of its callees were hashed before it.

    Left to chance, that order differs from process to process, and they miss each other's entries on disk.
    """
    modules = [importlib.import_module(f"{device.__name__}.{file.name}") for file in iter_modules(device.__path__)]
    members = [member for module in modules for member in vars(module).values()]
    return [member.cache_key for member in members if isinstance(member, JITFunction)]


def _signature(kernel: Emitted) -> tuple[tuple[str, str, int], ...]:
    def type_of(p: Parameter) -> str:
        return mangle_type(tensor_descriptor(cast("Descriptor", p.value))) if p.type == "descriptor" else p.type

    return tuple((p.name, type_of(p), p.divisibility) for p in kernel.parameters)


@functools.lru_cache(maxsize=1024)
def _compile(source: str, signature: tuple[tuple[str, str, int], ...], options: Any, target: Target) -> Any:
    kernel = import_kernel(source)
    types = {name: type for name, type, _ in signature}
    hints = {(at,): [["tt.divisibility", divisor]] for at, (_, _, divisor) in enumerate(signature) if divisor > 1}
    tree = (_GluonSource if kernel.is_gluon() else _Source)(kernel, types, {}, hints)
    options = {"enable_fp_fusion": True, **dict(options)}  # the default, but Triton 3.9 warns unless it is stated
    try:
        return triton.compile(tree, GPUTarget(target.backend, target.arch, target.warp_size), options)
    except OSError as error:
        raise MachineError(f"Triton could not compile a kernel: {error}") from error
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # Triton repeats the source of every caller
            cause = cause.__cause__
        path = cache.entry("kernels", source, ".py")
        message = f"{path} does not compile for {target.name}, which is a bug in coda-agent: {cause}"
        raise CompilerError(message) from error


def _ptxas(target: Target) -> str:
    with TRITON_LANGUAGE, hooks.installed():
        return get_ptxas(target.arch).path


class _Source(ASTSource):
    """Triton's front end calls `ast.parse`, which in Python 3.11 two threads cannot be inside at once."""

    def hash(self) -> str:
        with _FRONT_END:
            return super().hash() + _REWRITER

    def make_ir(self, *arguments: Any) -> Any:
        with _FRONT_END:
            return super().make_ir(*arguments)


class _GluonSource(_Source, GluonASTSource):
    pass


def resources(compiled: Any, target: Target) -> Resources | None:
    """What `ptxas` says of a kernel. Other makers' GPUs have no such report."""
    if target.backend != "cuda":
        return None
    path = cache.entry("ptxas", compiled.hash, ".txt")
    if (log := cache.load(path)) is None:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "kernel.ptx"
            file.write_text(compiled.asm["ptx"])
            command = [_ptxas(target), "-v", f"-arch={sm_arch_from_capability(target.arch)}", file.name]
            log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        cache.store(path, log)
    return Resources(
        registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
        spill_bytes=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        shared_bytes=compiled.metadata.shared,
        serialized_wgmma="serialized" in log,
        code_bytes=_code_bytes(compiled.asm["cubin"]),
    )


def _code_bytes(cubin: bytes) -> int:
    """The size of an ELF file's executable sections."""
    start, size, count = struct.unpack_from("<40xQ10xHH", cubin)
    sections = (struct.unpack_from("<8xQ16xQ", cubin, start + index * size) for index in range(count))
    return sum(length for flags, length in sections if flags & _EXECUTABLE)
