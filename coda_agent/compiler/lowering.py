"""From a verified program and a plan for each block to a list of launches."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from coda_agent.compiler.emit import expanding, realigning, routing, traffic, vectors
from coda_agent.compiler.emit.cublas import CUBLAS
from coda_agent.compiler.emit.hopper.dense.emitter import DENSE
from coda_agent.compiler.emit.hopper.swapped.emitter import SWAPPED
from coda_agent.compiler.emit.kernels import Gemm, KernelKind
from coda_agent.compiler.emit.portable.emitter import PORTABLE
from coda_agent.compiler.emit.portable.finishing import finished_by
from coda_agent.compiler.memory import Copy, Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.expansion import expansion, may_expand, shortlist
from coda_agent.compiler.plan.stages import split
from coda_agent.compiler.plan.workload import Workload, target_obstacle
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import binaries
from coda_agent.compiler.toolchain.binaries import Resources
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.errors import CompilerError, InputError
from coda_agent.primitives.ir import Argument, Block, Buffer, Program, Shape, View, quantization_of

BACKENDS = (None, "hopper", "portable")
HOPPER = {"dense": DENSE, "swapped": SWAPPED}  # a block goes to the first that takes its mainloop
KERNELS = HOPPER | {"portable": PORTABLE, "cublas": CUBLAS}  # only timing can choose the last


@dataclass(frozen=True)
class Launch:
    line: int
    kind: Literal["gemm", "tiles", "combine", "route", "vector", "copy", "expand"]
    backend: Literal["hopper", "portable", "cublas", "torch"]
    work: Emitted | Gemm | Copy
    bytes: int  # the least that it must read and write
    dtype: torch.dtype
    block: int | None = None  # its index in the program. Of an `expand`, that of the block which it serves
    flops: int = 0
    plan: Plan | None = None
    reason: str = ""  # why a block is not on the Hopper back end
    avoidable_bytes: int = 0  # of `bytes`: the weights that it would skip if every row took the same expert
    part: Block | None = None  # what it runs: that block, or a part of it if the plan splits it

    @property
    def name(self) -> str:
        return self.kind if self.block is None or self.kind == "expand" else f"block {self.block + 1}"

    @property
    def source(self) -> str:
        return self.work.source if isinstance(self.work, Emitted) else ""


@dataclass(frozen=True)
class Lowered:
    """A program for particular dtypes, shapes and strides: its launches, and the memory that they need."""

    program: Program
    target: Target
    launches: tuple[Launch, ...]
    allocations: tuple[tuple[Shape, torch.dtype], ...]
    slots: dict[Buffer, int]

    @property
    def plans(self) -> dict[int, Plan]:
        """A split block's is that of its first launch, whose `rest` has the others'."""
        plans: dict[int, Plan] = {}
        for launch in self.launches:
            if launch.block is not None and launch.plan:
                plans.setdefault(launch.block, launch.plan)
        return plans

    def resources(self) -> list[Resources | None]:
        return [kernel and binaries.resources(kernel, self.target) for kernel in self.compiled()]

    def compiled(self) -> list[Any]:
        """Triton's compiled kernel for each launch that has one."""
        return self._compiled

    @functools.cached_property
    def _compiled(self) -> list[Any]:
        if self.target.interpreted:
            return [None] * len(self.launches)
        kernels = [launch.work for launch in self.launches if isinstance(launch.work, Emitted)]
        compiled = iter(binaries.compile_all(kernels, self.target))
        return [next(compiled) if isinstance(launch.work, Emitted) else None for launch in self.launches]


