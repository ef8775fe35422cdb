"""A program, lowered for particular dtypes, shapes and strides: a list of launches, and the memory that they need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from coda_agent.compiler import binaries, interpreter
from coda_agent.compiler.binaries import Resources
from coda_agent.compiler.memory import Copy, Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.source import Descriptor, Emitted, ScalarArgument
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Argument, Buffer, Program, Shape, View, parts_of
from coda_agent.primitives.meaning import check_indices

Allocate = Callable[[Shape, torch.dtype, torch.device], Tensor]
Slots = Sequence[Any]


@dataclass(frozen=True)
class Launch:
    line: int
    kind: Literal["gemm", "tiles", "vector", "copy"]
    backend: Literal["hopper", "portable", "torch"]
    work: Emitted | Copy
    bytes: int  # the least that it must read and write
    dtype: torch.dtype
    block: int | None = None  # its index in the program
    flops: int = 0
    plan: Plan | None = None
    reason: str = ""  # why a block is not on the Hopper back end

    @property
    def name(self) -> str:
        return self.kind if self.block is None else f"block {self.block + 1}"

    @property
    def source(self) -> str:
        return self.work.source if isinstance(self.work, Emitted) else ""


@dataclass(frozen=True)
class Executable:
    program: Program
    target: Target
    launches: tuple[Launch, ...]
    allocations: tuple[tuple[Shape, torch.dtype], ...]
    slots: dict[Buffer, int]
    _starters: dict[torch.device, list[Callable[[Slots], None]]] = field(default_factory=dict, init=False)

    def run(
        self, arguments: Sequence[Argument], allocate: Allocate | None = None, check: bool = True
    ) -> tuple[Tensor, ...]:
        """The outputs. `check` waits for the GPU, to raise if an index was out of range; else those give NaN."""
        device = device_of(arguments)
        slots = self._slots(arguments, device, allocate)
        with _current(device):
            for start in self._started_by(device):
                start(slots)
        if check and self.program.checks and not capturing(device):
            for index_check in self.program.checks:
                check_indices(index_check, self._tensor(index_check.indices, slots))
        return tuple(self._tensor(view, slots) for view in self.program.outputs)

    @property
    def plans(self) -> dict[int, Plan]:
        return {launch.block: launch.plan for launch in self.launches if launch.block is not None and launch.plan}

    def calls(self, arguments: Sequence[Argument]) -> list[Callable[[], None]]:
        """Each launch alone, over buffers that they share. The arguments' device must be the current one."""
        device = device_of(arguments)
        slots = self._slots(arguments, device, None)
        return [functools.partial(start, slots) for start in self._started_by(device)]

    def resources(self) -> list[Resources | None]:
        return [kernel and binaries.resources(kernel, self.target) for kernel in self.compiled()]

    def compiled(self) -> list[Any]:
        """Triton's compiled kernel for each launch that has one."""
        if self.target.interpreted:
            return [None] * len(self.launches)
        kernels = [launch.work for launch in self.launches if isinstance(launch.work, Emitted)]
        compiled = iter(binaries.compile_all(kernels, self.target))
        return [next(compiled) if isinstance(launch.work, Emitted) else None for launch in self.launches]

    def with_source(self, index: int, source: str) -> Executable:
        launches = list(self.launches)
        work = launches[index].work
        assert isinstance(work, Emitted)
        launches[index] = replace(launches[index], work=replace(work, source=source))
        return replace(self, launches=tuple(launches))

    def _slots(self, arguments: Sequence[Argument], device: torch.device, allocate: Allocate | None) -> Slots:
        if allocate:
            return [*arguments, *(allocate(shape, dtype, device) for shape, dtype in self.allocations)]
        return [*arguments, *(torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.allocations)]

    def _tensor(self, view: View, slots: Slots) -> Tensor:
        return view.of(slots[self.slots[view.buffer]])

    def _started_by(self, device: torch.device) -> list[Callable[[Slots], None]]:
        if device not in self._starters:
            pairs = zip(self.launches, self.compiled(), strict=True)
            self._starters[device] = [_starter(launch.work, compiled) for launch, compiled in pairs]
        return self._starters[device]


def device_of(arguments: Sequence[Argument]) -> torch.device:
    return next((argument.device for argument in arguments if isinstance(argument, Tensor)), torch.device("cpu"))


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _current(device: torch.device) -> Any:
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if elsewhere else nullcontext()


def _starter(work: Emitted | Copy, compiled: Any) -> Callable[[Slots], None]:
    if isinstance(work, Copy):
        columns = work.view.shape[-1]
        return lambda slots: slots[work.destination][..., :columns].copy_(work.view.of(slots[work.source].detach()))
    constants: list[Any] = [parameter.value for parameter in work.parameters]
    variables = [(at, getter) for at, value in enumerate(constants) if (getter := _getter(value))]
    launch = compiled[work.grid, 1, 1] if compiled else lambda *values: interpreter.run(work, values)

    def start(slots: Slots) -> None:
        values = constants.copy()
        for at, getter in variables:
            values[at] = getter(slots)
        launch(*values)

    return start


def _getter(value: Any) -> Callable[[Slots], Any] | None:
    """How to find a parameter that changes from call to call."""
    if isinstance(value, Strided):
        return functools.partial(_address, value)
    if isinstance(value, ScalarArgument):
        return lambda slots: slots[value.index]
    if isinstance(value, Descriptor):
        at_address = functools.lru_cache(maxsize=256)(functools.partial(binaries.tensor_descriptor, value))
        return lambda slots: at_address(_address(value.tensor, slots))
    return None


def _address(tensor: Strided, slots: Slots) -> int:
    held = slots[tensor.slot]
    return (held if tensor.part is None else parts_of(held)[tensor.part]).data_ptr() + tensor.offset
