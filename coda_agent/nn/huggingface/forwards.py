"""The stand-ins for a model's `forward` methods.

Each keeps its module's inputs and outputs and reads only that module's own weights, so that whatever wraps a module
(FSDP, gradient checkpointing, hooks, a compiler) works as before. Each checks on every call that it still computes what
the original would, since adapters, hooks and patches may arrive after `fuse`.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from coda_agent.nn import standins
from coda_agent.nn.deferred import DeferredLinear
from coda_agent.nn.halves import AfterAttention, BeforeAttention
from coda_agent.nn.huggingface import families, rope
from coda_agent.nn.huggingface.families import Family, family_of
from coda_agent.nn.launching import product_dtype
from coda_agent.nn.layers import after_attention, before_attention, rms_norm
from coda_agent.nn.loss import Options, divided_loss
from coda_agent.nn.standins import STATE, Forward, stand_in, steps_aside

CACHE = families.cache_argument() or "past_key_values"
# Gradient checkpointing is done either around a layer's `forward` or, in later versions, by the one that we replace.
FORWARD_CHECKPOINTS = "__call__" not in vars(GradientCheckpointingLayer)


@stand_in(families.layer_obstacle)
def layer_forward(
    self: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    use_cache: bool | None = False,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> Tensor | None:
    attention, cache = self.self_attn, kwargs.pop(CACHE, past_key_values)
    kwargs = {**kwargs, "position_ids": position_ids, "use_cache": use_cache}
    wants_weights = kwargs.get("output_attentions", attention.config.output_attentions)
    obstacle = "attention weights were asked for" if wants_weights else ""
    if steps_aside(self, obstacle or rope.obstacle(self, position_embeddings, hidden_states)):
        return None
    fused = partial(_fused_layer, self, attention_mask, position_embeddings)
    if FORWARD_CHECKPOINTS and self.gradient_checkpointing and self.training and torch.is_grad_enabled():
        # No cache, since the second run would write to it again.
        return self._gradient_checkpointing_func(partial(fused, None, {**kwargs, "use_cache": False}), hidden_states)
    return fused(cache, kwargs, hidden_states)


def _fused_layer(self: Any, mask: Any, tables: Any, cache: Any, kwargs: dict[str, Any], hidden: Tensor) -> Tensor:
    family, attention, mlp, norm = family_of(self, "DecoderLayer"), self.self_attn, self.mlp, self.input_layernorm
    q, k, v, out = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    head_gains = [getattr(attention, name).weight for name in family.head_norms]
    before = BeforeAttention(norm.weight, q.weight, k.weight, v.weight, q.bias, k.bias, v.bias, *head_gains)
    gain, gate, up, down = self.post_attention_layernorm.weight, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    after = AfterAttention(
        out.weight, gain, gate.weight, up.weight, down.weight, out.bias, gate.bias, up.bias, down.bias
    )
    cos, sin = (table[..., : attention.head_dim // 2] for table in tables)  # the other half repeats it

    stream, queries, keys, values = before_attention(hidden, before, cos, sin, norm.variance_epsilon)
    if cache is not None:
        shared = {"kwargs": kwargs} if CACHE == "cache" else {}  # a paged cache edits attention's arguments
        keys, values = cache.update(keys, values, attention.layer_idx, **shared)
    attended = _attend(family, attention, queries, keys, values, mask, **kwargs)
    return after_attention(attended.flatten(2), stream, after, norm.variance_epsilon)


def _attend(family: Family, attention: Any, *tensors: Tensor | None, **kwargs: Any) -> Tensor:
    if family.window_on:
        holder = attention.config if family.window_on == "config" else attention
        kwargs["sliding_window"] = getattr(holder, "sliding_window", None)
    eager = family.source.eager_attention_forward
    attend = family.source.ALL_ATTENTION_FUNCTIONS.get_interface(attention.config._attn_implementation, eager)
    dropout = attention.attention_dropout if attention.training else 0.0
    return attend(attention, *tensors, dropout=dropout, scaling=attention.scaling, **kwargs)[0]


@stand_in(families.norm_obstacle)
def norm_forward(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)


@stand_in()
def decoder_forward(self: nn.Module, *args: Any, **kwargs: Any) -> None:
    _adopt_parts(self)


vars(decoder_forward)["__signature__"] = inspect.signature(families.FAMILIES[0].source.LlamaModel.forward)


@stand_in()
def head_forward(self: Any, *args: Any, coda_use_weights: Any = None, **kwargs: Any) -> Any:
    """FSDP gathers a head's weights only for a call of the head itself, so the loss is computed within one."""
    return None if coda_use_weights is None else coda_use_weights(*args, self.weight, self.bias)


