"""Times each block's candidate plans on the GPU, and remembers the fastest."""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch
import triton
from torch import Tensor

from coda_agent.compiler.emit.cublas import CUBLAS
from coda_agent.compiler.lowering import Launch, candidate_plans, lower_with, lower_within_budget
from coda_agent.compiler.memory import MAX_SIZE, Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.classes import block_class
from coda_agent.compiler.plan.expansion import expansion
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.runtime import choices
from coda_agent.compiler.runtime.cold import cold_sets, copy
from coda_agent.compiler.runtime.executable import Executable, capturing, device_of
from coda_agent.compiler.runtime.overlaps import check_distinct
from coda_agent.compiler.runtime.timer import Clock, Run, race
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import binaries, workers
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.ir import Argument, Block, Program

# Below this many operations and bytes a launch takes a few microseconds under any plan.
LEAST_FLOPS, LEAST_BYTES = 2**27, 2**21
ROUNDS, LAUNCHES_PER_GRAPH = 8, 4
# At the power limit the clock swings by 5% within a second, so plans are compared in many short, adjacent bursts.
BURST, REPLAYS = 0.008, 20
HOPELESS = 1.15  # a plan this much slower than the best, after one round, is timed no further
PRIOR = 0.015  # the likeliest plan is kept unless another beats it by this much, since bursts differ by more
COLD_BYTES = 128 << 20  # the most memory for copies of a block's inputs
METHOD = 3  # raise it when the choices that are already in users' caches should be made again


def lower(
    program: Program,
    arguments: Sequence[Argument],
    target: Target,
    backend: str | None = None,
    tune: bool = False,
    plans: Mapping[int, Plan] | None = None,
) -> Executable:
    """Compile a program for arguments of these dtypes, shapes, strides and alignments. `plans` fixes some blocks'."""
    check_distinct(arguments, program.mutated)
    candidates = candidate_plans(program, arguments, target, backend, plans)
    chosen = [some[0] for some in candidates]
    if tune and not target.interpreted:
        if not backend:
            candidates = _with_cublas(program, arguments, target, candidates, plans or ())
        chosen = _tuned(program, arguments, target, candidates)
    return Executable.of(lower_within_budget(program, arguments, target, chosen))


def precompile(program: Program, arguments: Sequence[Argument], target: Target, backend: str | None = None) -> None:
    """Compile all that tuning would run, without touching the GPU."""
    _variants(program, arguments, target, candidate_plans(program, arguments, target, backend))


def compile_ahead(program: Program, arguments: Sequence[Argument], target: Target) -> None:
    """Has the workers, if they were started, begin on all that `lower` will compile."""
    if workers.are_started() and not target.interpreted:
        candidates = _with_cublas(program, arguments, target, candidate_plans(program, arguments, target))
        untimed = _untimed(_choices(program, arguments, target, candidates)) if choices.tuning_is_on() else {}
        trials = [some if index in untimed else some[:1] for index, some in enumerate(candidates)]
        binaries.compile_ahead(_kernels(program, arguments, target, trials), target)


def _with_cublas(
    program: Program,
    arguments: Sequence[Argument],
    target: Target,
    candidates: list[list[Plan]],
    fixed: Container[int] = (),
) -> list[list[Plan]]:
    def of(block: Block, others: list[Plan]) -> list[Plan]:
        expanded = any(plan.expanded for plan in others)
        work = Workload(expansion(block).block if expanded else block, Memory(arguments), target)
        return [replace(plan, expanded=expanded) for plan in CUBLAS.plans(work) if CUBLAS.can_run(work)]

    pairs = enumerate(zip(program.blocks, candidates, strict=True))
    return [some if index in fixed else [*some, *of(block, some)] for index, (block, some) in pairs]


def _ranked(candidates: list[list[Plan]]) -> list[list[Plan]]:
    """Every block's first plan, then every block's second, and so on."""
    ranks = range(max(map(len, candidates), default=1))
    return [[some[min(rank, len(some) - 1)] for some in candidates] for rank in ranks]


def _kernels(
    program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]]
) -> list[Emitted]:
    drafts = [lower_with(program, arguments, target, dict(enumerate(plans))) for plans in _ranked(candidates)]
    return [launch.work for draft in drafts for launch in draft.launches if isinstance(launch.work, Emitted)]


