"""A forward pass as straight-line Python, and the numbers that remember where they came from."""

import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from coda_agent.errors import InputError

VARIABLE = re.compile(r"\b_[hn]\d+\b")  # until they are given their final names: tensors, and numbers


@dataclass(frozen=True)
class Step:
    code: str
    targets: tuple[str, ...] = ()
    mutated: frozenset[int] = frozenset()  # storages


@dataclass
class Script:
    steps: list[Step] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    multiples: list[tuple["Tracked", int]] = field(default_factory=list)  # sizes that hold groups, with their width
    frozen: list["Tracked"] = field(default_factory=list)  # numbers that escaped into Python, and so must not change
    inspected: set[str] = field(default_factory=set)  # the variables whose values Python has seen, if only to branch
    written: set[int] = field(default_factory=set)  # the storages that the module updates
    unseen: set[int] = field(default_factory=set)  # those that it updates out of autograd's sight
    steering: list[str] = field(default_factory=list)  # what it does to its gradient that no reference states
    _variables: dict[int, str] = field(default_factory=dict)

    def declare(self, value: Any) -> str:
        """A new variable, by which a tensor goes from now on."""
        name = f"_{'h' if isinstance(value, torch.Tensor) else 'n'}{len(self.values)}"
        self.values[name] = value
        if isinstance(value, torch.Tensor):
            self._variables[id(value)] = name
        return name

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._variables

    def number(self, value: int | float, text: str) -> Any:
        return (TrackedInt if isinstance(value, int) else TrackedFloat)(self, value, f"({text})")

    def size(self, tensor: torch.Tensor, axis: int) -> Any:
        return self.number(tensor.shape[axis], f"{self.write(tensor)}.shape[{axis}]")

    def inspect(self, *numbers: Any) -> None:
        self.inspected.update(name for x in numbers if isinstance(x, Tracked) for name in VARIABLE.findall(x.text))

    def write(self, value: Any) -> str:
        """The value as Python source."""
        if isinstance(value, torch.Tensor):
            return self._variables[id(value)]
        if isinstance(value, Tracked):
            return value.text
        if isinstance(value, tuple | list):
            items = ", ".join(map(self.write, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, torch.device):
            return f"{next(name for name in self.values if name.startswith('_h'))}.device"
        if isinstance(value, numpy.number):
            return self.write(value.item())
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or value is ... or isinstance(value, int | float | str | torch.dtype | torch.memory_format):
            return "..." if value is ... else repr(value)
        raise InputError(f"the module passes PyTorch a {type(value).__name__}, which a task's reference cannot spell")

    def live_steps(self, expressions: Iterable[str]) -> list[Step]:
        """The steps that the expressions depend on, through variables or through memory that a step writes."""
        needed, live = set(VARIABLE.findall(" ".join(expressions))), []
        for step in reversed(self.steps):
            tensors = (self.values[name] for name in needed if name.startswith("_h"))
            if needed.intersection(step.targets) or (step.mutated and step.mutated & set(map(storage, tensors))):
                live.append(step)
                needed.update(VARIABLE.findall(step.code))
        return live[::-1]


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Tracked) else value


@dataclass(eq=False, repr=False)
class Tracked:
    """A size or a scalar argument. Arithmetic on it is recorded, so that `x.shape[1] // 2` is not written as 4096.

    It is no real `int`, since Python would read one without telling us, as in `range(n)` or `0.5 / n`. PyTorch's
    functions take it for a symbolic number, and `isinstance` for its value.
    """

    script: Script
    value: Any
    text: str

    __class__ = property(lambda self: type(self.value))

    def __neg__(self) -> Any:
        return self.script.number(-self.value, f"-{self.text}")


class TrackedInt(Tracked, torch.SymInt):
    pass


class TrackedFloat(Tracked, torch.SymFloat):
    pass


def _define(name: str, function: Callable[..., Any], sign: str = "", freezes: bool = False, step: int = 1) -> None:
    """A method that applies the function to the values. With a `sign` it is recorded. A `step` of -1 reflects it."""

    def method(self: Tracked, *others: Any, **options: Any) -> Any:
        operands = (self, *others)[::step]
        if any(isinstance(other, torch.Tensor) or (sign and not isinstance(other, int | float)) for other in others):
            return NotImplemented
        self.script.frozen += [operand for operand in operands if freezes and isinstance(operand, Tracked)]
        result = function(*map(plain, operands), **options)
        if sign:
            return self.script.number(result, sign.join(f"({self.script.write(x)})" for x in operands))
        self.script.inspect(*operands)
        return result

    setattr(Tracked, name, method)


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _name, _sign in (_SIGNS | {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}).items():
    _define(f"__{_name}__", getattr(operator, f"__{_name}__"), _sign)
    _define(f"__r{_name}__", getattr(operator, f"__{_name}__"), _sign, step=-1)
# A branch goes the way that the example takes it, and leaves a size free, but not a scalar argument.
for _use in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, bool, hash, repr, format):
    _define(f"__{_use.__name__}__", _use)
_ESCAPES: list[Any] = [int, float, operator.index, numpy.array, round, math.floor, math.ceil, math.trunc]
_ESCAPES += [abs, divmod, operator.pos, operator.invert]
for _use in _ESCAPES:
    _define(f"__{_use.__name__}__", _use, freezes=True)
_define("__rdivmod__", divmod, freezes=True, step=-1)
_define("is_integer", lambda value: value == int(value), freezes=True)
