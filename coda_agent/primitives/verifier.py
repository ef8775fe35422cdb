"""The verifier: walks a parsed program with the types of its arguments, and builds the IR or says what is wrong."""

import ast
import difflib
import functools
import inspect
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from coda_agent.errors import GuardError, InputError, ProgramError
from coda_agent.primitives import blocks, ir, maps, views
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Argument, Buffer, Described, Guard, Node, Program, Scalar, View
from coda_agent.primitives.program import assemble
from coda_agent.primitives.registry import PRIMITIVES, Primitive
from coda_agent.primitives.sizes import formula_of
from coda_agent.primitives.syntax import Syntax
from coda_agent.primitives.values import Derived, Misuse, Products, describe, number_of

MAX_STEPS = 50_000
MAX_DEPTH = 150

CONSTANTS = {"inf": math.inf, "nan": math.nan, "pi": math.pi, **ir.DTYPES, **ir.FP8_DTYPES}
OPERATORS = maps.OPERATORS | {ast.MatMult: blocks.product}

Scope = ChainMap[str, Any]


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef
    signature: inspect.Signature
    scope: Scope


@dataclass(frozen=True)
class Returned:
    value: Any
    node: ast.Return


def verify(syntax: Syntax, arguments: Sequence[Argument | Described]) -> Program:
    """The program's IR for arguments of these dtypes and sizes. Tensors are not read, so they may be `meta`."""
    return _Verifier(syntax).program(arguments)


def needed_plain(syntax: Syntax, arguments: Sequence[Any], weights: Collection[int]) -> set[int]:
    """Those of these arguments that cannot be quantized, since the program does more than multiply by them."""

    def verifies(quantized: Collection[int]) -> bool:
        held = ir.Quantization("int8", 64)
        try:
            verify(
                syntax, [Described(x.dtype, x.shape, held) if at in quantized else x for at, x in enumerate(arguments)]
            )
        except ProgramError:
            return False
        return True

    return set() if not weights or verifies(weights) else {at for at in weights if not verifies([at])}


def check_assertions(syntax: Syntax, arguments: Sequence[Argument | Described]) -> None:
    """Raises unless the first arguments' sizes meet a `kernel` that consists of `assert` lines alone."""
    kernel = next(node for node in syntax.tree.body if isinstance(node, ast.FunctionDef))
    if len(arguments) < len(names := [one.arg for one in kernel.args.args]):
        raise InputError(f"too few arguments: the program takes ({', '.join(names)}), and was given {len(arguments)}")
    try:
        (verifier := _Verifier(syntax)).enter(arguments[: len(names)])
    except GuardError as error:
        raise GuardError(error.cause) from None  # the caller has never seen these lines
    except ProgramError as error:  # they can only have asked a number for its shape
        raise InputError(f"{error.cause}. The task declares a tensor there: pass one") from None
    if verifier.build.guards:  # a condition on a float, which would have to wait for each call
        raise InputError("a float is given for an argument that the task declares as an int")


