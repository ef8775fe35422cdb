"""Notices when a module no longer runs the code that its library gave it.

Fused code stands in for a `forward` and for all that it calls, so it is right only while none of that has changed. The
rule is that each name which this code uses is bound to what the library's source file defines under that name. The
judge is the function's code object, which `functools.wraps` does not copy, so it does not matter when a patch was made.
The names are found once for each class. A later call only compares what they are bound to, by identity.
"""

import dis
import functools
import gc
import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from coda_agent.nn.standins import runs

LIBRARIES = ("torch", "transformers", "kernels")
DECORATORS = ("transformers", "kernels")  # theirs leave a result as it is, which PyTorch's, such as `no_grad`, do not
OBSERVERS = ("torch.utils.module_tracker", "transformers.utils.output_capturing")  # whose hooks change nothing

_HOOKS = ("forward_pre", "forward", "backward_pre", "backward")
_IMPLICIT = ("_call_impl", "__call__", "__add__", "__mul__")  # code uses these without naming them

Binding = tuple[Any, str, Any]  # a namespace, a name in it, and its value


class Original(NamedTuple):
    """A function as a library's file defines it, such as "Linear.forward"."""

    home: ModuleType
    name: str
    decorators: tuple[str, ...] = DECORATORS


class _Audit(NamedTuple):
    patched: str
    used: tuple[str, ...]  # the names in the original's own file
    bindings: tuple[tuple[Any, ...], ...]  # all the namespaces, the names in them, and their values


_AUDITS: dict[tuple[Any, ...], _Audit] = {}


def bypass_obstacle(modules: Mapping[str, Any], names: Sequence[str], original: Original) -> str:
    """Why computing `original` would differ from calling one of the modules so named, or "" if it would not."""
    sound = None  # the class that was checked last
    for name in names:
        if (module := modules.get(name)) is None:
            return f"`{name}` is not a module"
        if type(module) is not sound and (obstacle := class_obstacle(name, module, original)):
            return obstacle
        sound = type(module)
        if "forward" in module.__dict__ and not runs(module, sound.forward):
            return f"`{name}` has been given another `forward`"
        if hook_count(module):
            return f"`{name}` has hooks"
    return ""


def class_obstacle(name: str, module: nn.Module, original: Original) -> str:
    """Why computing `original` would differ from running the `forward` of this module's class."""
    kind = type(module)
    patched = patched_name(original, kind)
    if patched == original.name and (kind.__module__, f"{kind.__name__}.forward") != (original.home.__name__, patched):
        return f"`{name}` runs the `forward` of {kind.__module__}.{kind.__name__}"
    return patched and f"in `{name}`, `{patched}` has been patched"


def patched_name(original: Original, kind: type[nn.Module] | None = None) -> str:
    """The first patched name that this function, or else this class's `forward`, relies on; or ""."""
    patched, used = _current_audit(kind, *original)
    if torch.compiler.is_compiling():  # the audit is a constant there, and what is read here gets a guard
        callable(kind and kind.forward)
        for name in used:
            callable(getattr(original.home, name))
    return patched


def hook_count(module: nn.Module) -> int:
    return _count(module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)


def _count(*tables: Mapping[int, Any]) -> int:
    return sum([hook.__module__ not in OBSERVERS for table in tables for hook in table.values()]) if any(tables) else 0


@torch.compiler.assume_constant_result
def global_obstacle() -> str:
    """What would see, and may change, every module's or function's result."""
    if _count(*[vars(every_module)[f"_global_{kind}_hooks"] for kind in _HOOKS]):
        return "a global module hook is registered"
    modes = [mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode) is not DeviceContext]
    return f"the function mode {type(modes[0]).__name__} is active" if modes else ""


