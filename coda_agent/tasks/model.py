"""The task."""

import ast
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from coda_agent.tasks.backward import Backward
from coda_agent.tasks.code import Code
from coda_agent.tasks.inputs import Argument, Input, ScalarInput, TensorInput
from coda_agent.tasks.sizes import Sizes


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    about: str
    text: str = field(repr=False)
    origin: str
    declared: tuple[Input, ...]
    shapes: tuple[Sizes, ...]
    fixed: frozenset[str]
    multiple_of: Mapping[str, int]
    code: Code = field(repr=False)
    baseline: Code | None = field(repr=False)
    prepare: Code | None = field(repr=False)
    gradients: tuple[str, ...] = ()
    saved: tuple[int, ...] = ()
    no_gradient: str = ""  # why the reference's gradient is not the one that is meant

    @cached_property
    def backward(self) -> Backward | None:
        return Backward(self.code, self.declared, self.gradients, self.saved) if self.gradients else None

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """What a kernel takes, in order. For a backward task this runs the forward reference on meta tensors."""
        return self.declared + (self.backward.inputs(self.bind(self.shapes[0])) if self.backward else ())

    @property
    def tensors(self) -> list[TensorInput]:
        """The tensors that the file declares."""
        return [entry for entry in self.declared if isinstance(entry, TensorInput)]

    @property
    def differentiable(self) -> tuple[int, ...]:
        """The places of the declared inputs that can have a gradient."""
        tensors = ((at, x) for at, x in enumerate(self.declared) if isinstance(x, TensorInput))
        return tuple(at for at, x in tensors if x.dtype.is_floating_point and not x.quantized)

    @property
    def source(self) -> str:
        """The reference as an author reads it."""
        if not self.backward:
            return self.code.source
        return self.code.source.rstrip() + "\n\n" + self.backward.describe(self.inputs)

    @property
    def dtype(self) -> torch.dtype:
        """The working dtype: the narrowest float dtype among the inputs."""
        floats = [tensor.dtype for tensor in self.tensors if tensor.dtype.is_floating_point]
        return min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32)

    @property
    def digest(self) -> str:
        """Identifies what the task asks for. Comments, layout and the spelling of types don't change it."""
        inputs = [(str(entry), getattr(entry, "values", None)) for entry in self.declared]
        code = [part and ast.unparse(part.tree) for part in (self.code, self.baseline, self.prepare)]
        shapes = [sorted(shape.items()) for shape in self.shapes]
        limits = sorted(self.fixed), sorted(self.multiple_of.items())
        content = self.name, inputs, code, shapes, limits, self.gradients, self.saved
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]

    def bind(self, sizes: Mapping[str, int]) -> Sizes:
        """Every name that a size expression may use: these sizes, and the integer arguments."""
        scalars = [entry for entry in self.declared if isinstance(entry, ScalarInput)]
        return {**{entry.name: entry.value for entry in scalars if isinstance(entry.value, int)}, **sizes}

    @property
    def timed(self) -> dict[str, set[int]]:
        """The values that each size and integer argument has in the timed shapes."""
        return {name: {self.bind(sizes)[name] for sizes in self.shapes} for name in self.bind(self.shapes[0])}

    @property
    def pinned(self) -> dict[str, set[int]]:
        """The names that checking holds to their timed values: `fixed` sizes, sizes timed at 1, integer arguments."""
        free = self.shapes[0].keys() - self.fixed
        return {name: values for name, values in self.timed.items() if name not in free or max(values) <= 1}

    def placeholders(self, sizes: Mapping[str, int]) -> tuple[Argument, ...]:
        """The declared inputs at these sizes, as meta tensors and numbers."""
        return tuple(entry.placeholder(self.bind(sizes)) for entry in self.declared)

    def reference(self, *arguments: Argument) -> tuple[torch.Tensor, ...]:
        return self.backward.traced(arguments)(*arguments) if self.backward else self.code.outputs(*arguments)

    def rivals(self, arguments: Sequence[Argument]) -> dict[str, Callable[..., Any]]:
        """The bare functions that a kernel is timed against, on plain arguments of these shapes."""
        rivals = {"reference": self.backward.traced(arguments) if self.backward else self.code.function}
        return rivals | ({"baseline": self.baseline.function} if self.baseline else {})
