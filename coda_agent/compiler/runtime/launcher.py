"""Starts one kernel on the current stream: through CUDA's driver, through Triton's launcher, or in the interpreter."""

import copy
import ctypes
import functools
import itertools
import math
import operator
import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from coda_agent.compiler.memory import Strided
from coda_agent.compiler.runtime import driver, interpreter
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import binaries
from coda_agent.compiler.toolchain.emitted import Descriptor, Emitted, Parameter, ScalarArgument
from coda_agent.errors import CompilerError
from coda_agent.primitives.ir import Shape

# For each slot, a tensor's address, a number, or the addresses of a quantized weight's parts.
Values = Sequence[Any]
Launcher = Callable[[Values], None]

CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # of the `struct` module
POINTER, TENSOR_MAP = "Q", f"{driver.TENSOR_MAP_BYTES}s"
MAPS_REMEMBERED = 256  # of each descriptor, which meets the tensors of every layer of a model


class Variable(NamedTuple):
    """What changes from call to call, as a function of one slot's value."""

    slot: int
    of: Callable[[Any], Any]


class Field(NamedTuple):
    """A parameter of the machine code. A descriptor is several."""

    code: str
    value: Variable | int | float


def caller_on(target: Target, device: torch.device) -> Callable[..., Any]:
    """Calls a function with this device current, as launchers and allocators need it to be."""
    if target.interpreted:
        return operator.call
    in_context: Callable[..., Any] = driver.Context(device.index).call if target.backend == "cuda" else operator.call
    index, current_device = device.index, torch._C._cuda_getDevice

    def call(*function_and_arguments: Any) -> Any:
        if current_device() == index:
            return in_context(*function_and_arguments)
        with torch.cuda.device(device):
            return in_context(*function_and_arguments)

    return call


