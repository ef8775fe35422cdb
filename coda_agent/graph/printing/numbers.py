"""Spells a number's formula in terms of the program's arguments."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv

from coda_agent.graph.nodes import CannotRewrite, Real
from coda_agent.graph.tracing.variables import Variables
from coda_agent.primitives.ir import Described
from coda_agent.primitives.sizes import Size, solve, spell


class Numbers:
    """`arguments` are those that were traced, by the program's names for them."""

    def __init__(self, variables: Variables, arguments: Mapping[str, Any]) -> None:
        self.variables, self.arguments = variables, arguments
        numbers: dict[str, float] = {name: value for name, value in arguments.items() if isinstance(value, Size | Real)}
        for name, tensor in arguments.items():
            if isinstance(tensor, Described):
                numbers |= {f"{name}.shape[{axis}]": size for axis, size in enumerate(tensor.shape)}
        self._given: dict[sympy.Expr, sympy.Symbol] = {}  # a symbol that is named by its text, for each formula
        for text, number in numbers.items():
            if (formula := variables.formula_of(number).expand()).free_symbols:
                self._given.setdefault(formula, sympy.Symbol(text, integer=isinstance(number, int) or None))
        self._solved, _ = solve({text: formula for formula, text in self._given.items()})

    def __call__(self, number: bool | int | float) -> str:
        if isinstance(number, bool) or not math.isfinite(number):
            return f"({number})"
        formula = self.variables.formula_of(number)
        if formula.free_symbols:
            return f"({self._text(formula)})"
        # Some operators pass a short decimal on rounded to fp32.
        short = float(f"{number:.3g}")
        return f"({short if isinstance(number, float) and math.isclose(short, number, rel_tol=6e-8) else number})"

    def sizes(self) -> dict[str, str]:
        """The text of each size that has a name, if the arguments give it."""
        found = {}
        for name, formula in self.variables.named.items():
            with suppress(CannotRewrite):
                found[name] = self._text(formula)
        return found

    def conditions(self) -> Iterator[str]:
        """What tracing relied on: its conditions, and what it took the integer arguments to be."""
        noted = dict.fromkeys([*self.variables.conditions, *self.variables.assumed])
        known = {~condition: sympy.false for condition in noted if isinstance(condition, sympy.Rel)}
        shortened = (each.xreplace(known) if isinstance(each, sympy.Or) else each for each in noted)
        yield from (self._text(condition) for condition in shortened if condition.free_symbols)
        for name, value in self.arguments.items():
            if isinstance(value, int):  # a size is taken to be positive, so `if window > 0` asked nothing
                yield f"{name} > 0" if isinstance(value, Size) else f"{name} == {value}"

    def _text(self, formula: sympy.Basic) -> str:
        formula = self._by_arguments(formula)
        if not formula.free_symbols <= set(self._given.values()):
            raise CannotRewrite("the rewriter needs a size that no argument's shape gives")
        return spell(formula, {name: str(name) for name in formula.free_symbols})

    def _by_arguments(self, formula: Any) -> Any:
        if not formula.free_symbols:
            return formula
        if isinstance(formula, sympy.Expr):
            if (expanded := formula.expand()) in self._given:
                return self._given[expanded]
            if formula.is_integer and formula.is_polynomial():  # so its denominator divides exactly
                return FloorDiv(*sympy.fraction(sympy.factor(expanded.xreplace(self._solved))))
        return formula.func(*map(self._by_arguments, formula.args)) if formula.args else formula
