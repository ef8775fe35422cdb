"""A generated kernel: its source, and what it is launched with."""

from dataclasses import dataclass, field
from typing import Any

from coda_agent.compiler.memory import Strided


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor of a [batch, rows, columns] tensor, which moves boxes of [rows, columns]."""

    tensor: Strided
    box: tuple[int, int]
    swizzle: int  # in bytes; 0 for none


@dataclass(frozen=True)
class ScalarArgument:
    index: int


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as in a Triton signature; "descriptor" for one of Gluon's
    value: Strided | Descriptor | ScalarArgument | int | float
    divisibility: int = 1  # what the compiler may assume of the value, or of the address


@dataclass(frozen=True)
class Emitted:
    """A generated module, whose entry point is `kernel`, and how to launch it."""

    source: str
    parameters: tuple[Parameter, ...]
    grid: int
    options: tuple[tuple[str, int], ...]
    layouts: Any = field(default=None, compare=False)  # the `Layouts` of a Hopper kernel's epilogue, for reports
