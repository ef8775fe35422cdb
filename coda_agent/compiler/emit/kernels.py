"""What a kind of kernel tells the compiler about itself. `lowering.py` has the table of them."""

from collections.abc import Callable
from dataclasses import dataclass

from coda_agent.compiler.memory import Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.ir import Block


@dataclass(frozen=True)
class Gemm:
    """A library's `out = left @ right.T`. Each is [1, rows, columns]. The rows of `out` are contiguous."""

    left: Strided
    right: Strided
    out: Strided

    @property
    def tensors(self) -> list[Strided]:
        return [self.left, self.right, self.out]


@dataclass(frozen=True)
class KernelKind:
    takes: Callable[[Block], bool]  # whether it can emit this kind of mainloop
    plans: Callable[[Workload], list[Plan]]  # those worth timing, likeliest first
    emit: Callable[[Workload, Plan], Emitted | Gemm]
    # Why the target, or the operands' dtypes, sizes or strides, rule it out for a block that it takes; or "".
    obstacle: Callable[[Workload], str] = lambda work: ""

    def can_run(self, work: Workload) -> bool:
        return self.takes(work.block) and not self.obstacle(work)
