"""Finds the parts of a model by its structure: the layers, the norms and patch embeddings beside them, and the head."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from coda_agent.graph.backend.patches import cuts_patches

Named = tuple[str, nn.Module]
_LISTS = (nn.ModuleList, nn.Sequential)


def layers(module: nn.Module, path: str = "") -> Iterator[Named]:
    """The outermost blocks that are entries of a list, or that have a sibling of their own class."""
    classes = Counter(type(child) for child in module._modules.values())
    for name, child in module.named_children():
        name = joined(path, name)
        if (isinstance(module, _LISTS) or classes[type(child)] > 1) and is_block(child) and not _holds_stack(child):
            yield _unwrapped(name, child)
        else:
            yield from layers(child, name)


def parts(model: nn.Module, path: str = "") -> dict[nn.Module, str]:
    """What is compiled: each layer, and each norm or patch embedding that the layers' holder applies beside them."""
    found = {layer: name for name, layer in layers(model)}
    for name, holder in holders(model, found).items():
        beside = {member: joined(name, inner) for inner, member in members(holder) if member not in found}
        found |= {member: at for member, at in beside.items() if _is_norm(member) or _embeds_patches(member)}
    return {part: joined(path, name) for part, name in found.items() if not _is_one_kernel(part)}


def holders(model: nn.Module, found: dict[nn.Module, str]) -> dict[str, nn.Module]:
    """The modules whose own code calls these parts."""
    wanted = {module for name in found.values() for module in _callers(model, name)[-1:]}
    return {name: module for name, module in model.named_modules() if module in wanted}


def members(module: nn.Module, path: str = "") -> Iterator[Named]:
    """The modules that this one's own code calls: its children, and the entries of its containers."""
    for name, child in module._modules.items():
        if child is not None:
            yield from members(child, joined(path, name)) if _is_container(child) else [(joined(path, name), child)]


def blocks(module: nn.Module, path: str) -> Iterator[Named]:
    """The outermost blocks and norms within this module."""
    for name, child in module.named_children():
        name = joined(path, name)
        yield from [(name, child)] if is_block(child) or _is_norm(child) else blocks(child, name)


def head(model: nn.Module) -> Named | None:
    """The module that makes a language model's logits."""
    wanted: Any = None
    if is_pretrained(model) and "labels" in inspect.signature(type(model).forward).parameters:
        with suppress(AttributeError, NotImplementedError):  # as some do that have no head
            wanted = model.get_output_embeddings()  # type: ignore[operator]
    elif not any(map(is_pretrained, model.modules())):
        vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
        linear = [module for _, module in members(model) if isinstance(module, nn.Linear)]
        wanted = next((module for module in reversed(linear) if module.out_features in vocabularies), None)
    return next(((name, module) for name, module in model.named_modules() if module is wanted), None)


def is_block(module: nn.Module) -> bool:
    """Whether it has code of its own, and a matrix in some module within it."""
    inside = (weight for child in module.children() for weight in child.parameters())
    return type(module).forward is not nn.Module.forward and any(weight.ndim > 1 for weight in inside)


def is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


def _is_container(module: nn.Module) -> bool:
    return isinstance(module, (*_LISTS, nn.ModuleDict))


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def _embeds_patches(module: nn.Module) -> bool:
    convolutions = (x for x in module.modules() if isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d))
    sizes = (((x.out_channels, x.in_channels, *x.kernel_size), x) for x in convolutions)
    cuts = any(cuts_patches(shape, x.stride, x.padding, x.dilation, x.groups) for shape, x in sizes)
    return cuts and not any(layers(module))


def _is_one_kernel(module: nn.Module) -> bool:
    """A graph of it would be no faster, and takes longer to call."""
    return type(module).forward in (nn.LayerNorm.forward, nn.RMSNorm.forward)


def _holds_stack(module: nn.Module) -> bool:
    """Whether it is a whole model, or a stage of one. A list of experts is no stack, since they have no norms."""
    for inner in module.modules():
        entries = [entry for entry in inner.children() if is_block(entry)] if isinstance(inner, _LISTS) else []
        alike = len(entries) > 1 and len(set(map(type, entries))) == 1
        if is_pretrained(inner) or (alike and any(map(_is_norm, entries[0].modules()))):
            return True
    return False


def _unwrapped(name: str, module: nn.Module) -> Named:
    """A wrapper, as for activation checkpointing, holds the layer and nothing else."""
    if type(module).__module__.startswith(("torch.distributed", "torch._dynamo")) and len(module._modules) == 1:
        ((inner, child),) = module.named_children()
        return _unwrapped(joined(name, inner), child)
    return name, module


def _callers(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules above this one, but for containers and wrappers."""
    steps = path.split(".")
    above = [model.get_submodule(".".join(steps[:count])) for count in range(len(steps))]
    return [module for module in above if not _is_container(module) and _unwrapped("", module)[1] is module]
