"""A task's inputs, as declared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from coda_agent.primitives.ir import DTYPE_NAMES, Argument
from coda_agent.quantized import quantize
from coda_agent.quantized.formats import Format, Group
from coda_agent.tasks.sizes import Size, SizeError


@dataclass(frozen=True)
class Gaussian:
    mean: float
    std: float


@dataclass(frozen=True)
class Below:
    """Whole numbers from 0 up to a limit, some of them replaced by `ignore`."""

    limit: Size
    ignore: int | None = None


@dataclass(frozen=True)
class Experts:
    """Each token's experts: whole numbers from 0 up to a limit, distinct along the last dimension."""

    limit: Size


Values = Literal["normal", "weight", "positive", "seed"] | Gaussian | Below | Experts


@dataclass(frozen=True)
class Quantized:
    format: Format
    group: Group
    nested: bool = False

    def __str__(self) -> str:
        shared = f"group of {self.group}" if isinstance(self.group, int) else self.group
        return f"quantized to {self.format}, with a {'nested ' * self.nested}scale for each {shared}"


@dataclass(frozen=True)
class TensorInput:
    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    values: Values = "normal"
    quantized: Quantized | None = None

    def __str__(self) -> str:
        declared = f"{self.name}: {DTYPE_NAMES[self.dtype]}[{', '.join(map(str, self.shape))}]"
        return f"{declared} ({self.quantized})" if self.quantized else declared

    def shape_at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        shape = tuple(size.at(sizes) for size in self.shape)
        if isinstance(self.values, Experts) and shape[-1] > (count := self.values.limit.at(sizes)):
            raise SizeError(f"a token cannot have {shape[-1]} distinct experts out of {count}")
        return shape

    def held(self, value: torch.Tensor) -> torch.Tensor:
        """A plain tensor of the declared dtype, as a kernel takes it."""
        kind = self.quantized
        return quantize(value, kind.format, kind.group, nested=kind.nested) if kind else value

    def placeholder(self, sizes: Mapping[str, int]) -> Argument:
        return self.held(torch.empty(self.shape_at(sizes), dtype=self.dtype, device="meta"))


@dataclass(frozen=True)
class ScalarInput:
    """An int is a size, and never varies. A float is a run-time value."""

    name: str
    value: int | float

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"

    def placeholder(self, sizes: Mapping[str, int]) -> Argument:
        return self.value


Input = TensorInput | ScalarInput
