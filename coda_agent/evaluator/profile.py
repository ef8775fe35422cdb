"""What a correct program costs at a timed shape: static figures everywhere, and times where there is a clock."""

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from torch import Tensor

from coda_agent.compiler import Executable
from coda_agent.compiler.estimate import Estimate, chip
from coda_agent.compiler.estimate.times import OF_THE_EPILOGUE, Time, total
from coda_agent.compiler.estimate.work import Work
from coda_agent.compiler.layout.report import describe_conversions
from coda_agent.compiler.lowering import Launch as LoweredLaunch
from coda_agent.compiler.runtime.cold import cold_sets
from coda_agent.compiler.runtime.timer import Clock, race
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.evaluator.machine import Machine
from coda_agent.evaluator.rivals import Function
from coda_agent.evaluator.roofline import Roofline
from coda_agent.evaluator.verdict import Launch, Profile
from coda_agent.tasks import Sizes
from coda_agent.tasks.inputs import Argument

_QUICK, _SUSTAINED = (1.0, 0.05), (3.0, 0.1)  # the seconds of a race, and of each burst in it
_LAUNCH_BURST, _LEAST_CALLS = 0.015, 4
_NOISY = 0.1
_NEGLIGIBLE, _MOST_NAMED = 0.1, 3
_OURS = "this program"


def estimate(
    executable: Executable, sizes: Sizes, arguments: Sequence[Argument], roofline: Roofline, tuned: bool = False
) -> Profile:
    launches, products_us, used = [], 0.0, executable.resources()
    whole = Estimate.of(executable, arguments, used, tuned)
    for launch, resources, counted, time in zip(executable.launches, used, whole.launches, whole.times(), strict=True):
        compute_us, memory_us = roofline.compute_us(launch.flops, launch.dtype), roofline.memory_us(launch.bytes)
        products_us += compute_us
        launches.append(
            Launch(
                **{name: getattr(launch, name) for name in ("name", "line", "kind", "backend", "reason")},
                plan=str(launch.plan or ""),
                epilogue=_epilogue_note(counted.work, time) if counted.work else "",
                conversions=_conversions(launch),
                flops=launch.flops,
                bytes=launch.bytes,
                roofline_us=max(compute_us, memory_us),
                bound="compute" if compute_us > memory_us else "memory",
                estimate_us=total(time),
                causes_us={cause: round(us, 2) for cause, us in Counter(time).most_common() if round(us, 2)},
                **(dataclasses.asdict(resources) if resources else {}),
            )
        )
    written = sum(math.prod(output.shape) * output.dtype.itemsize for output in executable.program.outputs)
    least_us = max(products_us, roofline.memory_us(_size(arguments) + written))
    return Profile(
        sizes=sizes,
        launches=tuple(launches),
        measured=False,
        time_us=whole.us(),
        # A program may read only part of an input: a table's rows, say.
        limit_us=min(least_us, sum(launch.roofline_us for launch in launches)),
        estimated_for=chip.NAME,
    )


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
    moved = sum(launch.bytes for launch in executable.launches)
    sets = cold_sets(arguments, moved)
    same = all(map(operator.is_, arguments, plain))
    theirs = sets if same else cold_sets(plain, moved * _size(plain) / max(1, _size(arguments)))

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

    parts = time_launches(executable, sets, timings[_OURS].us, clock, _LAUNCH_BURST)
    launches = zip(profile.launches, parts, strict=False)
    times = {
        "measured": True,
        "time_us": timings[_OURS].us,
        "baselines_us": {name: timings[name].us for name in rivals},
        "launches": tuple(launch.model_copy(update={"time_us": us}) for launch, us in launches),
    }
    return profile.model_copy(update=times), notes


def time_launches(
    executable: Executable, sets: Sequence[Sequence[Argument]], whole_us: float, clock: Clock, burst: float
) -> list[float]:
    """Each launch alone. A graph holds it several times, since starting a graph takes longer than a short launch."""
    if len(executable.launches) <= 1:
        return [whole_us] * len(executable.launches)
    alone = {str(index): runs for index, runs in enumerate(executable.turns(sets))}
    return [timing.us for timing in race(alone, clock, burst, calls=math.ceil(_LEAST_CALLS / len(sets))).values()]


def floor_us(executable: Executable, roofline: Roofline) -> float:
    """No true time is under this: the roofline, less what each launch may find in the cache or leave there."""
    return sum(
        max(
            roofline.compute_us(launch.flops, launch.dtype),
            roofline.memory_us(launch.bytes - launch.avoidable_bytes - 2 * roofline.cache_bytes),
        )
        for launch in executable.launches
    )


def _epilogue_note(work: Work, time: Time) -> str:
    """Whether an epilogue shows in its launch's time, and if it does, what its instructions go to."""
    share = sum(time.get(cause, 0) for cause in OF_THE_EPILOGUE) / total(time)
    if share < _NEGLIGIBLE:
        return "the epilogue adds little" if work.flops else ""
    exposed = f"the epilogue does not hide, but takes {share:.0%} of the time. It has" if work.flops else "it has"
    counts = f"{work.element.alu:.0f} ALU and {work.element.sfu:.0f} special-function instructions for each element"
    costliest = ", ".join(f"`{node.op.name}` at line {node.line}" for node in work.costly_maps()[:_MOST_NAMED])
    return f"{exposed} {counts}" + f" (the costliest maps: {costliest})" * bool(costliest)


def _conversions(launch: LoweredLaunch) -> tuple[str, ...]:
    if not launch.part or not isinstance(launch.work, Emitted) or not launch.work.layouts:
        return ()
    return tuple(describe_conversions(launch.work.layouts, launch.part))


def _size(arguments: Sequence[Argument]) -> int:
    return sum(value.nbytes for value in arguments if isinstance(value, Tensor))
