"""A program's backward pass as text, and the part of it that one call needs."""

import ast
import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from coda_agent.errors import CodaError, InputError, ProgramError
from coda_agent.primitives import Program, parse, verify
from coda_agent.primitives.differentiable import result_views
from coda_agent.primitives.ir import Described
from coda_agent.primitives.saving import arguments_read, savable
from coda_agent.primitives.verifier import check_assertions

_parsed = functools.lru_cache(256)(parse)


@dataclass(frozen=True)
class Derivative:
    """Its program returns the gradients of the forward program's arguments that `gradients` lists.

    It takes the forward arguments, the `saved` values, and the gradients of the results that `upstream` lists. It holds
    where the forward arguments meet its `guards`. Exports hold these fields.
    """

    gradients: tuple[int, ...]
    saved: tuple[str, ...]
    upstream: tuple[int, ...]
    source: str
    guards: str

    def further_arguments(self, forward: Program) -> list[Described]:
        values, results = savable(forward), result_views(forward)
        views = [*(values[name].view for name in self.saved), *(results[at] for at in self.upstream)]
        return [Described(view.dtype, view.shape) for view in views]

    def part(self, forward: Program, arguments: Sequence[Any], wanted: Sequence[int]) -> "Part | None":
        """What it takes to get the `wanted` gradients, or None if it does not hold for these described arguments."""
        if not (set(wanted) <= set(self.gradients) and set(self.saved) <= savable(forward).keys()):
            return None
        source, given = self._returning(wanted), [*arguments, *self.further_arguments(forward)]
        try:
            check_assertions(_parsed(self.guards), arguments)
            program = verify(_parsed(source), given)
        except (ProgramError, InputError):
            return None
        if [view.shape for view in program.outputs] != [arguments[at].shape for at in wanted]:
            return None
        read = arguments_read(program)
        saved = tuple(name for at, name in enumerate(self.saved, len(arguments)) if at in read)
        return Part(self, source, tuple(at for at in range(len(arguments)) if at in read), saved)

    def _returning(self, wanted: Sequence[int]) -> str:
        """The verifier then drops all that only the other gradients need."""
        if tuple(wanted) == self.gradients:
            return self.source
        functions = (node for node in _parsed(self.source).tree.body if isinstance(node, ast.FunctionDef))
        count = [len(node.args.args) for node in functions if node.name == "kernel"][-1]
        whole = "_" * max(map(len, re.findall(r"\w+", self.source))) + "kernel"
        parameters = ", ".join(f"x{at}" for at in range(count))
        chosen = ", ".join(f"every[{self.gradients.index(at)}]" for at in wanted)
        lines = [f"{whole} = kernel", f"def kernel({parameters}):", f"    every = {whole}({parameters})"]
        return "\n".join([self.source, *lines, f"    return {chosen}\n"])


@dataclass(frozen=True)
class Part:
    """A derivative's program for some of its gradients, with the forward arguments and saved values that it reads."""

    derivative: Derivative
    source: str
    arguments: tuple[int, ...]
    saved: tuple[str, ...]


class NoDerivative(CodaError):
    """No program was found for a gradient. The message says why."""


Derive = Callable[[str, Sequence[Any], Sequence[int], Sequence[int], Collection[str]], Derivative]
"""Takes a program, its described arguments, the wanted gradients, the upstream ones, and what may be saved."""
