"""Names for a program's values: the reference's own, or else what each is, and if need be, what it is of."""

import itertools
import keyword
from collections import Counter
from collections.abc import Iterable

import torch

from coda_agent.graph.algebra import opened
from coda_agent.graph.nodes import (
    Concat,
    Constant,
    Dropout,
    Graph,
    Input,
    Lookup,
    Map,
    Node,
    Pick,
    Product,
    Reduce,
    Statistic,
    Top,
    View,
    bearer,
    is_broadcast,
    leading,
    reductions_in,
    unviewed,
)
from coda_agent.primitives.registry import PRIMITIVES
from coda_agent.primitives.verifier import CONSTANTS

_RESERVED = frozenset({*PRIMITIVES, *CONSTANTS, *keyword.kwlist, "kernel"})

_KINDS = {Product: "product", Pick: "picked", Concat: "joined", Lookup: "rows", Dropout: "dropped"}
_REDUCTIONS = {
    "sum": "total", "mean": "average", "max": "largest", "min": "least", "var": "variance", "logsumexp": "lse",
    "sumexp": "exp_sum", "expectation": "expected", "argmax": "best", "argmin": "best",
}  # fmt: skip
_MAPS = {"rsqrt": "rstd", "sqrt": "norm", "exp": "exps", "log": "logs", "abs": "magnitude", "where": "masked"}
_BY_A_VECTOR = {"add": "biased", "sub": "shifted", "mul": "scaled", "div": "scaled"}
_OF_TWO_TILES = {"add": "summed", "sub": "difference", "mul": "weighted", "div": "ratio"}
_MINOR = {"neg", "float", "int", "bf16", "fp16", "maximum", "minimum", "clamp"}  # these change no value's role


def _role(node: Node) -> str:
    match node := unviewed(node):
        case Input():
            return f"{node.name}_copy"
        case Top():
            return "indices" if node.indices else "values"
        case Reduce():
            return _role_of_reduction(node)
        case Map() if node.kind == torch.bool:
            return "mask"
        case Map() if node.op in _MINOR and not isinstance(unviewed(leading(node.args)), Input):
            return _role(leading(node.args))
        case Map() if node.op in _BY_A_VECTOR:
            return _role_of_arithmetic(node)
        case Map():
            return _MAPS.get(node.op, "converted" if node.op in _MINOR else "activated")
    return _KINDS.get(type(node), "value")


def _role_of_reduction(node: Reduce) -> str:
    op, args = opened(node.args[0])
    if node.op in ("sum", "mean") and op == "mul" and args[0] is args[1]:
        return "squares" if node.op == "sum" else "mean_square"
    if node.op == "sum" and op == "float" and args[0].kind == torch.bool:
        return "count"
    names = [base.name for base in map(unviewed, args) if isinstance(base, Input)]
    return "_".join(names) if node.op == "sum" and op == "mul" and len(names) == 2 else _REDUCTIONS[node.op]


def _role_of_arithmetic(node: Map) -> str:
    left, right = node.args
    if reductions := reductions_in(node):
        if all(reduction.size < node.size for reduction in reductions):
            return "centered" if node.op == "sub" else "normed"
        return "scale" if node.op in ("mul", "div") else "shift"
    if node.op == "mul" and (left is right or "activated" in (_role_of_map(left), _role_of_map(right))):
        return "squared" if left is right else "gated"
    return (_BY_A_VECTOR if is_broadcast(left) or is_broadcast(right) else _OF_TWO_TILES)[node.op]


def _role_of_map(node: Node) -> str:
    return _role(node) if isinstance(node, Map) and node.op not in _BY_A_VECTOR else ""


def _stem(weight: str) -> str:
    """What a weight's name suggests for its product: `gate` from `w_gate`, and `k` from `wk`."""
    stem = "_".join(word for word in weight.split("_") if word not in ("w", "weight"))
    stem = stem[1:] if stem == weight and len(stem) == 2 and stem[0] == "w" else stem
    return stem if stem.isidentifier() else weight


