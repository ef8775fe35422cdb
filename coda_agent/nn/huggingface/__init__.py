"""Llama, Mistral, Qwen2 and Qwen3 on the composed block. Only `nn.fuse` imports this, and `fusing` can replace it."""

from transformers.utils.versions import require_version

require_version("transformers>=5.17", "coda_agent.nn.fuse follows that version's decoder layers.")
