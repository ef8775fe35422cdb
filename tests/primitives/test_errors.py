"""A program outside the language gets its line, a caret, the cause and the way out."""

import textwrap

import pytest
import torch

from coda_agent.errors import InputError, ProgramError
from coda_agent.primitives import parse, syntax, verifier, verify

SHAPES = {"a": (6, 16), "w": (24, 16), "x": (6, 24), "g": (24,), "r": (6,)}
ARGUMENTS = [
    *(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in SHAPES.values()),
    torch.empty(6, dtype=torch.int64, device="meta"),
    1e-6,
]
HEADER = "def kernel(a, w, x, g, r, labels, eps):\n"


def program(body):
    return HEADER + textwrap.indent(textwrap.dedent(body).strip(), "    ")


def refusal(source):
    with pytest.raises(ProgramError) as caught:
        verify(parse(source), ARGUMENTS)
    return caught.value


def in_block(*lines, after="return y"):
    return program("\n".join(["with gemm(a, w.T) as acc:", *(f"    {line}" for line in lines), after]))


# The program; the text under the caret; words of the cause; words of the hint.
REFUSALS = [
    (in_block("s = column_sum(acc)", "y = store(acc * per_column(s))"), "s))", "`s` is complete only", "later block"),
    (in_block("y = store(acc / sum(row_sum(acc)))"), "sum(row", "complete only after this block", "those of rows"),
    (in_block("y = store(acc + x)"), "x)", "`x` is a bf16[6, 24] tensor in memory", "`tile(...)`"),
    (in_block("y = store(acc * per_row(g))"), "g))", "rows are [6]", "per_column"),
    (in_block("y = store(acc * per_column(x))"), "x))", "takes a vector", "`tile`"),
    (in_block("y = store(acc + tile(a))"), "tile(a)", "has 16 columns, but meets a value of 24", "halves"),
    (in_block("y = store(acc + pairs(acc)[0])"), "pairs", "has 12 columns", "interleave"),
    (in_block("y = store(halves(acc, 16)[0])"), "acc, 16", "not a multiple of 16", ""),
    (in_block("y = store(halves(acc, 512)[0])"), "512", "at most 256", "slice its weight"),
    (in_block("y = store(halves(acc, eps)[0])"), "eps", "must be a whole number", "integer argument"),
    (in_block("y = store(group_sum(acc, 4) + group_sum(acc, 6))"), "", "", ""),
    (in_block("y = store(acc)", "z = store(tile(y))", after="return z"), "y))", "only after this block", "stored"),
    (in_block("y = acc * 2"), "y", "`y` lived on chip", "store("),
    (in_block("y = store(acc.float())"), "acc.float", "no method `.float`", "cast("),
    (in_block("y = store(torch.relu(acc))"), "torch", "`torch` is not defined", "bare names"),
    (in_block("y = store(acc * tile(r[:, None]))"), "tile(r", "has 1 columns", "`per_row`"),
    (in_block("y = store(max(acc, 0))"), "max", "too many", "`maximum(x, y)`"),
    (in_block("y = store(softmax(acc))"), "softmax", "not defined", "`row_` reductions"),
    (program("return sum(x, 1)"), "sum", "too many positional arguments", "`row_sum(v)`"),
    (in_block("y = store(sillu(acc))"), "sillu", "not defined", "`silu`"),
    (in_block("y = store(silu(acc, 2))"), "silu", "too many positional arguments", "silu(x)"),
    (in_block("y = store(where(acc, 1, 0))"), "acc, 1", "a condition is needed", "Compare"),
    (in_block("y = store(acc, dtype='bf16')"), "'bf16'", "a dtype is needed", "x.dtype"),
    (in_block("y = pick(acc, per_row(labels))"), "per_row", "integers in memory", "without `per_row`"),
    (in_block("y = sum(acc)"), "acc)", "reduces a vector", "row_sum"),
    (in_block("with tiles(x) as t:", "    y = store(t)"), "with tiles", "do not nest", "End this block"),
    (in_block("y = store(acc * per_column(x[0]), into=x)"), "with gemm", "other tiles read", "new tensor"),
    (in_block("y = store(acc)", after="return y * 2"), "return", "matrix between blocks", "tile(...)"),
    (in_block("y = store(acc)", after="return y.flatten() + 1"), "return", "matrix between blocks", "tile(...)"),
    (in_block("y = store(table(w, row_index() / 2))"), "row_index", "not an integer", "`//`"),
    (in_block("y = store(table(w, column_index()))"), "column_index", "one integer for each row", "row_index()"),
    (in_block("y = store(acc)", after="pass"), "def", "returns nothing", "return"),
    (program("with gemm(a, w) as acc:\n    y = store(acc)\nreturn y"), "w)", "inner sizes differ", "`.T`"),
    (program("with gemm(eps, w.T) as acc:\n    y = store(acc)\nreturn y"), "eps, w", "a single number", "`store`"),
    (program("with gemm(a, w.T, w[:8].T) as (p, q):\n    y = store(p)\nreturn y"), "gemm", "one shape", "own block"),
    (program("with gemm(a, w.T) as (p, q):\n    y = store(p)\nreturn y"), "(p", "cannot unpack", ""),
    (program("return a @ w.T"), "a @", "a product outside `gemm(...)`", "opens a block"),
    (program("return r[:, None] * g"), "r[", "would make a matrix", "per_row"),
    (program("return r * g"), "r * g", "do not broadcast", "PyTorch"),
    (program("return store(r)"), "store", "only inside a block", "with gemm"),
    (program("return x[labels]"), "labels", "cannot be an index", "table("),
    (program("return x.reshape(5, 5)"), "x.reshape", "no such view", ""),
    (program("return x.__class__"), "x.", "no attribute", "`.shape`"),
    (program("return eval('1')"), "eval", "not defined", ""),
    (program("for i in r:\n    pass"), "for", "no loops", "every tile"),
    (program("return r if eps else g"), "r if", "no branches", "where("),
    (program("return kernel(a, w, x, g, r, labels, eps)"), "kernel(", "calls itself", "inlined"),
    (program("return r \u2013 r"), "\u2013", "invalid character", "plain ASCII"),
    (program("return (r +"), "(r", "syntax error", "Python syntax"),
    ("import os\n" + program("return r"), "import", "no imports", "already in scope"),
    ("def kernel(a):\n    return a", "def", "has 1 parameters, but is called with 7", "in order"),
    ("def other(a):\n    return a", "def", "no function named `kernel`", "def kernel"),
]


