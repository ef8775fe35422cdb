"""The Python in a task file. It is the user's own and trusted, but none of it runs until it is called."""

import ast
import math
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from coda_agent.errors import InputError
from coda_agent.primitives.dropout import dropout
from coda_agent.quantized.tensor import dequantized


class TaskCodeError(InputError):
    """A task's own code raised, or returned something that it may not."""


@dataclass(frozen=True)
class Code:
    name: str
    source: str
    origin: str
    tree: ast.Module  # numbered by the lines of the task file
    definition: ast.FunctionDef

    @property
    def parameters(self) -> list[str]:
        return [parameter.arg for parameter in (*self.definition.args.posonlyargs, *self.definition.args.args)]

    @cached_property
    def numbers(self) -> set[float]:
        """The magnitudes of the numbers that are written in it, with arithmetic such as `4 * 1024` worked out."""

        def constants(code: CodeType | tuple[object, ...]) -> Iterator[float]:
            for value in code.co_consts if isinstance(code, CodeType) else code:
                if isinstance(value, CodeType | tuple):
                    yield from constants(value)
                elif isinstance(value, int | float):
                    yield abs(value)

        return set(constants(compile(self.tree, self._filename, "exec")))

    @cached_property
    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"torch": torch, "F": torch.nn.functional, "math": math, "dropout": dropout}
        with self.blamed():
            exec(compile(self.tree, self._filename, "exec"), scope)
        return scope[self.definition.name]

    def __call__(self, *arguments: Any) -> Any:
        function = self.function
        with (
            self.blamed(),
            _SortedTopK() if "topk" in self.source else nullcontext(),
            _Unvalidated() if "distributions" in self.source else nullcontext(),
        ):
            return function(*arguments)

    def outputs(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        """A task's code never meets a quantized weight, only its value."""
        result = self(*dequantized(arguments))
        outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
        if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
            kinds = ", ".join(type(output).__name__ for output in outputs) or "nothing"
            raise self.error(f"must return a tensor or a tuple of tensors, but returned {kinds}")
        return outputs

    def error(self, cause: str, line: int | None = None) -> TaskCodeError:
        return TaskCodeError(f"{self.origin}:{line or self.definition.lineno}: `{self.name}` {cause}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports an exception at the innermost line of the task file that it passed through."""
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
            raise  # the machine's fault, or an earlier kernel's
        except (Exception, SystemExit) as error:
            lines = list(self.lines_in(traceback.walk_tb(error.__traceback__)))
            raise self.error(f"raised {type(error).__name__}: {error}", lines[-1] if lines else None) from error

    def lines_in(self, frames: Iterable[tuple[FrameType, int]]) -> Iterator[int]:
        return (line for frame, line in frames if frame.f_code.co_filename == self._filename)

    @property
    def _filename(self) -> str:
        return f"<{self.name} of {self.origin}>"


class _SortedTopK(TorchFunctionMode):
    """`sorted=False` allows any order, and PyTorch's differs by dtype and device. A right answer must not."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.topk, torch.Tensor.topk):
            args, kwargs = args[:4], (kwargs or {}) | {"sorted": True}
        return func(*args, **kwargs or {})


class _Unvalidated(TorchFunctionMode):
    """`torch.distributions` checks its arguments' values. That is no part of the operator, and cannot be traced."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return True if func is torch._is_all_true else func(*args, **kwargs or {})


def parse_code(name: str, source: str, origin: str, first_line: int) -> Code:
    """The code under the key `name`, which starts at `first_line` of the file and defines a function of that name."""
    try:
        tree = ast.parse("\n" * (first_line - 1) + source)
        compile(tree, origin, "exec")  # the parser alone lets a stray `return` through
    except SyntaxError as error:
        raise InputError(f"{origin}:{error.lineno or first_line}: `{name}` has a syntax error: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError(f"{origin}:{first_line}: `{name}` is nested too deeply for Python to read") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    definition = next(iter(functions.values())) if len(functions) == 1 else functions.get(name)
    if definition is None:
        raise InputError(f"{origin}:{first_line}: `{name}` must define a function: `def {name}(...):`")
    return Code(name, source, origin, tree, definition)