def _variants(
    program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]]
) -> list[Executable]:
    if not target.interpreted:
        binaries.compile_ahead(kernels := _kernels(program, arguments, target, candidates), target)
        binaries.compile_all(kernels, target)
    return [Executable.of(lower_within_budget(program, arguments, target, plans)) for plans in _ranked(candidates)]


def _choices(
    program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]]
) -> dict[int, tuple[object, Launch]]:
    """For each block that is worth tuning, the key of its choice and its first launch."""
    found: dict[int, tuple[object, Launch]] = {}
    for launch in lower_with(program, arguments, target, dict(enumerate(some[0] for some in candidates))).launches:
        if launch.block is None or not launch.plan or launch.block in found:
            continue
        if len(plans := candidates[launch.block]) > 1 and (_worth_tuning(launch) or plans[-1].rest):
            sizes = block_class(program.blocks[launch.block], Memory(arguments))
            found[launch.block] = (launch.source, plans, sizes, target, triton.__version__, METHOD), launch
    return found


def _untimed(found: Mapping[int, tuple[object, Launch]]) -> dict[int, Launch]:
    return {index: launch for index, (key, launch) in found.items() if not choices.recall(key)}


def _tuned(program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]]) -> list[Plan]:
    chosen = [some[0] for some in candidates]
    found = _choices(program, arguments, target, candidates)
    keys, untimed, device = {index: key for index, (key, _) in found.items()}, _untimed(found), device_of(arguments)
    if untimed and choices.may_time(device):
        trials = [some if index in untimed else some[:1] for index, some in enumerate(candidates)]
        if in_step := choices.in_step.get():  # the graph's other regions are about to meet these sizes too
            binaries.start_workers()
        variants = _variants(program, arguments, target, trials)
        with choices.alone(device), suppress(torch.OutOfMemoryError) if in_step else nullcontext():
            # A store into an argument must happen once, so the trials get copies.
            scratch = [copy(a) if index in program.mutated else a for index, a in enumerate(arguments)]
            scratch = _all_live(program, scratch)
            shared: dict[Hashable, Tensor] = {}  # so that the outputs are held once, and not once for each plan
            for index, launch in untimed.items():
                read = {view.buffer.argument for view in program.blocks[index].reads}
                sets = cold_sets(scratch, launch.bytes, read, COLD_BYTES) if launch.bytes < COLD_BYTES else [scratch]
                rivals = [_block_calls(variant, index, sets, shared) for variant in variants[: len(candidates[index])]]
                choices.settle(keys[index], str(_fastest(rivals, Clock(device))))
    for index, key in keys.items():
        plan = candidates[index][int(choices.untimed(key, "0"))]
        if plan.backend != "cublas" or not capturing(device):  # cuBLAS cannot start up during a capture
            chosen[index] = plan
    return chosen


def _all_live(program: Program, arguments: Sequence[Argument]) -> list[Argument]:
    """The choice serves every count, so it is made at the largest, whatever this call's happens to be."""
    counts = {count.buffer.argument for block in program.blocks for count in block.counts if count.is_whole}
    return [
        copy(a).fill_(MAX_SIZE) if index in counts and isinstance(a, Tensor) else a for index, a in enumerate(arguments)
    ]


def _worth_tuning(launch: Launch) -> bool:
    return launch.flops >= LEAST_FLOPS or launch.bytes >= LEAST_BYTES


def _block_calls(
    executable: Executable, block: int, sets: Sequence[Sequence[Argument]], shared: dict[Hashable, Tensor]
) -> Sequence[Run]:
    """One for each set of arguments. A block takes all the launches from its first to its last."""
    turns = executable.turns(sets, shared)
    own = [at for at, launch in enumerate(executable.launches) if launch.block == block]
    for earlier, *_ in turns[: own[0]]:  # the block is then timed on real data, which draws more power than zeros
        earlier()
    return [partial(_call_all, calls) for calls in zip(*turns[own[0] : own[-1] + 1], strict=True)]


def _call_all(calls: Sequence[Run]) -> None:
    for call in calls:
        call()


def _fastest(rivals: Sequence[Sequence[Run]], clock: Clock) -> int:
    contenders = {f"plan {rank + 1}": turns for rank, turns in enumerate(rivals)}
    calls = math.ceil(LAUNCHES_PER_GRAPH / len(rivals[0]))
    timings = race(contenders, clock, BURST, ROUNDS, calls=calls, most_replays=REPLAYS, hopeless=HOPELESS)
    times = [timings[name].us if name in timings else math.inf for name in contenders]
    times[0] *= 1 - PRIOR
    return times.index(min(times))
