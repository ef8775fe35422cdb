"""Puts a stand-in in the place of one module's `forward`, among whatever other libraries have wrapped around that.

A stand-in always takes the place of the class's own `forward`, beneath any wrapper, so the order in which wrappers and
stand-ins arrive does not matter. One that a wrapper holds is never taken out again: it is switched off.
"""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]

# The attribute that switches a module's stand-in on. It holds the module's path, which is a plain string so that a
# pickled model loads without this package.
STATE = "_coda_fused"
_STAND_INS: set[Forward] = set()


def install(module: nn.Module, fused: Forward, path: str) -> bool:
    """Its stand-in calls `fused(module, args, kwargs)`, and has the signature of the class's `forward`.

    Returns False if the module has been given a `forward` that does not lead to its class's.
    """
    own, replicate = type(module).forward, MethodType(_replicate_for_data_parallel, module)
    forward = _stand_in(fused, own)
    vars(module).update({STATE: path, "_replicate_for_data_parallel": replicate})
    if runs(module, own) or runs(module, inspect.unwrap(own)):  # Accelerate's `unwrap_model` leaves the second
        module.forward = MethodType(forward, module)
    return runs(module, forward) or _redirect(module, module, forward, set())


@functools.cache
def _stand_in(fused: Forward, like: Forward) -> Forward:
    # A method is pickled by its name, so with this one a pickled model loads as the original.
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, STATE, None) is None:
            return type(self).forward(self, *args, **kwargs)
        return fused(self, args, kwargs)

    forward.__code__ = forward.__code__.replace()  # torch.compile allows each code object only a few graphs
    # Trainer reads the signature. Not `functools.wraps`, since Accelerate strips whatever has `__wrapped__`.
    vars(forward)["__signature__"] = inspect.signature(like)
    _STAND_INS.add(forward)
    return forward


def is_stand_in(function: Any) -> bool:
    return isinstance(function := getattr(function, "__func__", function), FunctionType) and function in _STAND_INS


def name_of(module: nn.Module) -> str:
    return vars(module)[STATE] or type(module).__name__


def runs(module: nn.Module, forward: Forward) -> bool:
    """Whether this function is the module's `forward`, with no wrapper around it."""
    # Not `getattr` with a default: torch.compile 2.11 gives the default for a method's `__func__`.
    return isinstance(module.forward, MethodType) and module.forward.__func__ is forward


def remove(module: nn.Module) -> None:
    if vars(module).pop(STATE, None) is not None:
        del module._replicate_for_data_parallel
    if is_stand_in(vars(module).get("forward")):
        del module.forward


def _redirect(holder: Any, module: nn.Module, forward: Forward, seen: set[int]) -> bool:
    """Make whatever this wrapper keeps of the class's `forward` the stand-in. Returns whether it leads to that."""
    found = False
    for value, assign in kept(holder):
        bound = isinstance(value, MethodType) and value.__self__ is module
        function = value.__func__ if bound else value
        if assign and (function is type(module).forward or ((function is value or bound) and is_stand_in(function))):
            assign(MethodType(forward, module) if bound else forward)
            found = True
        elif function is forward:
            found = True
        elif callable(function) and not isinstance(function, type | nn.Module) and id(function) not in seen:
            seen.add(id(function))
            found |= function is not type(module).forward and _redirect(function, module, forward, seen)
    return found


def kept(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None] | None]]:
    """What a wrapper may call, each with the way to change it, if it is the wrapper's own attribute or variable."""
    for name, value in list(getattr(holder, "__dict__", {}).items()):
        yield value, functools.partial(vars(holder).__setitem__, name)
    others: list[Any] = []
    if isinstance(holder, FunctionType):
        for cell in holder.__closure__ or ():
            for value in gc.get_referents(cell):  # an empty cell has none
                yield value, functools.partial(setattr, cell, "cell_contents")
        others = [*(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()]
        others += map(holder.__globals__.get, holder.__code__.co_names)
    elif isinstance(holder, functools.partial):
        others = [holder.func, *holder.args, *holder.keywords.values()]
    elif isinstance(holder, MethodType) and not isinstance(holder.__self__, nn.Module):
        others = list(getattr(holder.__self__, "__dict__", {}).values())
    yield from ((value, None) for value in others)


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, so a replica's methods would still be bound to the original."""
    replica = type(self)._replicate_for_data_parallel(self)
    for name, value in vars(self).items():
        if isinstance(value, MethodType) and value.__self__ is self:
            vars(replica)[name] = MethodType(value.__func__, replica)
    return replica
