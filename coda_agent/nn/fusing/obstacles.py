"""What keeps a part from being fused, because it would see, and may change, the steps that we fuse away."""

import inspect
import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# Its hooks stay on a model once any output has been asked for, and collect only during a call that asks.
_COLLECTING = "transformers.utils.output_capturing"
_KINDS = ("forward_pre", "forward", "backward_pre", "backward")
_hook_tables = operator.itemgetter(*[f"_{kind}_hooks" for kind in _KINDS])
_global_hook_tables = operator.itemgetter(*[f"_global_{kind}_hooks" for kind in _KINDS])


def anywhere(arguments: Sequence[Any]) -> str:
    """Why no part can be fused in a call with these arguments, or "" if any can."""
    first = next((x for x in arguments if isinstance(x, Tensor)), None)
    if first is not None and (first.dtype == torch.float64 or first.is_meta):
        return "its input is on the meta device" if first.is_meta else "its input is of torch.float64"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return "a transform or a tracer of PyTorch's is active"
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        modes = [mode for mode in _get_current_dispatch_mode_stack() if not mode.ignore_compile_internals()]
        modes += [x for x in torch.overrides._get_current_function_mode_stack() if type(x) is not DeviceContext]
        if modes:
            return f"the mode {type(modes[0]).__name__} is active"
    return "a global module hook is registered" if any(_global_hook_tables(vars(every_module))) else ""


class Patched(Exception):
    """A function of PyTorch's has been wrapped."""


def refuse_patched(graph_module: fx.GraphModule) -> None:
    """Dynamo traces through a wrapper, and its graph then calls the wrapped function by name, so it would run twice."""
    for node, library in itertools.product(graph_module.graph.nodes, (torch, F)):
        if node.op == "call_function" and getattr(node.target, "__module__", None) == library.__name__:
            current = vars(library).get(node.target.__name__, node.target)
            home = getattr(current, "__globals__", {}).get("__name__", "")
            if current is not node.target and home.partition(".")[0] != "torch":
                raise Patched(f"`{library.__name__}.{node.target.__name__}` has been patched")


def hooked(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return [*itertools.compress(modules, map(any, map(_hook_tables, map(vars, modules))))]


def hooks(module: nn.Module) -> list[Any]:
    """Those that would do something in this call."""
    return [hook for table in _hook_tables(vars(module)) for hook in table.values() if not _is_idle(hook)]


def of_hooks(part: nn.Module, hooked: Sequence[nn.Module]) -> str:
    for module in hooked:
        if found := hooks(module):
            name = next(name for name, inner in part.named_modules() if inner is module)
            asked = all(getattr(hook, "__module__", None) == _COLLECTING for hook in found)
            return f"an output of `{name}` was asked for" if asked else f"`{name}` has hooks"
    return ""


@contextmanager
def without_hooks(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Dynamo cannot trace even an idle hook of transformers'."""
    tables = [module._forward_hooks for module in modules]
    try:
        for module in modules:
            vars(module)["_forward_hooks"] = type(module._forward_hooks)()
        yield
    finally:
        for module, table in zip(modules, tables, strict=True):
            vars(module)["_forward_hooks"] = table


def _is_idle(hook: Any) -> bool:
    if getattr(hook, "__module__", None) != _COLLECTING:
        return False
    if not (asked := sys.modules[_COLLECTING]._active_collector.get()):
        return True
    key = inspect.getclosurevars(hook).nonlocals.get("key")
    return key is not None and key not in asked
