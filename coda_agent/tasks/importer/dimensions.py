"""Which dimensions of a script's inputs may change, and which must change together.

Equal numbers prove nothing: a square weight has two independent sizes. So the script is traced with a symbol for each
dimension, and the equalities that PyTorch then asks for are solved.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._sympy.functions import FloorDiv

from coda_agent.primitives.dropout import dropout
from coda_agent.primitives.sizes import named, spell
from coda_agent.primitives.tracing import Symbols
from coda_agent.tasks.importer.script import VARIABLE, Script
from coda_agent.tasks.sizes import Sizes

Values = Mapping[sympy.Symbol, sympy.Expr]


@dataclass(frozen=True)
class Dimensions:
    shapes: dict[str, list[str]]  # each tensor input's size expressions
    sizes: Sizes
    multiple_of: dict[str, int]


def find_dimensions(
    script: Script,
    inputs: Sequence[str],
    declared: Sequence[str],
    results: Sequence[str],
    known: Mapping[tuple[str, int], str] = {},
) -> Dimensions:
    """`declared` are the inputs that the task keeps. The others may be read only for their sizes.

    `known` has the names of some inputs' axes. Axes of one name are one size.
    """
    tensors = {name: script.values[name] for name in inputs if name.startswith("_h")}
    shapes = {
        name: [named(known.get((name, axis), f"{name}_{axis}"), n) for axis, n in enumerate(x.shape)]
        for name, x in tensors.items()
    }
    example = {size.formula: sympy.Integer(size) for shape in shapes.values() for size in shape}
    symbols = Symbols({str(name): int(value) for name, value in example.items()})
    values: dict[str, Any] = {"torch": torch, "F": F, "dropout": dropout} | {
        name: script.values[name] for name in inputs
    }
    counted = [step.targets[0] for step in script.steps if step.targets[1:]]  # Python may count the pieces of a split
    with symbols.tracing(), _KeepingSizes():
        values |= {name: symbols.empty(shapes[name], x.dtype) for name, x in tensors.items()}
        try:
            for step in script.live_steps([*results, *counted, *(number.text for number in script.frozen)]):
                exec(step.code, values)
        except Exception:  # it ran on plain sizes, so an operator takes no symbolic ones, and none is known to be free
            return Dimensions({name: list(map(str, x.shape)) for name, x in tensors.items()}, {}, {})
    frozen = [symbols.formula(eval(number.text, values)) - number.value for number in script.frozen]
    solved = _solve([*(name - n for name, n in example.items() if n < 2), *symbols.equalities, *frozen], example)

    formulas = {name: [solved[size.formula] for size in shape] for name, shape in shapes.items() if name in declared}
    used = (name for shape in formulas.values() for size in shape for name in sorted(size.free_symbols, key=str))
    fresh = size_names("BM" if len(next(iter(shapes.values()), ())) > 2 else "M", known.values())
    names = {name: str(name) if str(name) in known.values() else next(fresh) for name in dict.fromkeys(used)}
    steps_of = dict.fromkeys(names, 1)
    multiples = [(size, 1) for shape in formulas.values() for size in shape] + [
        (_smooth(symbols.formula(eval(size.text, values)), example).xreplace(solved), width)
        for size, width in script.multiples
        if values.keys() >= set(VARIABLE.findall(size.text))
    ]
    for extent, width in multiples:
        for name in extent.free_symbols & names.keys():
            if (step := (extent.diff(name).xreplace(example) / width).q) and example[name] % step == 0:
                steps_of[name] = math.lcm(steps_of[name], step)
    return Dimensions(
        {name: [spell(size, names).replace(" ", "") for size in shape] for name, shape in formulas.items()},
        {names[name]: int(example[name]) for name in names},
        {names[name]: step for name, step in steps_of.items() if step > 1},
    )


def _solve(equalities: Sequence[sympy.Expr], example: Values) -> dict[sympy.Symbol, sympy.Expr]:
    """Each dimension in terms of those that stay free. One that no formula gives keeps the example's value."""
    solved = {name: name for name in example}
    for equality in equalities:
        if all(equality.xreplace({**example, name: 2 * example[name]}) == 0 for name in equality.free_symbols):
            continue  # it asks only for a divisibility, as `chunk` does
        zero = sympy.numer(sympy.cancel(_smooth(equality, example).xreplace(solved)))
        names = [name for name in reversed(list(example)) if zero.has(name)]
        found = (sympy.solve_linear(zero, 0, [name]) for name in names) if zero.is_polynomial() else ()
        usable = [(name, value) for name, value in found if name in example and value.is_polynomial()]
        # A sum of multiples is a size at any values. A difference or a fraction may not be.
        best = max(usable, key=lambda one: (bool(one[1].is_positive), bool(one[1].is_integer)), default=None)
        solution = dict([best]) if best and best[1].is_positive else {name: example[name] for name in names}
        solved = {name: value.xreplace(solution) for name, value in solved.items()}
    return solved


def _smooth(formula: sympy.Expr, example: Values) -> sympy.Expr:
    """The formula near the example: each division leaves the same remainder, and each choice goes the same way."""
    if not formula.args:
        return formula
    operands = [_smooth(operand, example) for operand in formula.args]
    if isinstance(formula, FloorDiv):
        return (operands[0] - operands[0].xreplace(example) % operands[1].xreplace(example)) / operands[1]
    if formula.is_Add or formula.is_Mul or formula.is_Pow:
        return formula.func(*operands)
    value = formula.xreplace(example)
    return next((operand for operand in operands if operand.xreplace(example) == value), value)


def _group_norm(input: torch.Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 0.0) -> Any:
    per_channel = [vector.view(-1, *[1] * (input.ndim - 2)) for vector in (weight, bias) if vector is not None]
    return sum(per_channel, input).to(input.dtype)


def _max_pool1d(*args: Any, return_indices: bool = False, **kwargs: Any) -> torch.Tensor:
    return torch.max_pool1d_with_indices(*args, **kwargs)[0]


def _adaptive_pool(rank: int, input: torch.Tensor, output_size: Any, return_indices: bool = False) -> torch.Tensor:
    wanted = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    sizes = (own if size is None else size for size, own in zip(wanted, input.shape[-rank:], strict=True))
    return input.new_empty([*input.shape[:-rank], *sizes])


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([F.group_norm, torch.group_norm], _group_norm),
    **dict.fromkeys([F.max_pool1d, torch.max_pool1d], _max_pool1d),
    **{
        getattr(F, f"adaptive_{kind}_pool{rank}d"): functools.partial(_adaptive_pool, rank)
        for kind in ("max", "avg")
        for rank in (1, 2, 3)
    },
}


class _KeepingSizes(TorchFunctionMode):
    """PyTorch makes plain numbers of the sizes that these functions get. The stand-ins give the same shapes."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


def size_names(rows: str, taken: Collection[str]) -> Iterator[str]:
    names = itertools.chain(rows, "KNPQ", (f"N{index}" for index in itertools.count(1)))
    return (name for name in names if name not in taken)