@stand_in()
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
    _adopt_parts(self)
    # Trainer, which passes this count, does not say whether it or its subclass will read the logits.
    count = kwargs.get("num_items_in_batch")
    defers = count is not None and not torch.compiler.is_compiling()
    wants_logits = not (self.training or defers) or isinstance(logits_to_keep, Tensor) or logits_to_keep != 0
    if labels is None or wants_logits or steps_aside(self, loss_obstacle(self)):
        return None

    return_dict = kwargs.pop("return_dict", None)
    cache = {CACHE: kwargs.pop(CACHE, past_key_values), "use_cache": use_cache}
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    outputs = self.model(**inputs, inputs_embeds=inputs_embeds, **cache, **kwargs, return_dict=True)
    hidden, targets = outputs.last_hidden_state, kwargs.get("shift_labels")
    ignore_index = kwargs.get("ignore_index", -100)
    if targets is None:
        targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]

    def with_weights(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, list[Any]]:
        """The loss, and what deferred logits need. Those are copies: FSDP frees weights, and optimizers change them."""
        flat = targets.reshape(hidden.shape[:-1]).to(hidden.device)
        loss = divided_loss(hidden, weight, flat, bias, count, Options(ignore_index))
        return loss, [x if x is None else x.to(product_dtype(x), copy=True) for x in (hidden, weight, bias) if defers]

    loss, operands = self.lm_head(hidden, coda_use_weights=with_weights)
    logits = DeferredLinear.apply(*operands) if defers else None
    if logits is not None:
        logits.product.bypassed = True
    passed = {name: getattr(outputs, name) for name in (CACHE, "hidden_states", "attentions")}
    if self.config.return_dict if return_dict is None else return_dict:
        return CausalLMOutputWithPast(loss=loss, logits=logits, **passed)
    return loss, logits, *[value for value in passed.values() if value is not None]


def loss_obstacle(model: Any) -> str:
    # A wrapper around the head expects logits of it.
    ours = standins.runs(model.lm_head, head_forward) and getattr(model.lm_head, STATE, None) is not None
    return families.loss_obstacle(model) or ("" if ours else "`lm_head` has been given another `forward`")


def parts(model: Any) -> Iterator[tuple[str, nn.Module, Forward]]:
    """What a decoder, or a language model around one, directly holds that has a stand-in; each with its path."""
    if family_of(model, "ForCausalLM"):
        yield "lm_head", model.lm_head, head_forward
        if family_of(model.model, "Model"):
            yield "model", model.model, decoder_forward
        return
    yield "rotary_emb", model.rotary_emb, rope.rotary_forward
    for index, entry in enumerate(model.layers):
        # A wrapper, as for activation checkpointing, holds the layer and calls it.
        inside = entry.named_modules(prefix=f"layers.{index}")
        layers = ((path, inner, layer_forward) for path, inner in inside if family_of(inner, "DecoderLayer"))
        yield next(layers, (f"layers.{index}", entry, layer_forward))
    yield "norm", model.norm, norm_forward


def _adopt_parts(model: nn.Module) -> None:
    """Fuse any part that has taken another's place since `fuse`, or that has been given its class's `forward` back."""
    for path, part, forward in () if torch.compiler.is_compiling() else parts(model):
        if STATE not in vars(part) or (vars(part)[STATE] and standins.runs(part, type(part).forward)):
            standins.install(part, forward, f"{getattr(model, STATE)[0]}.{path}".removeprefix("."))
