"""Elementwise primitives. Each is defined by its PyTorch meaning, and works inside and between blocks."""

import ast
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from coda_agent.primitives import forms, ir
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Kind, Node, Op
from coda_agent.primitives.registry import primitive, register
from coda_agent.primitives.sizes import formula_of, sized
from coda_agent.primitives.values import Derived, Misuse, describe, dtype_of, formula, number_of, whole_number

# What a map takes and gives: floats; numbers of the operands' widest kind; a comparison of those; or booleans.
Typing = Literal["float", "number", "comparison", "bool"]
Map = Callable[..., Any]

EXACT_DTYPES: dict[Kind, torch.dtype] = {"float": torch.float64, "int": torch.int64, "bool": torch.bool}
CAST = Op("cast", lambda x, dtype: x.to(EXACT_DTYPES[ir.kind_of(dtype)]), elementwise=True)
WHERE = Op("where", torch.where, elementwise=True)
LARGEST_EXPANDED_POWER = 16
REQUIRED = inspect.Parameter.empty
OPERATORS: dict[type[ast.AST], Map] = {}


def build_map(build: Builder, op: Op, values: Sequence[Any], kind: Kind, attribute: Any = None) -> Any:
    """A node, or a number if every operand is one."""
    numbers: list[Any] = [number_of(value) for value in values]
    found = _formula(build, op, values, kind)
    if None in numbers:
        short = found is not None and forms.parts(found) <= forms.MAX_PARTS  # a longer one counts as data
        return build.combine(op, build.align(values), kind, attribute, build.note(found) if short else None)
    assert op.meaning
    tensors = [torch.tensor(n, dtype=EXACT_DTYPES[build.operand(n).kind], device="cpu") for n in numbers]
    result: Any = op.meaning(*tensors, *([] if attribute is None else [attribute])).item()
    if not any(isinstance(value, Derived) for value in values):
        return result
    if kind == "int" and abs(math.prod(map(int, numbers)) if op.name == "multiply" else result) >= 2**62:
        raise Misuse("arithmetic on sizes stays below 2^62")
    if found is None or not found.free_symbols:
        return Derived(result)
    return Derived(sized(result, build.note(found))) if kind == "int" else Derived(result, build.note(found))


def _formula(build: Builder, op: Op, values: Sequence[Any], kind: Kind) -> sympy.Expr | None:
    """The result's formula, if no data reaches it. Among plain numbers none is needed."""
    operands: list[Any] = [formula(value) for value in values]
    if None in operands or not (any(x.free_symbols for x in operands) or any(isinstance(x, Node) for x in values)):
        return None
    if op is not CAST:
        assert op.meaning
        return forms.applied(op.name, op.meaning, operands, kind != "float")
    if kind == "bool":
        return forms.applied("not_equal", operator.ne, [*operands, formula_of(0)], True)
    whole = kind == "int" and build.operand(values[0]).kind == "float"
    return forms.applied("truncate", torch.trunc, operands, True) if whole else operands[0]


def as_kind(build: Builder, value: Any, kind: Kind) -> Any:
    node = build.operand(value)
    if node.kind == kind:
        return value
    return build_map(build, CAST, [value], kind, ir.DEFAULT_DTYPES[kind])


def widest_kind(build: Builder, values: Sequence[Any]) -> Kind:
    return "float" if any(build.operand(value).kind == "float" for value in values) else "int"


def require_bool(build: Builder, value: Any) -> None:
    if build.operand(value).kind != "bool":
        hint = "Compare it first, in brackets: `(x > 0) & (y != 0)`."
        raise Misuse(f"a condition is needed here, but {{it}} is {describe(value)}", hint, value)


def elementwise(name: str, meaning: Callable[..., Tensor], typing: Typing = "float", sign: Any = None) -> Map:
    """A map's type rule. `sign` is the operator in Python's `ast` that stands for it, if there is one."""
    op = Op(name, meaning, elementwise=True)

    def rule(build: Builder, *values: Any) -> Any:
        if typing == "bool":
            for value in values:
                require_bool(build, value)
            return build_map(build, op, values, "bool")
        build.align(values)  # so that an error names the operand as the program did, not its promoted copy
        kind = "float" if typing == "float" else widest_kind(build, values)
        promoted = [as_kind(build, value, kind) for value in values]
        return build_map(build, op, promoted, "bool" if typing == "comparison" else kind)

    return OPERATORS.setdefault(sign, rule) if sign else rule


