"""The architectures that we know, and whether a module still computes what its architecture says."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.modules import activation, linear
from transformers import activations
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from coda_agent.nn.huggingface import originals
from coda_agent.nn.huggingface.originals import Original, bypass_obstacle, class_obstacle, global_obstacle, hook_count

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LINEAR = Original(linear, "Linear.forward")
HF_SILU, SILU = Original(activations, "SiLUActivation.forward"), Original(activation, "SiLU.forward")
LOSS = Original(loss_utils, "ForCausalLMLoss")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
NORMS = ("input_layernorm", "post_attention_layernorm")


class Family(NamedTuple):
    name: str
    source: ModuleType
    window_on: str | None = None  # what has the `sliding_window` that attention is told: "config" or "attention"
    head_norms: tuple[str, ...] = ()

    def original(self, part: str) -> Original:
        return Original(self.source, f"{self.name}{part}.forward")


FAMILIES = (
    Family("Llama", modeling_llama),
    Family("Mistral", modeling_mistral, window_on="config"),
    Family("Qwen2", modeling_qwen2, window_on="attention"),
    Family("Qwen3", modeling_qwen3, window_on="attention", head_norms=("q_norm", "k_norm")),
)
_BY_FILE = {family.source.__name__: family for family in FAMILIES}


def cache_argument() -> str | None:
    """The name under which this transformers passes a layer its cache, if we know it. It changed in 5.24."""
    codes = [originals.definitions(home)[name][0] for home, name, _ in (f.original("DecoderLayer") for f in FAMILIES)]
    return next((name for name in ("cache", "past_key_values") if all(name in c.co_varnames for c in codes)), None)


def family_of(module: nn.Module, part: str) -> Any:
    """The family whose `part` this module is, or None. It goes by names, since a library may have rebound a class."""
    for base in type(module).__mro__:
        if (family := _BY_FILE.get(base.__module__)) is not None and base.__name__ == family.name + part:
            return family
    return None


def own_obstacle(name: str, module: nn.Module, part: str) -> str:
    """Why the `forward` of this module's class is not that of a family's `part`, such as "RMSNorm"; or "" if it is."""
    if (family := family_of(module, part)) is None:
        return f"`{name}` is a {type(module).__name__}"
    return global_obstacle() or class_obstacle(name, module, family.original(part))


def layer_obstacle(layer: Any, sharded: bool = False) -> str:
    """Why the fused layer, which calls none of its submodules, would differ from this one; or "" if it would not.

    Before a forward pass, weights may still be `sharded`.
    """
    if obstacle := own_obstacle("layer", layer, "DecoderLayer"):
        return obstacle
    family, attention = family_of(layer, "DecoderLayer"), layer.self_attn
    modules, norms = {**attention._modules, **layer.mlp._modules, **layer._modules}, NORMS + family.head_norms
    obstacle = (
        bypass_obstacle(modules, ["self_attn"], family.original("Attention"))
        or bypass_obstacle(modules, ["mlp"], family.original("MLP"))
        or bypass_obstacle(modules, ["act_fn"], SILU if isinstance(modules.get("act_fn"), nn.SiLU) else HF_SILU)
        or bypass_obstacle(modules, norms, family.original("RMSNorm"))
        or bypass_obstacle(modules, PROJECTIONS, LINEAR)
        or _weights_obstacle(modules, norms + PROJECTIONS, sharded)
    )
    if not obstacle and (attention.head_dim > 256 or attention.head_dim % 2):
        return f"its heads are {attention.head_dim} wide, not an even number up to 256"
    if not obstacle and any(modules[name].variance_epsilon != modules[norms[0]].variance_epsilon for name in norms):
        return "its norms differ in epsilon"
    return obstacle


def norm_obstacle(norm: nn.Module, sharded: bool = False) -> str:
    return own_obstacle("norm", norm, "RMSNorm") or _weights_obstacle({"norm": norm}, ["norm"], sharded)


def loss_obstacle(model: Any) -> str:
    """Why the model's loss needs its logits, or "" if it does not. FSDP's own hook on each side is no obstacle."""
    head = model.lm_head
    if obstacle := own_obstacle(type(model).__name__, model, "ForCausalLM") or class_obstacle("lm_head", head, LINEAR):
        return obstacle
    if model.loss_function is not loss_utils.ForCausalLMLoss:
        return "the model has its own `loss_function`"
    if patched := originals.patched_name(LOSS):
        return f"`{patched}` has been patched"
    if hook_count(head) > 2 * isinstance(head, FSDPModule):
        return "`lm_head` has hooks"
    return _weights_obstacle(model._modules, ["lm_head"], sharded=True)


def is_plain(tensor: Tensor, sharded: bool = False) -> bool:
    """Whether our kernels take it. A subclass may give PyTorch's functions another meaning."""
    kind = type(tensor)
    return (kind in (nn.Parameter, Tensor) or (sharded and kind.__name__ == "DTensor")) and tensor.dtype in DTYPES


def _weights_obstacle(modules: Mapping[str, Any], names: Sequence[str], sharded: bool) -> str:
    for name in names:
        # A module's own lookup is slow, but only that finds a weight which is no parameter, as a replica's are not.
        module = modules[name]
        for weight in module._parameters.values() if "weight" in module._parameters else [module.weight]:
            if weight is not None and not is_plain(weight, sharded):
                return f"a weight of `{name}` is a {type(weight).__name__} of {weight.dtype}"
    return ""
