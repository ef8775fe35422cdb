"""How long a program's launches would take on an H200, and what each would spend its time on. It needs no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from coda_agent.compiler.emit.hopper.dense.emitter import DENSE
from coda_agent.compiler.estimate.chip import H200, Chip, missing
from coda_agent.compiler.estimate.kernels import MODELS, Model, auxiliary
from coda_agent.compiler.estimate.sketch import TARGET, Sketch
from coda_agent.compiler.estimate.times import Time, in_turn, total
from coda_agent.compiler.estimate.work import Work
from coda_agent.compiler.lowering import KERNELS, Launch, Lowered
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.toolchain.binaries import Resources
from coda_agent.primitives.ir import Argument, Program


@dataclass(frozen=True)
class Counted:
    """One launch. `models` has one for each plan that the tuner may yet choose."""

    models: list[Model]
    work: Work | None
    used: Resources | None

    def alone(self, chip: Chip) -> Time:
        return min((model(chip) for model in self.models), key=total)

    def code_bytes(self, chip: Chip) -> float:
        return self.work.code_bytes(chip) if self.work else self.used.code_bytes if self.used else 0


@dataclass(frozen=True)
class Estimate:
    launches: list[Counted]

    @staticmethod
    def of(
        lowered: Lowered, arguments: Sequence[Argument], resources: Sequence[Resources | None], tuned: bool = False
    ) -> "Estimate":
        """Of compiled kernels. Unless they are `tuned`, it allows for the plans that the tuner may yet choose."""
        sketch, pairs = Sketch(lowered.program, arguments), zip(lowered.launches, resources, strict=True)
        return Estimate([_counted(sketch, launch, used, tuned) for launch, used in pairs])

    @staticmethod
    def uncompiled(program: Program, arguments: Sequence[Argument]) -> "Estimate":
        """No schedule is solved, and the kernels' spills and lengths are predicted."""
        sketch = Sketch(program, arguments)
        return Estimate([_counted(sketch, launch, None, False) for launch in sketch.lowered().launches])

    def times(self, chip: Chip = H200) -> list[Time]:
        """Each launch's, in microseconds. Kernels that together overflow the instruction cache start with it cold."""
        sizes = [launch.code_bytes(chip) for launch in self.launches]
        cold = missing(sum(sizes)) / chip.code_bandwidth
        pairs = zip(self.launches, sizes, strict=True)
        return [in_turn(launch.alone(chip), {"launch": cold * size}) for launch, size in pairs]

    def us(self, chip: Chip = H200) -> float:
        return sum(map(total, self.times(chip)))


def _counted(sketch: Sketch, launch: Launch, used: Resources | None, tuned: bool) -> Counted:
    if not launch.part or not launch.plan:
        return Counted([auxiliary(launch, used)], None, used)
    load, first, others = Workload(launch.part, sketch.memory, TARGET), launch.plan, []
    if launch.backend == "cublas":  # it wins a product by little, so our own kernel stands for it
        first, *others = sketch.plans(DENSE, load)
    elif not tuned:
        kind = next(kind for kind in KERNELS.values() if kind.takes(launch.part) and not kind.obstacle(load))
        others = [plan for plan in sketch.plans(kind, load) if plan.backend == launch.backend]
    work = Work(load, first, launch.bytes, used)
    models = [MODELS[each.plan.kernel](each) for each in (work, *map(work.under, others))]
    if not tuned and load.whole_rows and launch.backend == "hopper":
        models.append(_split(sketch, launch.block))
    return Counted(models, work, used)


def _split(sketch: Sketch, block: int | None) -> Model:
    """The tuner also times a block that holds whole rows as several launches."""
    launches = sketch.lowered(split=True).launches
    own = [at for at, launch in enumerate(launches) if launch.block == block]
    parts = [_counted(sketch, launch, None, True) for launch in launches[own[0] : own[-1] + 1]]
    return lambda chip: in_turn(*(part.alone(chip) for part in parts))
