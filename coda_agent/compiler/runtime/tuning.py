"""Times each block's candidate plans on the GPU, and remembers the fastest."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import triton
from torch import Tensor

from coda_agent.compiler.emit.cublas import CUBLAS
from coda_agent.compiler.lowering import Launch, candidate_plans, lower_with, lower_within_budget
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.classes import block_class
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.runtime import choices
from coda_agent.compiler.runtime.cold import cold_sets, copy
from coda_agent.compiler.runtime.executable import Executable, capturing, device_of
from coda_agent.compiler.runtime.overlaps import check_distinct
from coda_agent.compiler.runtime.timer import Clock, Run, race
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import binaries, hooks
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives import parse, verify
from coda_agent.primitives.ir import Argument, Program

# Below this many operations and bytes a launch takes a few microseconds under any plan.
LEAST_FLOPS, LEAST_BYTES = 2**27, 2**21
ROUNDS, LAUNCHES_PER_GRAPH = 8, 4
# At the power limit the clock swings by 5% within a second, so plans are compared in many short, adjacent bursts.
BURST, REPLAYS = 0.008, 20
HOPELESS = 1.15  # a plan this much slower than the best, after one round, is timed no further
PRIOR = 0.015  # the likeliest plan is kept unless another beats it by this much, since bursts differ by more
COLD_BYTES = 128 << 20  # the most memory for copies of a block's inputs
METHOD = 3  # raise it when the choices that are already in users' caches should be made again
_ALL = slice(None)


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
        for index, block in enumerate(program.blocks):
            work = Workload(block, Memory(arguments), target)
            if not backend and index not in (plans or ()) and CUBLAS.can_run(work):
                candidates[index] += CUBLAS.plans(work)
        chosen = _tuned(program, arguments, target, candidates)
    return Executable.of(lower_within_budget(program, arguments, target, chosen))


def precompile(program: Program, arguments: Sequence[Argument], target: Target, backend: str | None = None) -> None:
    """Compile all that tuning would run, without touching the GPU."""
    _variants(program, arguments, target, candidate_plans(program, arguments, target, backend))


def precompile_apart(
    source: str, arguments: Sequence[Argument], target: Target, ranks: slice, chosen: Sequence[Any]
) -> None:
    """A share of `precompile`, for a worker process to do. `chosen` has its parent's caches and assembler."""
    os.environ["CODA_AGENT_CACHE"], hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS = chosen
    program = verify(parse(source), arguments)
    _variants(program, arguments, target, candidate_plans(program, arguments, target), ranks)


def _variants(
    program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]], ranks: slice = _ALL
) -> list[Executable]:
    """The program under every block's first plan, then under every block's second, and so on."""
    ranked = [
        [some[min(rank, len(some) - 1)] for some in candidates] for rank in range(max(map(len, candidates), default=1))
    ][ranks]
    if not target.interpreted:
        drafts = [lower_with(program, arguments, target, dict(enumerate(plans))) for plans in ranked]
        kernels = [launch.work for draft in drafts for launch in draft.launches if isinstance(launch.work, Emitted)]
        binaries.compile_all(kernels, target)
    return [Executable.of(lower_within_budget(program, arguments, target, plans)) for plans in ranked]


def _tuned(program: Program, arguments: Sequence[Argument], target: Target, candidates: list[list[Plan]]) -> list[Plan]:
    chosen = [some[0] for some in candidates]
    draft = lower_with(program, arguments, target, dict(enumerate(chosen)))
    keys, untimed = {}, dict[int, Launch]()
    for launch in draft.launches:
        if launch.block is None or launch.block in keys:
            continue
        if len(candidates[launch.block]) > 1 and (_worth_tuning(launch) or candidates[launch.block][-1].rest):
            sizes = block_class(program.blocks[launch.block], Memory(arguments))
            keys[launch.block] = (launch.source, candidates[launch.block], sizes, target, triton.__version__, METHOD)
            untimed |= {} if choices.recall(keys[launch.block]) else {launch.block: launch}
    device = device_of(arguments)
    if untimed and choices.may_time(device):
        trials = [some if index in untimed else some[:1] for index, some in enumerate(candidates)]
        variants = _variants(program, arguments, target, trials)
        with choices.alone(device):
            # A store into an argument must happen once, so the trials get copies.
            scratch = [copy(a) if index in program.mutated else a for index, a in enumerate(arguments)]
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


def _worth_tuning(launch: Launch) -> bool:
    return launch.flops >= LEAST_FLOPS or launch.bytes >= LEAST_BYTES


def _block_calls(
    executable: Executable, block: int, sets: Sequence[Sequence[Argument]], shared: dict[Hashable, Tensor]
) -> Sequence[Run]:
    """One for each set of arguments. A block that is split takes all the launches from its first to its last."""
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
