"""Which cases a verdict rests on."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property

import torch

from coda_agent.evaluator.cases import CPU, Case
from coda_agent.evaluator.probes import Probes
from coda_agent.tasks import DISTRIBUTIONS, Sizes, Task, derive_shape, meta_arguments
from coda_agent.tasks.shapes import accepts, tokens_of, with_tokens

_HALVINGS = 4
_ALIGNMENT = 8
_HEAD = 256
_WIDEST_ALIGNED = 1024
_STRETCHED_ELEMENTS = 20_000_000
_TALL_ROWS, _TALL_ELEMENTS = 4096, 1 << 22
_MOST_DRAWS = 64


class Suite:
    """The cases of one seed. Those on the CPU are kept, with their references; those on a GPU would hog its memory.

    A thorough suite puts every distribution at the larger shape too.
    """

    def __init__(self, task: Task, seed: int, thorough: bool = False) -> None:
        self.task, self.seed, self.thorough = task, seed, thorough

    @cached_property
    def small(self) -> list[Case]:
        """Within one tile, and so quick even in the interpreter."""
        return list(self._spread(derive_shape(self.task, "small", self.seed), DISTRIBUTIONS, CPU))

    @cached_property
    def probes(self) -> Probes:
        return Probes(self.small[0])

    @cached_property
    def ragged(self) -> list[Case]:
        """Several tiles each way with an odd edge, and then a single row."""
        distributions = DISTRIBUTIONS if self.thorough else ("normal",)
        cases = list(self._spread(derive_shape(self.task, "ragged", self.seed), distributions, CPU))
        one_row = derive_shape(self.task, "one_row", self.seed)
        return cases + ([Case(self.task, one_row, self.seed)] if one_row else [])

    @cached_property
    def stretched(self) -> list[Case]:
        """One size at a time at its timed value, where the whole timed shape would be too much for a CPU."""
        cases: list[Case] = []
        for name in self.task.shapes[0]:
            timed = max(self.task.shapes, key=lambda sizes: sizes[name])
            if timed[name] > self.small[0].sizes[name]:
                pinned = dataclasses.replace(self.task, shapes=(timed,), fixed=self.task.fixed | {name})
                cases += self._spread(derive_shape(pinned, "small", self.seed), ("normal",), CPU)
        return [case for case in cases if _elements(case) <= _STRETCHED_ELEMENTS]

    @cached_property
    def tall(self) -> list[Case]:
        """Many rows, in several draws, if the results are choices. A small mistake turns only a few in a thousand."""
        base = self.small[0]
        if not base.decisions.orders and all(result.is_floating_point() for result in base.exact):
            return []
        grown = dataclasses.replace(base, sizes=with_tokens(self.task, _TALL_ROWS, base.sizes))
        case = grown if _elements(grown) <= _TALL_ELEMENTS and accepts(self.task, grown.sizes) else base
        draws = min(4 * _TALL_ROWS // tokens_of(self.task, case.sizes), _TALL_ELEMENTS // _elements(case), _MOST_DRAWS)
        return [dataclasses.replace(case, seed=self.seed + 1 + draw) for draw in range(draws)]

    def aligned(self, timed: Sizes) -> Iterator[Sizes]:
        """Ragged shapes that TMA can still take. The later ones keep sizes that a tile may have to hold whole."""
        for kept in (0, _HEAD, _WIDEST_ALIGNED):
            fixed = self.task.fixed | {name for name in timed if timed[name] <= kept}
            task = dataclasses.replace(self.task, shapes=(timed,), fixed=fixed)
            yield from filter(None, [derive_shape(task, "aligned", self.seed)])

    def every_distribution(self, sizes: Sizes, device: torch.device) -> Iterator[Case]:
        return self._spread(sizes, DISTRIBUTIONS, device)

    def halved(self, timed: Sizes) -> Iterator[Sizes]:
        """Ever smaller stand-ins for a timed shape whose fp64 reference does not fit in the GPU's memory."""
        sizes = timed
        for _ in range(_HALVINGS):
            steps = {name: math.lcm(_ALIGNMENT, self.task.multiple_of.get(name, 1)) for name in sizes}
            free = [name for name in sizes if name not in self.task.fixed and sizes[name] % (2 * steps[name]) == 0]
            if not free:
                return
            largest = max(free, key=sizes.__getitem__)
            sizes = sizes | {largest: sizes[largest] // 2}
            yield sizes

    def _spread(self, sizes: Sizes | None, distributions: tuple[str, ...], device: torch.device) -> Iterator[Case]:
        assert sizes is not None
        return (Case(self.task, sizes, self.seed, distribution, device) for distribution in distributions)


def _elements(case: Case) -> int:
    return sum(value.numel() for value in meta_arguments(case.task, case.sizes) if isinstance(value, torch.Tensor))
