"""The reference in fp64, with its own casts lifted: the algebra that it stands for, free of rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from coda_agent.tasks.inputs import Argument
from coda_agent.tasks.model import Task

_NARROWING = (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16)
_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)


def widen(task: Task, arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    """Copies of the arguments, with the floats in fp64.

    A backward task's saved outputs are computed again in fp64, so that reading one and recomputing it agree.
    """
    wide = [_wide_copy(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    if task.backward and task.saved:
        count = len(task.declared)
        with _lifted(task.dtype):
            wide[count : count + len(task.saved)] = task.backward.forward(wide[:count])[0]
    return tuple(wide)


def exact(task: Task, arguments: Sequence[Argument]) -> tuple[torch.Tensor, ...]:
    """The reference's outputs in fp64. The arguments are left as they are."""
    wide = widen(task, arguments)
    with _lifted(task.dtype):
        return task.backward.differentiate(wide)[0] if task.backward else task.code.outputs(*wide)


def _wide_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Of a quantized weight, its value."""
    return tensor.detach().to(_wide(tensor.dtype), copy=True)


def _wide(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return value


class _LiftCasts(TorchFunctionMode):
    """Every float tensor and dtype that reaches PyTorch becomes fp64. Autocast leaves fp64 alone."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.view:  # its dtype argument reinterprets bits, and is no cast
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(_wide, (args, kwargs or {}))
        kwargs.pop("out_dtype", None)
        if func in _NARROWING:
            func = torch.Tensor.double
        if func in _RMS_NORMS and kwargs.get("eps", args[3] if len(args) > 3 else None) is None:
            # The default is the epsilon of the dtype that PyTorch computes in, which is fp32 for all of ours.
            args, kwargs = args[:3], kwargs | {"eps": torch.finfo(torch.float32).eps}
        return func(*args, **kwargs)


@contextmanager
def _lifted(working: torch.dtype) -> Iterator[None]:
    default, finfo = torch.get_default_dtype(), torch.finfo
    torch.set_default_dtype(torch.float64)
    # `torch.finfo(x.dtype).eps` is a constant of the algebra, and must not follow x to fp64.
    vars(torch)["finfo"] = lambda dtype=default: finfo(working if dtype == torch.float64 else dtype)
    try:
        with _LiftCasts():
            yield
    finally:
        vars(torch)["finfo"] = finfo
        torch.set_default_dtype(default)
