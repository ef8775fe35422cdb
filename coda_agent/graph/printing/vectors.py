"""Prints the statements between blocks, and keeps the name of everything that is in memory."""

import math
from collections import Counter

from coda_agent.graph.layout import Shape, strided
from coda_agent.graph.nodes import (
    Constant,
    Input,
    Map,
    Node,
    Output,
    Reduce,
    View,
    layout_of,
    reductions_in,
    unviewed,
    walk,
)
from coda_agent.graph.planning.blocks import Plan
from coda_agent.graph.planning.jobs import Store
from coda_agent.graph.printing.numbers import Numbers
from coda_agent.graph.printing.spelling import Names, call, dtype_name, role
from coda_agent.graph.printing.views import Tensor, reshaped, viewed


class Listing:
    """The program so far. `parameters` gives its name for each of the task's inputs."""

    def __init__(self, plan: Plan, parameters: dict[str, str], number: Numbers) -> None:
        self.plan, self.graph, self.number = plan, plan.graph, number
        self.names = Names(parameters.values())
        self.lines: list[str] = []
        inputs = [node for node in (*self.graph.nodes, *self.graph.written) if isinstance(node, Input)]
        self.memory: dict[Node | Store, Tensor] = {
            node: self.text(parameters[node.name], node.shape) for node in inputs
        }
        self._uses = Counter(arg for node in self.graph.nodes for arg in node.args)
        self._uses.update(output.node for output in self.graph.outputs)

    def text(self, text: str, shape: Shape) -> Tensor:
        return Tensor(text, shape, self.number)

    def find(self, node: Node) -> Tensor | None:
        return self.memory.get(node) or self.memory.get(self.plan.kept.get(node, node))

    def tensor(self, node: Node) -> Tensor:
        """A node in memory, by name. A vector is computed here, on first use."""
        if found := self.find(node):
            return found
        value = self._expression(node, self._shape(node))
        self.memory[node] = self.text(self.names.new(self.graph.names.get(node), role(node)), value.shape)
        self.lines.append(f"{self.memory[node].text} = {value.text}")
        return self.memory[node]

    def output(self, output: Output, store: Store | None) -> str:
        base = unviewed(output.node)
        if store or isinstance(base, Input):
            return viewed(self.memory[store or base], layout_of(output.node), output.shape).text
        tensor = self.tensor(base) if base in self.graph.names else self._operand(base, self._shape(base))
        if output.dtype != base.kind or not reductions_in(base):
            tensor = self.text(call("cast", [tensor.text, dtype_name(output.dtype)]), tensor.shape)
        layout = layout_of(output.node) if tensor.shape else strided([(output.node.size, 0)])
        return viewed(tensor, layout, output.shape).text

    def target(self, node: Node, shape: Shape) -> Tensor:
        return viewed(self.memory[unviewed(node)], layout_of(node), shape)

    def _expression(self, node: Node, shape: Shape) -> Tensor:
        """The node in that shape, or as a scalar if it is the same throughout."""
        match node:
            case Constant():
                return self.text(self.number(node.value), ())
            case View() if node.base.size == 1:
                return self._operand(node.base, ())
            case View():
                return viewed(self.tensor(node.base), node.layout, shape)
            case Reduce():
                text = call(node.op, [self._operand(arg, self._shape(node.args[0])).text for arg in node.args])
                unbiased = f"({text} * {self.number(node.count)} / {self.number(node.count - node.correction)})"
                return self.text(unbiased if node.correction else text, ())
        assert isinstance(node, Map)
        operands = [self._operand(arg, shape) for arg in node.args]
        text = call(node.op, [operand.text for operand in operands])
        return self.text(text, shape if any(operand.shape for operand in operands) else ())

    def _operand(self, node: Node, shape: Shape) -> Tensor:
        shared = self._uses[node] > 1 and isinstance(node, Map | Reduce)
        shared = shared or (isinstance(node, Reduce) and isinstance(node.args[0], Map))
        tensor = self.tensor(node) if shared or self.find(node) else self._expression(node, shape)
        return reshaped(tensor, shape) if tensor.shape else tensor

    def _shape(self, node: Node) -> Shape:
        """A vector takes the shape of the statistic that it comes from, so that only inputs need reshaping."""
        sources = walk([node], lambda inner: inner.args if isinstance(inner, Map) else ())
        tensors = [self.find(source) for source in sorted(sources, key=lambda source: isinstance(source, Input))]
        shapes = [tensor.shape for tensor in tensors if tensor and math.prod(tensor.shape) == node.size]
        return () if node.size == 1 else shapes[0] if shapes else (node.size,)
