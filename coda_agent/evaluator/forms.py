"""Checks a program at the sizes where it, or the reference, takes another form.

`a[:, :2048]` is `a` at every size that the ordinary cases have. With symbolic sizes the verifier reports each such
formula, and this finds a small shape for every way that each of its branches can go.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeGuard

import sympy
import torch
from torch import Tensor

from coda_agent.errors import GuardError, ProgramError
from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_meaning, check_signature
from coda_agent.evaluator.feedback import describe_sizes
from coda_agent.primitives import Argument, Program, Syntax, verify
from coda_agent.primitives.forms import evaluate
from coda_agent.primitives.ir import Described, quantization_of
from coda_agent.primitives.pairs import MAX_SPAN
from coda_agent.primitives.sizes import formula_of, named, symbol
from coda_agent.tasks import ScalarInput, Sizes, Task, TensorInput, meta_arguments
from coda_agent.tasks.code import TaskCodeError
from coda_agent.tasks.shapes import accepts

Shapes = dict[str, Tensor]  # many sets of sizes at once
Condition = Callable[[Shapes], Tensor]

_MOST_ELEMENTS = 1 << 25  # that a CPU checks in seconds
_FEW_ELEMENTS = 1 << 21
_NO_MACHINE_HOLDS = 1 << 36
_LARGEST_SIZE = 1 << 31
_LEAST_THRESHOLD = 64  # the ordinary cases lie on both sides of any smaller number
_SAMPLES = 4096


class Forms:
    """`checked` has the shapes at which the program is already known to be right, the smallest first."""

    def __init__(self, syntax: Syntax, task: Task, seed: int, checked: Sequence[Sizes]) -> None:
        self._syntax, self._task, self._seed = syntax, task, seed
        self._checked = [task.bind(sizes) for sizes in checked]
        self._small, self._timed = self._checked[0], [task.bind(sizes) for sizes in task.shapes]
        self._free = [name for name in self._small if name not in task.pinned]

    def check(self) -> list[str]:
        """Raises `Rejected` at a shape where the program is wrong. Returns a note for what could not be checked."""
        notes = [note for formula, line in self._program.branches for note in self._check_branches(formula, line)]
        for timed in self._timed if self._program.branches else ():
            self._check_smallest(self._same_form_as(timed), timed, "")
        for name in self._free:
            self._check_beyond_the_references_numbers(name)
        for name in filter(self._is_a_plain_zero, self._task.pinned):
            self._try(self._small | {name: 1}, f"`{name}` is 1 there. It is declared as 0, but it is an argument.")
        return notes

    def unpinned(self) -> tuple[str, ...]:
        return tuple(name for name in self._task.pinned if self._right_at_other_values(name))

    @cached_property
    def _program(self) -> Program:
        try:
            return verify(self._syntax, _symbolic_arguments(self._task, self._task.shapes[0]))
        except ProgramError as error:
            raise Rejected("program", str(error), line=error.line or None) from None

    def _check_branches(self, formula: sympy.Expr, line: int) -> Iterator[str]:
        if not any(formula.has(symbol(name)) for name in self._free):
            return
        samples = self._samples(formula)
        hint = f"Line {line} gives the program another form there than at other sizes. It must suit every size."
        foreign = any(all(abs(n - own) > 2 for own in self._own_numbers) for n in self._thresholds(formula))
        for index, turn in enumerate(evaluate(formula, samples)[1]):
            for way in turn.unique():

                def goes_that_way(shapes: Shapes, index: int = index, way: Tensor = way) -> Tensor:
                    return evaluate(formula, shapes)[1][index] == way

                start = _at(samples, self._elements(samples).where(turn == way, math.inf).argmin())
                if not (sizes := self._check_smallest(goes_that_way, start, hint, foreign)):
                    continue
                place = describe_sizes({name: sizes[name] for name in self._task.shapes[0]})
                message = f"At {place}, line {line} takes a form that no shape small enough to check has."
                if foreign:
                    advice = "The reference has no such threshold, so take sizes from `x.shape` as they are."
                    raise Rejected("program", f"{message} {advice}", line=line)
                yield message

    def _check_smallest(self, condition: Condition, start: Sizes, hint: str, strict: bool = False) -> Sizes | None:
        """Checks a shape that meets the condition, as `start` does. Returns one that is too large, if it cannot."""
        if condition(_stacked(self._checked)).any():
            return None
        # The reference may need a divisibility or an equality that the task does not declare. The later ones keep it.
        doubled = (self._small | {name: self._small[name] << power for name in self._free} for power in range(1, 12))
        others = [sizes for sizes in (*doubled, *self._timed) if condition(_stacked([sizes])).item()]
        smallest = self._shrunk(condition, start, whole=False)
        if self._elements(_stacked([smallest])) > _MOST_ELEMENTS:
            return smallest
        for sizes in (smallest, self._shrunk(condition, start, whole=True), *others):
            if self._elements(_stacked([sizes])) <= _MOST_ELEMENTS and self._try(sizes, hint, strict):
                return None
        return next((sizes for sizes in others if sizes in self._timed), None)

    def _same_form_as(self, timed: Sizes) -> Condition:
        def form(shapes: Shapes) -> Tensor:
            turns = (turn for formula, _ in self._program.branches for turn in evaluate(formula, shapes)[1])
            return torch.stack(list(turns), 1)

        wanted = form(_stacked([timed]))
        return lambda shapes: (form(shapes) == wanted).all(1)

    def _check_beyond_the_references_numbers(self, name: str) -> None:
        """A program may also leave out a threshold that the reference has, such as a window of 4,096 rows."""
        largest = max(MAX_SPAN + 1, *(sizes[name] for sizes in self._checked))  # less is likely a head's width
        for number in sorted((n for n in self._own_numbers if isinstance(n, int) and n >= largest), reverse=True):
            sizes = self._small | {name: (number // self._small[name] + 2) * self._small[name]}
            if self._elements(_stacked([sizes])) <= _FEW_ELEMENTS:
                self._try(sizes, f"`{name}` is beyond the reference's {number} there.")
                return

    def _is_a_plain_zero(self, name: str) -> bool:
        """Whether it is an integer 0 where a fraction would do, as `beta: 0` is and `dim: 0` is not."""
        if self._small[name] or any(name in size.names for tensor in self._task.tensors for size in tensor.shape):
            return False
        return accepts(self._with_integers({name: 0.5}), self._small)

    def _with_integers(self, values: Mapping[str, float]) -> Task:
        declared = tuple(
            dataclasses.replace(entry, value=values[entry.name]) if entry.name in values and _is_int(entry) else entry
            for entry in self._task.declared
        )
        return self._task if declared == self._task.declared else dataclasses.replace(self._task, declared=declared)

    def _right_at_other_values(self, name: str) -> bool:
        value, step = self._small[name], self._task.multiple_of.get(name, 1)
        others = [self._small | {name: n} for n in (value // 2, value + 2 * step, 2 * value) if n and n % step == 0]
        loose = Forms(self._syntax, self._task, self._seed, self._checked)
        loose._free = [*self._free, name]
        try:
            tried = [loose._try(sizes, "") for sizes in others if self._elements(_stacked([sizes])) <= _MOST_ELEMENTS]
            mine = [(formula, line) for formula, line in self._program.branches if formula.has(symbol(name))]
            return any(tried) and not any(note for branch in mine for note in loose._check_branches(*branch))
        except Rejected:
            return False

    def _try(self, bound: Sizes, hint: str, strict: bool = False) -> bool:
        """Checks the algebra at these sizes. False if the reference refuses them, or the program does.

        The language has limits, such as a head's width, so only a `strict` try holds an error against the program.
        """
        task = self._with_integers(bound)
        case = Case(task, {name: bound[name] for name in task.shapes[0]}, self._seed)
        try:
            if not accepts(task, case.sizes):
                return False
            program = verify(self._syntax, meta_arguments(task, case.sizes))
            check_signature(program, case)
            check_meaning(program, case)
        except (GuardError, TaskCodeError):
            return False
        except ProgramError as error:
            if strict:
                raise Rejected("program", f"At {case}:\n{error}\n{hint}", line=error.line or None) from None
            return False
        except Rejected as wrong:
            raise Rejected(wrong.failure.kind, f"{wrong}\n{hint}".rstrip()) from None
        self._checked.append(bound)
        return True

    def _samples(self, formula: sympy.Expr) -> Shapes:
        """The timed shapes, and random ones that differ from the small shape in the formula's sizes."""
        generator, samples = torch.Generator().manual_seed(0), _stacked([self._small] * _SAMPLES + self._timed)
        for name in self._free:
            if formula.has(symbol(name)):
                values = self._values(name, whole=False)
                values = torch.cat([values, torch.full([len(values) // 2], self._small[name])])
                samples[name][:_SAMPLES] = values[torch.randint(len(values), (_SAMPLES,), generator=generator)]
        possible = self._elements(samples) <= _NO_MACHINE_HOLDS
        return {name: values[possible] for name, values in samples.items()}

    def _shrunk(self, condition: Condition, sizes: Sizes, whole: bool) -> Sizes:
        """Moves each size as near to the small shape's as the condition allows."""
        for name in self._free:
            values = torch.cat([self._values(name, whole), torch.tensor([sizes[name]])])
            distance = (values - self._small[name]).abs() + _LARGEST_SIZE * (whole & (values % self._small[name] > 0))
            allowed = condition(_stacked([sizes] * len(values)) | {name: values})
            sizes = sizes | {name: int(values[distance.where(allowed, math.inf).argmin()])}
        return sizes

    def _values(self, name: str, whole: bool) -> Tensor:
        """Values at which a branch may turn. `whole` ones are multiples of the small shape's."""
        small = self._small[name]
        step = small if whole else self._task.multiple_of.get(name, 1)
        numbers = {*(sizes[name] for sizes in self._timed), small, *(1 << power for power in range(1, 32))}
        thresholds = {round(n) for formula, _ in self._program.branches for n in self._thresholds(formula, 1)}
        numbers |= {n + other for n in {0, *thresholds} for other in (0, *self._small.values())}  # as in `M - N > n`
        near = {-(-n // step) * step + offset * step for n in numbers for offset in (-1, 0, 1, 2)}
        return torch.tensor(sorted(n for n in near if 2 <= n <= _LARGEST_SIZE), dtype=torch.float64)

    def _thresholds(self, formula: sympy.Expr, least: int = _LEAST_THRESHOLD) -> list[float]:
        pinned = {symbol(name): value for name, value in self._small.items() if name not in self._free}
        finite = (n for n in formula.xreplace(pinned).atoms(sympy.Number) if n.is_finite)
        numbers = (abs(n.p) if n.is_Rational and abs(n.p) > n.q else n.q if n.is_Rational else abs(n) for n in finite)
        return [float(n) for n in numbers if least < n < 2**63]

    @cached_property
    def _own_numbers(self) -> set[float]:
        """Those that the task itself states: in its reference, as scalars, and as pinned sizes."""
        scalars = [abs(entry.value) for entry in self._task.declared if isinstance(entry, ScalarInput)]
        pinned = [value for values in self._task.pinned.values() for value in values]
        return {*self._task.code.numbers, *scalars, *pinned}

    def _elements(self, shapes: Shapes) -> Tensor:
        """Of the largest tensor, among the inputs and the blocks' results."""
        inputs = [math.prod(size.formula for size in tensor.shape) for tensor in self._task.tensors if tensor.shape]
        results = [formula_of(block.rows * block.width) for block in self._program.blocks]
        return torch.stack([evaluate(formula, shapes)[0] for formula in {*inputs, *results}]).amax(0)


def _symbolic_arguments(task: Task, sizes: Sizes) -> list[Argument | Described]:
    bound = task.bind(sizes)

    def described(entry: TensorInput | ScalarInput, blank: Argument) -> Argument | Described:
        if not isinstance(entry, TensorInput) or not isinstance(blank, Tensor):
            return named(entry.name, blank) if isinstance(blank, int) else blank
        known = zip(entry.shape, blank.shape, strict=True)
        shape = tuple(size.symbolic_at(bound) if bound.keys() >= set(size.names) else n for size, n in known)
        return Described(blank.dtype, shape, quantization_of(blank))

    return list(map(described, task.inputs, meta_arguments(task, sizes)))


def _is_int(entry: object) -> TypeGuard[ScalarInput]:
    return isinstance(entry, ScalarInput) and isinstance(entry.value, int)


def _stacked(shapes: Sequence[Sizes]) -> Shapes:
    return {name: torch.tensor([sizes[name] for sizes in shapes], dtype=torch.float64) for name in shapes[0]}


def _at(shapes: Shapes, index: Tensor) -> Sizes:
    return {name: int(values[index]) for name, values in shapes.items()}
