"""Notices what Dynamo's guards miss: a hook that is added, or a function that is patched, after it has traced."""

import functools
import gc
import sys
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import install_guard

from coda_agent.nn.fusing import obstacles

_UNCALLED = ("__init__", "__setstate__")  # by a `forward`. Dynamo wraps these when it first runs
_CODE: dict[tuple[int, ...], list[Any]] = {}


def code_of(classes: tuple[type, ...]) -> Hashable:
    """The same for as long as, and whenever again, modules of these classes would call the same functions."""
    functions = _functions(classes, tuple(map(dict_version, _namespaces(classes))))
    return id(functions), *[id(space.get(name)) for space, name in _global_modules(classes)]


def guard(module: nn.Module) -> None:
    """For Dynamo to trace. Its graph then holds only while the code and the hooks within this module stay the same."""
    comptime(_guard)


def _guard(context: Any) -> None:
    def build(builder: Any, guard: Any) -> None:
        def holds(module: Any) -> bool:
            return isinstance(module, nn.Module) and _state(module) == state

        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"no new hook or patch in {guard.name}"], None)

    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    state = _state(variable.value)
    install_guard(variable.source.make_guard(build))


def _state(module: nn.Module) -> Hashable:
    modules = list(module.modules())
    hooks = {at: count for at, inner in enumerate(modules) if (count := len(obstacles.hooks(inner)))}
    return code_of(tuple(map(type, modules))), *hooks.items()


@functools.cache
def _namespaces(classes: tuple[type, ...]) -> list[dict[str, Any]]:
    """Where the code of these classes finds its methods, and PyTorch's functions."""
    bases = dict.fromkeys(base for kind in (*classes, Tensor) for base in kind.__mro__[:-1])
    return [vars(torch), vars(F), *[gc.get_referents(vars(base))[0] for base in bases]]  # `vars` is a proxy here


@functools.lru_cache
def _functions(classes: tuple[type, ...], versions: tuple[int, ...]) -> list[Any]:
    spaces = _namespaces(classes)
    functions = [x for space in spaces for name, x in space.items() if callable(x) and name not in _UNCALLED]
    return _CODE.setdefault(tuple(map(id, functions)), functions)


@functools.cache
def _global_modules(classes: tuple[type, ...]) -> list[tuple[dict[str, Any], str]]:
    """transformers makes modules of some functions. Dynamo guards no global that it has also reached another way."""
    spaces = [getattr(sys.modules.get(name), "__dict__", {}) for name in {kind.__module__ for kind in classes}]
    found = [(space, name, x) for space in spaces for name, x in space.items() if issubclass(type(x), nn.Module)]
    return [(space, name) for space, name, module in found if next(module.parameters(), None) is None]
