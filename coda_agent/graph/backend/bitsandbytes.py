"""Turns the operators of bitsandbytes' 4-bit layers into plain products with a `coda_agent::dequantize`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from coda_agent.compiler.device.packing import NEST
from coda_agent.graph.regions.editing import add_before, erase_unused
from coda_agent.graph.regions.kinds import name_of
from coda_agent.quantized.expanding import DEQUANTIZE

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Tensor]]:
    """There are none unless the model has imported bitsandbytes, in a release that has this operator."""
    return {op.default: _product} if (op := getattr(torch.ops.bitsandbytes, "gemm_4bit", None)) else {}


def _product(
    x: Tensor,
    codes: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    factors = [absmax] if absmax_8bit is None else [absmax_8bit, absmax, absmax_code, absmax_offset]
    weight = DEQUANTIZE([codes, *factors], shape, quant_type, blocksize, x.dtype).permute(1, 0)
    rows = x.reshape(-1, x.shape[-1])
    return (rows.mm(weight) if bias is None else bias.addmm(rows, weight)).view(*x.shape[:-1], shape[0])


def replace_dequantizing(graph: fx.Graph) -> None:
    """As in that forward product, a weight is rounded once, to the dtype in which it is multiplied."""
    for node in [node for node in graph.nodes if _is(node, "dequantize_4bit")]:
        codes, absmax, blocksize, quant_type, shape, _ = node.args
        if list(map(type, shape)) != [int, int]:  # an embedding's rows, say
            continue
        last = next(iter(node.users)) if list(map(name_of, node.users)) == ["convert_element_type"] else node
        last = last if last.meta["val"].dtype in (torch.bfloat16, torch.float16, torch.float32) else node
        arguments = [codes, *_factors(absmax)], shape, quant_type, blocksize, last.meta["val"].dtype
        last.replace_all_uses_with(add_before(node, DEQUANTIZE, *arguments))
        erase_unused([last, node, absmax, *absmax.all_input_nodes])


def _factors(absmax: Any) -> list[fx.Node]:
    if absmax.target is aten.add.Tensor and not absmax.kwargs and _is(inner := absmax.args[0], "dequantize_blockwise"):
        offset = absmax.args[1]
        if inner.args[3:] == (NEST, torch.float32) and isinstance(offset, fx.Node) and not offset.meta["val"].ndim:
            return [*inner.args[:3], offset]
    return [absmax]


def _is(node: fx.Node, name: str) -> bool:
    return str(node.target) == f"bitsandbytes.{name}.default"
