"""What a task declares of its inputs' sizes and dtypes, as `assert` lines. None of its code runs.

A winner was checked only on inputs of the declared types. On others it may give a wrong number rather than an error:
`per_column` repeats a bias that is too short, a literal stands in for a fixed size, and a stored value overflows fp16.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import sympy

from coda_agent.primitives.ir import DTYPES
from coda_agent.primitives.sizes import solve, spell, symbol
from coda_agent.tasks.inputs import ScalarInput
from coda_agent.tasks.model import Task
from coda_agent.tasks.sizes import Size


def guards(
    task: Task,
    unpinned: Collection[str] = (),
    derived: Mapping[str, Sequence[Size]] = {},
    dtypes: Mapping[str, Sequence[str]] = {},
) -> str:
    """A `kernel` that only asserts. `unpinned` names may have any value. `dtypes` has each input's choices.

    It takes the declared inputs, and then those whose shapes are `derived`: a backward task's further ones.
    """
    shapes = {entry.name: None if isinstance(entry, ScalarInput) else entry.shape for entry in task.declared}
    inputs = {**shapes, **derived}
    conditions, spelt = list(_conditions(task, inputs, unpinned)), {name: name for name in DTYPES}
    for hidden in DTYPES.keys() & inputs.keys():  # by an input of that name
        spelt[hidden] = "_" * max(map(len, inputs)) + hidden
    for name in (name for name in inputs if name in dtypes):
        condition = " | ".join(f"({name}.dtype == {spelt[dtype]})" for dtype in dtypes[name])
        reason = f"the program is known to be right only where `{name}` is {' or '.join(dtypes[name])}"
        conditions.append((condition, f"{reason}; for another dtype, declare it in the task and solve that"))
    aliases = "".join(f"{alias} = {name}\n" for name, alias in spelt.items() if alias != name)
    lines = [f"    assert {condition}, {reason!a}\n" for condition, reason in conditions]
    return f"{aliases}def kernel({', '.join(inputs)}):\n{''.join(lines) or '    pass'}"


def _conditions(
    task: Task, inputs: Mapping[str, Sequence[Size] | None], unpinned: Collection[str]
) -> Iterator[tuple[str, str]]:
    texts: dict[sympy.Symbol, str] = {}
    formulas: dict[sympy.Symbol, sympy.Expr] = {}  # of each scalar argument, and then of each dimension
    reasons: dict[sympy.Symbol, str] = {}
    for name in (name for name, shape in inputs.items() if shape is None):
        texts[given := sympy.Dummy(integer=True)] = name
        formulas[given] = symbol(name)
    for name, shape in inputs.items():
        if shape is None:
            continue
        yield f"{name}.ndim == {len(shape)}", f"`{name}` must have {len(shape)} dimension{'s' * (len(shape) != 1)}"
        for axis, size in enumerate(shape):
            texts[given := sympy.Dummy(integer=True)] = f"{name}.shape[{axis}]"
            formulas[given], reasons[given] = size.formula, f"`{name}` must have {size} in dimension {axis}"
    pinned = {name: sorted(values) for name, values in task.pinned.items() if name not in unpinned}
    known, left = solve(formulas, {symbol(name): values[0] for name, values in pinned.items() if len(values) == 1})

    def whole(formula: sympy.Expr) -> bool:
        return formula.free_symbols <= texts.keys()

    for name in task.bind(task.shapes[0]):
        if (value := known.get(symbol(name))) is None or not whole(value) or value.is_number:
            continue
        above, below = sympy.fraction(sympy.together(value))
        if (step := task.multiple_of.get(name, 1)) * below != 1:
            divisor = spell(step * below if below.is_number else sympy.Max(step * below, 1), texts)
            yield (
                f"({spell(above, texts)}) % {divisor} == 0",
                f"{name} must be a multiple of {step}" if step > 1 else f"{name} must come to a whole number",
            )
        if name in pinned:
            choices = [f"{spell(value, texts)} == {n}" for n in pinned[name]]
            condition = " | ".join(f"({choice})" for choice in choices) if choices[1:] else choices[0]
            yield condition, f"the program was checked only where {name} is {' or '.join(map(str, pinned[name]))}"
    for given in left:
        if whole(value := sympy.cancel(formulas[given].xreplace(known))):
            above, below = sympy.fraction(value)
            yield f"{spell(given * below, texts)} == {spell(above, texts)}", reasons[given]
