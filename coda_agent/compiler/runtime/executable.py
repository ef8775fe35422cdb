"""Runs a lowered program: allocates its memory, checks what changes from call to call, and starts its launches."""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_agent.compiler.emit.kernels import Gemm
from coda_agent.compiler.emit.traffic import tensors_of
from coda_agent.compiler.lowering import Lowered
from coda_agent.compiler.memory import Copy, only_reshapes
from coda_agent.compiler.runtime import cublas
from coda_agent.compiler.runtime.indices import IndexChecks
from coda_agent.compiler.runtime.launcher import Launcher, Values, allocator, caller_on, launcher
from coda_agent.compiler.runtime.overlaps import OverlapChecker, check_apart
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Argument, Shape, parts_of, quantization_of
from coda_agent.primitives.meaning import check_guards

Allocate = Callable[[Shape, torch.dtype, torch.device], Tensor]
Slots = Sequence[Any]

SMALL_BYTES, ALLOCATION_ALIGNMENT = 1 << 20, 512  # as in PyTorch's CUDA allocator


class HandedOver(list[Any]):
    """Arguments that a call may take out of the list, so that each is freed after its last launch unless it is held."""


class _Stage(NamedTuple):
    # Each buffer to allocate first: its slot, its allocator, and the other slots that lie in it, with their offsets.
    new: Sequence[tuple[int, Callable[[], Tensor], Sequence[tuple[int, int]]]]
    step: Launcher | Copy | None
    spent: Sequence[int]  # the slots that nothing needs afterwards


@dataclass(frozen=True)
class Executable(Lowered):
    lazy: tuple[int, ...] = ()  # the arguments whose memory is not their value, of which the kernels get copies
    # A call borrows a runner, so that threads never share one.
    _idle: dict[torch.device, list[_Runner]] = field(default_factory=dict, init=False, compare=False, repr=False)

    @staticmethod
    def of(lowered: Lowered) -> Executable:
        return Executable(**{entry.name: getattr(lowered, entry.name) for entry in fields(Lowered)})

    def run(
        self, arguments: Sequence[Argument], allocate: Allocate | None = None, check: bool = True
    ) -> tuple[Tensor, ...]:
        """The outputs. With `check`, an index out of range raises; without, or in a CUDA graph, it gives NaN."""
        if self.program.guards:
            self._check_guards(*(0 if isinstance(argument, Tensor) else argument for argument in arguments))
        if self.lazy:
            return self._run_on_copies(arguments, allocate, check)
        device = device_of(arguments)
        idle = self._idle.setdefault(device, [])
        try:
            runner = idle.pop()
        except IndexError:
            runner = None
        runner = runner or _Runner(self, arguments, device)
        try:
            return runner.on_device(runner.run, arguments, allocate, check)
        finally:
            idle.append(runner)

    def run_owning(self, arguments: Sequence[Argument], check: bool) -> list[Tensor]:
        """The outputs as an op must give them: each is contiguous, and shares memory with nothing."""
        outputs = list(self.run(arguments, None, check))
        for index in self._borrowed_outputs:
            outputs[index] = outputs[index].clone(memory_format=torch.contiguous_format)
        return outputs

    def _run_on_copies(self, arguments: Sequence[Any], allocate: Allocate | None, check: bool) -> tuple[Tensor, ...]:
        check_apart(arguments, self.program.mutated)
        copies: Sequence[Any] = materialized(arguments, self.lazy)
        outputs = self._on_copies.run(copies, allocate, check)
        for index in set(self.lazy).intersection(self.program.mutated):
            arguments[index].copy_(copies[index])
        return tuple(
            view.of(arguments[view.buffer.argument]) if view.buffer.argument in self.lazy else output
            for view, output in zip(self.program.outputs, outputs, strict=True)
        )

    @functools.cached_property
    def _check_guards(self) -> Callable[..., None]:
        """Working out a condition takes longer than a launch, so numbers that have passed are remembered."""
        return functools.lru_cache(lambda *numbers: check_guards(self.program, numbers))

    @functools.cached_property
    def _on_copies(self) -> Executable:
        return replace(self, lazy=())

    @functools.cached_property
    def _borrowed_outputs(self) -> list[int]:
        """The outputs that may be strided, or share memory with an argument or an earlier output."""
        buffers = [view.buffer for view in self.program.outputs]
        return [
            index
            for index, view in enumerate(self.program.outputs)
            if view.buffer.argument is not None or view.buffer in buffers[:index] or not only_reshapes(view)
        ]

    def calls(self, arguments: Sequence[Argument]) -> list[Callable[[], None]]:
        """Each launch alone, over buffers that they share."""
        return [call for (call,) in self.turns([arguments])]

    def turns(
        self, sets: Sequence[Sequence[Argument]], shared: dict[Hashable, Tensor] | None = None
    ) -> list[list[Callable[[], None]]]:
        """For each launch, a call of it alone on each set of arguments. All share their other buffers.

        Executables of one program that are given the same `shared` also share the program's large buffers.
        """
        runner, count = _Runner(self, sets[0], device_of(sets[0])), len(sets[0])
        slots, values = runner.on_device(runner.fill, sets[0], None)
        for buffer, slot in self.slots.items():
            if shared is not None and slot >= count and math.prod(buffer.shape) * buffer.dtype.itemsize >= SMALL_BYTES:
                slots[slot] = shared.setdefault((buffer, slots[slot].shape), slots[slot])
                values[slot] = slots[slot].data_ptr()
        filled = [
            ([*each, *slots[count:]], [*map(operator.call, runner.readers, each), *values[count:]]) for each in sets
        ]
        start = functools.partial(runner.on_device, runner.start)
        return [[functools.partial(start, [step], *each) for each in filled] for step in runner.steps]


