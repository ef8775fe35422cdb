"""A backward task, derived from the forward reference by autograd."""

import ast
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.primitives.sizes import named, spell
from coda_agent.tasks.code import Code
from coda_agent.tasks.inputs import Argument, Input, TensorInput
from coda_agent.tasks.sizes import Size, SizeError, Sizes, parse_size

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Backward:
    """Takes the forward inputs, the saved outputs, then an upstream gradient for each other float output."""

    code: Code
    declared: tuple[Input, ...]
    gradients: tuple[str, ...]
    saved: tuple[int, ...]
    _graphs: dict[Any, Callable[..., Tensors]] = field(default_factory=dict)

    def forward(self, arguments: Sequence[Argument]) -> tuple[Tensors, Tensors]:
        """The saved outputs, and those that take an upstream gradient."""
        outputs = self.code.outputs(*arguments)
        others = tuple(outputs[i] for i in self._upstream(outputs))
        return tuple(outputs[i] for i in self.saved), others

    def differentiate(self, arguments: Sequence[Any]) -> tuple[Tensors, Tensors]:
        """The gradients by a fresh forward pass, and the saved outputs as that pass computed them."""
        leaves = {entry.name: value for entry, value in zip(self.declared, arguments, strict=False)}
        leaves |= {name: leaves[name].detach().requires_grad_() for name in self.gradients}
        with torch.enable_grad():
            saved, others = self.forward(list(leaves.values()))
        upstream = arguments[len(self.declared) + len(self.saved) :]
        live = [(output, gradient) for output, gradient in zip(others, upstream, strict=True) if output.requires_grad]
        if not live:
            raise self.code.error(f"has no output, apart from saved ones, that depends on {', '.join(self.gradients)}")
        outputs, upstream = zip(*live, strict=True)
        with self.code.blamed():
            inputs = [leaves[name] for name in self.gradients]
            return torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True), saved

    def traced(self, arguments: Sequence[Argument]) -> Callable[..., Tensors]:
        """The backward pass for these shapes and scalars, as a graph that reads the saved outputs.

        It keeps only as much of the forward pass as the gradients still need, so it is a fair thing to time.
        """
        key = tuple((x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in arguments)
        if key not in self._graphs:
            with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():  # a caller may be tracing too
                self._graphs[key] = self._trace(arguments)
        return self._graphs[key]

    def _trace(self, arguments: Sequence[Argument]) -> Callable[..., Tensors]:
        with FakeTensorMode(allow_non_fake_inputs=True):
            fakes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                if isinstance(x, torch.Tensor)
                else x
                for x in arguments
            ]
            return self.graph(fakes)

    def graph(self, arguments: Sequence[Any]) -> Callable[..., Tensors]:
        """As `traced`, but anew, and on the arguments as they are: tensors with no memory, maybe of symbolic sizes."""
        from coda_agent.primitives.tracing import backward_graph  # here, since it takes a second to import

        return backward_graph(self.differentiate, arguments, len(self.declared))

    def inputs(self, sizes: Sizes) -> tuple[TensorInput, ...]:
        """The inputs that follow the declared ones, with the size expressions that a symbolic trace gives them."""
        from coda_agent.primitives.tracing import Symbols  # here, since it takes a second to import

        symbols = Symbols(sizes)
        # With no guards, a size that the reference takes into Python stays a symbol in the shapes.
        with _disable_current_modes(), symbols.tracing(), symbols.environment.suppress_guards():
            outputs = self.code.outputs(*(_traced(entry, symbols, sizes) for entry in self.declared))
        names, derived = self._output_names(len(outputs)), []
        for index in (*self.saved, *self._upstream(outputs)):
            name, output = names[index] if index in self.saved else f"d_{names[index]}", outputs[index]
            shape = (_declared(symbols.formula(size), f"{name}_{axis}") for axis, size in enumerate(output.shape))
            derived.append(TensorInput(name, output.dtype, tuple(shape)))
        return tuple(derived)

    def describe(self, inputs: Sequence[Input]) -> str:
        """A comment that tells an author how this task differs from its forward reference."""
        derived = [entry.name for entry in inputs[len(self.declared) :]]
        saved, upstream = derived[: len(self.saved)], derived[len(self.saved) :]
        outputs = "".join(f"{name} (its saved output {i}), " for name, i in zip(saved, self.saved, strict=True))
        text = (
            f"This is a backward task, and the function above is its forward pass. After that function's inputs, the "
            f"kernel takes {outputs}{', '.join(upstream)} (the upstream gradient of each float output that is not "
            f"saved). It returns the gradients of {', '.join(self.gradients)}, in their inputs' shapes and dtypes."
        )
        return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") + "\n"

    def _upstream(self, outputs: Tensors) -> list[int]:
        """The outputs that take an upstream gradient."""
        if self.saved and max(self.saved) >= len(outputs):
            raise self.code.error(f"has {len(outputs)} outputs, counted from 0, but `saved` names {max(self.saved)}")
        return [i for i, output in enumerate(outputs) if i not in self.saved and output.is_floating_point()]

    def _output_names(self, count: int) -> list[str]:
        """The variables that the reference returns, where it returns variables."""
        returned = getattr(self.code.definition.body[-1], "value", None)
        elements = returned.elts if isinstance(returned, ast.Tuple) else [returned]
        names = [element.id if isinstance(element, ast.Name) else f"output_{i}" for i, element in enumerate(elements)]
        derived = {*names, *(f"d_{name}" for name in names)}
        usable = len(derived) == 2 * count and not derived & {entry.name for entry in self.declared}
        return names if usable else [f"output_{i}" for i in range(count)]


def _traced(entry: Input, symbols: Any, sizes: Sizes) -> Any:
    if isinstance(entry, TensorInput):
        return symbols.empty([size.symbolic_at(sizes) for size in entry.shape], entry.dtype)
    return symbols.size(named(entry.name, entry.value)) if isinstance(entry.value, int) else entry.value


def _declared(formula: sympy.Expr, unknown: str) -> Size:
    """The formula as a task would declare it, or else a name of its own."""
    try:
        return parse_size(spell(formula, {name: str(name) for name in formula.free_symbols}))
    except SizeError:
        return parse_size(unknown)
