"""Where a program branches on its sizes.

Sums and products of sizes have one form at every size. Any other arithmetic on them may have several: `a[:, :512]` is
all of `a` up to a width of 512, and a part of it from there on. The verifier notes each such formula, so that a checker
can find the sizes at which it takes each of its forms.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.functions import FloorDiv, Max, Min, PythonMod

MAX_PARTS = 200

ARITHMETIC = ("add", "subtract", "multiply", "divide", "negate")  # whose meanings take formulas too
_ON_INTEGERS = {"quotient": FloorDiv, "minimum": Min, "maximum": Max}  # PyTorch's, which take only what they can order
FOLDS: dict[type, Callable[[Tensor, Tensor], Tensor]] = {
    sympy.Add: torch.add,
    sympy.Mul: torch.mul,
    sympy.Pow: torch.pow,
    FloorDiv: torch.floor_divide,
    PythonMod: torch.remainder,
    Min: torch.minimum,
    Max: torch.maximum,
}
TAKE_CONDITIONS = {"where": 1, "both": 2, "either": 2, "invert": 1}  # how many of their first operands


class Opaque(sympy.Function):
    """A map that SymPy does not simplify. Its meaning gives its value."""

    meaning: Callable[..., Tensor]


@functools.cache
def _opaque(name: str, meaning: Callable[..., Tensor], whole: bool) -> Any:
    return type(name, (Opaque,), {"meaning": staticmethod(meaning), "is_integer": whole or None})


def applied(name: str, meaning: Callable[..., Tensor], operands: Sequence[sympy.Expr], whole: bool) -> sympy.Expr:
    """The formula of a map's result, which is `whole` if it is an integer or a condition."""
    odd = any(x.is_finite is False or x is sympy.nan for x in operands) or (name == "divide" and operands[1].is_zero)
    if name in ARITHMETIC and not odd:
        return meaning(*operands)
    if name in _ON_INTEGERS and all(operand.is_integer for operand in operands):
        return _ON_INTEGERS[name](*operands)
    return _opaque(name, meaning, whole or name in ("floor", "ceil"))(*operands, evaluate=False)


def parts(formula: sympy.Expr) -> int:
    """How long it is, with powers written out, and a part for each 64 bits of a number."""
    if formula.is_Rational:
        return 1 + (formula.p * formula.q).bit_length() // 64
    copies = abs(int(formula.exp)) if formula.is_Pow and formula.exp.is_Integer else 1
    return 1 + copies * sum(map(parts, formula.args))


def branches(formula: sympy.Expr) -> bool:
    return formula.has(Opaque, FloorDiv, PythonMod, Min, Max)


def evaluate(formula: sympy.Expr, sizes: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
    """At each of many sets of sizes: the formula's value, and for each of its branches the way that it went."""
    blank = torch.zeros_like(next(iter(sizes.values())), dtype=torch.float64)
    turns: list[Tensor] = []

    @functools.cache
    def value(part: Any) -> Tensor:
        if not part.args:
            return blank + (sizes[part.name] if part.is_Symbol else float(part if part.is_comparable else "nan"))
        operands = list(map(value, part.args))
        if isinstance(part, Opaque):
            conditions = TAKE_CONDITIONS.get(type(part).__name__, 0)
            result = part.meaning(*(x != 0 for x in operands[:conditions]), *operands[conditions:]).double()
        else:
            result = functools.reduce(next(fold for kind, fold in FOLDS.items() if isinstance(part, kind)), operands)
        turns.extend(turn.double().nan_to_num(3.0) for turn in _turns(part, operands, result))
        return result

    return value(formula), turns


def _turns(part: Any, operands: Sequence[Tensor], result: Tensor) -> list[Tensor]:
    if isinstance(part, FloorDiv | PythonMod):
        # As one turn, since a short group that follows a whole one is a form of its own.
        return [2 * torch.floor_divide(*operands).clamp(-1, 2) + (torch.remainder(*operands) == 0)]
    if isinstance(part, Min | Max):
        return [operand == result for operand in operands]
    if isinstance(part, Opaque):
        edge = operands[0] - operands[1] if len(operands) == 2 else operands[0]
        chosen = [result == operand for operand in operands[1:]] if len(operands) == 3 else []
        return [edge.sign(), *chosen, *([result.clamp(-1, 2)] if part.is_integer else [])]
    if part.is_Mul:  # a product of conditions holds only where they all do
        whole = [x for factor, x in zip(part.args, operands, strict=True) if factor.is_integer and branches(factor)]
        return [torch.stack(whole).all(0)] if len(whole) > 1 else []
    return []