class _Runner:
    """All that a call can work out beforehand, for one device. What is left counts towards a block's host time."""

    def __init__(self, executable: Executable, arguments: Sequence[Argument], device: torch.device) -> None:
        program, target, slots = executable.program, executable.target, executable.slots
        self.device, self.on_device = device, caller_on(target, device)
        self.steps = [
            _step(launch.work, compiled, target, device)
            for launch, compiled in zip(executable.launches, executable.compiled(), strict=True)
        ]
        self.readers = [*map(_reader, arguments)]
        self.allocations = list(executable.allocations)
        self.unmade: list[Any] = [None] * len(self.allocations)
        self.written, self.overlaps = program.mutated, OverlapChecker(arguments, program.mutated)
        self.checks = IndexChecks(executable, arguments, device) if program.checks else None
        self.outputs = [(slots[view.buffer], view) for view in program.outputs]
        # How often PyTorch sees each slot. Kernels see only addresses.
        results = [*program.outputs, *(check.indices for check in program.checks)]
        uses = Counter(slots[view.buffer] for view in results)
        uses.update(slot for step in self.steps if isinstance(step, Copy) for slot in (step.source, step.destination))
        self._allocate_outputs_as_viewed(len(arguments), uses)
        needs = [_slots_of(launch.work) for launch in executable.launches]
        self.stages = self._stages(needs, {slots[view.buffer] for view in results}, uses)

    def _stages(self, needs: Sequence[set[int]], kept: set[int], uses: Counter[int]) -> list[_Stage]:
        """A buffer lives from the first launch that needs it to the last. Those that are `kept` live on."""
        count, last = len(self.readers), {slot: at for at, some in enumerate(needs) for slot in some}
        sizes = enumerate((math.prod(shape) * dtype.itemsize for shape, dtype in self.allocations), count)
        # An allocation costs a microsecond. So the small buffers that only kernels see lie in the first one's.
        small = {slot: size for slot, size in sizes if slot in last and not uses[slot] and 0 < size < SMALL_BYTES}
        *offsets, total = accumulate((size + -size % ALLOCATION_ALIGNMENT for size in small.values()), initial=0)
        stages, made = [], set(range(count))
        # The last stage has no launch. It makes any result that none writes, such as an empty one.
        for at, (step, some) in enumerate(zip([*self.steps, None], [*needs, kept], strict=True)):
            new: list[Any] = [
                (slot, allocator(*self.allocations[slot - count], self.device), ())
                for slot in sorted(some - made - small.keys())
            ]
            if not (some - made).isdisjoint(small):
                parts = tuple(zip(small, offsets, strict=True))[1:]
                new.append((min(small), allocator((total,), torch.uint8, self.device), parts))
                made.update(small)
            made.update(some)
            if step or new:
                stages.append(_Stage(new, step, [slot for slot in some - kept - small.keys() if last[slot] == at]))
        return stages

    def _allocate_outputs_as_viewed(self, first_slot: int, uses: Counter[int]) -> None:
        """A reshape costs as much as an allocation, and most outputs need none."""
        for index, (slot, view) in enumerate(self.outputs):
            if slot >= first_slot and uses[slot] == 1 and only_reshapes(view):
                self.allocations[slot - first_slot] = view.shape, view.dtype
                self.outputs[index] = slot, replace(view, steps=())

    def run(self, arguments: Sequence[Argument], allocate: Allocate | None, check: bool) -> tuple[Tensor, ...]:
        checks = self.checks if check and self.checks and self.checks.begin(arguments) else None
        slots: list[Any] = [*arguments, *self.unmade]
        values = [*map(operator.call, self.readers, arguments), *self.unmade]
        if self.written:
            self.announce_writes(slots, values)
        if allocate:
            slots, values = self.fill(arguments, allocate)
            self.start(self.steps, slots, values)
        else:
            if type(arguments) is HandedOver:
                arguments.clear()
            self._run_stages(slots, values)
        if checks:
            checks.finish(slots)
        return tuple([view.of(slots[slot]) if view.steps else slots[slot] for slot, view in self.outputs])

    def _run_stages(self, slots: list[Any], values: list[Any]) -> None:
        """PyTorch's allocator gives freed memory only to later work on the same stream."""
        for new, step, spent in self.stages:
            for slot, allocate, parts in new:
                slots[slot] = allocate()
                values[slot] = slots[slot].data_ptr()
                for part, offset in parts:
                    values[part] = values[slot] + offset
            if isinstance(step, Copy):
                self.start([step], slots, values)
            elif step:
                step(values)
            for slot in spent:
                slots[slot] = None

    def fill(self, arguments: Sequence[Argument], allocate: Allocate | None) -> tuple[list[Any], list[Any]]:
        """Every buffer at once."""
        allocate = allocate or (lambda *what: allocator(*what)())
        buffers = [allocate(shape, dtype, self.device) for shape, dtype in self.allocations]
        values = [*map(operator.call, self.readers, arguments), *map(Tensor.data_ptr, buffers)]
        return [*arguments, *buffers], values

    def announce_writes(self, slots: Slots, values: Values) -> None:
        self.overlaps.check(values)
        for slot in self.written:
            if slots[slot].is_inference() and not torch.is_inference_mode_enabled():
                raise InputError(f"argument {slot + 1} was made in inference mode, and may be written only there")
            torch.autograd.graph.increment_version(slots[slot])  # autograd may have saved the old values

    def start(self, steps: Sequence[Launcher | Copy], slots: Slots, values: Values) -> None:
        for step in steps:
            if isinstance(step, Copy):
                slots[step.destination][..., : step.view.shape[-1]].copy_(step.view.of(slots[step.source].detach()))
            else:
                step(values)


