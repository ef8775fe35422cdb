"""A region: a small, pure function of contiguous tensors, whose token counts are variables."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from coda_agent.compiler.toolchain.cache import digest
from coda_agent.graph.regions.kinds import PRODUCTS, name_of, operands

Sizes = Mapping[str, int]

_TYPICAL_ROWS, _TYPICAL_BATCH = 8192, 4
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_INFIX = {operator.mul: "{} * {}", operator.getitem: "{}[{}]", torch.ops.aten.sym_size.int: "{}.shape[{}]"}


@dataclass(frozen=True)
class Value:
    """An argument or an output. A number has no shape, and its dtype is `int` or `float`."""

    name: str
    dtype: Any
    shape: tuple[Any, ...] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.name}: {self.dtype.__name__}"
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        assert self.shape is not None
        return tuple(size if isinstance(size, int) else sizes[size.name] for size in self.shape)


@dataclass(frozen=True)
class Region:
    """Each dimension of an argument or an output is an int, or a SymPy symbol that names one of the `variables`."""

    arguments: tuple[Value, ...]
    outputs: tuple[Value, ...]
    code: str = field(repr=False)
    graph: fx.Graph = field(compare=False, repr=False)

    @staticmethod
    def of(graph: fx.Graph, arguments: tuple[Value, ...], outputs: tuple[Value, ...]) -> "Region":
        return Region(arguments, outputs, _code(graph), graph)

    @cached_property
    def key(self) -> str:
        return digest("\n".join([*map(str, self.arguments), *map(str, self.outputs), self.code]).encode())

    @cached_property
    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return fx.GraphModule({}, graph)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        sizes = (size for argument in self.arguments for size in argument.shape or ())
        return tuple(dict.fromkeys(size.name for size in sizes if isinstance(size, sympy.Symbol)))

    @property
    def sizes(self) -> dict[str, int]:
        """Those of a typical training step: a few long sequences."""
        sizes = dict.fromkeys(self.variables[:-1], _TYPICAL_BATCH)
        return sizes | dict.fromkeys(self.variables[-1:], max(_TYPICAL_ROWS // math.prod(sizes.values()), 16))

    def __call__(self, *arguments: Any, wide: bool = False) -> tuple[Tensor, ...]:
        """With `wide`, each float dtype that the region names is fp64."""
        values: dict[fx.Node, Any] = dict(zip(self.graph.nodes, arguments, strict=False))
        *steps, output = list(self.graph.nodes)[len(self.arguments) :]
        last_users = {each: node for node in self.graph.nodes for each in node.all_input_nodes}

        def value(item: Any) -> Any:
            if isinstance(item, fx.Node):
                return values[item]
            return torch.float64 if wide and isinstance(item, torch.dtype) and item.is_floating_point else item

        for node in steps:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), value)
            values[node] = node.target(*args, **kwargs)
            for each in node.all_input_nodes:
                if last_users[each] is node:
                    del values[each]
        return tuple(values[node] for node in output.args[0])

    @cached_property
    def weights(self) -> list[bool]:
        """For each argument, whether it is a product's right operand, and the same at every token count."""
        rights = {_source(operands(node)[1]) for node in self.graph.nodes if name_of(node) in PRODUCTS}
        pairs = zip(self.graph.nodes, self.arguments, strict=False)
        return [node in rights and all(isinstance(size, int) for size in value.shape or ()) for node, value in pairs]

    @cached_property
    def centred(self) -> list[bool]:
        """For each argument, whether it is a term of something whose mean is taken away, as in a LayerNorm."""
        found: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            name = name_of(node)
            if name in ("var", "var_mean", "native_layer_norm") or (name == "sub" and _is_mean(*node.args[:2])):
                found.add(_source(node.args[0]))
            elif node in found and name in ("add", "sub", "addmm"):
                found.update(map(_source, node.all_input_nodes[: 1 if name == "addmm" else 2]))
        return [node in found for node in self.graph.find_nodes(op="placeholder")]

    def examples(self, sizes: Sizes | None = None, device: torch.device | str = "meta") -> list[Any]:
        """Arguments whose tensors are empty."""
        return [
            argument.dtype(3)
            if argument.shape is None
            else torch.empty(argument.shape_at(sizes or self.sizes), dtype=argument.dtype, device=device)
            for argument in self.arguments
        ]

    def draw(self, sizes: Sizes, device: torch.device | str = "cpu", seed: int = 0) -> list[Any]:
        """Random arguments within the region's domain. PyTorch's own generators are left as they are."""
        generator = torch.Generator(device).manual_seed(seed)
        nodes = self.graph.find_nodes(op="placeholder")
        values = dict(zip(nodes, self.examples(sizes, device), strict=True))
        for (node, value), is_weight in zip(values.items(), self.weights, strict=True):
            if isinstance(value, float):
                values[node] = 0.25 + 0.5 * torch.rand((), generator=generator, device=device).item()
            elif isinstance(value, int):
                values[node] = value + seed
            elif node in self._positive and value.is_floating_point():
                value.uniform_(0.5, 1.5, generator=generator)
            elif value.is_floating_point():
                value.normal_(0, max(value.shape, default=1) ** -0.5 if is_weight else 1, generator=generator)
            elif value.dtype == torch.bool:
                value.random_(0, 2, generator=generator)
            else:
                self._draw_integers(node, value, generator)
        return list(values.values())

    def _draw_integers(self, argument: fx.Node, tensor: Tensor, generator: torch.Generator) -> None:
        """They are good indices. A few take each value that they are compared with, as an ignored label is."""
        sizes = [size for each in self.arguments for size in each.shape or () if isinstance(size, int)]
        indexed = [node.meta["extent"] for node in self.graph.nodes if "extent" in node.meta]
        tensor.random_(0, min(indexed, default=max(sizes, default=2)), generator=generator)
        compared = [
            node.args[1]
            for node in self.graph.nodes
            if name_of(node) in _COMPARISONS and _source(node.args[0]) is argument and isinstance(node.args[1], int)
        ]
        for at, number in enumerate(dict.fromkeys(compared)):
            if not indexed or 0 <= number < min(indexed) or any(name_of(node) == "where" for node in self.graph.nodes):
                tensor.view(-1)[at + 1 :: 4] = number

    @cached_property
    def _positive(self) -> set[fx.Node]:
        """What must be positive, since it reaches a root, a logarithm or a divisor with its sign."""
        found: set[fx.Node] = set()
        for node in reversed(self.graph.nodes):
            name = name_of(node)
            whole = name == "pow" and isinstance(node.args[1], int | float) and node.args[1] % 1 == 0
            even = (whole and node.args[1] % 2 == 0) or (name == "mul" and node.args[0] is node.args[1])
            if name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal") or (
                name == "pow" and not whole
            ):
                found.update(node.all_input_nodes[:1])
            elif name == "div" and isinstance(node.args[1], fx.Node):
                found.add(node.args[1])
            if node in found and not even and name not in _NEVER_NEGATIVE:
                found.update(node.all_input_nodes)
        return found


