"""The inputs that a program is checked on, and what the reference makes of them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from coda_agent.evaluator.decisions import Decisions
from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.primitives.comparison import (
    ALGEBRA_LIMIT,
    FP64_NOISE,
    NUDGE,
    PERTURBED_RUNS,
    Expected,
    deviation,
    roundoff,
    shaken,
)
from coda_agent.primitives.mismatch import rms
from coda_agent.quantized.tensor import QuantizedTensor, dequantized
from coda_agent.tasks import Sizes, Task, draw, widen
from coda_agent.tasks.inputs import Argument, Experts, ScalarInput
from coda_agent.tasks.precision import exact_results
from coda_agent.tasks.routing import ROUTINGS
from coda_agent.tasks.traits import traits

CPU = torch.device("cpu")

Shake = Callable[[Tensor, float, int], Argument]  # moves each element by up to some share, in one of the runs

_ACTIVATIONS = {
    "normal": "normal activations",
    "tiny": "activations times 2^-10",
    "large": "activations times 32",
    "shifted": "activations of mean 1",
    "row_scales": "rows scaled from 2^-10 to 2^4",
    "outliers": "every 29th column times 30",
}


@dataclass(frozen=True, eq=False)
class Case:
    """Everything is worked out when first asked for, and then kept. Scalars vary in all but the normal case."""

    task: Task
    sizes: Sizes
    seed: int
    distribution: str = "normal"
    device: torch.device = CPU

    def __str__(self) -> str:
        scalars = [
            f", {entry.name}={value:.6g}"
            for entry, value in zip(self.task.inputs, self.arguments, strict=True)
            if isinstance(entry, ScalarInput) and (value != entry.value or not value)
        ]
        routed = any(isinstance(tensor.values, Experts) for tensor in self.task.tensors)
        routing = f", {ROUTINGS[self.distribution][0]}" * routed
        return f"{describe_sizes(self.sizes)}{''.join(scalars)}, {self.activations}{routing}"

    @property
    def activations(self) -> str:
        return _ACTIVATIONS[self.distribution]

    @property
    def extreme(self) -> bool:
        return self.distribution != "normal"

    @property
    def ties_are_firm(self) -> bool:
        """Whether values that are equal in fp64 are equal in the algebra too, and not by underflow or absorption."""
        return True

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return draw(self.task, self.sizes, self.seed, self.distribution, self.device, vary_scalars=self.extreme)

    @cached_property
    def exact(self) -> tuple[Tensor, ...]:
        """The results in fp64: the outputs, and then the inputs that the reference writes to."""
        return exact_results(self.task, self.arguments)

    @cached_property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return tuple(result.dtype for result in self.run_reference(copies(self.arguments)))

    @cached_property
    def spread(self) -> list[Tensor]:
        """Each element's rms error in the task's dtypes, as the inputs move by a rounding or two."""
        generator = torch.Generator(self.device).manual_seed(self.seed + 1)
        return self._spread(lambda value, reach, run: shaken(value, reach, generator))

    @cached_property
    def expected(self) -> tuple[Expected, ...]:
        return tuple(
            Expected(want.double(), spread, self._unit(dtype), self.decisions.is_exact(index))
            for index, (want, spread, dtype) in enumerate(zip(self.exact, self.spread, self.dtypes, strict=True))
        )

    @cached_property
    def sensitivity(self) -> list[Tensor]:
        """How far each element moves when the inputs move by the algebra's limit. A jump to one side does not count."""
        generator = torch.Generator(self.device).manual_seed(self.seed + 1)
        wide, most = widen(self.task, self.arguments), [torch.zeros_like(x, dtype=torch.float64) for x in self.exact]
        for _ in range(3):
            up = [shaken(x, 2 * ALGEBRA_LIMIT, generator) for x in wide]
            down = [
                2 * x - y if torch.is_tensor(x) and x.is_floating_point() else x for x, y in zip(wide, up, strict=True)
            ]
            moves = (map(deviation, exact_results(self.task, moved), self.exact) for moved in (up, down))
            most = [total.maximum(one.minimum(other)) for total, one, other in zip(most, *moves, strict=True)]
        return [total.nan_to_num_(0, 0) for total in most]

    @cached_property
    def fp32_noise(self) -> list[Tensor]:
        """Each element's rms error when PyTorch does all in fp32, on inputs that differ enough to round otherwise."""
        generator = torch.Generator(self.device).manual_seed(self.seed + 1)
        squares = [torch.zeros_like(x, dtype=torch.float64) for x in self.exact]
        for _ in range(PERTURBED_RUNS):
            inputs = widen(self.task, [shaken(x, 2**-9, generator) for x in dequantized(self.arguments)], torch.float32)
            runs = (exact_results(self.task, inputs, dtype) for dtype in (torch.float32, torch.float64))
            squares = [total + deviation(*pair).square_() for total, *pair in zip(squares, *runs, strict=True)]
        # One element's roundings may cancel by chance.
        return [(total.clamp(min=total.median()) / PERTURBED_RUNS).sqrt_() for total in squares]

    @cached_property
    def decisions(self) -> Decisions:
        return Decisions(self.task, self.arguments, self.exact)

    @cached_property
    def nudged(self) -> "Case":
        """The same in fp64, with each element moved by far less than a 16-bit rounding, and so off any boundary."""
        return self.nudge(1)

    def nudge(self, draw: int) -> "Case":
        generator, case = torch.Generator(self.device).manual_seed(self.seed + draw), dataclasses.replace(self)
        vars(case)["arguments"] = tuple(shaken(x, NUDGE, generator) for x in dequantized(self.arguments))
        return case

    @property
    def overflows_fp64(self) -> bool:
        """Whether these extreme inputs are outside the reference's domain. A mask is a result like any other."""
        return self.extreme and not all((x < math.inf).all() for x in self.exact) and not traits(self.task).fills

    @property
    def overflows(self) -> bool:
        """Whether these extreme inputs are more than PyTorch itself can take in the task's dtype."""
        return self.overflows_fp64 or (self.extreme and any(spread.isinf().any() for spread in self.spread))

    def excused(self, index: int, got: Tensor) -> Tensor:
        """The elements of one result where fp64 cannot referee the program, as in log(1 - 1e-14)."""
        want = self.exact[index]
        noise = self.extreme and deviation(got, want).max() <= FP64_NOISE
        # In the task's dtype, PyTorch then has no digit right.
        return torch.tensor(bool(noise and rms(self.spread[index]) >= rms(want.double()) / 2), device=got.device)

    def run_reference(self, arguments: Sequence[Argument]) -> tuple[Tensor, ...]:
        outputs = self.task.reference(*arguments)
        return (*outputs, *(torch.as_tensor(arguments[index]) for index in traits(self.task).written))

    def _spread(self, shake: Shake) -> list[Tensor]:
        squares, plain = [torch.zeros_like(x, dtype=torch.float64) for x in self.exact], dequantized(self.arguments)
        for run in range(PERTURBED_RUNS):
            perturbed = [_perturbed(value, shake, run) for value in plain]
            with self.decisions.held():
                results = self.run_reference(perturbed)
            for total, result, want in zip(squares, results, self.exact, strict=True):
                total += deviation(result.detach(), want).square_()
        return [total.div_(PERTURBED_RUNS).sqrt_() for total in squares]

    def _unit(self, dtype: torch.dtype) -> float:
        return max(roundoff(dtype), roundoff(self.task.dtype)) if dtype.is_floating_point else 0.0


def copies(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    return tuple(value.clone() if isinstance(value, Tensor) else value for value in arguments)


def same_bits(first: Argument, second: Argument) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return first is second
    if isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor):
        return all(map(same_bits, first.parts(), second.parts()))
    return torch.equal(*(tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in (first, second)))


def _perturbed(value: Argument, shake: Shake, run: int) -> Argument:
    """A copy with each element times a random factor in 1 +- 2u, for the roundoff u of its own dtype."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return copies([value])[0]
    moved = torch.as_tensor(shake(value, 2 * roundoff(value.dtype), run)).to(value.dtype)
    return moved.where(moved.isfinite(), value)  # a mask may be the dtype's very limit
