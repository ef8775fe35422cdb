"""Small mistakes to plant in a program, or in a generated kernel."""

import ast
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from coda_agent.compiler import Executable
from coda_agent.compiler.toolchain.emitted import Emitted

_CONFUSED = {
    "silu": ("sigmoid", "gelu", "mish"),
    "sigmoid": ("silu", "hardsigmoid"),
    "gelu": ("gelu_tanh", "silu"),
    "gelu_tanh": ("gelu", "silu"),
    "tanh": ("erf", "sigmoid"),
    "erf": ("tanh",),
    "exp": ("exp2",),
    "rsqrt": ("sqrt",),
    "row_sum": ("row_mean",),
    "row_mean": ("row_sum", "row_max"),
    "row_var": ("row_mean",),
    "row_logsumexp": ("row_max",),
    "row_sumexp": ("row_logsumexp",),
    "row_argmax": ("row_argmin",),
    "row_argmin": ("row_argmax",),
    "column_sum": ("column_mean",),
    "group_mean": ("group_sum",),
    "sum": ("mean",),
}
_TRANSPOSED = {"per_row": "per_column", "per_column": "per_row", "row_sum": "column_sum", "column_sum": "row_sum"}
_MAPS = {"silu", "sigmoid", "gelu", "gelu_tanh", "tanh", "erf", "exp", "rsqrt"}
_OTHER_OPERATOR = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.Div: "*"}

_EDGE = r"(\w+) < (M|N|K\d+|row_end|length)\b"
_KERNEL_EDITS = {
    "a lost edge mask": (_EDGE, r"\1 >= 0"),
    "a mask one short": (_EDGE, r"\1 < \2 - 1"),
    "a skipped K step": (r"range\(0, (K\d+(?: - \d+)?), (\d+)\)", r"range(0, \1, 2 * \2)"),
    "an accumulator that is bf16 in the K loop alone": (
        r"( {8}\w+ = )(arithmetic\.dot\(.*\))",
        r"\1arithmetic.widen(arithmetic.narrow(\2, tl.bfloat16))",
    ),
}
_MASKS_PER_TASK = 4


@dataclass(frozen=True)
class KernelMutant:
    """An edit to one place in one launch. Kernels are generated for a shape, so it is made again for each."""

    kind: str
    launch: str
    place: int

    def apply(self, executable: Executable) -> Executable:
        pattern, replacement = _KERNEL_EDITS[self.kind]
        launches = list(executable.launches)
        at = _positions(executable).get(self.launch)
        if at is not None and isinstance(work := launches[at].work, Emitted):
            for match in list(re.finditer(pattern, work.source))[self.place : self.place + 1]:
                edited = work.source[: match.start()] + match.expand(replacement) + work.source[match.end() :]
                launches[at] = replace(launches[at], work=replace(work, source=edited))
        return replace(executable, launches=tuple(launches))


def program_mutants(source: str) -> list[tuple[str, str, str]]:
    """Every distinct program that is one mistake away, after its kind and the change."""
    source = ast.unparse(ast.parse(source))
    lines, found = source.splitlines(), {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store):
            line = lines[node.lineno - 1]
            for kind, text in _mistakes(node):
                edited = f"{line[: node.col_offset]}({text}){line[node.end_col_offset :]}"
                mutated = ast.unparse(ast.parse("\n".join([*lines[: node.lineno - 1], edited, *lines[node.lineno :]])))
                found[mutated] = kind, f"`{ast.unparse(node)}` to `{text}`", mutated
    return [mutant for text, mutant in found.items() if text != source]


def kernel_mutants(executable: Executable) -> list[KernelMutant]:
    """Every K loop and accumulator, and a sample of the many masks."""
    mutants = [
        KernelMutant(kind, launch, place)
        for launch, at in _positions(executable).items()
        for kind, (pattern, _) in _KERNEL_EDITS.items()
        for place in range(len(re.findall(pattern, executable.launches[at].source)))
    ]
    masks = [mutant for mutant in mutants if "mask" in mutant.kind]
    return [mutant for mutant in mutants if mutant not in masks] + random.Random(len(masks)).sample(
        masks, _MASKS_PER_TASK
    )


