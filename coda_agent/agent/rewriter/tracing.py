"""Traces a task's reference with symbolic sizes and scalars."""

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.agent.rewriter.freedom import Freedom, floats
from coda_agent.graph.nodes import CannotRewrite, Constant, Graph, bearer, interning
from coda_agent.graph.search import CHANGES_WITH_THE_SIZES
from coda_agent.graph.tracing.branches import on_every_side
from coda_agent.graph.tracing.python import symbolic
from coda_agent.graph.tracing.variables import Variables
from coda_agent.primitives.sizes import formula_of, sized, symbol
from coda_agent.primitives.tracing import symbolic_kernels
from coda_agent.tasks import ScalarInput, Task
from coda_agent.tasks.inputs import Input

Trace = Callable[[Callable[..., Any], dict[str, Any], Variables], Graph]


@dataclass(frozen=True)
class Traced:
    graph: Graph
    variables: Variables
    arguments: dict[str, Any]

    @property
    def formulas(self) -> list[sympy.Expr]:
        numbers = (node.value if isinstance(node, Constant) else node.size for node in self.graph.nodes)
        return [self.variables.formula_of(number).expand() for number in numbers]


def traced(task: Task, freedom: Freedom, trace: Trace) -> Traced:
    """Where a variable escaped into a plain number, a trace at other values shows that the graph has not lost it."""
    found = _traced(task, freedom, trace, ())
    if found.variables.escaped:
        with interning():
            other = _traced(task, freedom, trace, [1, *found.variables.primes.values()])
        if list(map(type, found.graph.nodes)) != list(map(type, other.graph.nodes)):
            raise CannotRewrite(CHANGES_WITH_THE_SIZES)
        if found.formulas != other.formulas:
            raise CannotRewrite("the rewriter finds no formula for a number that the reference works out in Python")
    return found


def _traced(task: Task, freedom: Freedom, trace: Trace, avoided: Collection[int]) -> Traced:
    task = replace(task, code=replace(task.code, tree=symbolic(task.code.tree)))
    variables = Variables(freedom.primes(task, avoided), task.code.function.__globals__)
    variables.named = dict(freedom.sizes)
    for name in freedom.even:  # left unevaluated, since it is even by its formula
        variables.conditions.append(sympy.Eq(sympy.Mod(freedom.sizes[name], 2, evaluate=False), 0, evaluate=False))

    def reference(*arguments: Any) -> Any:
        if not task.backward:
            return task.code.outputs(*arguments)
        fake = FakeTensorMode(shape_env=variables.environment, allow_non_fake_inputs=True)
        with _disable_current_modes(), fake, sdpa_kernel(SDPBackend.MATH):
            graph = task.backward.graph(
                [torch.empty(x.shape, dtype=x.dtype) if torch.is_tensor(x) else x for x in arguments]
            )
        return graph(*arguments)

    with symbolic_kernels():
        values = _declared(task, freedom, variables, floats(task, seed=len(avoided)))
        outputs = itertools.chain(*task.backward.forward(values)) if task.backward else ()
        values += [torch.empty(output.shape, dtype=output.dtype, device="meta") for output in outputs]
        arguments = dict(zip((entry.name for entry in task.inputs), values, strict=True))
        graph = on_every_side(lambda: trace(reference, arguments, variables), variables)
    if task.backward:
        upstream = task.inputs[len(task.declared) + len(task.backward.saved) :]
        graph = _with_gradients(graph, task.backward.gradients, [entry.name for entry in upstream])
    return Traced(graph, variables, arguments)


def _with_gradients(graph: Graph, gradients: Collection[str], upstream: Collection[str]) -> Graph:
    outputs = [replace(output, gradient_of=name) for output, name in itertools.zip_longest(graph.outputs, gradients)]
    names = {bearer(output.node): f"d_{output.gradient_of}" for output in outputs if output.gradient_of}
    return Graph(tuple(outputs), graph.names | names, graph.rounded, frozenset(upstream))


def _declared(task: Task, freedom: Freedom, variables: Variables, near: Mapping[str, float]) -> list[Any]:
    """A quantized weight is traced as its value. The verifier refuses a program that uses it as no kernel can."""
    formulas = {symbol(name): formula_of(size) for name, size in task.bind(task.shapes[0]).items()}
    formulas |= {symbol(name): formula for name, formula in freedom.sizes.items()}
    values = {str(name): int(formula.xreplace(variables.primes)) for name, formula in formulas.items()}

    def argument(entry: Input) -> Any:
        if not isinstance(entry, ScalarInput):
            sizes = [size.symbolic_at(values) for size in entry.shape]
            return variables.empty([sized(n, formula_of(n).xreplace(formulas)) for n in sizes], entry.dtype)
        if entry.name in values:
            return variables.size(sized(values[entry.name], formulas[symbol(entry.name)]))
        return variables.scalar(entry.name, near[entry.name]) if entry.name in near else entry.value

    return list(map(argument, task.declared))
