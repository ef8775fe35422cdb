"""Writes down the PyTorch calls that a forward pass makes, while running them on meta tensors."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from coda_agent.errors import InputError
from coda_agent.tasks.importer.rules import Call, generalize
from coda_agent.tasks.importer.script import Script, Step, plain, storage

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "matmul": "@"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{"__eq__": "==", "__pow__": "**", "__floordiv__": "//", "__and__": "&", "__or__": "|", "__matmul__": "@"},
}
_PREFIXES = {"__invert__": "~", "neg": "-"}
_REFLECTED = {"__rsub__": "-", "__rdiv__": "/", "__rtruediv__": "/", "__rpow__": "**"}
_READS_VALUES = {f"Tensor.{name}" for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")}
_STEERS = ("requires_grad", "grad_fn", "register_hook", "requires_grad_", "detach_")
_TENSOR = re.compile(r"\b_h\d+\b(?!\.shape|\.device)")
_META = torch.device("meta")


@functools.cache
def _public_names() -> dict[Any, str]:
    spaces = {"Tensor": torch.Tensor, "torch": torch, "F": torch.nn.functional}
    spaces |= {f"torch.{name}": getattr(torch, name) for name in ("linalg", "special", "fft")}
    names: dict[Any, str] = {torch.ops.coda_agent.dropout.default: "dropout"}
    for prefix, space in spaces.items():
        for name in sorted(dir(space), key=lambda name: (name.startswith("_"), name)):
            if inspect.isroutine(function := inspect.getattr_static(space, name, None)):
                own = name == getattr(function, "__name__", name)  # rather than an alias
                if function not in names or (own and not name.startswith("_")):
                    names[function] = f"{prefix}.{name}"
    return names


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_aggregate(value, found.append)
    return found


class Recorder(TorchFunctionMode):
    def __init__(self, script: Script, adopt: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """`adopt` gives the stand-in for a tensor that the module got from elsewhere, making it an input."""
        super().__init__()
        self.script, self.adopt = script, adopt
        self._detached: set[str] = set()  # the variables that were computed with gradients off

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        member = getattr(func, "__self__", func).__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if not torch._C._is_fwd_grad_enabled():  # as it is inside `Function.forward`
            self.script.steering.append("calls an autograd Function of its own")
        elif member in _STEERS:  # a hook is often set only where a tensor requires a gradient
            self.script.steering.append(f"uses `{member}`")
        if func.__name__ == "__set__" and member == "data":
            raise InputError("the module assigns to a tensor's `data`, which a task's reference cannot follow")
        if member in _STEERS and func.__name__ not in ("__get__", "detach_"):
            return None if func.__name__ == "__set__" else args[0]
        if func.__name__ == "__get__":
            return self._attribute(func, self._operand(args[0]))
        is_aten = isinstance(func, OpOverload) and func.namespace in ("aten", "prims")
        name = f"torch.ops.{func}" if is_aten else _public_names().get(func)
        if name in _READS_VALUES:
            return _read_value(func)
        if name in ("Tensor.cuda", "Tensor.cpu"):
            return args[0]
        args, kwargs = map_aggregate((args, kwargs or {}), self._operand)
        if name in ("Tensor.size", "Tensor.numel", "torch.numel"):
            shape = self._shape(args[0])
            axis = kwargs.get("dim", args[1] if len(args) > 1 else slice(None))
            return shape[axis] if name == "Tensor.size" else math.prod(shape[1:], start=shape[0] if shape else 1)
        if name == "Tensor.__len__":  # Python's len() makes a plain int of it
            self.script.frozen.append(self.script.size(args[0], 0))
        if name in ("Tensor.stride", "Tensor.storage_offset"):
            self.script.frozen += self._shape(args[0])
        call = Call(func, name or "", list(args), _without_defaults(func, kwargs))
        generalize(call, self.script)
        return self._record(call)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not self.script.knows(value):
            return self.adopt(value)
        is_device = isinstance(value, torch.device) or (isinstance(value, str) and value[:4] in ("cpu", "cuda"))
        return _META if is_device else value

    def _shape(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        return torch.Size([self.script.size(tensor, axis) for axis in range(tensor.ndim)])

    def _attribute(self, getter: Any, tensor: torch.Tensor) -> Any:
        name = getter.__self__.__name__
        if name == "shape":
            return self._shape(tensor)
        if name == "nbytes":
            self.script.frozen += self._shape(tensor)
        if isinstance(value := getter(tensor), torch.Tensor):
            self._assign(value, self._stopped(f"{self.script.write(tensor)}.{name}"))
        return value

    def _record(self, call: Call) -> Any:
        operands = [value for value in leaves((call.args, call.kwargs)) if isinstance(value, torch.Tensor)]
        if not operands and call.function in _device_constructors():
            call.kwargs["device"] = _META
        versions = [operand._version for operand in operands]
        result = call.function(*map_aggregate(call.args, plain), **map_aggregate(call.kwargs, plain))
        written = [x for x, version in zip(operands, versions, strict=True) if x._version != version]
        self.script.written.update(map(storage, written))
        self.script.unseen.update(storage(x) for x in written if _stops() and self._has_gradient(self.script.write(x)))
        if not written and any(result is operand for operand in operands):
            return result  # dropout in evaluation, a cast to the same dtype
        if not written and not any(isinstance(value, torch.Tensor) for value in leaves(result)):
            return result  # `dim()` and the like
        if not call.name:
            raise InputError(f"the module calls `{call.function.__name__}`, which is not in PyTorch's public API")
        if written and not self._make_functional(call, result):
            self.script.steps.append(
                Step(self._stopped(self._expression(call)), mutated=frozenset(map(storage, written)))
            )
        else:
            self._assign(result, self._stopped(self._expression(call)))
        if not _stops():
            self._detached -= {x for x in self._detached if storage(self.script.values[x]) in map(storage, written)}
        return result

    def _has_gradient(self, variable: str) -> bool:
        return variable not in self._detached and self.script.values[variable].is_floating_point()

    def _stopped(self, code: str) -> str:
        """With gradients off, its tensors are detached."""
        return _TENSOR.sub(lambda x: x[0] + ".detach()" * self._has_gradient(x[0]), code) if _stops() else code

    def _make_functional(self, call: Call, result: Any) -> bool:
        """Renames an in-place call to its plain form, unless another tensor shares the memory that it writes."""
        target = call.args[0] if call.args else None
        if result is not target or not isinstance(target, torch.Tensor):
            return False
        tensors = (value for value in self.script.values.values() if isinstance(value, torch.Tensor))
        if any(other is not target and storage(other) == storage(target) for other in tensors):
            return False
        if any(isinstance(x, torch.Tensor) and torch.result_type(target, x) != target.dtype for x in call.args):
            return False
        if call.kwargs.pop("inplace", False):
            return True
        name = call.name.removesuffix("_").replace("__ipow_", "pow")
        if name == call.name or name not in _public_names().values():
            return False
        call.name = name
        return True

    def _assign(self, result: Any, expression: str) -> None:
        unpacks = not isinstance(result, torch.Tensor)
        targets = tuple(self.script.declare(value) for value in (result if unpacks else [result]))
        self.script.steps.append(Step(f"{', '.join(targets)}{',' * unpacks} = {expression}", targets))
        self._detached.update(x for x in targets if _stops() and _TENSOR.match(x))

    def _expression(self, call: Call) -> str:
        write = self.script.write
        owner, _, method = call.name.rpartition(".")
        if method in ("__getitem__", "__setitem__"):
            indices = call.args[1] if isinstance(call.args[1], tuple) and call.args[1] else (call.args[1],)
            value = "".join(f" = {write(value)}" for value in call.args[2:])
            return f"{write(call.args[0])}[{', '.join(map(self._index, indices))}]{value}"
        args = [write(value) for value in call.args]
        if owner == "Tensor" and len(args) == 2 and not call.kwargs:
            if method in _OPERATORS:
                return f"{args[0]} {_OPERATORS[method]} ({args[1]})"
            if method in _REFLECTED:
                return f"({args[1]}) {_REFLECTED[method]} {args[0]}"
        if owner == "Tensor" and method in _PREFIXES:
            return f"{_PREFIXES[method]}{args[0]}"
        callee = f"{args.pop(0)}.{method}" if owner == "Tensor" else call.name
        return f"{callee}({', '.join([*args, *(f'{key}={write(value)}' for key, value in call.kwargs.items())])})"

    def _index(self, index: Any) -> str:
        if not isinstance(index, slice):
            return self.script.write(index)
        parts = ["" if part is None else self.script.write(part) for part in (index.start, index.stop, index.step)]
        return ":".join(parts if parts[2] else parts[:2])


def _stops() -> bool:
    """Whether the module has switched gradients off. It is recorded with them on."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


def _read_value(func: Callable[..., Any]) -> float:
    if any(frame.filename == torch.nn.modules.batchnorm.__file__ for frame in inspect.stack(0)):
        return 1.0  # BatchNorm's count of batches only sets the momentum of the updates that we drop
    raise InputError(
        f"the module reads a tensor's values in Python (`{func.__name__}`), so it has no one graph to import; "
        "write it as a task's `reference` instead"
    )


def _without_defaults(function: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters if inspect.isfunction(function) else {}
    defaults = [(name, type(parameter.default), parameter.default) for name, parameter in parameters.items()]
    return {key: x for key, x in kwargs.items() if key != "_stacklevel" and (key, type(x), x) not in defaults}
