"""The architectures that we know, and whether a module still computes what its architecture says."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.activations import SiLUActivation
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import output_capturing

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Family:
    causal_lm: type[nn.Module]
    model: type[nn.Module]
    layer: type[nn.Module]
    attention: type[nn.Module]
    mlp: type[nn.Module]
    norm: type[nn.Module]
    rotary: type[nn.Module]
    source: ModuleType
    window_on: str | None  # what has the `sliding_window` that attention is told: "config", "attention" or nothing
    head_norms: bool


def _family(name: str, window_on: str | None = None, head_norms: bool = False) -> Family:
    source = importlib.import_module(f"transformers.models.{name.lower()}.modeling_{name.lower()}")
    parts = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
    causal_lm, model, layer, attention, mlp, norm, rotary = (getattr(source, name + part) for part in parts)
    return Family(causal_lm, model, layer, attention, mlp, norm, rotary, source, window_on, head_norms)


FAMILIES = (
    _family("Llama"),
    _family("Mistral", window_on="config"),
    _family("Qwen2", window_on="attention"),
    _family("Qwen3", window_on="attention", head_norms=True),
)


def cache_argument() -> str | None:
    """The name under which this transformers passes a layer its cache, if we know it. It changed in 5.24."""
    signatures = [inspect.signature(family.layer.forward).parameters for family in FAMILIES]
    return next((name for name in ("cache", "past_key_values") if all(name in some for some in signatures)), None)


def family_of(module: nn.Module) -> Family | None:
    for family in FAMILIES:
        if isinstance(module, (family.causal_lm, family.model, family.layer)):
            return family
    return None


def runs(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether this function is the module's `forward`."""
    return getattr(module.forward, "__func__", None) is forward


def is_stock(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether neither a subclass, the instance nor a patch to the class has given the module another `forward`."""
    return any(runs(module, kind.forward) and kind.forward.__module__ == kind.__module__ for kind in kinds)


def layer_obstacle(layer: Any, family: Family, sharded: bool = False) -> str:
    """Why the fused layer, which calls none of its submodules, would differ from this one; or "" if it would not.

    Before a forward pass, weights may still be `sharded`.
    """
    attention, mlp = layer.self_attn, layer.mlp
    for name, module, kind in (("self_attn", attention, family.attention), ("mlp", mlp, family.mlp)):
        if obstacle := _module_obstacle(name, module, kind):
            return obstacle
    norms = [("input_layernorm", layer.input_layernorm), ("post_attention_layernorm", layer.post_attention_layernorm)]
    if family.head_norms:
        norms += [("q_norm", attention.q_norm), ("k_norm", attention.k_norm)]
    linears = [(name, getattr(attention, name)) for name in ("q_proj", "k_proj", "v_proj", "o_proj")]
    linears += [(name, getattr(mlp, name)) for name in ("gate_proj", "up_proj", "down_proj")]
    for kind, modules in ((family.norm, norms), (nn.Linear, linears)):
        for name, module in modules:
            if obstacle := _module_obstacle(name, module, kind) or weight_obstacle(name, module.weight, sharded):
                return obstacle
    if not family.source.apply_rotary_pos_emb.__module__.startswith(("transformers.", "kernels.")):
        return "`apply_rotary_pos_emb` has been patched"
    if attention.head_dim > 256 or attention.head_dim % 2:
        return f"its heads are {attention.head_dim} wide, not an even number up to 256"
    if any(norm.variance_epsilon != layer.input_layernorm.variance_epsilon for _, norm in norms):
        return "its norms differ in epsilon"
    return _module_obstacle("act_fn", mlp.act_fn, SiLUActivation, nn.SiLU)


def loss_obstacle(model: Any) -> str:
    """Why the model's loss needs its logits, or "" if it does not. FSDP's own hook on each side is no obstacle."""
    if model.loss_function is not ForCausalLMLoss:
        return "the model has its own `loss_function`"
    if _hook_count(model.lm_head) > 2 * isinstance(model.lm_head, FSDPModule):
        return "`lm_head` has hooks"
    return weight_obstacle("lm_head", model.lm_head.weight, sharded=True)


def weight_obstacle(name: str, weight: Tensor, sharded: bool = False) -> str:
    if type(weight) not in (Tensor, nn.Parameter) and not (sharded and type(weight).__name__ == "DTensor"):
        return f"the weight of `{name}` is a {type(weight).__name__}"
    return "" if weight.dtype in DTYPES else f"the weight of `{name}` is {weight.dtype}"


def replacement(name: str, module: nn.Module) -> str:
    if "forward" in vars(module):
        return f"`{name}` has been given another `forward`"
    return f"`{name}` runs the `forward` of {type(module).forward.__module__}.{type(module).__name__}"


def _module_obstacle(name: str, module: nn.Module, *kinds: type[nn.Module]) -> str:
    if not is_stock(module, *kinds):
        return replacement(name, module)
    return f"`{name}` has hooks" if _hook_count(module) else ""


def _hook_count(module: nn.Module) -> int:
    """Transformers leaves hooks behind that act only when attention weights are asked for. Those do not count."""
    after = [hook for hook in module._forward_hooks.values() if hook.__module__ != output_capturing.__name__]
    return len(after) + len(module._forward_pre_hooks) + len(module._backward_hooks) + len(module._backward_pre_hooks)
