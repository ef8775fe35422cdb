"""Which of a program's sizes are variables in its derivative, and the guards that say so."""

import ast
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from coda_agent.errors import ProgramError
from coda_agent.primitives import Program, Syntax, ir, verify
from coda_agent.primitives.forms import branches
from coda_agent.primitives.ir import Described
from coda_agent.primitives.lanes import MAX_SPAN
from coda_agent.primitives.reductions import MAX_TOP
from coda_agent.primitives.sizes import formula_of, named, sized, solve, spell, symbol

_LEAST_PRIME = 11


@dataclass(frozen=True)
class Freedom:
    """Described arguments whose sizes are formulas in variables, and the prime that each of those has meanwhile."""

    arguments: tuple[Any, ...]
    primes: Mapping[str, int]

    def at(self, values: Mapping[str, int]) -> list[Any]:
        """With plain sizes."""
        numbers = {symbol(name): sympy.Integer(value) for name, value in values.items()}
        return _mapped(self.arguments, lambda size: int(formula_of(size).xreplace(numbers)))

    @property
    def formulas(self) -> list[Any]:
        return _mapped(self.arguments, formula_of)

    def guards(self, names: Sequence[str], dtypes: Collection[Sequence[Any]]) -> str:
        """A program that asserts these shapes, and one of these lists of dtypes."""
        texts, formulas = _dimensions(self.arguments, names)
        known, left = solve(formulas)
        tensors = [(at, name) for at, name in enumerate(names) if isinstance(self.arguments[at], Described)]
        conditions = [f"{name}.ndim == {len(self.arguments[at].shape)}" for at, name in tensors]
        each = ([f"({name}.dtype == {ir.DTYPE_NAMES[some[at]]})" for at, name in tensors] for some in dtypes)
        conditions.append(" | ".join(f"({' & '.join(equalities)})" for equalities in each))
        for value in known.values():
            above, below = sympy.fraction(sympy.together(value))
            conditions.append(f"{spell(above, texts)} > 0")
            conditions += [f"({spell(above, texts)}) % ({spell(below, texts)}) == 0"] * (below != 1)
        for given in left:
            above, below = sympy.fraction(sympy.cancel(formulas[given].xreplace(known)))
            conditions.append(f"{spell(given * below, texts)} == {spell(above, texts)}")
        return f"def kernel({', '.join(names)}):\n" + "".join(f"    assert {condition}\n" for condition in conditions)


def with_names(arguments: Sequence[Any]) -> tuple[list[Any], dict[str, int]]:
    """For sizes that no task declares: equal ones get one name. A 1 may broadcast, so it gets none."""
    names: dict[int, str] = {}
    formulas = _mapped(arguments, lambda n: named(names.setdefault(n, f"size{len(names)}"), n) if n > 1 else n)
    return formulas, {name: value for value, name in names.items()}


def freedoms(syntax: Syntax, arguments: Sequence[Any], values: Mapping[str, int]) -> Iterator[Freedom]:
    """The most general first. The arguments' sizes are formulas in names that have these `values`."""
    counts = {
        str(name) for x in arguments if isinstance(x, int) and x <= MAX_TOP for name in formula_of(x).free_symbols
    }
    sizes = (size for block in verify(syntax, arguments).blocks for size in block.row_shape)
    rows = {str(name) for size in sizes for name in formula_of(size).free_symbols}
    every = [name for name, value in values.items() if value > 1 and name not in counts]
    choices = (every, [n for n in every if n in rows or values[n] > MAX_SPAN], [n for n in every if n in rows])
    found: list[list[Any]] = []
    for names in dict.fromkeys(map(tuple, choices)):
        if (freedom := _freed(syntax, arguments, values, names)).formulas not in found:
            found.append(freedom.formulas)
            yield freedom


def _freed(syntax: Syntax, arguments: Sequence[Any], values: Mapping[str, int], names: Sequence[str]) -> Freedom:
    """Each name in turn becomes the least multiple of a variable at which the program still has one form."""
    literals = (node.value for node in ast.walk(syntax.tree) if isinstance(node, ast.Constant))
    taken = math.prod(n for n in (*values.values(), *literals) if isinstance(n, int) and n)

    def freedom(formulas: Mapping[Any, Any], primes: Mapping[str, int]) -> Freedom | None:
        def size(n: int) -> int:
            formula = formula_of(n).xreplace(formulas)
            if not formula.is_integer:
                raise ProgramError("not a whole number")
            return sized(int(formula.xreplace({symbol(name): prime for name, prime in primes.items()})), formula)

        try:
            found = Freedom(tuple(_mapped(arguments, size)), primes)
            return (
                found if not primes or (_has_one_form(verify(syntax, found.arguments)) and _is_given(found)) else None
            )
        except ProgramError:
            return None

    formulas: dict[Any, Any] = {symbol(name): sympy.Integer(value) for name, value in values.items()}
    best = freedom(formulas, {})
    assert best
    for name in names:
        for step in (n for n in sympy.divisors(values[name]) if n <= MAX_SPAN):
            start = max(values[name] * 7 // 8 // step, _LEAST_PRIME)
            prime = next(n for n in itertools.count(start) if taken % n and sympy.isprime(n))
            if found := freedom(trial := formulas | {symbol(name): step * symbol(name)}, {**best.primes, name: prime}):
                best, formulas, taken = found, trial, taken * prime
                break
    return best


def _has_one_form(program: Program) -> bool:
    """Whether its shapes, slices and groups are sums and products of the variables. Its values may still branch."""
    nodes = list(ir.walk(node for block in program.blocks for node in block.results))
    reductions = [each for block in program.blocks for each in block.reductions if each.axis == "group"]
    views = [*program.outputs, *(view for block in program.blocks for view in block.reads)]
    views += [store.target for block in program.blocks for store in block.stores]
    sizes = [size for view in views for size in (*view.shape, *view.buffer.shape)]
    sizes += [node.width or 0 for node in nodes]
    sizes += [(each.value.width or 0) % each.span for each in reductions]
    sizes += [(node.width or 0) % node.span for node in nodes if node.op is ir.LOAD_GROUPS]
    return not any(branches(formula_of(size)) for size in sizes)


def _is_given(freedom: Freedom) -> bool:
    """Whether each variable can be read off the arguments."""
    texts, formulas = _dimensions(freedom.arguments, [""] * len(freedom.arguments))
    known, _ = solve(formulas)
    return len(known) == len(freedom.primes) and all(value.free_symbols <= texts.keys() for value in known.values())


def _dimensions(arguments: Sequence[Any], names: Sequence[str]) -> tuple[dict[Any, str], dict[Any, Any]]:
    """A symbol for each integer argument and each dimension, with its text and with its formula."""
    sizes = [(name, x) for name, x in zip(names, arguments, strict=True) if isinstance(x, int)]
    for name, x in zip(names, arguments, strict=True):
        sizes += [(f"{name}.shape[{axis}]", n) for axis, n in enumerate(x.shape)] if isinstance(x, Described) else []
    symbols = [sympy.Dummy(integer=True) for _ in sizes]
    texts = {given: text for given, (text, _) in zip(symbols, sizes, strict=True)}
    return texts, {given: formula_of(size) for given, (_, size) in zip(symbols, sizes, strict=True)}


def _mapped(arguments: Sequence[Any], change: Any) -> list[Any]:
    return [
        replace(x, shape=tuple(map(change, x.shape)))
        if isinstance(x, Described)
        else change(x)
        if isinstance(x, int)
        else x
        for x in arguments
    ]