def candidate_plans(
    program: Program,
    arguments: Sequence[Argument],
    target: Target,
    backend: str | None = None,
    fixed: Mapping[int, Plan] | None = None,
    planner: Callable[[KernelKind, Workload], list[Plan]] = lambda kind, work: kind.plans(work),
) -> list[list[Plan]]:
    """For each block, the plans worth timing, likeliest first; or its `fixed` one."""
    if backend not in BACKENDS:
        raise InputError(f"there is no back end {backend!r}: choose 'hopper' or 'portable'")
    memory = Memory(arguments)

    def plans_of(block: Block, given: Plan | None) -> list[Plan]:
        work = Workload(block, memory, target)
        if not block.quantized or (given and not given.expanded):
            return as_it_is(work, given)
        on_hopper = SWAPPED.can_run(work) and backend != "portable"
        # On a Hopper GPU, only experts are worth gathering.
        gathers = PORTABLE.can_run(work) and (work.experts or backend == "portable" or target_obstacle(target))
        widening = as_it_is(work, None) if not given and (on_hopper or gathers) else []
        if not may_expand(work, widening):
            return widening
        expanded = [replace(plan, expanded=True) for plan in plans_of(expansion(block).block, given)]
        return shortlist(work, widening, expanded)

    def as_it_is(work: Workload, given: Plan | None) -> list[Plan]:
        block = work.block
        if given and given.rest and work.whole_rows:
            return [replace(given, rest=plans_of(split(block).rest, given.rest)[0])]
        # Within a size class a program may branch to another epilogue, which the given plan may not suit.
        if given and work.holds_rows(given) and (given.backend != "cublas" or CUBLAS.can_run(work)):
            return [replace(given, rest=None)]
        kind, reason = _on_hopper(work)
        if kind and reason and backend == "hopper":
            raise _refusal(work, reason)
        chosen = kind if kind and not reason and backend != "portable" else PORTABLE
        plans = [plan for plan in planner(chosen, work) if work.holds_rows(plan)]
        if work.whole_rows and (block.terms or not plans):  # with no product, a second pass can gain nothing
            parts = split(block)
            rest, firsts = plans_of(parts.rest, None)[0], as_it_is(Workload(parts.first, memory, target), None)
            plans += [replace(first, rest=rest) for first in (firsts[:1] if plans else firsts)]
        return plans

    return [plans_of(block, (fixed or {}).get(index)) for index, block in enumerate(program.blocks)]


def _on_hopper(work: Workload) -> tuple[KernelKind | None, str]:
    """The Hopper kernel for this kind of block, if there is one; and why the block cannot run on it, or ""."""
    kind = next((kind for kind in HOPPER.values() if kind.takes(work.block)), None)
    return kind, kind.obstacle(work) if kind else target_obstacle(work.target) or "the block has no product"


def _kernel_for(work: Workload, plan: Plan) -> tuple[KernelKind, str]:
    """The kind of kernel that a plan is for; and, if that is the portable one, why."""
    kind, (_, reason) = KERNELS[plan.kernel], _on_hopper(work)
    if not kind.takes(work.block):
        raise _refusal(work, reason or f"the plan is for the {plan.kernel} kernel, which lacks its mainloop")
    if obstacle := kind.obstacle(work):
        raise _refusal(work, obstacle)
    return kind, (reason or "the portable back end was asked for") if kind is PORTABLE else ""


def _refusal(work: Workload, reason: str) -> InputError:
    return InputError(f"the Hopper back end cannot take the block at line {work.block.line}: {reason}")


def lower_within_budget(
    program: Program, arguments: Sequence[Argument], target: Target, plans: Sequence[Plan]
) -> Lowered:
    """Compile, and shorten any ring that leaves Triton too little shared memory for its own scratch."""
    while True:
        lowered = lower_with(program, arguments, target, dict(enumerate(plans)))
        sizes = zip(lowered.launches, lowered.compiled(), strict=True)
        over = {launch.block for launch, kernel in sizes if kernel and kernel.metadata.shared > target.shared_bytes}
        if not over - {None}:
            return lowered
        plans = [_smaller(plan, program.blocks[index]) if index in over else plan for index, plan in enumerate(plans)]


