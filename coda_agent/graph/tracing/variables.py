"""The sizes and scalars that stay variables while a function is traced, and what the function asks about them.

Each variable also has a value, which settles every question: a prime for a size, so that two formulas are equal, or
divide one another, only if they always do.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from coda_agent.errors import CodaError
from coda_agent.graph.nodes import CannotRewrite, Real
from coda_agent.primitives.sizes import Size, sized, spell, symbol
from coda_agent.primitives.tracing import Symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat)
_LONGEST_PATH = 100
_LONGEST_PERIOD = 1024

# PyTorch's own SymPy functions, by name, as plain formulas.
_PLAIN: dict[str, Callable[..., Any]] = {
    "ToFloat": lambda x: x,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "PowByNatural": operator.pow,
    "FloatPow": lambda x, y: x ** (sympy.Rational(y) if y.is_Float and float(y) % 0.5 == 0 else y),
    "OpaqueUnaryFn_sqrt": sympy.sqrt,
    "FloorToInt": sympy.Function("floor"),
    "CeilToInt": sympy.Function("ceil"),
    "TruncToInt": lambda x: sympy.sign(x) * sympy.Function("floor")(abs(x)),
}


class _Questions(ShapeEnv):
    """Answers from the values in hand, and passes each question on. PyTorch's own would go on to drop the symbol."""

    asked: Callable[[Any, Any], Any]

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *_: Any, **__: Any) -> Any:
        if orig_expr.free_symbols:
            hint = self.asked(orig_expr, hint)
        return orig_expr if hint is None else sympy.sympify(hint)


class Variables(Symbols):
    """Notes what the code in `scope` relies on.

    `path` has each condition that it branched on, as that holds at the values in hand, and whether it was told so.
    A program needs the `conditions`. It may need the `assumed` ones, each for a reason. `escaped` has what became
    plain numbers. The conditions that are also in `counts` fix how many parts a loop or a `split` has.
    """

    def __init__(self, sizes: Mapping[str, int], scope: Mapping[str, Any]) -> None:
        questions = _Questions(duck_shape=False)
        questions.asked = self._asked
        super().__init__(sizes, questions)
        self.primes, self.scope = {symbol(name): prime for name, prime in sizes.items()}, scope
        self.named: dict[str, sympy.Expr] = {name: symbol(name) for name in sizes}  # what a program may call each
        self.path: dict[sympy.Basic, bool] = {}
        self.conditions: list[sympy.Basic] = []
        self.counts: set[sympy.Basic] = set()
        self.assumed: dict[sympy.Basic, str] = {}
        self.escaped: dict[float, sympy.Expr] = {}
        self.quotients: set[sympy.Expr] = set()

    def scalar(self, name: str, value: float) -> Any:
        return real(sympy.Symbol(name, real=True), value, self.environment)

    def known(self, number: Any) -> Any:
        """One of PyTorch's numbers as ours, which is a plain number that also carries its formula."""
        if not isinstance(number, SYMBOLIC):
            return number
        formula = _plain(self.formula(number))
        self.quotients |= formula.atoms(sympy.Function)
        return (sized if isinstance(number, torch.SymInt) else Real)(value_of(number), formula)

    def restored(self, number: float) -> Any:
        """A plain float as PyTorch's symbolic one, if it escaped from that."""
        formula = self.formula_of(number)
        return real(formula.xreplace(self._theirs), number, self.environment) if formula.free_symbols else number

    def shape(self, sizes: Iterable[Any]) -> tuple[int, ...]:
        return tuple(map(self.known, sizes))

    def note_slice(self, end: Any, size: Any) -> None:
        """An end that lies beyond the tensor is moved to its edge."""
        held = end <= size if value_of(end) <= value_of(size) else size <= end
        if isinstance(held, torch.SymBool):
            bound = self._as_it_is(held.node.expr, True)
            if not _always_holds(bound):
                self.assumed[bound] = f"the rewriter's program for a slice holds only where {described(bound)}"

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = list(self.conditions), dict(self.assumed), dict(self.escaped)
        try:
            yield
        except CodaError:
            self.conditions, self.assumed, self.escaped = before
            raise

    def _as_it_is(self, condition: Any, holds: Any) -> sympy.Basic:
        return _plain((condition if holds else ~condition).xreplace(self._ours))

    def _asked(self, formula: Any, answer: Any) -> Any:
        frame: Any = inspect.currentframe()
        while frame.f_back and frame.f_back.f_globals is not self.scope:
            frame = frame.f_back
        is_number = isinstance(formula, sympy.Expr)
        if frame.f_code.co_name == "__bool__":  # PyTorch asks too, about strides and the like, which change no value
            condition = self._as_it_is(sympy.Ne(formula, 0.0) if is_number else formula, answer)
            if len(self.path) > _LONGEST_PATH:  # a `while` that was given a false answer may never end
                raise CannotRewrite("a loop whose length depends on a size or a scalar")
            return bool(answer) == (not condition.free_symbols or self.path.setdefault(condition, True))
        if is_number:
            self.escaped[answer] = formula = _plain(formula.xreplace(self._ours))
            # A small quotient, such as a count of parts, cannot be told from a literal. It must keep its value.
            far = {name: 8 * prime + 1 for name, prime in self.primes.items()}
            values = {quotient: quotient.xreplace(self.primes) for quotient in formula.atoms(FloorDiv)}
            counts = [sympy.Eq(part, value) for part, value in values.items() if part.xreplace(far) != value]
            self.conditions += counts
            self.counts.update(counts)
        return answer

    def formula_of(self, number: float) -> sympy.Expr:
        """A number's formula, with the variables put back that `range` or PyTorch's C++ took out as plain numbers."""
        formula = number.formula if isinstance(number, Size | Real) else sympy.Number(number)
        formula = formula.xreplace({atom: self._recognized(atom) for atom in formula.atoms(sympy.Number)})
        return sympy.bottom_up(formula, self._settled)

    def _recognized(self, number: Any) -> sympy.Expr:
        if number.is_Rational and not number.is_Integer:
            return self._recognized(sympy.Integer(number.p)) / self._recognized(sympy.Integer(number.q))
        for (value, formula), form in itertools.product(self.escaped.items(), _FORMS):
            if isinstance(value, float) and value and math.isclose(form(value), number, rel_tol=2e-7):  # or in fp32
                return form(formula)
        if not number or not number.is_finite or float(number) % 1 or abs(number) > 2**53:
            return number
        if (formula := self.escaped.get(int(number))) is not None and formula.is_polynomial():
            return formula
        variables = {name for formula in self.escaped.values() for name in formula.free_symbols} & self.primes.keys()
        powers = {name: sympy.multiplicity(self.primes[name], int(number)) for name in variables}
        return math.prod(((name / self.primes[name]) ** power for name, power in powers.items()), start=number)

    def _settled(self, formula: Any) -> sympy.Expr:
        """Works out a layout's own quotients, such as an offset's row: the remainder is taken to stay in its range."""
        if not isinstance(formula, FloorDiv | PythonMod) or formula.args[1].is_number or formula in self.quotients:
            return formula
        above, below = formula.args
        whole = sum(term for term in sympy.Add.make_args(sympy.div(above, below)[0]) if term.is_integer)
        whole += ((above - whole * below) / below).xreplace(self.primes) // 1
        return whole if isinstance(formula, FloorDiv) else sympy.expand(above - whole * below)


