"""Times rivals fairly: CUDA graphs, replayed in sustained bursts, interleaved and shuffled, in one process.

A GPU is limited by power, so a short burst flatters whoever runs first, and a time taken a minute ago is of another
machine.
"""

import math
import random
import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

Run = Callable[[], object]

_FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Timing:
    """The median time of one call, and the interquartile range as a share of it."""

    us: float
    spread: float
    graphed: bool
    rounds_us: tuple[float, ...] = field(default=(), compare=False)


class Uncapturable(RuntimeError):
    """A contender's capture failed. That can leave CUDA unusable, so only a new process may go on."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{name} cannot be captured as a CUDA graph: {cause}")
        self.name = name


class Clock:
    """The current CUDA device's clock."""

    def waits_for_device(self, run: Run) -> bool:
        """Whether `run` reads a result back, which no graph can hold. A capture that fails is best not begun."""
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return False

    def capture(self, run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return graph.replay

    def seconds(self, run: Run, repeats: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def race(
    contenders: Mapping[str, Run],
    seconds: float = 4.0,
    burst: float = 0.1,
    *,
    ungraphed: Collection[str] = (),
    clock: Clock | None = None,
) -> dict[str, Timing]:
    """Each contender's time, in about `seconds` in all and bursts of at least `burst` seconds.

    Those named in `ungraphed` are called directly, so their times include PyTorch's launch overhead.
    """
    clock = clock or Clock()
    runs, repeats = {}, {}
    for name, run in contenders.items():
        clock.seconds(run, 2)  # whatever a first call loads or allocates stays out of the graph
        runs[name] = run if name in ungraphed else _capture(name, run, clock)
        clock.seconds(runs[name], 1)
        repeats[name] = _repeats(burst, clock.seconds(runs[name], 3) / 3)

    samples: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    for _ in range(max(1 + _FEWEST_ROUNDS, round(seconds / (burst * len(runs))))):
        for name in shuffler.sample(list(runs), len(runs)):
            samples[name].append(clock.seconds(runs[name], repeats[name]) / repeats[name])
            repeats[name] = _repeats(burst, samples[name][-1])
    # The first round only brings the chip up to its working temperature.
    return {name: _summarize(times[1:], graphed=name not in ungraphed) for name, times in samples.items()}


def _capture(name: str, run: Run, clock: Clock) -> Run:
    try:
        return clock.capture(run)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Uncapturable(name, error) from error


def _repeats(burst: float, one_call: float) -> int:
    return math.ceil(burst / max(one_call, 1e-6))


def _summarize(times: list[float], graphed: bool) -> Timing:
    lower, median, upper = statistics.quantiles(times, n=4)
    spread = (upper - lower) / median if median else 0.0
    return Timing(1e6 * median, spread, graphed, tuple(1e6 * time for time in times))