def _smaller(plan: Plan, block: Block) -> Plan:
    if plan.stages > (2 if plan.backend == "hopper" else 1):
        return replace(plan, stages=min(plan.stages - 1, 4))
    if plan.backend == "portable" and plan.tile_m > 16:
        return replace(plan, tile_m=plan.tile_m // 2)
    if plan.backend == "portable" and plan.tile_k > 16:
        return replace(plan, tile_k=plan.tile_k // 2)
    raise CompilerError(
        f"no plan for the block at line {block.line} fits in shared memory, which is a bug in coda-agent"
    )


def lower_with(program: Program, arguments: Sequence[Argument], target: Target, plans: Mapping[int, Plan]) -> Lowered:
    """Write the kernels for these plans. Nothing is compiled yet."""
    memory, launches = Memory(arguments), []
    done: set[vectors.Job] = set()
    results = [*program.outputs, *(check.indices for check in program.checks)]
    wanted = [*(view for block in program.blocks for view in block.reads), *results]

    def add(launch: Launch) -> None:
        for copy in memory.copies:
            size = 2 * math.prod(copy.view.shape) * copy.view.dtype.itemsize
            launches.append(Launch(launch.line, "copy", "torch", copy, size, copy.view.dtype))
        for source, destination in memory.unaligned:
            kernel = realigning.emit(source, destination, target)
            launches.append(Launch(launch.line, "copy", "portable", kernel, traffic.of(kernel), source.dtype))
        for route in memory.unsorted:
            for kernel in routing.emit(route, memory, target):
                launches.append(Launch(launch.line, "route", "portable", kernel, traffic.of(kernel), torch.float32))
        for weight, scales in memory.unspread:
            size = scales.bytes + weight.scales.bytes
            kernel = expanding.spread(weight, scales, target)
            launches.append(Launch(launch.line, "expand", "portable", kernel, size, torch.float32, launch.block))
        memory.unspread.clear()
        memory.copies.clear()
        memory.unaligned.clear()
        memory.unsorted.clear()
        if not isinstance(launch.work, Emitted) or launch.work.grid:
            launches.append(launch)

    def compute(views: Sequence[View]) -> None:
        for jobs in vectors.rounds(views, done):
            done.update(jobs := [*jobs, *vectors.riders(jobs, wanted, memory, done)])
            kernel = vectors.emit(jobs, memory, target)
            line = vectors.value_of(jobs[0]).line
            add(Launch(line, "vector", "portable", kernel, traffic.of(kernel), torch.float32))

    def run(index: int, block: Block, plan: Plan) -> None:
        if plan.expanded and block.quantized:
            compute(block.reads)  # or those launches would be timed with it
            block, plain = expansion(block)
            for weight, buffer in plain.items():
                extents = [memory.extent(term.right) for term in block.terms if term.right.buffer is buffer]
                wanted = range(min(each.start for each in extents), max(each.stop for each in extents))
                add(replace(_expansion(weight, wanted, buffer, memory, target), line=block.line, block=index))
        if not plan.rest:
            return launch(index, block, plan)
        parts = split(block)
        launch(index, parts.first, plan)
        run(index, parts.rest, plan.rest)
        memory.partials |= {original: memory.partials[copy] for copy, original in parts.originals.items()}

    def launch(index: int, block: Block, plan: Plan) -> None:
        compute(block.reads)
        work = Workload(block, memory, target)
        work.vectors = finished_by(work, plan, wanted)
        done.update(work.vectors)
        emitter, reason = _kernel_for(work, plan)
        kernel = emitter.emit(work, plan)
        size, avoidable = traffic.of_block(work, kernel)
        memory.forget_copies_of([store.target.buffer for store in block.stores])
        kind, dtype, flops = block.mainloop.name, block.dtype, block.flops
        add(Launch(block.line, kind, plan.backend, kernel, size, dtype, index, flops, plan, reason, avoidable, block))

    for index, block in enumerate(program.blocks):
        run(index, block, plans[index])
    compute(results)
    slots = {view.buffer: memory.slot(view.buffer) for view in results}
    return Lowered(program, target, tuple(launches), tuple(memory.allocations), slots)


def _expansion(weight: Buffer, wanted: range, plain: Buffer, memory: Memory, target: Target) -> Launch:
    packed, out = memory.whole(weight), memory.find(View(plain, plain.shape))
    size = (out.bytes + sum(part.bytes for part in packed.parts)) * len(wanted) // max(math.prod(plain.shape), 1)
    return Launch(0, "expand", "portable", expanding.emit(packed, wanted, out, target), size, plain.dtype)


def lower_expansion(weight: torch.Tensor, target: Target) -> Lowered:
    """A program that only returns a quantized weight's value."""
    memory, plain = Memory([weight]), Buffer(tuple(weight.shape), weight.dtype)
    packed = replace(plain, argument=0, quantization=quantization_of(weight))
    launch = _expansion(packed, range(weight.numel()), plain, memory, target)
    program, launches = Program((), (View(plain, plain.shape),), ()), (launch,) * bool(weight.numel())
    return Lowered(program, target, launches, tuple(memory.allocations), memory.slots)
