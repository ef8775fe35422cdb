"""Prints the statements between blocks, and keeps the name of everything that is in memory."""

import math
from collections import Counter

import torch

from coda_agent.graph.layout import Shape, strided
from coda_agent.graph.nodes import (
    Constant,
    Input,
    Map,
    Node,
    Output,
    Reduce,
    View,
    is_broadcast,
    layout_of,
    reductions_in,
    unviewed,
    walk,
)
from coda_agent.graph.planning.blocks import Plan
from coda_agent.graph.planning.jobs import Store
from coda_agent.graph.printing.names import Names
from coda_agent.graph.printing.numbers import Numbers
from coda_agent.graph.printing.spelling import LONGEST, call, dtype_name, width
from coda_agent.graph.printing.views import Tensor, reshaped, selected, viewed
from coda_agent.graph.tracing.operators import HALVES


class Listing:
    """The program so far. `parameters` gives its name for each of the task's inputs."""

    def __init__(self, plan: Plan, parameters: dict[str, str], number: Numbers) -> None:
        self.plan, self.graph, self.number = plan, plan.graph, number
        self.names = Names(self.graph, parameters.values())
        self.parameters = parameters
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
        self.memory[node] = self.text(self.names.new(*self.names.wishes(node)), value.shape)
        self.lines.append(f"{self.memory[node].text} = {value.text}")
        return self.memory[node]

    def output(self, output: Output, store: Store | None) -> str:
        base = unviewed(output.node)
        if store or isinstance(base, Input):
            return viewed(self.memory[store or base], layout_of(output.node), output.shape).text
        tensor = self.tensor(base) if base in self.graph.names else self._operand(base, self._shape(base))
        if output.dtype != base.kind or output.gradient_of or not reductions_in(base):
            tensor = self.cast(tensor, self.dtype(output.dtype, base, output.gradient_of))
        layout = layout_of(output.node) if tensor.shape else strided([(output.node.size, 0)])
        return viewed(tensor, layout, output.shape).text

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return self.text(call("cast", [tensor.text, dtype]), tensor.shape)

    def dtype(self, dtype: torch.dtype, node: Node, gradient_of: str | None = None) -> str:
        """As `x.dtype`, where the node's dtype follows an input's, so that the program serves other dtypes too.

        A gradient follows its own input, and 16 bits follow the first such input that the value comes from. Any other
        fp32 is written in, since the reference or the plan may have chosen it for its precision.
        """
        written_in = dtype_name(dtype)
        if gradient_of:
            return f"{self.parameters[gradient_of]}.dtype"
        sources = {source.name for source in walk([node]) if isinstance(source, Input)} if dtype in HALVES else set()
        for name, parameter in self.parameters.items():
            if name in sources and (x := self.number.arguments[parameter]).dtype == dtype and not x.quantization:
                return f"{parameter}.dtype"
        return written_in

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
        operands = [self._operand(arg, shape, not all(map(is_broadcast, node.args))) for arg in node.args]
        text = call(node.op, [operand.text for operand in operands])
        parts = {arg: width(x.text) for arg, x in zip(node.args, operands, strict=True) if self._is_unnamed(arg)}
        if width(text) > LONGEST and parts:
            self.tensor(max(parts, key=parts.__getitem__))
            return self._expression(node, shape)
        return self.text(text, shape if any(operand.shape for operand in operands) else ())

    def _is_unnamed(self, node: Node) -> bool:
        return isinstance(node, Map | Reduce) and not self.find(node)

    def _operand(self, node: Node, shape: Shape, broadcasts: bool = False) -> Tensor:
        if broadcasts and isinstance(node, View) and node.base.size > 1 and not self.find(node):
            return viewed(self.tensor(node.base), node.layout, shape, broadcasts)
        shared = self._uses[node] > 1 and isinstance(node, Map | Reduce)
        shared = shared or (isinstance(node, Reduce) and isinstance(node.args[0], Map))
        tensor = self.tensor(node) if shared or self.find(node) else self._expression(node, shape)
        return reshaped(tensor, shape) if tensor.shape else tensor

    def _shape(self, node: Node) -> Shape:
        """A vector takes the shape of the statistic that it comes from, so that only inputs need reshaping."""
        sources = walk([node], lambda inner: inner.args if isinstance(inner, Map) else ())
        tensors = [self._found(node) for node in sorted(sources, key=lambda node: isinstance(node, Input | View))]
        shapes = [tensor.shape for tensor in tensors if tensor and math.prod(tensor.shape) == node.size]
        return () if node.size == 1 else shapes[0] if shapes else (node.size,)

    def _found(self, node: Node) -> Tensor | None:
        whole = self.find(node.base) if isinstance(node, View) and not self.find(node) else None
        return selected(whole, layout_of(node))[0] if whole else self.find(node)
