"""Turns a convolution that only cuts its input into patches, as a vision transformer's first does, into a product.

Tensor cores need channels in multiples of 8, so cuDNN copies an image of 3 channels into a padded one, and then takes
several times as long as the product does. This changes Dynamo's graph, so autograd derives the product's gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from coda_agent.graph.backend.tracing import example, tracing

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_DEFAULTS = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def cuts_patches(weight_shape: Sequence[Any], stride: Any, padding: Any, dilation: Any, groups: Any) -> bool:
    """Whether a convolution's windows lie side by side, over channels that cuDNN would pad."""
    if not all(isinstance(size, int) for size in weight_shape):
        return False
    _, channels, *window = weight_shape

    def each(setting: Any) -> list[Any]:
        given = list(setting) if isinstance(setting, Sequence) and not isinstance(setting, str) else [setting]
        return given * len(window) if len(given) == 1 else given

    plain = set(each(padding)) <= {0, "valid"} and set(each(dilation)) == {1} and groups == 1
    return plain and each(stride) == window and channels % 8 != 0


def multiply_patches(graph_module: fx.GraphModule) -> None:
    graph = graph_module.graph
    for node in [node for node in graph.nodes if node.op == "call_function" and node.target in _CONVOLUTIONS]:
        x, weight, bias, *settings = (_DEFAULTS | dict(zip(_DEFAULTS, node.args, strict=False)) | node.kwargs).values()
        result, shape = example(node), example(weight).shape
        # In fp32, cuDNN and cuBLAS each have their own setting for TF32.
        if result.dtype in (torch.bfloat16, torch.float16) and cuts_patches(shape, *settings):
            with tracing(node, node) as traced:
                node.replace_all_uses_with(_product(traced(x), traced(weight), traced(bias), shape[2:], result).node)
            node.prev.meta["example_value"] = result
            graph.erase_node(node)
            graph_module.recompile()


def _product(x: Any, weight: Any, bias: Any, window: Sequence[int], result: Tensor) -> Any:
    """Its strides are those of the convolution's `result`, since the model's code may take a view of it."""
    inner = -len(window) - 1  # where the channels are, and then where a patch's elements begin
    channels = result.ndim + inner
    for dim, size in enumerate(window, channels + 1):
        x = torch.ops.aten.unfold(x, dim, size, size)
    patches = torch.flatten(torch.movedim(x, channels, inner), inner)
    out = torch.movedim(F.linear(patches, torch.flatten(weight, 1), bias), -1, channels)
    return torch.ops.aten.contiguous(out) if result.is_contiguous() else out