def allocator(shape: Shape, dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    """On a GPU it is the one that torch.compile's own code calls, which takes a third of `torch.empty`'s time."""
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    strides = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    guards: Any = torch._C._dynamo.guards
    return functools.partial(guards._empty_strided_cuda, tuple(shape), tuple(strides), dtype)


def launcher(kernel: Emitted, compiled: Any, target: Target, device: torch.device) -> Launcher:
    """It serves one thread at a time."""
    if target.backend == "cuda":
        return _through_driver(kernel, compiled, device.index)
    compiled = copy.copy(compiled)  # Triton loads it once, on the device of its first launch
    sources = [_source(parameter) for parameter in kernel.parameters]

    def launch(values: Values) -> None:
        given = [source.of(values[source.slot]) if isinstance(source, Variable) else source for source in sources]
        if target.interpreted:
            interpreter.run(kernel, given)
        else:
            compiled[kernel.grid, 1, 1](*given)

    return launch


def _through_driver(kernel: Emitted, compiled: Any, device_index: int) -> Launcher:
    """Triton's launcher encodes every descriptor at every launch, and builds a C module for each signature."""
    metadata = compiled.metadata
    parameters = PackedParameters(fields_of(kernel, compiled))
    function = driver.load_function(compiled.kernel, metadata.name, metadata.shared, device_index)
    config = driver.launch_config(kernel.grid, 32 * metadata.num_warps, metadata.shared, metadata.launch_pdl)
    enqueue = functools.partial(
        driver.library().cuLaunchKernelEx, ctypes.byref(config), function, parameters.pointers, None
    )
    update, current_stream = parameters.update, torch._C._cuda_getCurrentRawStream

    def launch(values: Values) -> None:
        update(values)
        config.stream = current_stream(device_index)
        if status := enqueue():
            raise driver.error("cuLaunchKernelEx", status)

    return launch


class PackedParameters:
    """Fields in one buffer, and a pointer to each. The variables come first, so that one call packs them all."""

    def __init__(self, fields: Sequence[Field]) -> None:
        sizes = [struct.calcsize(field.code) for field in fields]
        # Among the variables, and again among the constants, descending sizes keep every field aligned.
        order = sorted(range(len(fields)), key=lambda at: -sizes[at])
        varying = {at: value for at in order if isinstance(value := fields[at].value, Variable)}
        fixed = [at for at in order if at not in varying]
        variables, constants = (struct.Struct("".join(fields[at].code for at in some)) for some in (varying, fixed))
        start = variables.size + -variables.size % 8
        self._buffer = driver.aligned_bytes(start + constants.size)
        constants.pack_into(self._buffer, start, *(fields[at].value for at in fixed))
        self.pointers = (ctypes.c_void_p * len(fields))()
        for some, first in ((varying, 0), (fixed, start)):
            places = itertools.accumulate((sizes[at] for at in some), initial=ctypes.addressof(self._buffer) + first)
            for at, address in zip(some, places, strict=False):
                self.pointers[at] = address
        self._variables = [(slot, of) for slot, of in varying.values()]
        self._pack = functools.partial(variables.pack_into, memoryview(self._buffer), 0)

    def update(self, values: Values) -> None:
        self._pack(*[of(values[slot]) for slot, of in self._variables])


def fields_of(kernel: Emitted, compiled: Any) -> list[Field]:
    """Triton's calling convention, checked against the kernel's own entry point."""
    fields, tilings = [], iter(compiled.metadata.tensordesc_meta or ())
    for parameter in kernel.parameters:
        if isinstance(parameter.value, Descriptor):
            described = binaries.tensor_descriptor(parameter.value)
            tensor_map = driver.TensorMap(described.shape, described.strides, next(tilings))
            fields.append(Field(TENSOR_MAP, _remembered(parameter.value.tensor, tensor_map)))
            fields += [Field(CODES["i32"], size) for size in described.shape]
            fields += [Field(CODES["i64"], stride) for stride in described.strides]
        else:
            fields.append(Field(POINTER if parameter.type[0] == "*" else CODES[parameter.type], _source(parameter)))
    fields += [Field(POINTER, 0)] * 2  # Triton's scratch memory, and its profiler's
    _check(fields, compiled)
    return fields


def _check(fields: Sequence[Field], compiled: Any) -> None:
    ours, theirs = tuple(struct.calcsize(field.code) for field in fields), _entry_sizes(compiled.asm["ptx"])
    metadata = compiled.metadata
    if ours != theirs:
        cause = f"takes parameters of {list(theirs)} bytes, not {list(ours)}"
    elif metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1:
        cause = "needs scratch memory or clusters from Triton's own launcher"
    else:
        return
    raise CompilerError(f"coda-agent cannot launch what Triton {triton.__version__} compiled: the kernel {cause}")


@functools.lru_cache(maxsize=1024)
def _entry_sizes(ptx: str) -> tuple[int, ...]:
    """Of lines such as `.param .u32 kernel_param_0` and `.param .align 64 .b8 kernel_param_1[128]`."""
    declarations = ptx.partition(".entry ")[2].partition(")")[0]
    found = re.findall(r"\.param .*?\.[busf](\d+) .*?_param_\d+(?:\[(\d+)\])?", declarations)
    return tuple(int(bits) // 8 * int(count or 1) for bits, count in found)


def _source(parameter: Parameter) -> Variable | int | float:
    value = parameter.value
    if isinstance(value, Strided):
        return _in_part(value, functools.partial(operator.add, value.offset))
    if isinstance(value, ScalarArgument):
        return Variable(value.index, _as_fp32)
    assert not isinstance(value, Descriptor)  # only NVIDIA's targets have them
    return _as_fp32(value) if parameter.type == "fp32" else value


def _remembered(tensor: Strided, tensor_map: driver.TensorMap) -> Variable:
    """A tensor map holds nothing of a tensor but its address and geometry, so it never goes stale."""
    remember = functools.lru_cache(MAPS_REMEMBERED)
    return _in_part(tensor, remember(lambda address: tensor_map.at(address + tensor.offset)))


def _in_part(tensor: Strided, of: Callable[[int], Any]) -> Variable:
    return Variable(tensor.slot, of if tensor.part is None else lambda parts: of(parts[tensor.part]))


def _as_fp32(number: float) -> float:
    """Too large a number becomes infinite, where packing it may be an error."""
    return ctypes.c_float(number).value
