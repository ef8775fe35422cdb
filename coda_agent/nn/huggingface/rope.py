"""Whether our kernels can take a layer's RoPE tables. They read the first half of each, which the second must repeat.

Anything may change the tables on their way to a layer, and reading them would wait for the GPU. So the tables that the
architecture's own code makes get a mark, which a write, a copy or a hook loses, and only the others are read.
"""

import math
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.runtime.executable import capturing
from coda_agent.nn import standins
from coda_agent.nn.huggingface import families, originals


@standins.stand_in()
def rotary_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    tables = type(self).forward(self, *args, **kwargs)
    family = families.family_of(self, "RotaryEmbedding")
    if family is not None and standins.runs(self, rotary_forward) and not originals.hook_count(self):
        home, name, _ = family.original("RotaryEmbedding")
        # In some versions it is under `no_grad`.
        if not originals.patched_name(originals.Original(home, name, originals.LIBRARIES), type(self)):
            if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
                with torch.inference_mode(False):  # only tensors that are made outside it count their writes
                    tables = tuple(table.clone() for table in tables)
            for table in tables:
                table._coda_halves_equal_at = _version(table)
    return tables


def obstacle(layer: Any, tables: Any, stream: Tensor) -> str:
    head = layer.self_attn.head_dim
    # A hook may write in a way that nothing counts, as through `.data`. PyTorch's own, such as FSDP's, do not.
    if any(not str(hook.__module__).startswith("torch.") for hook in layer._forward_pre_hooks.values()):
        for table in tables:
            table._coda_halves_equal_at = None
    if not all(families.is_plain(tensor) for tensor in (stream, *tables)):
        return "its input and its RoPE tables are not all plain tensors of bf16, fp16 or fp32"
    for table in tables:
        if table.ndim != 3 or table.shape[1:] != (stream.shape[1], head):
            return "its RoPE tables do not have a row for each token, as wide as a head"
        if table.requires_grad:
            return "its RoPE tables are trained"
        if getattr(table, "_coda_halves_equal_at", None) != _version(table):
            if torch.compiler.is_compiling() or capturing(table.device) or not torch.equal(*table.chunk(2, -1)):
                return "its RoPE tables are not those that the architecture's `rotary_emb` makes"
            table._coda_halves_equal_at = _version(table)
    return ""


def _version(table: Tensor) -> float:
    """NaN, which equals no mark, for a table that does not count its writes."""
    return 0 if torch.compiler.is_compiling() else math.nan if table.is_inference() else table._version
