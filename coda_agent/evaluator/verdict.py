"""What the evaluator says of one program. Run records keep verdicts for ever: add fields only with defaults."""

from statistics import geometric_mean
from typing import Literal

from pydantic import BaseModel, ConfigDict, computed_field

CHECKER_VERSION = 4
"""Goes up whenever a program's verdict could change: a limit, a distribution, the way of timing."""

Stage = Literal["parse", "verify", "algebra", "compile", "kernel", "timing"]
FailureKind = Literal[
    "program", "outputs", "algebra", "rounding", "lowering", "compiler", "timing", "timeout", "memory", "crash"
]


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Failure(_Value):
    """Why a program is not correct. `ours` marks a fault of the compiler or the machine, not of the author."""

    kind: FailureKind
    message: str
    ours: bool = False
    line: int | None = None


class Launch(_Value):
    """`time_us` is there only if it was measured. `epilogue` says whether it hides under the next product.

    `causes_us` divides `estimate_us` among what it is spent on, the largest first.

    `conversions` has a sentence for each change of register layout that the program forces.
    """

    name: str
    line: int
    kind: str
    backend: str
    reason: str = ""
    plan: str = ""
    flops: int
    bytes: int
    roofline_us: float
    bound: Literal["compute", "memory"]
    time_us: float | None = None
    registers: int | None = None
    spill_bytes: int | None = None
    shared_bytes: int | None = None
    serialized_wgmma: bool = False
    epilogue: str = ""
    conversions: tuple[str, ...] = ()
    estimate_us: float | None = None
    causes_us: dict[str, float] = {}


class Profile(_Value):
    """A correct program at one of the task's timed shapes.

    Unless `measured`, `time_us` is an estimate for the GPU that `estimated_for` names. Before version 4 of the checker
    none is named, and it is a roofline. `limit_us` is the speed of light: the program's products at peak rate, or one
    trip through memory for each input and output, whichever is longer.
    """

    sizes: dict[str, int]
    launches: tuple[Launch, ...]
    measured: bool
    time_us: float
    limit_us: float
    baselines_us: dict[str, float] = {}
    estimated_for: str = ""

    @property
    def baseline_us(self) -> float | None:
        return min(self.baselines_us.values(), default=None)

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.time_us if self.baseline_us and self.time_us else None


class Verdict(_Value):
    """`stage` is the one that failed, or the last. `cases` counts the inputs on which the kernels passed.

    `closest` has, for each check, the largest error that passed, as a share of its limit. `unpinned` lists the
    task's fixed sizes and integer arguments at whose other values a winner was found right too, and `dtypes` has, for
    each float input, the dtypes in which it was. `other_gradients` lists the inputs to which a winner gives another
    gradient than the reference does.
    """

    correct: bool
    stage: Stage
    failure: Failure | None = None
    passes: int | None = None
    profiles: tuple[Profile, ...] = ()
    notes: tuple[str, ...] = ()
    confirmed: bool = False
    unpinned: tuple[str, ...] | None = None
    dtypes: dict[str, tuple[str, ...]] | None = None
    other_gradients: tuple[str, ...] | None = None
    cases: int = 0
    closest: dict[str, float] = {}
    seeds: tuple[int, ...] = ()
    device: str = "cpu"
    checker: int = CHECKER_VERSION

    @property
    def cut_short(self) -> bool:
        """The worker hung, crashed or ran out of memory, so this says nothing of the program."""
        return self.failure is not None and self.failure.kind in ("timeout", "memory", "crash")

    @property
    def estimated_for(self) -> str:
        return self.profiles[0].estimated_for if self.profiles else ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def measured(self) -> bool:
        return bool(self.profiles) and all(profile.measured for profile in self.profiles)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def time_us(self) -> float | None:
        """The geometric mean over the timed shapes; an estimate unless `measured`."""
        return _mean([profile.time_us for profile in self.profiles])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedup(self) -> float | None:
        """Over the fastest baseline, as a geometric mean over the timed shapes. Only ever measured."""
        return _mean([profile.speedup for profile in self.profiles])


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    if not known or len(known) < len(values):
        return None
    return geometric_mean(known) if len(known) > 1 and min(known) > 0 else min(known)
