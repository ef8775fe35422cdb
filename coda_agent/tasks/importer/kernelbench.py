"""From a KernelBench problem to a task."""

import inspect
import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from coda_agent.errors import InputError
from coda_agent.tasks.importer.module import Imported, from_module
from coda_agent.tasks.importer.recorder import leaves
from coda_agent.text import read_text

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_MAX_REAL_ELEMENTS = 2**20
_NUMBERS = itertools.count()
_ADDED: dict[Path, set[str]] = {}  # the folder that we put on `sys.path`, and the modules that were loaded by then


@dataclass(frozen=True)
class Problem:
    """A model, and the arguments of one call of it."""

    model: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def from_kernelbench(path: str | Path, *, dtype: str | torch.dtype | None = None) -> Imported:
    """The task of a file that defines `Model`, `get_inputs` and `get_init_inputs`. This runs the file."""
    problem = read_problem(path := Path(path))
    with blamed_on(path):
        return from_module(problem.model, problem.args, problem.kwargs, name=path.stem, dtype=dtype)


def read_problem(path: Path, *, whole: bool = False) -> Problem:
    """This runs the file. Unless the problem is wanted `whole`, its large tensors are on the meta device."""
    source = read_text(path)
    module = ModuleType(f"problem_{next(_NUMBERS)}")
    sys.modules[module.__name__], module.__file__ = module, str(path)  # Dynamo and dataclasses look for it there
    _import_from(path.resolve().parent)
    scope = vars(module)
    with blamed_on(path), nullcontext() if whole else _LargeOnMeta(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        exec(compile(source, str(path), "exec"), scope)
        if missing := [name for name in _REQUIRED if name not in scope]:
            raise InputError(f"this is not a KernelBench problem: it does not define {', '.join(missing)}")
        args, kwargs = _arguments(scope["Model"], scope["get_init_inputs"]())
        if not isinstance(model := scope["Model"](*args, **kwargs), torch.nn.Module):
            raise InputError(f"`Model` must make a torch.nn.Module, but made a {type(model).__name__}")
        return Problem(model, *_arguments(model.forward, scope["get_inputs"]()))


def _import_from(folder: Path) -> None:
    """A problem may import the files beside it. Those beside the last one are forgotten, as they may share names."""
    if _ADDED:
        last, before = _ADDED.popitem()
        sys.path[:] = [entry for entry in sys.path if entry != str(last)]
        for name in sys.modules.keys() - before:
            file, top = Path(getattr(sys.modules[name], "__file__", None) or ""), last / name.partition(".")[0]
            if file == top.with_suffix(".py") or file.is_relative_to(top):
                del sys.modules[name]
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _ADDED[folder] = set(sys.modules)


def _arguments(function: Callable[..., Any], values: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Keyword arguments come as a dict: alone, at the end of the others, or after a list of them."""
    values = [values] if isinstance(values, torch.Tensor | Mapping) else list(values or ())
    if values and isinstance(values[-1], Mapping):
        *others, keywords = values
        packed = others if len(others) == 1 and isinstance(others[0], list | tuple) else []
        for positional in (*packed, others):
            with suppress(TypeError):
                inspect.signature(function).bind(*positional, **keywords)
                return positional, keywords
    return values, {}


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Reports an exception at the innermost line of the file that it passed through."""
    try:
        yield
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: syntax error: {error.msg}") from None
    except Exception as error:
        origin = error.__cause__ or error
        frames = [*traceback.extract_tb(origin.__traceback__), *(getattr(origin, "real_stack", None) or ())]  # Dynamo's
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        if not lines and not isinstance(error, InputError):
            raise
        cause = str(error) if isinstance(error, InputError) else f"raised {type(error).__name__}: {error}"
        raise InputError(f"{path}{''.join(lines[-1:])}: {cause}") from error


class _LargeOnMeta(TorchFunctionMode):
    """Weights and inputs of gigabytes take no memory, while indices and constants keep their values."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0]
        if func in _FACTORIES:
            large = math.prod(leaves(kwargs.get("size", args))) > _MAX_REAL_ELEMENTS
            kwargs = kwargs | {"device": "meta" if large else "cpu"}
        return func(*args, **kwargs)
