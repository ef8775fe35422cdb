"""The language reference and the editor stubs, both made from the table of primitives."""

from itertools import groupby

from coda_agent.primitives import views
from coda_agent.primitives.registry import PRIMITIVES, Primitive
from coda_agent.primitives.verifier import CONSTANTS

INTRODUCTION = """\
A program is `def kernel(...)`, with the task's inputs as parameters, in order. It returns the task's outputs. It is
Python syntax, but is parsed and never run: there are no imports, loops or branches. Helper functions are inlined.
It must work at any size, so take sizes from `x.shape[i]`. Where it cannot, `assert` says what it needs of sizes and
scalar arguments, as in `assert x.shape[1] == 64`, and any other call is refused.

A program is a sequence of blocks. Inside a block you hold one tile of the result, on chip, in fp32, and say what
happens to it; tiling, edges and strides are the compiler's job. Only stores and reductions outlive a block. Numbers,
scalar arguments, sizes and one-element tensors are used directly; any other tensor is loaded with a primitive that
says how it lines up with the tile."""

FAMILIES = {
    "products": "",
    "tiles": "",
    "vectors": "",
    "maps": (
        "Elementwise, inside and between blocks, with PyTorch's meaning. Operators: `+ - * / // % **`, comparisons, "
        f"and `& | ~` on conditions. Constants and dtypes: {', '.join(f'`{name}`' for name in CONSTANTS)}."
    ),
    "pairs": "",
    "reductions": (
        "Outside a block, a `row_`, `column_` or `group_` reduction takes a tensor, and is a `tiles` block of its own. "
        "So `row_sum(v)` sums a [B, T] statistic over each sequence."
    ),
    "between blocks": (
        "Between blocks there is fp32 arithmetic on scalars, vectors and other small tensors, such as a [B, D] scale. "
        "A load redoes it on chip if it can. Otherwise, as for `gemm(1 + scale, w.T)`, it is a launch and a pass "
        "through memory, so keep arithmetic on a large matrix inside a block. Tensors in memory have "
        f"views: slices, {', '.join(f'`.{name}`' for name in views.ATTRIBUTES)}, "
        f"{', '.join(f'`.{name}()`' for name in views.METHODS)}."
    ),
}


def language_reference() -> str:
    """The whole language, as Markdown."""
    sections = [INTRODUCTION]
    for family, preface in FAMILIES.items():
        members = [primitive for primitive in PRIMITIVES.values() if primitive.family == family]
        docs = [primitive.doc for primitive in members]
        members.sort(key=lambda primitive: docs.index(primitive.doc))
        entries = [
            "- " + ", ".join(f"`{_call(primitive)}`" for primitive in alike) + (f": {doc}" if doc else "")
            for doc, alike in groupby(members, lambda primitive: primitive.doc)
        ]
        sections += [f"### {family.capitalize()}", *([preface] if preface else []), "\n".join(entries)]
    return "\n\n".join(sections) + "\n"


def editor_stubs() -> str:
    """A `__builtins__.pyi`, which tells Pyright and Pylance the names that programs in its folder can use."""
    lines = ["from typing import Any", "", *(f"{name}: Any" for name in CONSTANTS if name != "bool"), ""]
    for primitive in PRIMITIVES.values():
        lines += [f"def {_call(primitive)} -> Any:", f"    {primitive.doc!r}" if primitive.doc else "    ..."]
    return "\n".join(lines) + "\n"


def _call(primitive: Primitive) -> str:
    return f"{primitive.name}{primitive.signature}"