def _step(work: Emitted | Gemm | Copy, compiled: Any, target: Target, device: torch.device) -> Launcher | Copy:
    if isinstance(work, Emitted):
        return launcher(work, compiled, target, device)
    return work if isinstance(work, Copy) else cublas.launcher(work)


def _slots_of(work: Emitted | Gemm | Copy) -> set[int]:
    return {work.source, work.destination} if isinstance(work, Copy) else {tensor.slot for tensor in tensors_of(work)}


def _reader(argument: Argument) -> Callable[[Any], Any]:
    """What gives a launcher the value of an argument like this one."""
    if quantization_of(argument):
        return lambda weight: [part.data_ptr() for part in parts_of(weight)]
    return Tensor.data_ptr if isinstance(argument, Tensor) else float


def materialized(arguments: Sequence[Any], lazy: Sequence[int]) -> list[Argument]:
    """With each of these arguments as a plain, contiguous tensor of its value."""
    plain = list(arguments)
    for index in lazy:
        plain[index] = torch.empty(plain[index].shape, dtype=plain[index].dtype, device=plain[index].device)
        plain[index].copy_(arguments[index].detach())
    return plain


def device_of(arguments: Sequence[Argument]) -> torch.device:
    for argument in arguments:
        if isinstance(argument, Tensor):
            return argument.device
    return torch.device("cpu")


def capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
