"""Which of a task's sizes and scalars are traced as variables, and the values that those take meanwhile."""

import itertools
import math
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import sympy

from coda_agent.primitives.lanes import MAX_SPAN
from coda_agent.primitives.sizes import symbol
from coda_agent.tasks import ScalarInput, Task, derive_shape

_WIDE = 1024  # a size timed past a tile's width is traced at about this or more, since it may be checked that large
_STRUCTURAL = 4  # an integer argument up to this is a dimension, a power or the like, and stays a literal
_COUNT = 16  # the evaluator keeps a size even only above this, and up to a tile's width
_LEAST_PRIME = 11


@dataclass(frozen=True)
class Freedom:
    """`sizes` has the formula of each size that varies, such as `8 * N` for an N that is a multiple of 8.

    The program asserts that the `even` ones are so. The other sizes are plain numbers.
    """

    sizes: Mapping[str, sympy.Expr]
    even: tuple[str, ...] = ()
    least: int = _WIDE

    def primes(self, task: Task, avoided: Collection[int]) -> dict[str, int]:
        """Sizes keep their order, and stay a little under their timed values. No prime divides a number of the task."""
        timed = {name: max(values) for name, values in task.timed.items()}
        numbers = [*task.code.numbers, *avoided, *timed.values()]
        taken = math.prod(int(n) for n in numbers if n and n % 1 == 0)
        primes: dict[str, int] = {}
        for name in sorted(timed, key=timed.__getitem__):
            if name in self.sizes and self.sizes[name].has(symbol(name)):
                step = self.sizes[name].xreplace({symbol(other): n for other, n in (primes | {name: 1}).items()})
                size = timed[name] if timed[name] <= MAX_SPAN else max(timed[name], self.least)
                start = max(size * 7 // 8 // int(step), _LEAST_PRIME)
                primes[name] = next(n for n in itertools.count(start) if taken % n and sympy.isprime(n))
                taken *= primes[name]
        return primes


def floats(task: Task, seed: int) -> dict[str, float]:
    """Near their declared values, but like no other number. Exact in fp32, to which some operators round them."""
    rng, declared = random.Random(seed), _scalars(task, float)
    near = {name: value if 1e-30 < abs(value) < 1e30 else 0.01 for name, value in declared.items()}
    return {name: float(numpy.float32(value * rng.uniform(0.98, 0.995))) for name, value in near.items()}


def freedoms(task: Task) -> list[Freedom]:
    """What the task declares, the most general first. The last has only the sizes that the evaluator varies."""
    timed = task.timed
    integers = {name: value for name, value in _scalars(task, int).items() if value > _STRUCTURAL}
    varied = [name for name in task.shapes[0] if len(task.pinned.get(name, ())) != 1]
    widest = [
        name for name in timed if name in varied or name in integers or name in task.shapes[0].keys() - task.fixed
    ]
    found = []
    for names, divisors in ((widest, {}), (widest, integers), (varied, {})):
        steps = {name: math.lcm(task.multiple_of.get(name, 1), *_denominators(task, name)) for name in names}
        heads = [name for name in names if all(_COUNT < n <= MAX_SPAN and n % 2 == 0 for n in timed[name])]
        for even in ((), tuple(name for name in heads if steps[name] % 2)):
            sizes = {name: step * (1 + (name in even)) * symbol(name) for name, step in steps.items()}
            # A multiple of 32 may be a multiple of the argument that is 32, such as a count of groups.
            for name in varied:
                if other := next((other for other, value in divisors.items() if steps[name] % value == 0), None):
                    sizes[name] *= sizes[other] / divisors[other]
            found.append(Freedom(sizes, even))
    return [freedom for at, freedom in enumerate(found) if freedom not in found[:at]]


def narrower(task: Task) -> Freedom:
    """For a reference that needs more than the task declares: a divisor, or two sizes equal."""
    derived = (derive_shape(task, kind, seed) for kind in ("small", "ragged", "aligned") for seed in range(2))
    shapes = [*task.shapes, *filter(None, derived)]
    values = {name: tuple(sizes[name] for sizes in shapes) for name in shapes[0] if len(task.pinned.get(name, ())) != 1}
    names = {accepted: name for name, accepted in values.items()}
    return Freedom({name: math.gcd(*some) * symbol(names[some]) for name, some in values.items()}, least=0)


def _scalars(task: Task, kind: type) -> dict[str, Any]:
    return {e.name: e.value for e in task.declared if isinstance(e, ScalarInput) and isinstance(e.value, kind)}


def _denominators(task: Task, name: str) -> list[int]:
    """The 2 of a dimension `Dh/2`."""
    formulas = (size.formula for tensor in task.tensors for size in tensor.shape if name in size.names)
    return [int(below) for formula in formulas if (below := sympy.denom(sympy.together(formula))).is_Integer]
