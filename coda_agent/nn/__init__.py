"""Training on our kernels: the pieces of a Llama-style model, and Hugging Face models fused in place."""

from typing import TypeVar

import torch

from coda_agent.nn.halves import AfterAttention, BeforeAttention
from coda_agent.nn.layers import after_attention, before_attention, block, rms_norm
from coda_agent.nn.loss import linear_cross_entropy
from coda_agent.primitives.dropout import dropout

__all__ = [
    "AfterAttention",
    "BeforeAttention",
    "after_attention",
    "before_attention",
    "block",
    "dropout",
    "fuse",
    "linear_cross_entropy",
    "rms_norm",
    "unfuse",
]

_Model = TypeVar("_Model", bound=torch.nn.Module)


def fuse(model: _Model, *, loss: bool = True) -> _Model:
    """Run this Llama, Mistral, Qwen2 or Qwen3 on our kernels. Its modules, parameters and class stay as they are.

    In training mode, a call with labels then returns no logits, unless `loss=False`. Under `Trainer` they are computed
    if they are read. A part that cannot be fused, now or after a change, runs its own code and is named in a warning.
    """
    from coda_agent.nn.huggingface import patching  # here, since transformers is optional

    patching.fuse(model, loss)
    return model


def unfuse(model: _Model) -> _Model:
    """Undo `fuse`."""
    from coda_agent.nn.huggingface import patching

    patching.unfuse(model)
    return model
