"""Knows an activation and its derivative however they are spelt, and gives each its cheapest form.

A `tanh` costs three times a `sigmoid`, and under a short product an epilogue has no instructions to spare. Functions
are told by their values. An analytic one can hide a difference between close points only with a very large or small
number, as in an eps or a narrow bump, so such a number counts as a variable.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from coda_agent.graph.algebra import apply, rewrite
from coda_agent.graph.nodes import Constant, Graph, Input, Map, Node
from coda_agent.graph.rules.identities import built


@dataclass(frozen=True)
class Activation:
    """The map `name` is x times its `gate`. Its `derivative` may use that."""

    name: str
    gate: str
    derivative: str

    def slope(self, x: Node) -> Node:
        return built(self.derivative, x=x, gate=built(self.gate, x=x))


ACTIVATIONS = (
    Activation("silu", "sigmoid(x)", "gate + silu(x) * (1 - gate)"),
    Activation("gelu", "normal_cdf(x)", "gate + x * exp2(x * x * -0.7213475204444817 - 1.3257480647361592)"),
    Activation(
        "gelu_tanh",
        "sigmoid(x * (x * x * 0.07135481627260025 + 1.5957691216057308))",
        "gate + gelu_tanh(x) * (1 - gate) * (x * x * 0.21406444881780073 + 1.5957691216057308)",
    ),
)

_ARITHMETIC = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "neg", "pow")}
_CURVES = {name: getattr(torch, name) for name in ("tanh", "erf", "exp", "exp2", "sigmoid")}
_CURVES |= {"silu": functional.silu, "gelu": functional.gelu, "normal_cdf": torch.special.ndtr}
_CURVES |= {"gelu_tanh": functools.partial(functional.gelu, approximate="tanh")}
_ANALYTIC = _ARITHMETIC | _CURVES
_FAR = [sign * 4.3**power for power in range(1, 13) for sign in (1, -1)]  # where a soft cap or a soft clamp shows
_POINTS = torch.tensor([*(step / 50 for step in range(-2000, 2001)), *_FAR], dtype=torch.float64, device="cpu")
_MODERATE = (0.01, 8)  # the range of the numbers with which an activation may be spelt
_FACTORS = (5 * _POINTS).cos() + 2


class Samples(NamedTuple):
    """A node's `values` where x is each of the points, and any `other` node that it reads is each of the factors."""

    values: torch.Tensor
    varies: bool  # with x
    other: frozenset[Node]


def cheapen_activations(graph: Graph) -> Graph:
    @functools.cache
    def source(node: Node) -> Node:
        """The earliest value of which this one is an analytic function."""
        found = {source(arg) for arg in _variable_arguments(node)}
        return found.pop() if len(found) == 1 else node

    @functools.cache
    def subjects(node: Node) -> tuple[Node, ...]:
        """The values whose curves this one holds."""
        args = _variable_arguments(node)
        own = [source(node)] if args and isinstance(node, Map) and node.op in _CURVES else []
        return tuple(dict.fromkeys([*own, *(x for arg in args for x in subjects(arg))]))

    @functools.cache
    def sampled(node: Node, x: Node) -> Samples:
        if node is x:
            return Samples(_POINTS, True, frozenset())
        if _is_literal(node):
            return Samples(torch.full_like(_POINTS, getattr(node, "value", 0)), False, frozenset())
        if isinstance(node, Map) and _variable_arguments(node):
            values, varies, others = zip(*(sampled(arg, x) for arg in node.args), strict=True)
            if any(varies):
                return Samples(_ANALYTIC[node.op](*values), True, frozenset().union(*others))
        return Samples(_FACTORS, False, frozenset([node]))

    @functools.cache
    def known(activation: Activation) -> tuple[torch.Tensor, torch.Tensor]:
        x = Input(2, (), "", (2,), torch.float32)
        return _CURVES[activation.name](_POINTS), sampled(activation.slope(x), x).values

    def recognized(node: Node) -> Node | None:
        for x in subjects(node):
            values, _, other = sampled(node, x)
            for activation in ACTIVATIONS if len(other) <= 1 else ():
                function, slope = known(activation)
                if not other and _agree(values, function):
                    return apply(activation.name, x)
                if _agree(values, slope * _FACTORS if other else slope):
                    return apply("mul", *other, activation.slope(x)) if other else activation.slope(x)
        return None

    graph = rewrite(graph, recognized)
    gates, present = {activation.name: activation.gate for activation in ACTIVATIONS}, set(graph.nodes)

    def from_its_gate(node: Node) -> Node | None:
        if isinstance(node, Map) and node.op in gates and (gate := built(gates[node.op], x=node.args[0])) in present:
            return apply("mul", node.args[0], gate)
        return None

    return rewrite(graph, from_its_gate)


def _variable_arguments(node: Node) -> list[Node]:
    """None, unless the node is an analytic map."""
    return [arg for arg in node.args if not _is_literal(arg)] if isinstance(node, Map) and node.op in _ANALYTIC else []


def _is_literal(node: Node) -> bool:
    least, most = _MODERATE
    return isinstance(node, Constant) and type(node.value) in (int, float) and least <= abs(node.value or 1) <= most


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-10, atol=1e-10)