# What PyTorch's C++ does with a float before the tracer sees it, as for `label_smoothing`.
_FORMS: tuple[Callable[[Any], Any], ...] = (operator.pos, operator.neg, lambda x: 1 - x, lambda x: 1 / x)


def _always_holds(bound: Any) -> bool:
    """Proves a bound such as `n <= n + -n % 128`, whose slack repeats itself as the one size grows."""
    if not isinstance(bound, sympy.Le | sympy.Ge) or len(bound.free_symbols) != 1:
        return bool(bound is sympy.true)
    slack, (size,) = bound.gts - bound.lts, bound.free_symbols
    divisors = {part.args[-1] for part in slack.atoms(sympy.Function)}
    if (
        len(divisors) != 1
        or not (period := divisors.pop()).is_Integer
        or period > _LONGEST_PERIOD
        or slack.has(sympy.Pow)
    ):
        return False
    values = [slack.xreplace({size: sympy.Integer(n)}) for n in range(1, 2 * period + 1)]
    return min(values) >= 0 and values[:period] == values[period:]


def real(formula: sympy.Expr, value: float, environment: ShapeEnv) -> torch.SymFloat:
    return torch.SymFloat(SymNode(formula, environment, float, value))


def described(condition: sympy.Basic) -> str:
    return f"`{spell(condition, {name: str(name) for name in condition.free_symbols})}`"


def value_of(number: Any) -> Any:
    return number.node.hint if isinstance(number, SYMBOLIC) else number


@functools.lru_cache(1 << 12)
def _plain(formula: Any) -> Any:
    formula = formula.replace(
        lambda part: type(part).__name__ in _PLAIN, lambda part: _PLAIN[type(part).__name__](*part.args)
    )
    return formula.replace(lambda part: isinstance(part, Mod | PythonMod), _shortfall)


def _shortfall(remainder: Any) -> Any:
    """`-n % 8`, however it is spelt, as `8 * ((n + 7) // 8) - n`. SymPy then sees that 8 divides a padded size."""
    above, below = remainder.args
    size = -(
        above.replace(
            lambda part: isinstance(part, Mod | PythonMod) and part.args[1] == below, lambda part: part.args[0]
        )
    )
    size = size + below if (size + below).is_positive and not size.is_positive else size
    return below * FloorDiv(size + below - 1, below) - size if size.is_positive else remainder
