"""The text of one primitive's call, and names for its result."""

import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Sequence

import torch

from coda_agent.graph.layout import Layout, places
from coda_agent.graph.nodes import CannotRewrite, Map, Node, Pick, Reduce, Top
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.primitives.registry import PRIMITIVES
from coda_agent.primitives.verifier import CONSTANTS

_RESERVED = frozenset({*PRIMITIVES, *CONSTANTS, *keyword.kwlist, "kernel"})

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**", "and": "&", "or": "|",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_FORMS = {"neg": "(-{})", "not": "(~{})", "float": "cast({}, fp32)", "int": "cast({}, int64)", "same": "{}"}
_FORMS |= {name: f"cast({{}}, {name})" for name in ("bf16", "fp16", "fp8_e4m3", "fp8_e5m2")}
_STATISTICS = {
    "sum": "total",
    "mean": "average",
    "max": "largest",
    "min": "least",
    "var": "variance",
    "logsumexp": "lse",
    "sumexp": "exp_sum",
    "expectation": "expected",
    "argmax": "best",
    "argmin": "best",
}


def call(name: str, arguments: Sequence[str]) -> str:
    """Operators are fully bracketed. The finished program is printed again, with only the brackets that it needs."""
    if name in _INFIX:
        return f"({arguments[0]} {_INFIX[name]} {arguments[1]})"
    if name in _FORMS:
        return _FORMS[name].format(*arguments)
    return f"{name}({', '.join(arguments)})"


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in DTYPE_NAMES:
        raise CannotRewrite(f"the rewriter cannot return {dtype}: kernels have {', '.join(DTYPE_NAMES.values())}")
    return DTYPE_NAMES[dtype]


def index(layout: Layout, counter: str, number: Callable[[int], str]) -> list[str]:
    """The terms of `layout[counter]`."""
    terms = []
    for position, (run, place) in enumerate(zip(layout.runs, places([r.extent for r in layout.runs]), strict=True)):
        if run.stride:
            term = counter if place == 1 else f"({counter} // {number(place)})"
            term = f"({term} % {number(run.extent)})" if position else term
            terms.append(term if run.stride == 1 else f"({term} * {number(run.stride)})")
    return terms


def role(node: Node) -> str:
    """A name for a value that the reference gave none."""
    if isinstance(node, Reduce):
        value = node.args[0]
        if isinstance(value, Map) and value.op == "mul" and len(set(value.args)) == 1 and node.op in ("sum", "mean"):
            return "squares" if node.op == "sum" else "mean_square"
        return _STATISTICS[node.op]
    if isinstance(node, Top):
        return "indices" if node.indices else "values"
    if isinstance(node, Map):
        return {"rsqrt": "rstd", "mul": "scaled", "div": "scaled", "sub": "shifted", "add": "summed"}.get(node.op, "y")
    return "picked" if isinstance(node, Pick) else "y"


def hides_a_primitive(parameter: str, source: str) -> bool:
    """An input may be called `cos`, as long as the program takes no cosine."""
    return parameter in CONSTANTS or (parameter in PRIMITIVES and bool(re.search(rf"\b{parameter}\(", source)))


class Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {*taken, *_RESERVED}
        self._local: set[str] = set()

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

    def end_block(self) -> None:
        self._taken -= self._local
        self._local = set()