class Names:
    def __init__(self, graph: Graph, taken: Iterable[str]) -> None:
        self._given = graph.names
        self._taken = {*taken, *_RESERVED}
        self._local: set[str] = set()
        self._gradients: set[Node] = set()  # all that depends on an upstream gradient
        for node in graph.nodes:
            if self._gradients.intersection(node.args) or (isinstance(node, Input) and node.name in graph.upstream):
                self._gradients.add(node)
        self._multiplied = {
            unviewed(operand): unviewed(other)
            for node in reversed(graph.nodes)
            if isinstance(node, Product)
            for term in node.terms
            for operand, other in (term, term[::-1])
        }
        forward = (node for node in graph.nodes if node not in self._gradients)
        statistics = {(_role(node), self.subject(node)) for node in forward if isinstance(node, Statistic)}
        self._subjects = Counter(role for role, _ in statistics)

    def given(self, node: Node) -> str | None:
        """The reference's name."""
        return self._given.get(node) or self._given.get(bearer(node))

    def subject(self, node: Node) -> str:
        """The nearest thing with a name that the value comes from."""
        while sources := [arg for arg in node.args if not isinstance(arg, Constant)]:
            if isinstance(node, Product) and isinstance(weight := unviewed(node.args[1]), Input):
                return _stem(weight.name)
            node = leading(sources) if isinstance(node, Map) else sources[0]
            if (name := self.given(node)) and not isinstance(bearer(node), View):  # a half of a head says little
                return name
        return node.name if isinstance(node, Input) else "index"

    def wishes(self, node: Node) -> list[str]:
        if node in self._gradients:
            return [name for name in (self.given(node), *self._of_gradient(unviewed(node))) if name]
        role = _role(node)
        shared = isinstance(node, Statistic) and self._subjects[role] > 1
        return [name for name in (self.given(node), None if shared else role, f"{self.subject(node)}_{role}") if name]

    def _of_gradient(self, node: Node) -> list[str]:
        """An operand is the gradient of a forward product. Any other value is named for what was done to a gradient."""
        if other := self._multiplied.get(node):
            stem = _stem(other.name) if isinstance(other, Input) else None
            return [f"d_{stem}" if isinstance(other, Input) and stem != other.name else "d_product"]
        op, factors = opened(node.args[0]) if isinstance(node, Reduce) and node.op == "sum" else ("", ())
        if op == "mul" and len(plain := [unviewed(x) for x in factors if x not in self._gradients]) == 1:
            if isinstance(factor := plain[0], Input):
                return [f"grad_dot_{factor.name}"]
            if not isinstance(factor, Constant):
                return [f"grad_dot_{self.wishes(factor)[0]}"]
        if isinstance(node, Map) and node.op in _BY_A_VECTOR:
            return ["grad_scaled" if node.op in ("mul", "div") else "grad_terms"]
        return ["grad" if isinstance(node, Input) else f"grad_{_role(node)}"]

    def of_accumulator(self, product: Product) -> str:
        """One of several in a block. The stem alone is left to any value that the reference calls so."""
        stem = self.subject(product)
        if product in self._gradients:
            return self.local(self.given(product), f"grad_by_{stem}")
        return self.local(self.given(product), None if stem in self._given.values() else stem, f"{stem}_acc")

    def new(self, *wishes: str | None) -> str:
        """The first wish that is free, or else the last with a number."""
        names = [wish for wish in wishes if wish and wish != "_"]
        numbered = (f"{names[-1]}_{count}" for count in itertools.count(2))
        name = next(name for name in itertools.chain(names, numbered) if name not in self._taken)
        self._taken.add(name)
        return name

    def local(self, *wishes: str | None) -> str:
        """A name for a value on chip, which is free again once its block has ended."""
        self._local.add(name := self.new(*wishes))
        return name

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def end_block(self) -> None:
        self._taken -= self._local
        self._local = set()