def _positions(executable: Executable) -> dict[str, int]:
    """Each launch by a name that it has at every shape, though some shapes need copies before it."""
    names = [launch.name for launch in executable.launches]
    return {f"{name} ({names[: at + 1].count(name)})": at for at, name in enumerate(names)}


def _mistakes(node: ast.expr) -> Iterator[tuple[str, str]]:
    match node:
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OTHER_OPERATOR:
            first, second = f"({ast.unparse(left)})", f"({ast.unparse(right)})"
            kind = "a missing term" if isinstance(operator, ast.Add | ast.Sub) else "a dropped operation"
            yield from ((kind, first), (kind, second))
            yield "a wrong operator", f"{first} {_OTHER_OPERATOR[type(operator)]} {second}"
            yield "a 2% scale", f"1.02 * ({ast.unparse(node)})"
            if isinstance(operator, ast.Sub | ast.Div):
                yield "swapped operands", ast.unparse(ast.BinOp(right, operator, left))
        case ast.Call(func=ast.Name(id=name), args=[argument, *_]):
            yield from _call_mistakes(node, name, argument)
        case ast.Name(id="eps"):
            yield from (("a wrong eps", text) for text in ("10 * eps", "eps / 10", "1e-06"))
        case ast.Subscript(value=ast.Attribute(attr="shape")):
            yield "a wrong constant", f"{ast.unparse(node)} - 1"
        case ast.Constant(value=float() as value):
            yield "a wrong constant", repr(1.001 * value if value else 0.001)


def _call_mistakes(node: ast.Call, name: str, argument: ast.expr) -> Iterator[tuple[str, str]]:
    def call(function: str = name, arguments: list[ast.expr] = node.args) -> str:
        return ast.unparse(ast.Call(ast.Name(function), arguments, node.keywords))

    yield from (("a wrong function", call(other)) for other in _CONFUSED.get(name, ()))
    if name in _TRANSPOSED:
        yield "rows for columns", call(_TRANSPOSED[name])
    if name in _MAPS:
        yield "a dropped operation", ast.unparse(argument)
    if name in _MAPS or name in ("store", "tile", "table", "per_row", "per_column"):
        scaled = ast.BinOp(ast.Constant(1.02), ast.Mult(), argument)
        yield "a 2% scale", call(name, [scaled, *node.args[1:]]) if name == "store" else f"1.02 * {call()}"
    if name in ("interleave", "join", "where") or (name == "gemm" and len(node.args) == 3):
        at = int(name in ("where", "gemm"))
        yield "swapped operands", call(name, [*node.args[:at], node.args[at + 1], node.args[at], *node.args[at + 2 :]])
    if name == "gemm" and len(node.args) == 2:
        left, right = map(ast.unparse, node.args)
        yield "a size that is cut off", f"gemm({left}[..., :8192], {right}[..., :8192, :])"
    if name == "store" and "/" not in ast.unparse(argument):  # a quotient, as a softmax is, may never reach it
        capped = ast.Call(ast.Name("minimum"), [argument, ast.Constant(30000)], [])
        yield "a clamp far beyond the usual values", call(name, [capped, *node.args[1:]])
    if name in ("row_argmax", "row_argmin"):
        yield "a wrong index", f"{call()} + 1"
    if name == "row_topk" and len(node.args) == 2 and not node.keywords:
        yield "a wrong index", call(name, [*node.args, ast.Constant(False)])
    if name == "row_expectation":
        yield "swapped operands", call(name, node.args[::-1])
        yield "a wrong function", call("row_mean", node.args[1:])
    if name == "dropout" and len(node.args) == 3:
        x, p, seed = map(ast.unparse, node.args)
        wrong = (
            x,
            f"dropout({x}, {p}, ({seed}) + 1)",
            f"dropout({x}, 0.98 * ({p}), {seed})",
            f"(1 - ({p})) * {call()}",
        )
        yield from (("a dropout with a wrong seed, rate or scale, or none", text) for text in wrong)
    if name == "row_var":
        yield "a wrong constant", f"row_var({ast.unparse(argument)}, correction=1)"
