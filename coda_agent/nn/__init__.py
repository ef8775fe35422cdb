"""Training on our kernels: any model fused in place, and the pieces of a Llama-style model."""

from pathlib import Path
from typing import TypeVar

from coda_agent.nn.halves import AfterAttention, BeforeAttention
from coda_agent.nn.layers import after_attention, before_attention, block, rms_norm
from coda_agent.nn.loss import linear_cross_entropy, linear_kl, linear_log_probs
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
    "linear_kl",
    "linear_log_probs",
    "rms_norm",
    "unfuse",
]

_Model = TypeVar("_Model")  # a module, or a trainer


def fuse(model: _Model, loss: bool = True, library: str | Path | None = None, precision: str | None = None) -> _Model:
    """Run this model's layers and its loss on our kernels. Its modules, parameters and class stay as they are.

    In training mode, a call with labels then returns no logits, unless `loss=False`. Under `Trainer` they are computed
    if they are read. A part that cannot be fused, now or after a change, runs its own code and is named in a warning.
    `library` is a folder that `coda-agent optimize` has written.

    Given a trainer of transformers or TRL, it fuses the trainer's models, and puts our losses beneath TRL's objectives.
    """
    from coda_agent.nn import fusing  # here, since Dynamo is slow to import

    if isinstance(loss, str | Path) and library is None:  # `fuse(model, library)`
        loss, library = True, loss
    for each, options in [(x, fusing.checked(x, loss, library, precision)) for x in fusing.trainers.models(model)]:
        fusing.fuse(each, options)
    fusing.trainers.install(model, loss)
    return model


def unfuse(model: _Model) -> _Model:
    """Undo `fuse`."""
    from coda_agent.nn import fusing

    for each in fusing.trainers.models(model):
        fusing.unfuse(each)
    fusing.trainers.remove(model)
    return model