class _Verifier:
    def __init__(self, syntax: Syntax) -> None:
        self.syntax, self.build = syntax, Builder()
        self.steps = self.depth = 0
        self.calls: list[Function] = []

    def enter(self, arguments: Sequence[Argument | Described]) -> tuple[Function, Returned | None]:
        scope: Scope = ChainMap({}, CONSTANTS, PRIMITIVES)
        if stray := self.run(self.syntax.tree.body, scope):
            raise self.syntax.error(stray.node, "`return` is outside any function", "Indent it into `kernel`.")
        kernel = scope["kernel"]
        if not isinstance(kernel, Function):
            raise self.syntax.error_at(1, "the name `kernel` is given to something else after its `def`")
        if len(kernel.signature.parameters) != len(arguments):
            cause = f"`kernel` has {len(kernel.signature.parameters)} parameters, but is called with {len(arguments)}"
            raise self.syntax.error(kernel.node, cause, "Its parameters are the task's inputs, in order.")
        return kernel, self.inline(kernel, [self.argument(index, value) for index, value in enumerate(arguments)])

    def program(self, arguments: Sequence[Argument | Described]) -> Program:
        kernel, returned = self.enter(arguments)
        if returned is None or returned.value is None or returned.value == ():
            raise self.syntax.error(kernel.node, "`kernel` returns nothing", "End it with `return` and its outputs.")
        results = returned.value if isinstance(returned.value, tuple) else (returned.value,)
        names = returned.node.value.elts if isinstance(returned.node.value, ast.Tuple) else [returned.node.value]
        sources = list(zip(names, results, strict=False))
        outputs = [self.apply(returned.node, sources, self.build.memory, result) for result in results]
        return assemble(self.build, outputs, self.syntax)

    def argument(self, index: int, value: Argument | Described) -> Any:
        if isinstance(value, torch.Tensor | Described):
            if value.dtype not in ir.DTYPE_NAMES:
                raise InputError(f"argument {index + 1} is {value.dtype}; kernels take {', '.join(ir.DTYPES)}")
            buffer = Buffer(tuple(value.shape), value.dtype, index, quantization=ir.quantization_of(value))
            return View(buffer, buffer.shape)
        if isinstance(value, float):
            return self.build.node(ir.SCALAR_ARGUMENT, (), Scalar("float"), index, formula_of(value))
        if isinstance(value, int):
            return Derived(value)
        raise InputError(f"argument {index + 1} is a {type(value).__name__}; kernels take tensors and numbers")

    def inline(self, function: Function, values: Sequence[Any]) -> Returned | None:
        if function in self.calls:
            raise Misuse(f"`{function.node.name}` calls itself", "Helpers are inlined, so they cannot recurse.")
        self.calls.append(function)
        scope = function.scope.new_child(dict(zip(function.signature.parameters, values, strict=True)))
        returned = self.run(function.node.body, scope)
        self.calls.pop()
        return returned

    def run(self, statements: Sequence[ast.stmt], scope: Scope) -> Returned | None:
        for statement in statements:
            self.spend(statement)
            match statement:
                case ast.FunctionDef():
                    scope[statement.name] = Function(statement, self.signature(statement, scope), scope)
                case ast.Assign(targets=targets, value=value):
                    result = self.evaluate(value, scope)
                    for target in targets:
                        self.assign(target, result, scope)
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    self.assign(target, self.evaluate(value, scope), scope)
                case ast.AugAssign(target=target, op=op, value=value):
                    self.assign(target, self.operate(statement, op, [target, value], scope), scope)
                case ast.Expr(value=value):
                    self.evaluate(value, scope)
                case ast.Assert():
                    self.guard(statement, scope)
                case ast.Return(value=value):
                    return Returned(self.evaluate(value, scope) if value else None, statement)
                case ast.With():
                    if returned := self.block(statement, scope):
                        return returned
        return None

    def guard(self, node: ast.Assert, scope: Scope) -> None:
        """A condition on sizes is settled here, once for these shapes. One on a float argument waits for each call."""
        condition, reason = self.evaluate(node.test, scope), node.msg and self.evaluate(node.msg, scope)
        self.apply(node, [(node.test, condition)], maps.require_bool, self.build, condition)
        if not isinstance(self.build.operand(condition).type, Scalar):
            raise self.syntax.error(node.test, "`assert` takes a condition on sizes and scalar arguments, not on data")
        if number_of(condition):
            return
        sides = [node.test.left, *node.test.comparators] if isinstance(node.test, ast.Compare) else []
        values = {_shown(side): number_of(self.evaluate(side, scope)) for side in sides}
        found = " and ".join(
            f"`{text}` is {value}" for text, value in values.items() if str(value) not in (text, "None")
        )
        cause = reason if isinstance(reason, str) else f"the program needs `{_shown(node.test)}`"
        error = functools.partial(GuardError, *self.syntax.error(node, cause + (found and f", but {found}")).args)
        if not isinstance(condition, Node):
            raise error()
        self.build.guards.append(Guard(condition, error))

    def spend(self, node: ast.AST) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise self.syntax.error(node, f"with its helpers inlined, the program has over {MAX_STEPS:,} parts")

    def signature(self, node: ast.FunctionDef, scope: Scope) -> inspect.Signature:
        defaults = [self.evaluate(default, scope) for default in node.args.defaults]
        padded = [inspect.Parameter.empty] * (len(node.args.args) - len(defaults)) + defaults
        pairs, kind = zip(node.args.args, padded, strict=True), inspect.Parameter.POSITIONAL_OR_KEYWORD
        try:
            return inspect.Signature([inspect.Parameter(arg.arg, kind, default=value) for arg, value in pairs])
        except ValueError as error:
            raise self.syntax.error(node, str(error)) from None

    def block(self, node: ast.With, scope: Scope) -> Returned | None:
        item = node.items[0]
        header = self.evaluate(item.context_expr, scope)
        if len(node.items) > 1 or not isinstance(header, ir.Block) or item.optional_vars is None:
            hint = "Write `with gemm(a, b) as acc:`, `with gemm(a, b1, b2) as (x, y):` or `with tiles(x) as t:`."
            raise self.syntax.error(
                node, "`with` opens one `gemm`, `tiles` or `combine` block, and names its tile", hint
            )
        tiles = self.apply(node, [], blocks.open_block, self.build, header)
        bare = len(tiles) == 1 and isinstance(item.optional_vars, ast.Name)
        self.assign(item.optional_vars, tiles[0] if bare else tiles, scope)
        returned = self.run(node.body, scope)
        self.build.open = False
        return returned

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope[target.id] = value
        elif not isinstance(target, ast.Tuple | ast.List):
            hint = "To write into a tensor, use `store(x, into=...)` inside a block."
            raise self.syntax.error(target, "only names can be assigned to", hint)
        elif not isinstance(value, tuple) or len(value) != len(target.elts):
            raise self.syntax.error(target, f"cannot unpack {describe(value)} into {len(target.elts)} names")
        else:
            for name, entry in zip(target.elts, value, strict=True):
                self.assign(name, entry, scope)

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        self.spend(node)
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.syntax.error(node, f"calls and expressions nest more than {MAX_DEPTH} deep")
        value = self.expression(node, scope)
        self.depth -= 1
        return value

    def expression(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value=value):
                if isinstance(value, bytes | complex) or (isinstance(value, int) and abs(value) >= 2**62):
                    raise self.syntax.error(node, "literals are floats, and integers below 2^62")
                return value
            case ast.Name(id=name):
                if name not in scope:
                    raise self.syntax.error(node, f"`{name}` is not defined", _suggestion(name, scope))
                return scope[name]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return tuple(value for _, value in self.spliced(items, scope))
            case ast.Slice():
                return slice(*(end and self.evaluate(end, scope) for end in (node.lower, node.upper, node.step)))
            case ast.Attribute(value=owner, attr=name):
                value = self.evaluate(owner, scope)
                return self.apply(node, [(owner, value)], views.attribute, self.build, value, name)
            case ast.Subscript(value=owner, slice=index):
                value, position = self.evaluate(owner, scope), self.evaluate(index, scope)
                return self.apply(
                    node, [(owner, value), (index, position)], views.subscript, self.build, value, position
                )
            case ast.BinOp():
                return self.operate(node, node.op, [node.left, node.right], scope)
            case ast.UnaryOp():
                return self.operate(node, node.op, [node.operand], scope)
            case ast.Compare(ops=[op]):
                return self.operate(node, op, [node.left, *node.comparators], scope)
            case ast.Compare():
                links = zip([node.left, *node.comparators], node.ops, node.comparators, strict=False)
                conditions = [self.operate(node, op, [left, right], scope) for left, op, right in links]
                return self.apply(node, [], functools.reduce, functools.partial(maps.both, self.build), conditions)
            case ast.Call():
                return self.call(node, scope)
        raise self.syntax.error(node, "`*` spreads a tuple only in a call or another tuple")

    def spliced(self, items: Sequence[ast.expr], scope: Scope) -> list[tuple[ast.expr, Any]]:
        values = []
        for item in items:
            value = self.evaluate(item.value if isinstance(item, ast.Starred) else item, scope)
            if isinstance(item, ast.Starred) and not isinstance(value, tuple):
                raise self.syntax.error(item, f"`*` spreads a tuple, not {describe(value)}")
            for entry in value if isinstance(item, ast.Starred) else [value]:
                self.spend(item)
                values.append((item, entry))
        return values

    def operate(self, node: ast.AST, op: ast.AST, operands: Sequence[ast.expr], scope: Scope) -> Any:
        if type(op) not in OPERATORS:
            hint = "The operators are + - * / // % ** @, comparisons, and & | ~ on conditions."
            raise self.syntax.error(node, "this operator is not in the language", hint)
        values = [self.evaluate(operand, scope) for operand in operands]
        if isinstance(op, ast.Add) and all(isinstance(value, Products) for value in values):
            return Products((values[0].terms + values[1].terms)[: blocks.MAX_TERMS + 1])
        if isinstance(op, ast.Eq | ast.NotEq) and all(isinstance(value, torch.dtype) for value in values):
            return (values[0] == values[1]) == isinstance(op, ast.Eq)
        return self.apply(node, list(zip(operands, values, strict=True)), OPERATORS[type(op)], self.build, *values)

    def call(self, node: ast.Call, scope: Scope) -> Any:
        leading: list[Any] = []
        if isinstance(node.func, ast.Attribute):
            owner, name = self.evaluate(node.func.value, scope), node.func.attr
            callee, view = self.apply(node, [(node.func.value, owner)], views.method, self.build, owner, name)
            signature, leading = inspect.signature(callee), [view]
        else:
            callee, name = self.evaluate(node.func, scope), _shown(node.func)
            if not isinstance(callee, Primitive | Function):
                hint = "An input or variable of this name hides the primitive." if name in PRIMITIVES else ""
                raise self.syntax.error(node, f"`{name}` is {describe(callee)}, not a function", hint)
            signature = callee.signature
        positional = self.spliced(node.args, scope)
        keywords = {
            keyword.arg or "**": (keyword.value, self.evaluate(keyword.value, scope)) for keyword in node.keywords
        }
        try:
            bound = signature.bind(*leading, *(v for _, v in positional), **{k: v for k, (_, v) in keywords.items()})
        except TypeError as error:
            hint = "" if leading else f"Call it as `{name}({', '.join(signature.parameters)})`."
            hint += f" Along the last dimension, it is `row_{name}(v)`." * (f"row_{name}" in PRIMITIVES)
            hint += f" Of two values, it is `{name}imum(x, y)`." * (name in ("max", "min"))
            raise self.syntax.error(node, f"`{name}`: {error}", hint) from None
        bound.apply_defaults()
        sources = [*positional, *keywords.values()]
        if isinstance(callee, Function):
            returned = self.apply(node, sources, self.inline, callee, bound.args)
            return returned.value if returned else None
        if isinstance(callee, Primitive):
            return self.apply(node, sources, callee.rule, self.build, *bound.args, **bound.kwargs)
        return self.apply(node, sources, callee, *bound.args, **bound.kwargs)

    def apply(
        self, node: Any, sources: Sequence[tuple[Any, Any]], rule: Callable[..., Any], /, *args: Any, **kw: Any
    ) -> Any:
        """Apply a rule. If it objects, point at the sub-expression whose value it objects to."""
        self.build.line = node.lineno
        try:
            return rule(*args, **kw)
        except Misuse as misuse:
            blamed = [source for source, value in sources if value is misuse.culprit and value is not None]
            name = f"`{_shown(blamed[0])}`" if blamed else "this value"
            raise self.syntax.error(
                blamed[0] if blamed else node, misuse.cause.replace("{it}", name), misuse.hint
            ) from None


def _shown(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 60 else text[:57] + "..."


def _suggestion(name: str, scope: Scope) -> str:
    if name in ("torch", "F", "tl", "math", "np", "triton"):
        return (
            "There are no libraries. Call primitives by their bare names, such as `silu(x)`; dtypes are `bf16`, `fp32`."
        )
    if name.endswith(("softmax", "norm")):
        return "Write it out with `row_` reductions, as in `exp(x - row_max(x)) / row_sumexp(x)`."
    if name in ("float", "int"):
        return "Numbers convert by themselves; `inf` is a constant, and `cast(x, fp32)` changes a dtype."
    close = difflib.get_close_matches(name[:80], list(scope), n=3)
    return f"Did you mean {' or '.join(f'`{match}`' for match in close)}?" if close else ""
