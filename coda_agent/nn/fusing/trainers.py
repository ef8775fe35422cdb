"""Puts our losses beneath TRL's trainers.

TRL gives each model a `forward` that runs the backbone, and then one autograd function from hidden states to
log-probabilities. Every objective and metric is computed from that function's results. A fused model gets a copy of
that `forward` in which the function's global name means ours, so no class or module of TRL's is changed.
`DistillationTrainer` reaches its function from a method, which the trainer gets a copy of in the same way.
"""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch import nn

from coda_agent.errors import InputError
from coda_agent.nn import standins
from coda_agent.nn.fusing import finding, trl_losses

RELEASE = "1.21"  # the names below are private to TRL, and their meanings have changed in most releases
_LOG_PROBS, _DIVERGENCE = "_ChunkedLogProbFunction", "ChunkedDivergenceFunction"
_METHOD, _DISTILLS = "_compute_loss", "_chunked_divergence_loss"  # the first calls the second, and that `_DIVERGENCE`
_ORIGINAL = "_coda_original"  # among a copy's globals: the function that it was made from


def models(trainer: Any) -> list[nn.Module]:
    """The one that is trained, and any that it is compared with. Whatever is no trainer stands for itself."""
    if not _inherits(trainer, "transformers.trainer"):
        return [trainer]
    if trainer.model_init is not None:
        raise InputError("this trainer builds a new model when it starts: call `fuse` on the model in `model_init`")
    found = [trainer.model, getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]
    return list(dict.fromkeys(model for model in found if isinstance(model, nn.Module)))


def install(trainer: Any, loss: bool) -> None:
    """After its models have been fused."""
    remove(trainer)
    if not (loss and _inherits(trainer, "transformers.trainer") and _inherits(trainer, "trl")):
        return
    method = getattr(type(trainer), _METHOD, None)
    if _calls(method, _DISTILLS) and _METHOD not in vars(trainer) and not _other_release():
        distills = _on_our_loss(method.__globals__[_DISTILLS], _DIVERGENCE, trl_losses.divergence)
        setattr(trainer, _METHOD, MethodType(_with_globals(method, {_DISTILLS: distills}), trainer))
    elif any(map(_has_own_loss, models(trainer))):
        cause = _other_release() or "it does not compute its loss in a way that we can replace"
        warnings.warn(f"the loss of {type(trainer).__name__} runs unfused: {cause}", stacklevel=3)


def remove(trainer: Any) -> None:
    if _ORIGINAL in getattr(vars(trainer).get(_METHOD), "__globals__", ()):
        delattr(trainer, _METHOD)


def install_head(model: nn.Module) -> None:
    """If TRL has given this model its head."""
    for forward, assign in _heads(model):
        if not _other_release():
            assign(_on_our_loss(forward, _LOG_PROBS, trl_losses.log_probs))


def remove_head(model: nn.Module) -> None:
    for forward, assign in _heads(model):
        assign(forward.__globals__.get(_ORIGINAL, forward))


def _inherits(x: Any, module: str) -> bool:
    return any(f"{base.__module__}.".startswith(f"{module}.") for base in type(x).__mro__)


def _other_release() -> str:
    version = sys.modules["trl"].__version__
    return "" if version.startswith(f"{RELEASE}.") else f"TRL is {version}, and we follow {RELEASE}"


def _has_own_loss(model: nn.Module) -> bool:
    is_ours = (_ORIGINAL in forward.__globals__ for module in model.modules() for forward, _ in _heads(module))
    return any(map(finding.head, filter(finding.is_pretrained, model.modules()))) and not any(is_ours)


def _calls(function: Any, name: str) -> TypeGuard[FunctionType]:
    return isinstance(function, FunctionType) and name in function.__code__.co_names and name in function.__globals__


def _heads(model: nn.Module) -> Sequence[tuple[FunctionType, Callable[[FunctionType], None]]]:
    """Each place, beneath any wrappers, that holds TRL's `forward` for this model, with the way to change it."""

    def within(holder: Any, seen: set[int]) -> Iterator[Any]:
        for value, assign in standins.kept(holder):
            bound = isinstance(value, MethodType) and value.__self__ is model
            function = value.__func__ if bound else value
            if not assign or not callable(function) or isinstance(function, type | nn.Module) or id(function) in seen:
                continue
            if not _calls(function, _LOG_PROBS):
                yield from within(function, seen | {id(function)})
            else:
                yield function, (lambda new, assign=assign: assign(MethodType(new, model))) if bound else assign

    return list(within(model, set())) if "trl" in sys.modules and finding.is_pretrained(model) else []


def _with_globals(function: FunctionType, changes: dict[str, Any]) -> FunctionType:
    names = function.__globals__ | changes | {_ORIGINAL: function}
    del names["__name__"]  # or Dynamo would look for these names in that module
    copy = FunctionType(function.__code__.replace(), names, None, function.__defaults__, function.__closure__)
    for name in ("__dict__", "__kwdefaults__", "__module__", "__name__", "__qualname__", "__doc__"):
        setattr(copy, name, getattr(function, name))
    return copy


def _on_our_loss(caller: FunctionType, name: str, ours: Callable[..., Any]) -> FunctionType:
    """A copy that calls ours in place of the autograd function of this name, wherever the two compute the same."""

    @torch.compiler.disable
    def apply(*args: Any) -> Any:
        theirs = caller.__globals__[name]
        try:
            trl_losses.require_alike(theirs, ours, args)
            return ours(*args)
        except trl_losses.Unlike as cause:
            warnings.warn(f"TRL's loss runs unfused: {cause}", stacklevel=1)
        return theirs.apply(*args)

    # With the second, TRL drops the masked rows on any device. Otherwise it scores them, with the label 0.
    return _with_globals(caller, {name: SimpleNamespace(apply=apply), "_use_triton": lambda device: True})