@torch.compiler.assume_constant_result
def _current_audit(kind: type | None, *fields: Any) -> tuple[str, tuple[str, ...]]:
    audit = _AUDITS.get((kind, *fields))
    if audit is None or not all(map(is_, map(getattr, *audit.bindings[:2], repeat(None)), audit.bindings[2])):
        patched, bindings = _audit(kind, Original(*fields))
        used = tuple(name for space, name, _ in bindings if space is fields[0])
        audit = _AUDITS[kind, *fields] = _Audit(patched, used, tuple(zip(*bindings, strict=True)))
    return audit.patched, audit.used


def _audit(kind: type | None, original: Original) -> tuple[str, list[Binding]]:
    """Follows calls within the original's own file. Of a function from elsewhere, it checks only what that is."""
    home, root = original.home, (kind, "forward") if kind else (original.home, original.name)
    bindings: list[Binding] = []
    pending: list[tuple[Any, ...]] = [(*root, original.name, home)]
    seen = {root}
    while pending:
        space, name, title, source = pending.pop()
        bindings.append((space, name, getattr(space, name)))
        function = _unwrapped(bindings[-1][2], name, original.decorators)
        if isinstance(function, FunctionType):
            bindings.append((function, "__code__", function.__code__))
        if not _is_original(function, title, source):
            return title if source is home else f"{space.__name__}.{name}", bindings
        if isinstance(function, FunctionType) and function.__globals__ is vars(home):
            for space, name in _uses(function, home, [Tensor, kind] if kind else [Tensor]):
                if (space, name) not in seen:
                    seen.add((space, name))
                    pending.append((space, name, name, space if isinstance(space, ModuleType) else None))
    return "", bindings


def _uses(function: FunctionType, home: ModuleType, classes: list[type]) -> Iterator[tuple[Any, str]]:
    """Where the function may find each thing that it calls: in its file, in a module, or else in one of the classes."""
    yield from ((space, name) for space in classes for name in _IMPLICIT if name in dir(space))
    value = None  # what the last instruction loaded
    for instruction in dis.get_instructions(function):
        spaces: Sequence[Any] = [home] if instruction.opname == "LOAD_GLOBAL" else []
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            spaces = [value] if isinstance(value, ModuleType) else classes
        value = None
        for space in spaces:
            value = inspect.getattr_static(space, instruction.argval, None)
            if callable(value) or isinstance(value, property):
                yield space, instruction.argval


def _unwrapped(value: Any, name: str, decorators: tuple[str, ...]) -> Any:
    """The function beneath a library's own decorators. One of those turns a function into a module."""
    function = type(value).forward if isinstance(value, nn.Module) else getattr(value, "fget", value)
    if isinstance(function, FunctionType) and _library(function) in decorators:
        for inner in gc.get_referents(*function.__closure__ or ()):
            if getattr(inner, "__name__", None) == name:
                return _unwrapped(inner, name, decorators)
    return function


def _is_original(value: Any, name: str, source: ModuleType | None) -> bool:
    if source and (defined := definitions(source).get(name)) and not isinstance(value, type):
        return isinstance(value, FunctionType) and value.__globals__ is vars(source) and value.__code__ in defined
    if isinstance(value, FunctionType):  # which the file imports or inherits
        names = (name, "_wrapped_call_impl") if name == "__call__" else (name,)
        return _library(value) in LIBRARIES and value.__code__.co_name in names
    return isinstance(value, type | BuiltinFunctionType | MethodDescriptorType) and value.__name__ == name


def _library(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "").partition(".")[0]


@functools.cache
def definitions(source: ModuleType) -> dict[str, list[CodeType]]:
    """The code that a module's file has under each qualified name, read anew so that no patch is in it."""
    loader: Any = getattr(source.__spec__, "loader", None)
    pending = [loader.get_code(source.__name__)] if hasattr(loader, "get_code") else []
    found: dict[str, list[CodeType]] = {}
    for code in pending:
        if isinstance(code, CodeType):
            found.setdefault(code.co_qualname, []).append(code)
            pending += code.co_consts
    return found
