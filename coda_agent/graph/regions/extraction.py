"""Writes some nodes of a graph as a region, in one form wherever they stand and however they are spelt."""

import functools
import itertools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from coda_agent.compiler.toolchain.cache import digest
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.regions.flow import Flow
from coda_agent.graph.regions.kinds import (
    PRODUCTS,
    STATISTICS,
    Kind,
    name_of,
    tensors_of,
)
from coda_agent.graph.regions.region import Region, Value
from coda_agent.graph.regions.shapes import Shape, shapes_of
from coda_agent.graph.regions.steps import Step, step_of

aten = torch.ops.aten

_RESULT_SHAPES = ("size", "input_sizes")  # the names of arguments that only repeat the result's shape


@dataclass(frozen=True)
class Port:
    """A node outside, and its shape as the region has it: in memory order, and in the graph's own sizes."""

    node: fx.Node
    shape: Shape = ()


@dataclass(frozen=True, eq=False)
class Place:
    """Where a region stands in a graph. `sizes` has its variables' values, as they were when the graph was traced."""

    region: Region
    nodes: tuple[fx.Node, ...] = field(repr=False)
    arguments: tuple[Port, ...] = field(repr=False)
    outputs: tuple[Port, ...] = field(repr=False)
    sizes: Mapping[str, int]


def extract(members: Collection[fx.Node], outputs: Sequence[fx.Node], flow: Flow) -> Place:
    """`members` are no views: the views between them come along."""
    edges, step = _edges(members, flow.kinds), functools.cache(step_of)
    order: dict[fx.Node, None] = {}

    @functools.cache
    def form(node: fx.Node) -> str:
        """Orders the outputs by what they compute, whatever the order of the user's statements."""
        below = [] if node in edges else list(map(form, step(node).inputs))
        moves = node in edges or step(node).name in ("", "permute")
        return "".join(below) if moves else digest(f"{step(node).name}{below}".encode())

    def visit(node: fx.Node) -> None:
        if node not in order:
            for each in () if node in edges else step(node).inputs:
                visit(each)
            order[node] = None

    outputs = sorted(outputs, key=form)
    for output in outputs:
        visit(output)
    steps = [step(node) for node in order if node not in edges]
    return _Writer([node for node in order if node in edges], steps, outputs).place(members, flow.hints)


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if tensors_of(each)]


def _edges(members: Collection[fx.Node], kinds: Mapping[fx.Node, Kind]) -> set[fx.Node]:
    """The arguments: of each tensor from outside, the last view that all its uses share. A broadcast stays inside."""
    chains: dict[fx.Node, list[list[fx.Node]]] = {}
    for use in (each for member in members for each in _tensor_inputs(member)):
        chain = [use]
        while kinds[chain[0]] is Kind.VIEW:
            chain.insert(0, _tensor_inputs(chain[0])[0])
        if chain[0] not in members:
            chains.setdefault(chain[0], []).append(chain)

    def shared(nodes: Sequence[fx.Node]) -> bool:
        repeats = name_of(nodes[0]) == "expand" and step_of(nodes[0]).op is not None
        return len(set(nodes)) == 1 and not (repeats and kinds[nodes[0]] is Kind.VIEW)

    prefixes = (
        [nodes[0] for nodes in itertools.takewhile(shared, zip(*each, strict=False))] for each in chains.values()
    )
    return {next(node for node in reversed(prefix) if isinstance(node.meta["val"], Tensor)) for prefix in prefixes}


def _trimmed(shape: Shape) -> Shape:
    """Without its leading ones. One dimension stays, since a tensor with none is promoted otherwise."""
    return shape[next((at for at, size in enumerate(shape) if size != 1), len(shape) - 1) :]


