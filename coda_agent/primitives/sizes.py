"""The symbolic size: a number that is its value at the sizes in hand, and also a SymPy formula for all others.

It hashes and compares by its value, so code that is written for plain sizes carries formulas without knowing of them.
What Python works out in C gives a plain number back: `range`, `math.gcd`, `divmod`, or a plain float times a size.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

_TYPICAL_SIZE = 1024  # stands in for one that depends on data


class Size(int):
    formula: sympy.Expr

    def __new__(cls, value: int, formula: sympy.Expr) -> "Size":
        size = super().__new__(cls, value)
        size.formula = formula
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return Size, (int(self), self.formula)

    def __neg__(self) -> int:
        return -1 * self


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, positive=True)


def named(name: str, value: int) -> Size:
    return Size(value, symbol(name))


def sized(value: int, formula: sympy.Expr) -> int:
    """A plain number, if the formula has come to one."""
    return Size(value, formula) if formula.free_symbols else int(value)


def from_torch(size: int | torch.SymInt) -> int:
    """One of PyTorch's sizes as ours, in PyTorch's symbols."""
    if not isinstance(size, torch.SymInt):
        return size
    return sized(_TYPICAL_SIZE if size.node.hint is None else size.node.hint, size.node.expr)


def formula_of(number: float) -> sympy.Expr:
    return number.formula if isinstance(number, Size) else sympy.Number(number + 0)


def _lifted(operation: Callable[[int, int], int], form: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    @functools.lru_cache(1 << 16)
    def combined(left: int, right: int, left_formula: Any, right_formula: Any) -> int:
        return sized(operation(int(left), int(right)), form(formula_of(left), formula_of(right)))

    def apply(left: Any, right: Any) -> Any:
        if not isinstance(left, int) or not isinstance(right, int):
            return NotImplemented
        left_formula, right_formula = getattr(left, "formula", None), getattr(right, "formula", None)
        if left_formula is right_formula is None:
            return operation(left, right)
        return combined(left, right, left_formula, right_formula)  # the sizes alone would compare by their values

    return apply


def _define(name: str, form: Callable[..., Any]) -> None:
    apply = _lifted(getattr(operator, name), form)
    setattr(Size, f"__{name}__", apply)
    setattr(Size, f"__r{name}__", lambda right, left: apply(left, right))


_define("add", operator.add)
_define("sub", operator.sub)
_define("mul", operator.mul)
_define("floordiv", FloorDiv)
_define("mod", PythonMod)

# Python's own `min` and `max` would keep only the formula that wins at the sizes in hand.
smaller: Callable[[int, int], int] = _lifted(min, Min)
larger: Callable[[int, int], int] = _lifted(max, Max)


def within(index: int, size: int) -> int:
    """An end of a slice, as Python reads it: counted from the back if it is negative, and then held to 0..size."""
    if formula_of(index).is_negative:
        return larger(index + size, 0)
    if not formula_of(index).is_nonnegative:
        index = larger(index + size * smaller(larger(-index, 0), 1), 0)
    return index if formula_of(size - index).expand().is_nonnegative else smaller(index, size)


def span(start: int, stop: int, step: int) -> int:
    """The length of a slice between two such ends."""
    length = stop - start
    if isinstance(length, Size) and length.formula.expand().is_nonnegative:
        length = sized(length, length.formula.expand())
    else:
        length = larger(length, 0)
    return (length + step - 1) // step


def solve(
    given: Mapping[sympy.Symbol, sympy.Expr], stated: Mapping[sympy.Symbol, int] = {}
) -> tuple[dict[sympy.Symbol, sympy.Expr], list[sympy.Symbol]]:
    """Each name in terms of the `given` symbols, read off the simplest formula that has it; and the symbols not used.

    Where every formula has several unknown names, one that is `stated` takes that value.
    """
    known: dict[sympy.Symbol, sympy.Expr] = {}
    pending, unused = list(given), []

    def unknowns(one: sympy.Symbol) -> list[sympy.Symbol]:
        return sorted(given[one].xreplace(known).free_symbols - given.keys(), key=str)

    while pending:
        simplest = min(pending, key=lambda one: (len(unknowns(one)), sympy.count_ops(given[one])))
        names = unknowns(simplest)
        if names[1:] and (name := next((name for name in names if name in stated), None)):
            value = sympy.Integer(stated[name])
        else:
            pending.remove(simplest)
            name, value = sympy.solve_linear(simplest, given[simplest].xreplace(known), names) if names else (None, 0)
            if name not in names:
                unused.append(simplest)
                continue
        known = {other: formula.xreplace({name: value}) for other, formula in known.items()} | {name: value}
    return known, unused


_INFIX = {FloorDiv: "//", PythonMod: "%", Mod: "%", sympy.Mod: "%", sympy.And: "&", sympy.Or: "|"}
_CALLS = {Min: "minimum", Max: "maximum", sympy.Min: "minimum", sympy.Max: "maximum"}


def spell(formula: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> str:
    """A formula or a condition as text in the language. `names` has the text of each symbol."""

    def text(part: Any) -> str:
        if part.is_Symbol:
            return f"({names[part]})"
        if part.is_Integer or part.is_Float:
            return f"({int(part) if part.is_Integer else float(part)!r})"
        if part.is_Relational:
            return f"({text(part.lhs)} {part.rel_op} {text(part.rhs)})"
        if part.is_Add:
            first, *rest = sorted(part.as_ordered_terms(), key=lambda term: term.could_extract_minus_sign())
            terms = [f" - {text(-term)}" if term.could_extract_minus_sign() else f" + {text(term)}" for term in rest]
            return f"({text(first)}{''.join(terms)})"
        if part.is_Mul or part.is_Pow or part.is_Rational:
            above, below = sympy.fraction(part)
            if below != 1:
                return f"({text(above)} / {text(below)})"
            if part.is_Pow:
                return f"sqrt({text(part.base)})" if 2 * part.exp == 1 else f"({text(part.base)} ** {text(part.exp)})"
            if part.could_extract_minus_sign():
                return f"(-{text(-part)})"
            return f"({' * '.join(map(text, part.as_ordered_factors()))})"
        operands = list(map(text, part.args))
        if sign := next((sign for kind, sign in _INFIX.items() if isinstance(part, kind)), None):
            return f"({f' {sign} '.join(operands)})"
        if type(part) in _CALLS:
            return functools.reduce(lambda left, right: f"{_CALLS[type(part)]}({left}, {right})", operands)
        return f"{type(part).__name__.lower()}({', '.join(operands)})"

    return ast.unparse(ast.parse(text(formula), mode="eval"))  # with only the brackets that it needs
