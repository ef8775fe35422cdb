"""The shapes of a region's tensors, in terms of its variables."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import sympy
from torch import fx

from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.regions.axes import Axes, Factor, leaves
from coda_agent.graph.regions.kinds import PRODUCTS, STATISTICS, formula, memory_order, tensors_of
from coda_agent.graph.regions.steps import Step

Shape = tuple[Any, ...]

_ONE_SEQUENCE = sympy.Dummy("sequences", integer=True, positive=True)


def shapes_of(arguments: Sequence[fx.Node], steps: Sequence[Step], outputs: Sequence[fx.Node]) -> "Shapes":
    nodes = (*arguments, *(step.node for step in steps))
    sizes = {node: [tuple(map(formula, tensor.shape)) for tensor in tensors_of(node)] for node in nodes}
    shapes = Shapes(arguments, steps, outputs, sizes)
    if len(shapes.variables) == 1 and (tables := shapes.tables()):
        with suppress(CannotRewrite):
            if len((batched := Shapes(arguments, steps, outputs, shapes.batched(tables))).variables) == 2:
                return batched
    return shapes


class Shapes:
    """`sizes` has the shapes of each node's tensors. `variables` has each variable's size in the graph."""

    def __init__(
        self,
        arguments: Sequence[fx.Node],
        steps: Sequence[Step],
        outputs: Sequence[fx.Node],
        sizes: Mapping[fx.Node, Sequence[Shape]],
    ) -> None:
        self.arguments, self.steps, self.axes = arguments, steps, Axes()
        self.factors = {node: list(map(self.axes.new, shapes)) for node, shapes in sizes.items()}
        for step in steps:
            self._line_up(step)
        self.in_memory = {
            node: [self.factors[node][0][at] for at in self.order(node)] for node in (*arguments, *outputs)
        }
        self.axes.shapes += self.in_memory.values()
        self.varying, variables = self.axes.variables([self.in_memory[node] for node in arguments])
        self.variables = {name: _in_the_graph(size) for name, size in variables.items()}

    def _line_up(self, step: Step) -> None:
        axes, results = self.axes, self.factors[step.node]
        inputs = [shape for node in step.inputs for shape in self.factors[node]]
        if step.op is None:
            axes.reshape(inputs[0], results[0])
        elif step.op is operator.getitem:
            axes.broadcast([inputs[step.place], *results])
        elif step.name == "permute":
            axes.broadcast([[inputs[0][at] for at in step.arguments["dims"]], *results])
        elif step.name in PRODUCTS:
            *bias, left, right = inputs
            axes.broadcast([[*left[:-2], left[-1]], right[:-1]])
            axes.broadcast([*bias, [*left[:-1], right[-1]], *results])
            # The rows; or in a weight's gradient, whose left operand is transposed, the inner dimension.
            order = memory_order(step.inputs[-2].meta["val"]) if len(left) == 2 else range(len(left))
            axes.tokens += [left[at] for at in order[:-1]]
        else:
            shapes = [*inputs, *results]
            if step.name not in STATISTICS:
                axes.pinned += [shape[at] for shape in shapes if len(shape) == step.rank for at in step.dimensions]
            axes.broadcast(
                [_with_all_dimensions(shape, step) for shape in shapes] if "dim" in step.arguments else shapes
            )

    def order(self, node: fx.Node) -> list[int]:
        """Its dimensions from the outermost in memory, without those that are always of size 1."""
        order = memory_order(node.meta["val"])
        return [at for at, factor in enumerate(self.factors[node][0]) if factor.size != 1 and at not in order] + order

    def of(self, node: fx.Node, index: int = 0) -> Shape:
        sizes = ([self.varying.get(f, f.size) for f in leaves([each])] for each in self.factors[node][index])
        return tuple(map(math.prod, sizes))

    def at_the_edge(self, node: fx.Node) -> tuple[Shape, Shape]:
        """An argument or an output in memory order, with a dimension for each variable: in the region, and outside."""
        shape: list[Any] = []
        for dimension in self.in_memory[node]:
            for varies, factors in itertools.groupby(leaves([dimension]), self.varying.__contains__):
                sizes = [self.varying.get(factor, factor.size) for factor in factors]
                shape += [size for size in sizes if size != 1] if varies else [math.prod(sizes)]
        return tuple(shape), tuple(self.variables.get(size, size) for size in shape)

    def tables(self) -> set[fx.Node]:
        """The arguments that have a vector for each token and serve several heads with it, and what only they give."""
        sources = {
            node: {node} if any(isinstance(size, sympy.Expr) for size in self.of(node)) else set()
            for node in self.arguments
        }
        found: set[fx.Node] = set()
        for step in self.steps:
            sources[step.node] = set().union(*(sources[node] for node in step.inputs))
            for node in step.inputs if step.name not in ("", "permute", *PRODUCTS) and not step.dimensions else ():
                pairs = itertools.zip_longest(self.of(node)[::-1], self.of(step.node)[::-1], fillvalue=1)
                repeats = [own == 1 for own, whole in pairs if isinstance(whole, int) and whole > 1]
                if repeats[:1] == [False] and any(repeats) and len(sources[node]) == 1:
                    found |= sources[node]
        return {node for node, given in sources.items() if given and given <= found}

    def batched(self, tables: set[fx.Node]) -> dict[fx.Node, list[Shape]]:
        """The sizes as if there might be more sequences than one, which then share the tables.

        A graph for one sequence thus has the regions of a graph for several.
        """

        def with_sequences(node: fx.Node, index: int) -> Shape:
            shape = self.of(node, index)
            at = next((at for at, size in enumerate(shape) if not isinstance(size, int)), None)
            sizes = [size if isinstance(size, int) else size.xreplace(self.variables) for size in shape]
            if at is not None and node not in tables:
                sizes[0 if shape[0] == 1 else at] *= _ONE_SEQUENCE
            return tuple(int(size) if sympy.sympify(size).is_Integer else size for size in sizes)

        return {node: [with_sequences(node, at) for at in range(len(each))] for node, each in self.factors.items()}


def _in_the_graph(size: Any) -> Any:
    size = sympy.sympify(size).xreplace({_ONE_SEQUENCE: sympy.Integer(1)})
    return int(size) if size.is_Integer else size


def _with_all_dimensions(shape: list[Factor], step: Step) -> list[Factor]:
    whole = list(shape)
    for at in step.dimensions if len(shape) < step.rank else ():
        whole.insert(at, Factor(1))
    return whole
