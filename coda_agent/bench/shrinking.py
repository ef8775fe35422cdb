"""Makes a tiny model of any type that transformers has, from its default configuration."""

import re
from typing import Any

import torch
import transformers

from coda_agent.errors import InputError

VOCABULARY, MOST_WEIGHTS = 128, 20_000_000
# The most that a size may be, by the first pattern that its whole name matches.
_MOST = {
    r"(.*_)?vocab_size(_per_layer_input|_base)?": VOCABULARY,
    r"(num|n)_(hidden_|decoder_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
    r"rotary_dim": 8,
    r"qk_head_dim|mamba_d_head": 32,
    r".*(head_dim|head_size|d_head|d_state)|d_kv|kv_channels|state_size|query_pre_attn_scalar": 16,
    r".*(key_value|kv|key)_heads": 2,
    r".*heads|n_head": 4,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|d_inner|dff|dim_ff": 96,
    r".*(hidden_size|embed_dim|embedding_size|embedding_dim).*|d_model|n_embd|emb_dim|lru_width": 64,
    r".*rank": 16,
    r".*experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r".*experts": 4,
    r".*_layer_period": 2,
    r".*_layer_offset|n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"sliding_window(_size)?|window_size|.*chunk_size": 8,
    r"max_position_embeddings|n_positions": 4096,
}


def tiny_model(model_type: str) -> Any:
    """In training mode, with no dropout, and with random weights that are large enough for every term to show."""
    configuration = _shrunk(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(configuration).num_parameters()
    if count > MOST_WEIGHTS:
        raise InputError(f"it still has {count:,} weights when shrunk")
    model = transformers.AutoModelForCausalLM.from_config(configuration, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1)
    return model.train()


def _shrunk(configuration: Any) -> Any:
    fields = {name: value for name, value in vars(configuration).items() if not name.startswith("_")}
    depth = getattr(configuration, "num_hidden_layers", None)
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == depth}
    # The first two layers stay, and the first of each other kind.
    kinds = list(zip(*[value for value in lists.values() if len(set(map(str, value))) <= 4], strict=True))
    kept = [at for at, kind in enumerate(kinds) if at < 2 or kind not in kinds[:at]]
    changed = {name: _smaller(name, value) for name, value in fields.items()}
    if lists:
        changed |= {name: [_smaller(name, value[at]) for at in kept or (0, 1)] for name, value in lists.items()}
        changed[configuration.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(kept) or 2
    if (heads := fields.get("num_attention_heads")) and fields.get("num_key_value_heads") == heads:
        changed["num_key_value_heads"] = changed["num_attention_heads"]
    if "is_decoder" in fields:
        changed["is_decoder"] = True
    return type(configuration)(**{name: value for name, value in changed.items() if value is not fields.get(name)})


def _smaller(name: str, value: Any) -> Any:
    if isinstance(value, transformers.PreTrainedConfig):
        return _shrunk(value)
    if type(value) in (int, float) and re.search("dropout|pdrop|layerdrop|drop_path|jitter", name):
        return type(value)(0)
    if name.endswith(("token_id", "token_index")) and value is not None:
        return value if isinstance(value, int) and value < 8 else 1 if "eos" in name or "pad" in name else 7
    most = next((most for pattern, most in _MOST.items() if re.fullmatch(pattern, name)), None)
    if value is None and name in ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"):
        return most  # which some defaults leave for a checkpoint to give
    return min(value, most) if most and type(value) is int else value
