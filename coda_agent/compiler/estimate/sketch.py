"""A program's likely launches, found without the schedule solver, which takes about a second for a block."""

from collections.abc import Sequence

from coda_agent.compiler.emit.hopper.dense.emitter import DENSE
from coda_agent.compiler.emit.kernels import KernelKind
from coda_agent.compiler.estimate.kernels import unsolved_loop
from coda_agent.compiler.lowering import Lowered, candidate_plans, lower_with
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.dense.candidates import SHORTLIST, arrangement, eligible_plans, tiles_each
from coda_agent.compiler.plan.dense.costs import tile_costs
from coda_agent.compiler.plan.swapped.candidates import with_swapped_rivals
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.target import Target
from coda_agent.primitives.ir import Argument, Block, Program

TARGET = Target.named("sm_90")


class Sketch:
    """One program and its arguments. It remembers each block's plans."""

    def __init__(self, program: Program, arguments: Sequence[Argument]) -> None:
        self.program, self.arguments, self.memory = program, arguments, Memory(arguments)
        self._plans: dict[tuple[KernelKind, Block], list[Plan]] = {}

    def lowered(self, split: bool = False) -> Lowered:
        """With `split`, each block that may be split is."""
        shortlists = candidate_plans(self.program, self.arguments, TARGET, planner=self.plans)
        plans = [next((plan for plan in some if split and plan.rest), some[0]) for some in shortlists]
        return lower_with(self.program, self.arguments, TARGET, dict(enumerate(plans)))

    def plans(self, kind: KernelKind, load: Workload) -> list[Plan]:
        """Those that the tuner would time, or ones much like them."""
        if (key := (kind, load.block)) not in self._plans:
            self._plans[key] = _dense_plans(load) if kind is DENSE else kind.plans(load)
        return self._plans[key]


def _dense_plans(load: Workload) -> list[Plan]:
    firsts = {(arrangement(plan), plan.chunk): plan for plan in reversed(eligible_plans(load))}
    ranked = sorted(firsts.values(), key=lambda plan: _cycles(load, plan))[:SHORTLIST]
    return ranked and with_swapped_rivals(ranked, load)


def _cycles(load: Workload, plan: Plan) -> float:
    """What `BlockSchedule.cycles` would find, near enough to rank plans."""
    loop, tiles = unsolved_loop(tile_costs(load, plan), plan), tiles_each(load, plan)
    pace = max(loop.product, (loop.product + sum(loop.epilogue.values())) / loop.tiles)
    return loop.latency + (tiles - 1) * pace + tiles * loop.drag
