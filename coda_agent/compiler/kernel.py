"""A program as a callable on tensors."""

from typing import Any, cast

import torch
from torch import Tensor

from coda_agent.compiler.executable import Executable, capturing, device_of
from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.compiler.portable import fp32_precision
from coda_agent.compiler.target import Target
from coda_agent.compiler.tuning import lower
from coda_agent.errors import InputError
from coda_agent.primitives import Argument, parse, verify
from coda_agent.primitives.ir import parts_of, quantization_of

MAX_REMEMBERED = 256


class Kernel:
    """Each new combination of dtypes, shapes and strides is verified and lowered once; compiled code is shared."""

    def __init__(self, source: str, backend: str | None = None, tune: bool = True) -> None:
        self.source, self.backend, self.tune = source, backend, tune
        self._syntax = parse(source)
        self._executables: dict[tuple[Any, ...], Executable] = {}

    def __call__(self, *arguments: Argument) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(*arguments)
        return self._run(*arguments)

    def _run(self, *arguments: Argument) -> Any:
        executable = self.executable(*arguments)
        outputs = executable.run(arguments)
        for index in executable.program.mutated:  # so that autograd notices if it had saved the old values
            torch.autograd.graph.increment_version(cast(Tensor, arguments[index]))
        return outputs[0] if len(outputs) == 1 else outputs

    def executable(self, *arguments: Argument) -> Executable:
        key = (fp32_precision(), *map(_signature, arguments))
        if key in self._executables:
            return self._executables[key]
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise InputError(f"a kernel's tensors are on one device, but these are on {' and '.join(sorted(devices))}")
        device = device_of(arguments)
        with torch.no_grad():
            executable = lower(verify(self._syntax, arguments), arguments, Target.of(device), self.backend, self.tune)
        if len(self._executables) == MAX_REMEMBERED:
            del self._executables[next(iter(self._executables))]
        if not capturing(device):  # nothing can be tuned during a capture, so a later call should try again
            self._executables[key] = executable
        return executable


def _signature(argument: Argument) -> Any:
    if not isinstance(argument, Tensor):
        return argument if isinstance(argument, int) else type(argument)
    if quantization := quantization_of(argument):
        return argument.dtype, argument.shape, quantization, *map(_signature, parts_of(argument))
    address = argument.data_ptr() if argument.layout == torch.strided else 0
    if not address and argument.numel() and not argument.is_meta:
        raise InputError(
            f"kernels take dense tensors, and this {type(argument).__name__} has no plain memory of its own"
        )
    return argument.dtype, argument.shape, argument.stride(), argument.device, address % TMA_ALIGNMENT