@pytest.mark.parametrize(("source", "pointed_at", "cause", "hint"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_a_refusal_teaches(source, pointed_at, cause, hint):
    error = refusal(source)
    assert source.split("\n")[error.line - 1] == error.text
    assert error.text[error.column - 1 :].startswith(pointed_at)
    assert cause in error.cause
    assert hint in error.hint


def test_the_caret_stands_under_the_culprit_after_wide_characters():
    text, caret = str(refusal(program("größe = r\nreturn größe + missing"))).split("\n")[1:3]
    assert text[caret.index("^") :] == "missing"


def test_a_nul_is_reported_at_its_own_line():
    assert refusal(program("y = r\nreturn y\0")).line == 3


def test_views_that_are_empty_do_not_overlap():
    source = "n = x.shape[0] - 6\nwith tiles(x[:n, :n].T) as t:\n    store(t, into=x[:n, :n])\nreturn x"
    assert verify(parse(program(source)), ARGUMENTS).mutated == (2,)


def test_an_argument_that_is_no_tensor_or_number_is_the_callers_fault():
    with pytest.raises(InputError, match="argument 1 is a str"):
        verify(parse("def kernel(a):\n    return a"), ["text"])
    with pytest.raises(InputError, match=r"argument 1 is torch\.float64"):
        verify(parse("def kernel(a):\n    return a"), [torch.zeros(1, dtype=torch.float64)])


DOUBLING = "def f0(v):\n    return v + 1\n" + "".join(
    f"def f{n + 1}(v):\n    return f{n}(f{n}(v))\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (program("return r") + "\n#" + "x" * syntax.MAX_CHARACTERS, "the limit is 100,000"),
        (program("return " + "r + " * 500 + "r"), "nest more than 100"),
        (program("return " + "-" * 50_000 + "r"), "nest more than 100"),
        (DOUBLING + program("return f40(r)"), f"over {verifier.MAX_STEPS:,} parts"),
        (program("t = (r,)\n" + "t = (*t, *t)\n" * 60 + "return r"), f"over {verifier.MAX_STEPS:,} parts"),
        (program("with tiles(x) as t:\n    x = store(t)\n" * 65 + "return x"), "at most 64 blocks"),
        (program("with gemm(a" + ", w.T" * 9 + ") as t:\n    pass"), "at most 8 accumulators"),
        (program("return empty(10**9, 10**9, dtype=fp32)"), "too large"),
    ],
    ids=lambda value: value[:30],
)
def test_a_program_past_a_limit_is_refused_by_name(source, limit):
    assert limit in refusal(source).cause