def function(name: str, meaning: Callable[..., Tensor], doc: str = "", typing: Typing = "float", **more: Any) -> Map:
    """A map that programs call by name, on `x` and further operands, given here with their defaults."""
    rule = elementwise(name, meaning, typing)
    parameters = [
        inspect.Parameter(parameter, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for parameter, default in {"x": REQUIRED, **more}.items()
    ]
    register(name, "maps", inspect.Signature(parameters), doc, rule)
    return rule


add = elementwise("add", operator.add, "number", ast.Add)
subtract = elementwise("subtract", operator.sub, "number", ast.Sub)
multiply = elementwise("multiply", operator.mul, "number", ast.Mult)
negate = elementwise("negate", operator.neg, "number", ast.USub)
divide = elementwise("divide", operator.truediv, "float", ast.Div)
less = elementwise("less", operator.lt, "comparison", ast.Lt)
less_equal = elementwise("less_equal", operator.le, "comparison", ast.LtE)
greater = elementwise("greater", operator.gt, "comparison", ast.Gt)
greater_equal = elementwise("greater_equal", operator.ge, "comparison", ast.GtE)
equal = elementwise("equal", operator.eq, "comparison", ast.Eq)
not_equal = elementwise("not_equal", operator.ne, "comparison", ast.NotEq)
both = elementwise("both", operator.and_, "bool", ast.BitAnd)
either = elementwise("either", operator.or_, "bool", ast.BitOr)
invert = elementwise("invert", operator.invert, "bool", ast.Invert)
_quotient = elementwise("quotient", operator.floordiv, "number")
_power = elementwise("power", torch.pow)

minimum = function("minimum", torch.minimum, typing="number", y=REQUIRED)
maximum = function("maximum", torch.maximum, typing="number", y=REQUIRED)
_at_least = elementwise("maximum", torch.clamp_min, "number")  # these share no tie's gradient with the bound
_at_most = elementwise("minimum", torch.clamp_max, "number")
function("abs", torch.abs, typing="number")
function("sign", torch.sign)
floor = function("floor", torch.floor)
function("ceil", torch.ceil)
sqrt = function("sqrt", torch.sqrt)
rsqrt = function("rsqrt", torch.rsqrt)
for _name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "erf", "sigmoid"):
    function(_name, getattr(torch, _name))
for _name in ("silu", "relu", "softplus", "mish", "hardsigmoid", "hardswish"):
    function(_name, getattr(F, _name))
function("leaky_relu", lambda x, slope: torch.where(x > 0, x, x * slope), slope=0.01)
function("elu", lambda x, alpha: torch.where(x > 0, x, alpha * torch.expm1(x)), alpha=1.0)
function("normal_cdf", torch.special.ndtr, "`0.5 + 0.5 * erf(x / sqrt(2))`, in fewer instructions.")
function("gelu", F.gelu, "The exact GELU, `x * normal_cdf(x)`: PyTorch's default.")
function("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), 'GELU with `approximate="tanh"`.')


def floor_divide(build: Builder, x: Any, y: Any) -> Any:
    if widest_kind(build, [x, y]) == "float":
        return floor(build, divide(build, x, y))
    whole_number(y, "an integer's divisor", least=1)
    return _quotient(build, x, y)


def remainder(build: Builder, x: Any, y: Any) -> Any:
    return subtract(build, x, multiply(build, floor_divide(build, x, y), y))


def power(build: Builder, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float):
        if abs(exponent) == 0.5:
            return (sqrt if exponent > 0 else rsqrt)(build, x)
        if 1 <= abs(exponent) <= LARGEST_EXPANDED_POWER and exponent == int(exponent):
            result = x = as_kind(build, x, "float") if isinstance(exponent, float) else x
            for _ in range(abs(int(exponent)) - 1):
                result = multiply(build, result, x)
            return result if exponent > 0 else divide(build, 1.0, result)
    return _power(build, x, exponent)


OPERATORS |= {ast.FloorDiv: floor_divide, ast.Mod: remainder, ast.Pow: power, ast.UAdd: lambda b, x: multiply(b, x, 1)}


@primitive("maps")
def square(build: Builder, x: Any) -> Any:
    return multiply(build, x, x)


@primitive("maps")
def where(build: Builder, condition: Any, x: Any, y: Any) -> Any:
    require_bool(build, condition)
    build.align([condition, x, y])
    kind = "bool" if build.operand(x).kind == build.operand(y).kind == "bool" else widest_kind(build, [x, y])
    return build_map(build, WHERE, [condition, as_kind(build, x, kind), as_kind(build, y, kind)], kind)


@primitive("maps")
def clamp(build: Builder, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _at_least(build, x, min)
    return x if max is None else _at_most(build, x, max)


def _through(name: str, dtype: torch.dtype) -> Map:
    """What a value beyond the range becomes is an operand, since for e4m3 that depends on PyTorch's version."""
    rule = elementwise(name, lambda x, beyond: x.to(dtype).to(x.dtype))
    return lambda build, x: rule(build, x, torch.tensor(math.inf, device="cpu").to(dtype).item())


_FP8_CASTS = {dtype: _through(name, dtype) for name, dtype in ir.FP8_DTYPES.items()}


@primitive("maps")
def cast(build: Builder, x: Any, dtype: Any) -> Any:
    """Round to `dtype`; the arithmetic that follows is fp32 again. A returned vector is fp32 unless it is a `cast`.
    The fp8 dtypes serve only here: the value makes the round trip, as in `x.to(torch.float8_e4m3fn).float()`."""
    if isinstance(dtype, torch.dtype) and dtype in _FP8_CASTS:
        return _FP8_CASTS[dtype](build, x)
    kind = ir.kind_of(dtype_of(dtype))
    return build_map(build, CAST, [build.operand(x) if kind == "float" else x], kind, dtype)
