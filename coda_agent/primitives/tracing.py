"""Runs PyTorch code on tensors whose sizes are symbolic, to learn the formulas of its results and what it requires."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from coda_agent.primitives.sizes import Size, formula_of, symbol


def is_composite(op: Any) -> bool:
    name, key = op.name(), torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


class _Composites(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_composite(op):
            return op(*args, **kwargs or {})
        with self:
            return op.decompose(*args, **kwargs or {})


@contextmanager
def symbolic_kernels() -> Iterator[None]:
    """Runs operators by PyTorch's Python kernels, since many of those in C++ need plain sizes.

    A composite operator then reaches a meta tensor whole. It has no derivative there, and its Python kernel may misread
    its arguments, as `nll_loss` does its reduction. So it is taken apart here, and gradients need fake CPU tensors.
    """
    with enable_python_dispatcher(), _Composites():
        yield


def backward_graph(
    differentiate: Callable[[Sequence[Any]], tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]],
    arguments: Sequence[Any],
    first_saved: int,
) -> torch.fx.GraphModule:
    """A graph of the gradients alone, which reads the saved values from its arguments instead of computing them.

    `differentiate` gives the gradients, and the saved values as its own forward pass computed them.
    """
    counts = []

    def joint(*values: Any) -> list[torch.Tensor]:
        gradients, saved = differentiate(values)
        counts.append(len(gradients))
        return [*gradients, *saved]

    module = make_fx(joint)(*arguments)
    graph = module.graph
    results: Any = graph.output_node().args[0]
    graph.output_node().args = (tuple(results[: counts[0]]),)
    given = graph.find_nodes(op="placeholder")[first_saved:]
    for recomputed, placeholder in zip(results[counts[0] :], given, strict=False):
        recomputed.replace_all_uses_with(placeholder)
    graph.eliminate_dead_code()
    graph.set_codegen(torch.fx.graph.CodeGen())  # plain positional arguments, with nothing to flatten at each call
    module.recompile()
    return module


class Symbols:
    """PyTorch's symbols for named sizes. It takes a size of 0 or 1 for a plain number."""

    def __init__(self, sizes: Mapping[str, int], environment: ShapeEnv | None = None) -> None:
        self.environment = environment or ShapeEnv(duck_shape=False)
        self._theirs = {
            symbol(name): self.environment.create_symbol(value, ConstantSource(f"size{index}"), DimDynamic.DYNAMIC)
            for index, (name, value) in enumerate(sizes.items())
        }
        self._ours = {theirs: ours for ours, theirs in self._theirs.items() if theirs.is_Symbol}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with FakeTensorMode(shape_env=self.environment, allow_non_fake_inputs=True), symbolic_kernels():
            yield

    def size(self, size: int) -> Any:
        """One of our sizes, as PyTorch's."""
        if not isinstance(size, Size):
            return size
        return self.environment.create_symintnode(size.formula.xreplace(self._theirs), hint=int(size))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(list(map(self.size, shape)), dtype=dtype, device="meta")

    def formula(self, number: Any) -> sympy.Expr:
        traced = isinstance(number, torch.SymInt | torch.SymFloat)
        return number.node.expr.xreplace(self._ours) if traced else formula_of(number)

    @property
    def equalities(self) -> list[sympy.Expr]:
        """What the code has so far required to be zero."""
        guards = (part for guard in self.environment.guards for part in sympy.And.make_args(guard.expr))
        return [(guard.lhs - guard.rhs).xreplace(self._ours) for guard in guards if isinstance(guard, sympy.Eq)]