# A product is here since its sign should stay mixed: a root of one is NaN in the region, as it is in its program.
_NEVER_NEGATIVE = {"exp", "abs", "relu", "sigmoid", "softplus", "var", "var_mean", "_softmax", *PRODUCTS}


def _source(node: Any) -> Any:
    while isinstance(node, fx.Node) and name_of(node) in ("reshape", "permute", "slice", "expand", "_to_copy"):
        node = node.args[0]
    return node


def _is_mean(whole: Any, node: Any) -> bool:
    node = _source(node)
    return isinstance(node, fx.Node) and name_of(node) == "mean" and _source(node.args[0]) is _source(whole)


def _code(graph: fx.Graph) -> str:
    """Our own text, since a key is stored, and the way that fx prints a graph changes between releases."""

    def text(item: Any) -> str:
        if isinstance(item, list | tuple):
            return f"[{', '.join(map(text, item))}]"
        if isinstance(item, float) and not math.isfinite(item):
            return f'float("{item}")'
        return item.name if isinstance(item, fx.Node) else repr(item)

    lines = [f"def reference({', '.join(node.name for node in graph.find_nodes(op='placeholder'))}):"]
    for node in graph.nodes:
        arguments = [*map(text, node.args), *(f"{name}={text(item)}" for name, item in node.kwargs.items())]
        if node.op == "output":
            lines.append(f"return {', '.join(map(text, node.args[0]))}")
        elif node.target is getattr:
            lines.append(f"{node.name} = {arguments[0]}.{node.args[1]}")
        elif node.target in _INFIX:
            lines.append(f"{node.name} = {_INFIX[node.target].format(*arguments)}")
        elif isinstance(node.target, OpOverload):
            lines.append(f"{node.name} = torch.ops.{node.target}({', '.join(arguments)})")
    return "\n    ".join(lines) + "\n"
