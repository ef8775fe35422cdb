"""What a correct program costs at a timed shape: static figures everywhere, and times where there is a clock."""

import dataclasses
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from torch import Tensor

from coda_agent.compiler import Executable
from coda_agent.compiler.layout.report import describe_conversions
from coda_agent.compiler.lowering import Launch as LoweredLaunch
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan.dense.scheduling import schedule_block
from coda_agent.compiler.runtime.timer import race
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.evaluator.cases import copies
from coda_agent.evaluator.machine import Machine
from coda_agent.evaluator.rivals import Function
from coda_agent.evaluator.roofline import Roofline
from coda_agent.evaluator.verdict import Launch, Profile
from coda_agent.tasks import Sizes
from coda_agent.tasks.inputs import Argument

_QUICK, _SUSTAINED = (1.0, 0.05), (3.0, 0.1)  # the seconds of a race, and of each burst in it
_LAUNCH_BURST = 0.015
_MOST_COPIES, _COPIED_BYTES = 16, 4 << 30
_NOISY = 0.1
_OURS = "this program"


def estimate(executable: Executable, sizes: Sizes, arguments: Sequence[Argument], roofline: Roofline) -> Profile:
    launches, products_us = [], 0.0
    for launch, resources in zip(executable.launches, executable.resources(), strict=True):
        compute_us, memory_us = roofline.compute_us(launch.flops, launch.dtype), roofline.memory_us(launch.bytes)
        products_us += compute_us
        launches.append(
            Launch(
                **{name: getattr(launch, name) for name in ("name", "line", "kind", "backend", "reason")},
                plan=str(launch.plan or ""),
                epilogue=_epilogue_note(launch, arguments),
                conversions=_conversions(launch),
                flops=launch.flops,
                bytes=launch.bytes,
                roofline_us=max(compute_us, memory_us),
                bound="compute" if compute_us > memory_us else "memory",
                **(dataclasses.asdict(resources) if resources else {}),
            )
        )
    written = sum(math.prod(output.shape) * output.dtype.itemsize for output in executable.program.outputs)
    time_us = sum(launch.roofline_us for launch in launches)
    # A program may read only part of an input: a table's rows, say.
    limit_us = min(time_us, max(products_us, roofline.memory_us(_size(arguments) + written)))
    return Profile(sizes=sizes, launches=tuple(launches), measured=False, time_us=time_us, limit_us=limit_us)


def measure(
    profile: Profile,
    executable: Executable,
    arguments: Sequence[Argument],
    rivals: Mapping[str, Function],
    plain: Sequence[Argument],
    machine: Machine,
    sustained: bool,
    uncapturable: Collection[str],
) -> tuple[Profile, list[str]]:
    """The profile with its times measured, and notes on how far to trust them. The caller holds the lock.

    `plain` is the arguments with any quantized weight dequantized, as the rivals take them.
    """
    clock = machine.clock
    assert clock
    # A call may read only a share of its inputs: the experts of a few tokens, say.
    share = min(1.0, sum(launch.bytes for launch in executable.launches) / max(1, _size(arguments)))
    sets = _cold_sets(arguments, share, machine.roofline)
    theirs = sets if all(map(operator.is_, arguments, plain)) else _cold_sets(plain, share, machine.roofline)

    contenders = {name: [partial(rival, *each) for each in theirs] for name, rival in rivals.items()}
    ungraphed = [name for name in rivals if name in uncapturable or clock.waits_for_device(contenders[name][0])]
    contenders[_OURS] = [partial(executable.run, each, check=False) for each in sets]
    seconds, burst = _SUSTAINED if sustained else _QUICK
    timings = race(contenders, clock, burst, seconds=seconds, ungraphed=ungraphed)
    notes = [
        f"{name} cannot be captured as a CUDA graph, so its time includes PyTorch's launch overhead."
        for name, timing in timings.items()
        if not timing.graphed
    ]
    if (spread := max(timing.spread for timing in timings.values())) > _NOISY:
        notes.append(f"Times varied by {spread:.0%} between bursts. Is something else using the GPU?")

    parts = [timings[_OURS]]
    if len(profile.launches) > 1:
        calls = zip(*(executable.calls(each) for each in sets), strict=True)
        alone = {str(index): runs for index, runs in enumerate(calls)}
        parts = list(race(alone, clock, _LAUNCH_BURST).values())
    launches = zip(profile.launches, parts, strict=False)
    times = {
        "measured": True,
        "time_us": timings[_OURS].us,
        "baselines_us": {name: timings[name].us for name in rivals},
        "launches": tuple(launch.model_copy(update={"time_us": part.us}) for launch, part in launches),
    }
    return profile.model_copy(update=times), notes


def floor_us(executable: Executable, roofline: Roofline) -> float:
    """No true time is under this: the roofline, less what each launch may find in the cache or leave there."""
    return sum(
        max(
            roofline.compute_us(launch.flops, launch.dtype),
            roofline.memory_us(launch.bytes - launch.avoidable_bytes - 2 * roofline.cache_bytes),
        )
        for launch in executable.launches
    )


def _epilogue_note(launch: LoweredLaunch, arguments: Sequence[Argument]) -> str:
    """Only the dense Hopper kernel has a schedule."""
    if not launch.part or not launch.plan or launch.plan.kernel != "dense":
        return ""
    return schedule_block(launch.part, launch.plan, Memory(arguments)).epilogue_note()


def _cold_sets(arguments: Sequence[Argument], share: float, roofline: Roofline) -> list[Sequence[Argument]]:
    """Copies to take in turn. Inputs that fit in the cache would stay there, as they never do in a model."""
    size = max(1, _size(arguments))
    count = min(_MOST_COPIES, math.ceil(2 * roofline.cache_bytes / max(1, share * size)), 1 + _COPIED_BYTES // size)
    return [arguments, *(copies(arguments) for _ in range(count - 1))]


def _conversions(launch: LoweredLaunch) -> tuple[str, ...]:
    if not launch.part or not isinstance(launch.work, Emitted) or not launch.work.layouts:
        return ()
    return tuple(describe_conversions(launch.work.layouts, launch.part))


def _size(arguments: Sequence[Argument]) -> int:
    return sum(value.nbytes for value in arguments if isinstance(value, Tensor))
