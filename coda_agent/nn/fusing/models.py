"""Gives a model's modules their stand-ins, and takes them back. No class is changed."""

import warnings
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from coda_agent.errors import InputError
from coda_agent.graph.library import Library
from coda_agent.nn import standins
from coda_agent.nn.fusing import finding, heads, outer, parts, trainers
from coda_agent.nn.fusing.options import OPTIONS, Options, options_of, set_options
from coda_agent.nn.standins import STATE

HAD_HUB_KERNELS = "_coda_had_hub_kernels"


def checked(model: nn.Module, loss: bool, library: str | Path | None, precision: str | None) -> Options:
    """Raises InputError for whatever `fuse` cannot do, before anything is changed."""
    if precision is not None:
        raise InputError(f"there is no precision {precision!r}: leave it out, and the model runs in its own dtypes")
    if not isinstance(model, nn.Module) or not any(finding.layers(model)):
        raise InputError(
            f"cannot fuse a {type(model).__name__}: it is neither a trainer nor a module that holds a list of layers. "
            'For any other module or function, use torch.compile(model, backend="coda")'
        )
    if library is None:
        return Options(loss, None)
    return Options(loss, str(Path(library).expanduser().resolve()), hash(Library.open(library).digest))


def _clear(model: nn.Module) -> None:
    """Take out any stand-ins, and any kernels from the Hub, which take the norms' `forward` at every change of mode."""
    _remove(model)
    for module in model.modules():
        if getattr(module, "use_kernels", False) and hasattr(type(module), "reset_kernels"):
            vars(module)[HAD_HUB_KERNELS] = cast(Any, module).reset_kernels()


def fuse(model: nn.Module, options: Options) -> None:
    _clear(model)
    holders = finding.holders(model, finding.parts(model))
    holders |= {name: module for name, module in model.named_modules() if finding.is_pretrained(module)}
    holders |= {"": model} if finding.head(model) else {}
    for name, holder in holders.items():
        configuration = getattr(holder, "config", None)
        set_options(holder, options._replace(kind=hash((options.kind, repr(configuration)))))
        installed = standins.install(holder, _holder_forward, name)
        if not installed and options.loss and finding.head(holder):
            _warn_left(f"the loss of {name or type(holder).__name__}", holder)
        if options.loss:
            trainers.install_head(holder)
    for holder in reversed(holders.values()):  # the innermost first, so that a part gets its own holder's options
        _adopt(holder)
    for name, part in finding.layers(model):  # those of a bare list, which has no holder
        if STATE not in vars(part):
            parts.install(part, name, options)


def unfuse(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"cannot unfuse a {type(model).__name__}: it is neither a trainer nor a module")
    path = vars(model).get(STATE)
    _remove(model)
    for module in model.modules():
        if vars(module).pop(HAD_HUB_KERNELS, False):
            cast(Any, module).set_use_kernels(True)
    if path:  # or the model that holds it would take it for a replacement, and fuse it again
        vars(model)[STATE] = None


def _remove(model: nn.Module) -> None:
    for module in model.modules():
        standins.remove(module)
        trainers.remove_head(module)
        for name in (OPTIONS, heads.HEAD, parts.INNER):
            vars(module).pop(name, None)


@outer.only_inlined
def _holder_forward(holder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling() and _has_newcomers(holder):
        _adopt(holder)
    if getattr(holder, heads.HEAD, None) is None:
        return type(holder).forward(holder, *args, **kwargs)
    return heads.with_chunked_loss(holder, args, kwargs)


def _has_newcomers(holder: nn.Module) -> bool:
    watched = [member for _, member in finding.members(holder)]
    watched += heads.lineage(holder)[-1:] if heads.HEAD in vars(holder) else []
    return any(STATE not in vars(module) or _is_restored(module) for module in watched)


def _is_restored(module: nn.Module) -> bool:
    """Whether something has given a fused module its class's `forward` back."""
    return vars(module).get(STATE) is not None and standins.runs(module, type(module).forward)


def _adopt(holder: nn.Module) -> None:
    """Fuse each part that is not fused yet, such as one that has taken another's place."""
    options, path = options_of(holder), vars(holder)[STATE]
    for part, name in finding.parts(holder, path).items():
        if (STATE not in vars(part) or _is_restored(part)) and not parts.install(part, name, options):
            _warn_left(name, part)
    if options.loss:
        heads.install(holder, path)
    for _, member in finding.members(holder):
        vars(member).setdefault(STATE, None)


def _warn_left(name: str, module: nn.Module) -> None:
    warnings.warn(f"left {name} unfused: a {type(module).__name__} has been given another `forward`", stacklevel=2)
