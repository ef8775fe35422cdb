"""The text of one primitive's call, and names for its result."""

import ast
import re
from collections.abc import Callable, Sequence

import torch

from coda_agent.graph.layout import Layout, places
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.primitives.registry import PRIMITIVES
from coda_agent.primitives.verifier import CONSTANTS

LONGEST = 72  # characters in an expression that could be cut in two

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%", "pow": "**", "and": "&", "or": "|",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_FORMS = {"neg": "(-{})", "not": "(~{})", "float": "cast({}, fp32)", "int": "cast({}, int64)", "same": "{}"}
_FORMS |= {name: f"cast({{}}, {name})" for name in ("bf16", "fp16", "fp8_e4m3", "fp8_e5m2")}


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


def hides_a_primitive(parameter: str, source: str) -> bool:
    """An input may be called `cos`, as long as the program takes no cosine."""
    return parameter in CONSTANTS or (parameter in PRIMITIVES and bool(re.search(rf"\b{parameter}\(", source)))


def width(text: str) -> int:
    """Of an expression in the finished program, where it has only the brackets that it needs, and sizes have names."""
    return len(re.sub(r"\w+\.shape\[\d\]", "N", ast.unparse(ast.parse(text))))
