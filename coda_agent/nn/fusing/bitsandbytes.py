"""What a 4-bit layer of bitsandbytes does to itself as its `forward` begins, which no graph can hold."""

import sys
from collections.abc import Sequence
from typing import Any


def settle(modules: Sequence[Any]) -> None:
    """It gives a weight back the state that FSDP takes from it, and rounds its bias to its `compute_dtype` for good."""
    if library := sys.modules.get("bitsandbytes.nn.modules"):
        for layer in modules:
            if isinstance(layer, library.Linear4bit) and layer.quant_state is not None:
                library.fix_4bit_weight_quant_state_from_module(layer)
                bias = layer._parameters.get("bias")
                if bias is not None and layer.compute_dtype not in (None, bias.dtype):
                    bias.data = bias.data.to(layer.compute_dtype)
