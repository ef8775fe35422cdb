"""The inputs that a program is checked on, and what the reference makes of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.evaluator.rule import NUDGE, Expected, deviation, roundoff
from coda_agent.quantized.tensor import QuantizedTensor, dequantized
from coda_agent.tasks import Sizes, Task, draw, exact
from coda_agent.tasks.inputs import Argument, Experts, ScalarInput
from coda_agent.tasks.routing import ROUTINGS

PERTURBED_RUNS = 8
CPU = torch.device("cpu")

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
            if isinstance(entry, ScalarInput) and value != entry.value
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

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return draw(self.task, self.sizes, self.seed, self.distribution, self.device, vary_scalars=self.extreme)

    @cached_property
    def exact(self) -> tuple[Tensor, ...]:
        return tuple(output.detach() for output in exact(self.task, self.arguments))

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        return self._plain_run[0]

    @property
    def written(self) -> dict[int, Tensor]:
        """The arguments that the reference writes to, by index, as it leaves them."""
        return self._plain_run[1]

    @cached_property
    def expected(self) -> tuple[Expected, ...]:
        """One for each output, and then one for each argument that the reference writes to."""
        wanted = [value.double() for value in (*self.exact, *self.written.values())]
        squares = [torch.zeros_like(value) for value in wanted]
        generator = torch.Generator(self.device).manual_seed(self.seed + 1)
        plain = dequantized(self.arguments)
        for _ in range(PERTURBED_RUNS):
            arguments = [_perturbed(value, generator) for value in plain]
            results = (*self.task.reference(*arguments), *(arguments[index] for index in self.written))
            for total, result, want in zip(squares, results, wanted, strict=True):
                total += deviation(torch.as_tensor(result).detach(), want).square_()
        dtypes = (*self.dtypes, *(value.dtype for value in self.written.values()))
        return tuple(
            Expected(want, total.div_(PERTURBED_RUNS).sqrt_(), self._unit(dtype))
            for want, total, dtype in zip(wanted, squares, dtypes, strict=True)
        )

    @property
    def overflows_fp64(self) -> bool:
        """Whether these extreme inputs are outside the reference's domain. A mask's -inf is a result like any other."""
        return self.extreme and not all((output < math.inf).all() for output in self.exact)

    @property
    def overflows(self) -> bool:
        """Whether these extreme inputs are more than PyTorch itself can take in the task's dtype."""
        return self.overflows_fp64 or (self.extreme and any(part.spread.isinf().any() for part in self.expected))

    def nudged(self) -> list[Argument]:
        """The arguments in fp64, each element moved by far less than a 16-bit rounding."""
        generator = torch.Generator(self.device).manual_seed(self.seed + 1)
        plain = dequantized(self.arguments)
        return [_shaken(value, NUDGE, generator) if isinstance(value, Tensor) else value for value in plain]

    @cached_property
    def _plain_run(self) -> tuple[tuple[torch.dtype, ...], dict[int, Tensor]]:
        arguments = copies(self.arguments)
        tensors = [(index, value, value._version) for index, value in enumerate(arguments) if isinstance(value, Tensor)]
        dtypes = tuple(output.dtype for output in self.task.reference(*arguments))
        return dtypes, {index: value for index, value, version in tensors if value._version != version}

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


def _perturbed(value: Argument, generator: torch.Generator) -> Argument:
    """A copy with each element times a random factor in 1 +- 2u, for the roundoff u of its own dtype."""
    if not isinstance(value, Tensor):
        return value
    return _shaken(value, 2 * roundoff(value.dtype), generator).to(value.dtype)


def _shaken(value: Tensor, reach: float, generator: torch.Generator) -> Tensor:
    if not value.is_floating_point():
        return value.clone()
    return torch.empty_like(value, dtype=torch.float64).uniform_(1 - reach, 1 + reach, generator=generator).mul_(value)
