"""The `forward` methods that fused modules are given.

Each keeps its module's inputs and outputs and reads only that module's own weights, so that whatever wraps a module
(FSDP, gradient checkpointing, hooks, a compiler) works as before. Each checks on every call that it still computes what
the original would, since adapters and hooks may arrive after `fuse`.
"""

import warnings
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from coda_agent.nn.halves import AfterAttention, BeforeAttention
from coda_agent.nn.huggingface import families
from coda_agent.nn.huggingface.families import Family
from coda_agent.nn.layers import after_attention, before_attention, rms_norm
from coda_agent.nn.loss import Options, divided_loss, linear_cross_entropy

CACHE = families.cache_argument() or "past_key_values"
# Gradient checkpointing is done either around a layer's `forward` or, in later versions, by the one that we replace.
FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


def layer_forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    use_cache: bool | None = False,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Tensor:
    family = families.family_of(self)
    assert family is not None
    cache = kwargs.pop(CACHE, past_key_values)
    kwargs = {**kwargs, "position_ids": position_ids, "use_cache": use_cache}
    if obstacle := families.layer_obstacle(self, family) or _call_obstacle(
        self.self_attn, position_embeddings[0], kwargs
    ):
        _warn(f"a {family.layer.__name__} runs unfused: {obstacle}")
        passed = {CACHE: cache, "position_embeddings": position_embeddings, **kwargs}
        return type(self).forward(self, hidden_states, attention_mask=attention_mask, **passed)
    fused = partial(_fused_layer, self, family, attention_mask, position_embeddings)
    if FORWARD_CHECKPOINTS and self.gradient_checkpointing and self.training and torch.is_grad_enabled():
        # No cache, since the second run would write to it again.
        return self._gradient_checkpointing_func(partial(fused, None, {**kwargs, "use_cache": False}), hidden_states)
    return fused(cache, kwargs, hidden_states)


def _fused_layer(
    self: Any, family: Family, attention_mask: Tensor | None, position_embeddings: Any,
    cache: Any, kwargs: dict[str, Any], hidden_states: Tensor,
) -> Tensor:  # fmt: skip
    attention, mlp = self.self_attn, self.mlp
    q, k, v, out = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    head_gains = (attention.q_norm.weight, attention.k_norm.weight) if family.head_norms else ()
    before = BeforeAttention(
        self.input_layernorm.weight, q.weight, k.weight, v.weight, q.bias, k.bias, v.bias, *head_gains
    )
    gain, gate, up, down = self.post_attention_layernorm.weight, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    after = AfterAttention(
        out.weight, gain, gate.weight, up.weight, down.weight, out.bias, gate.bias, up.bias, down.bias
    )
    cos, sin = (table[..., : attention.head_dim // 2] for table in position_embeddings)  # the other half repeats it
    eps = self.input_layernorm.variance_epsilon

    stream, queries, keys, values = before_attention(hidden_states, before, cos, sin, eps)
    if cache is not None:
        shared = {"kwargs": kwargs} if CACHE == "cache" else {}  # a paged cache edits attention's arguments
        keys, values = cache.update(keys, values, attention.layer_idx, **shared)
    attended = _attend(family, attention, queries, keys, values, attention_mask, **kwargs)
    return after_attention(attended.flatten(2), stream, after, eps)


def _call_obstacle(attention: Any, cos: Tensor, kwargs: dict[str, Any]) -> str:
    if kwargs.get("output_attentions", attention.config.output_attentions):
        return "attention weights were asked for"
    if cos.shape[-1] != attention.head_dim:
        return "its RoPE tables are not as wide as its heads"
    return "its RoPE tables are trained" if cos.requires_grad else ""


def _attend(family: Family, attention: Any, *tensors: Tensor | None, **kwargs: Any) -> Tensor:
    if family.window_on:
        holder = attention.config if family.window_on == "config" else attention
        kwargs["sliding_window"] = getattr(holder, "sliding_window", None)
    eager = family.source.eager_attention_forward
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, eager)
    dropout = attention.attention_dropout if attention.training else 0.0
    return attend(attention, *tensors, dropout=dropout, scaling=attention.scaling, **kwargs)[0]


def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    if obstacle := families.weight_obstacle("norm", self.weight):
        _warn(f"the last norm runs unfused: {obstacle}")
        return type(self).forward(self, hidden_states)
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)


def head_forward(
    self: Any, input: Tensor, labels: Tensor | None = None, ignore_index: int = -100, count: Tensor | int | None = None
) -> Tensor:
    """The logits or, given labels, the loss. FSDP gathers a head's weight only for a call of the head itself."""
    if labels is None:
        return F.linear(input, self.weight, self.bias)
    arguments = (input, self.weight, labels.to(input.device), self.bias)
    if count is None:
        return linear_cross_entropy(*arguments, ignore_index=ignore_index)
    return divided_loss(
        *arguments, count.to(input.device) if isinstance(count, Tensor) else count, Options(ignore_index)
    )


def causal_lm_forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    inputs = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        CACHE: kwargs.pop(CACHE, past_key_values),
        "inputs_embeds": inputs_embeds,
        "use_cache": use_cache,
    }
    wants_logits = not self.training or isinstance(logits_to_keep, Tensor) or logits_to_keep != 0
    if labels is None or wants_logits or not _loss_is_fused(self):
        return type(self).forward(self, **inputs, labels=labels, logits_to_keep=logits_to_keep, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    outputs = self.model(**inputs, **kwargs, return_dict=True)
    hidden, count = outputs.last_hidden_state, kwargs.get("num_items_in_batch")
    ignore_index, targets = kwargs.get("ignore_index", -100), kwargs.get("shift_labels")
    if targets is None:
        targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    loss = self.lm_head(hidden, targets.reshape(hidden.shape[:-1]), ignore_index=ignore_index, count=count)
    passed = {name: getattr(outputs, name) for name in (CACHE, "hidden_states", "attentions")}
    output = CausalLMOutputWithPast(loss=loss, **passed)
    if self.config.return_dict if return_dict is None else return_dict:
        return output
    return (loss, None, *output.to_tuple()[1:])  # the logits' place is kept


def _loss_is_fused(model: Any) -> bool:
    if not families.runs(model.lm_head, head_forward):
        # After `unfuse`, a wrapper such as Accelerate's may still lead here. That needs no warning.
        if families.runs(model, causal_lm_forward) or not families.is_stock(model.lm_head, torch.nn.Linear):
            _warn("the loss runs unfused: `lm_head` was replaced after `fuse`")
        return False
    if obstacle := families.loss_obstacle(model):
        _warn(f"the loss runs unfused: {obstacle}")
    return not obstacle


def _warn(message: str) -> None:
    if not torch.compiler.is_compiling():  # a warning would break the graph
        warnings.warn(message, stacklevel=2)