class _Writer:
    def __init__(self, edges: Sequence[fx.Node], steps: Sequence[Step], outputs: Sequence[fx.Node]) -> None:
        self.edges, self.steps, self.outputs = edges, steps, outputs
        self.shapes = shapes_of(edges, steps, outputs)
        self.graph, self.calls = fx.Graph(), dict[Any, fx.Node]()
        self.values: dict[fx.Node, tuple[fx.Node, Any]] = {}  # each node's counterpart, and the shape that this has
        self.arguments: dict[fx.Node, Value] = {}

    def place(self, members: Collection[fx.Node], hints: Mapping[sympy.Expr, int]) -> Place:
        numbers = [node for step in self.steps for node in self._numbers(step)]
        given = [*self.edges, *dict.fromkeys(numbers)]
        for node, name in zip(given, self._names(given), strict=True):
            self._take(node, name)
        for node in self.edges:
            order, shape = self.shapes.order(node), self.shapes.of(node)
            value = self._permuted(
                self.values[node], [shape[at] for at in order], list(map(order.index, sorted(order)))
            )
            self.values[node] = self._reshaped(value, ()) if not shape else value
        for step in self.steps:
            self.values[step.node] = self._written(step)
        results, outputs = [], []
        for at, node in enumerate(self.outputs):
            shape = self.shapes.at_the_edge(node)[0]
            value = self._permuted(self.values[node], self.shapes.of(node), self.shapes.order(node))
            results.append(self._reshaped(value, shape)[0])
            outputs.append(Value(f"out{at}", node.meta["val"].dtype, shape))
        self.graph.output(tuple(results))
        region = Region.of(self.graph, tuple(self.arguments.values()), tuple(outputs))
        sizes = {name.name: int(sympy.sympify(size).xreplace(hints)) for name, size in self.shapes.variables.items()}
        return Place(region, tuple(members), tuple(map(self._port, given)), tuple(map(self._port, self.outputs)), sizes)

    @staticmethod
    def _numbers(step: Step) -> list[fx.Node]:
        """The symbolic numbers that it computes with."""
        found = []
        for name, item in step.arguments.items():
            parts = item if isinstance(item, list | tuple) else [item]
            symbolic = [x for x in parts if isinstance(x, sympy.Expr) or (isinstance(x, fx.Node) and not tensors_of(x))]
            if symbolic and name not in _RESULT_SHAPES:
                if symbolic[0] is not item or name in ("start", "end", "step", "index", "k"):
                    raise CannotRewrite(f"the rewriter has no rule for a `{step.name}` whose `{name}` is dynamic")
                value = item.meta["val"]
                if isinstance(value, torch.SymInt) and not value.node.shape_env.bound_sympy(value.node.expr).lower > 0:
                    raise CannotRewrite("the rewriter takes only integer arguments that are always positive")
                found.append(item)
        return found

    def _names(self, given: Sequence[fx.Node]) -> list[str]:
        """By the part that each argument plays."""
        parts: dict[fx.Node, str] = {}
        for step in reversed(self.steps):
            if step.name in PRODUCTS:
                parts |= dict(zip(step.inputs[::-1], ("w", "x", "bias"), strict=False))
            elif step.name == "dropout":
                parts[step.inputs[-1]] = "seed"
            elif step.node in parts and (step.op is None or step.name in ("permute", "slice", "_to_copy")):
                parts[step.inputs[0]] = parts[step.node]

        def part(node: fx.Node) -> str:
            if not tensors_of(node):
                return "n" if isinstance(node.meta["val"], torch.SymInt) else "c"
            varies = [isinstance(size, sympy.Symbol) for size in self.shapes.at_the_edge(node)[0]]
            return parts.get(node) or ("r" if varies and all(varies) else "t" if any(varies) else "v")

        names = list(map(part, given))
        return [
            f"{name}{names[:at].count(name) + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)
        ]

    def _take(self, node: fx.Node, name: str) -> None:
        value = node.meta["val"]
        if isinstance(value, Tensor):
            argument = Value(name, value.dtype, self.shapes.at_the_edge(node)[0])
        else:
            argument = Value(name, int if isinstance(value, torch.SymInt) else float, None)
        self.arguments[node], self.values[node] = argument, (self.graph.placeholder(name), argument.shape)

    def _port(self, node: fx.Node) -> Port:
        return Port(node, self.shapes.at_the_edge(node)[1] if tensors_of(node) else ())

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        key = (op, repr(args), repr(kwargs))
        if key not in self.calls:
            self.calls[key] = self.graph.create_node("call_function", op, args, kwargs, name=f"s{len(self.calls)}")
        return self.calls[key]

    def _size(self, size: Any) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size.is_Symbol:
            at, argument = next((at, x) for at, x in enumerate(self.arguments.values()) if size in (x.shape or ()))
            return self._call(aten.sym_size.int, list(self.graph.nodes)[at], (argument.shape or ()).index(size))
        factors = [base for base, power in sorted(size.as_powers_dict().items(), key=str) for _ in range(power)]
        return functools.reduce(functools.partial(self._call, operator.mul), map(self._size, factors))

    def _reshaped(self, value: tuple[fx.Node, Any], shape: Shape) -> tuple[fx.Node, Any]:
        if value[1] == shape:
            return value
        return self._call(aten.reshape.default, value[0], list(map(self._size, shape))), shape

    def _permuted(self, value: tuple[fx.Node, Any], shape: Sequence[Any], order: Sequence[int]) -> tuple[fx.Node, Any]:
        kept = [at for at in order if shape[at] != 1]
        if kept == sorted(kept):
            return value
        node, _ = self._reshaped(value, tuple(size for size in shape if size != 1))
        moved = list(map(sorted(kept).index, kept))
        return self._call(aten.permute.default, node, moved), tuple(shape[at] for at in kept)

    def _written(self, step: Step) -> tuple[fx.Node, Any]:
        """Leading dimensions of size 1 are left out, so that [1, M, K] and [M, K] give one region."""
        if step.op is None:
            return self.values[step.inputs[0]]
        if step.op is operator.getitem:
            whole, shapes = self.values[step.inputs[0]]
            return self._call(step.op, whole, step.arguments["index"]), shapes[step.place]
        if step.name == "permute":
            return self._permuted(self.values[step.inputs[0]], self.shapes.of(step.inputs[0]), step.arguments["dims"])
        arguments, dimensions = dict(step.arguments), step.dimensions
        results = [self.shapes.of(step.node, at) for at in range(len(tensors_of(step.node)))]
        full = [shape for shape in (*map(self.shapes.of, step.inputs), *results) if len(shape) == step.rank]
        lead = 0 if step.name in PRODUCTS else min(len(shape) - len(_trimmed(shape)) for shape in full)
        if dimensions:
            listed = step.name in STATISTICS and not isinstance(arguments.get("dim"), int)
            lead = min(lead, dimensions[-1] if listed else dimensions[0])
        if arguments.get("dim") is not None:
            kept = [at - step.rank for at in dimensions if at >= lead]
            arguments["dim"] = (kept or [0])[0] if isinstance(arguments["dim"], int) else kept

        def shortened(shape: Shape) -> Shape:
            if len(shape) == step.rank:
                return shape[lead:]
            if "dim" in arguments or step.name in STATISTICS:
                return shape[lead - sum(at < lead for at in dimensions) :]
            return shape[max(lead - (step.rank - len(shape)), 0) :]

        def operand(node: fx.Node) -> fx.Node:
            if not tensors_of(node):
                return self.values[node][0]
            broadcasts = not dimensions and step.name not in PRODUCTS
            return self._reshaped(self.values[node], (_trimmed if broadcasts else shortened)(self.shapes.of(node)))[0]

        results = list(map(shortened, results))
        for name in arguments.keys() & _RESULT_SHAPES:
            arguments[name] = None
        arguments = dict(fx.map_arg(arguments, operand))
        for name in arguments.keys() & _RESULT_SHAPES:
            arguments[name] = list(map(self._size, results[0]))
        if step.name == "arange":
            arguments["end"] = self._size(results[0][0])
        if "device" in arguments:
            arguments["device"] = self._call(getattr, next(iter(self.graph.nodes)), "device")
        node = self._invoked(step.op, arguments)
        if step.name in ("gather", "scatter"):
            node.meta["extent"] = self.shapes.of(step.inputs[0])[dimensions[0]]
        return node, results[0] if isinstance(step.node.meta["val"], Tensor) else results

    def _invoked(self, op: OpOverload, arguments: Mapping[str, Any]) -> fx.Node:
        """With its arguments in order, and without those at the end that have their default values."""

        def is_default(parameter: Any) -> bool:
            value = arguments.get(parameter.name, parameter.default_value)
            return parameter.has_default_value() and repr(value) == repr(parameter.default_value)

        positional = [each for each in op._schema.arguments if not each.kwarg_only]
        while positional and is_default(positional[-1]):
            positional.pop()
        named = [each.name for each in op._schema.arguments if each.kwarg_only and not is_default(each)]
        args = [arguments.get(each.name, each.default_value) for each in positional]
        return self._call(op, *args, **{name: arguments[name] for name in named})
