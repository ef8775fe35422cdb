"""The reference in fp64, with its own casts lifted: the algebra that it stands for, free of rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from coda_agent.tasks.inputs import Argument
from coda_agent.tasks.model import Task
from coda_agent.tasks.traits import finfo_of, traits

_NARROWING = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_RMS_NORMS = (torch.rms_norm, torch.nn.functional.rms_norm)


def widen(task: Task, arguments: Sequence[Argument], dtype: torch.dtype = torch.float64) -> tuple[Argument, ...]:
    """Copies of the arguments, with the floats in `dtype`. Of a quantized weight, its value.

    A backward task's saved outputs are computed again in it, so that reading one and recomputing it agree.
    """
    wide = [
        x.detach().to(dtype if x.is_floating_point() else x.dtype, copy=True) if isinstance(x, Tensor) else x
        for x in arguments
    ]
    if task.backward and task.saved:
        count = len(task.declared)
        with _lifted(task, dtype):
            wide[count : count + len(task.saved)] = task.backward.forward(wide[:count])[0]
    return tuple(wide)


def exact(task: Task, arguments: Sequence[Argument]) -> tuple[Tensor, ...]:
    """The reference's outputs in fp64. The arguments are left as they are."""
    results = exact_results(task, arguments)
    return results[: len(results) - len(traits(task).written)]


def exact_results(task: Task, arguments: Sequence[Argument], dtype: torch.dtype = torch.float64) -> tuple[Tensor, ...]:
    """The outputs, and then the inputs that the reference writes to, as it leaves them. All is done in `dtype`."""
    wide = widen(task, arguments, dtype)
    with _lifted(task, dtype):
        outputs = task.backward.differentiate(wide)[0] if task.backward else task.code.outputs(*wide)
    results = (*outputs, *(torch.as_tensor(wide[index]) for index in traits(task).written))
    return tuple(x.detach().double() if x.is_floating_point() else x for x in results)


def exact_gradients(task: Task, arguments: Sequence[Argument]) -> tuple[Sequence[Tensor], dict[int, Tensor]]:
    """Of the `differentiable` inputs, in fp64; and the random gradients of the results from which they follow."""
    wide: list[Any] = list(widen(task, arguments))
    leaves = [wide[at].requires_grad_() for at in task.differentiable]
    with torch.enable_grad():
        wide = [x.clone() if isinstance(x, Tensor) else x for x in wide]  # no leaf may be written
        with _lifted(task, torch.float64):
            results = (*task.code.outputs(*wide), *(wide[at] for at in traits(task).written))
        generator = torch.Generator().manual_seed(0)
        floats = {at: x for at, x in enumerate(results) if x.is_floating_point()}
        upstream = {at: torch.randn(x.shape, generator=generator).double() * x.isfinite() for at, x in floats.items()}
        total = sum(((x * upstream[at]).sum() for at, x in floats.items()), torch.zeros((), requires_grad=True))
    return torch.autograd.grad(total, leaves, materialize_grads=True), upstream


class _LiftCasts(TorchFunctionMode):
    """Every float tensor and dtype that reaches PyTorch becomes `dtype`, unless it is kept. Autocast leaves fp64 be."""

    def __init__(self, kept: frozenset[torch.dtype], dtype: torch.dtype) -> None:
        super().__init__()
        self._kept, self._dtype = kept, dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view:  # its dtype argument reinterprets bits, and is no cast
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(self._wide, (args, kwargs or {}))
        kwargs.pop("out_dtype", None)
        if kwargs.get("label_smoothing", 0) < 0:  # PyTorch documents this range, and checks only its other end
            raise ValueError("label_smoothing must be between 0 and 1")
        if func in _NARROWING and _NARROWING[func] not in self._kept:
            func = Tensor.double if self._dtype == torch.float64 else Tensor.float
        if func in _RMS_NORMS and kwargs.get("eps", args[3] if len(args) > 3 else None) is None:
            # The default is the epsilon of the dtype that PyTorch computes in, which is fp32 for all of ours.
            args, kwargs = args[:3], kwargs | {"eps": torch.finfo(torch.float32).eps}
        return func(*args, **kwargs)

    def _wide(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point and value not in self._kept:
            return self._dtype
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype not in self._kept:
            return value.to(self._dtype)
        return value


@contextmanager
def _lifted(task: Task, wide: torch.dtype) -> Iterator[None]:
    default, seen = torch.get_default_dtype(), traits(task)
    # `torch.finfo(x.dtype).eps` is a constant of the algebra, and must not follow x to fp64.
    unlifted = finfo_of(lambda place, dtype: seen.finfos.get(place, task.dtype) if dtype == wide else dtype)
    try:
        with unlifted, _LiftCasts(seen.kept, wide):
            torch.set_default_dtype(wide)
            yield
    finally:
        torch.set_default_dtype(default)
