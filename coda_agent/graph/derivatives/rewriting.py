"""Has autograd differentiate a program's meaning, and the rewriter make programs of the backward graph."""

import ast
import itertools
import keyword
import random
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from coda_agent.compiler.runtime.derivative import Derivative
from coda_agent.graph.derivatives.sizes import Freedom
from coda_agent.graph.nodes import CannotRewrite, Graph, Input, bearer, interning
from coda_agent.graph.search import CHANGES_WITH_THE_SIZES, programs
from coda_agent.graph.tracing.tracer import TRACING, trace
from coda_agent.graph.tracing.variables import Variables
from coda_agent.primitives import Syntax, verify
from coda_agent.primitives.differentiable import gradients, unseen
from coda_agent.primitives.ir import DTYPES, Described, described
from coda_agent.primitives.tracing import backward_graph, symbolic_kernels


def candidates(syntax: Syntax, freedom: Freedom, example: Sequence[Any], request: Derivative) -> Iterator[Derivative]:
    """The most promising first. `request` has no program yet, and lists all that may be saved."""
    variables, count = Variables(freedom.primes, scope={}), len(example)
    variables.named = {name: formula for name, formula in variables.named.items() if not name.startswith("size")}
    names = _names(syntax, request)
    further = request.further_arguments(verify(syntax, freedom.arguments))
    with TRACING, interning():
        with symbolic_kernels():
            given = zip(names, (*freedom.arguments, *further), strict=True)
            arguments = {name: _traced(name, x, variables) for name, x in given}
            graph = trace(_backward(syntax, request, variables, list(arguments.values())), arguments, variables)
        if variables.escaped.keys() & variables.primes.values():
            raise CannotRewrite(CHANGES_WITH_THE_SIZES)
        read = {node.name for node in graph.nodes if isinstance(node, Input)}
        unread = {name: value for name, value in zip(names[count:], request.saved, strict=False) if name not in read}
        request = replace(request, saved=tuple(value for value in request.saved if value not in unread.values()))
        arguments = {name: x for name, x in arguments.items() if name not in unread}
        graph = _with_names(graph, [names[at] for at in request.gradients], names[len(names) - len(request.upstream) :])
        shapes = (*example, *request.further_arguments(verify(syntax, example)))
        blanks = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Described) else x for x in shapes]
        sources = programs(graph, variables, arguments, [blanks])
    return (replace(request, source=source) for source in sources)


def _traced(name: str, argument: Any, variables: Variables) -> Any:
    if isinstance(argument, Described):
        return variables.empty(argument.shape, argument.dtype)
    if isinstance(argument, int):
        return variables.size(argument)
    # Like no other number, and exact in fp32, to which some operators round it.
    return variables.scalar(name, float(numpy.float32(random.Random(name).uniform(0.1, 0.4))))


def _backward(syntax: Syntax, request: Derivative, variables: Variables, arguments: Sequence[Any]) -> Any:
    count = len(arguments) - len(request.saved) - len(request.upstream)

    def differentiate(values: Sequence[Any]) -> Any:
        with unseen():
            program = verify(syntax, list(map(described, values[:count])))
        upstream = dict(zip(request.upstream, values[count + len(request.saved) :], strict=True))
        return gradients(program, values[:count], request.gradients, upstream, request.saved)

    with FakeTensorMode(shape_env=variables.environment, allow_non_fake_inputs=True):
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cpu") if isinstance(x, Tensor) else x for x in arguments]
        return backward_graph(differentiate, fakes, count)


def _with_names(graph: Graph, inputs: Sequence[str], upstream: Collection[str]) -> Graph:
    outputs = tuple(replace(output, gradient_of=name) for output, name in zip(graph.outputs, inputs, strict=True))
    names = {bearer(output.node): f"d_{output.gradient_of}" for output in outputs}
    return replace(graph, outputs=outputs, names=names, upstream=frozenset(upstream))


def parameters(syntax: Syntax) -> list[str]:
    """The program's own names for its arguments, but for any that would hide a dtype."""
    kernel = [node for node in syntax.tree.body if isinstance(node, ast.FunctionDef) and node.name == "kernel"][-1]
    names = [parameter.arg for parameter in kernel.args.args]
    return _distinct([f"{name}_" if name in DTYPES else name for name in names])


def _names(syntax: Syntax, request: Derivative) -> list[str]:
    saved = [re.sub(r"\W", "_", name) for name in request.saved]
    return _distinct([*parameters(syntax), *saved, *(f"d_result_{at}" for at in request.upstream)])


def _distinct(wishes: Sequence[str]) -> list[str]:
    names: list[str] = []
    for wish in wishes:
        spellings = (wish + "_" * n for n in itertools.count())
        names.append(next(name for name in spellings if name not in names and not keyword.iskeyword(name)))
    return names
