"""Quantized weights in a graph, where each is a `coda_agent::dequantize` of its parts.

A region is the same as for a plain weight, and so are its programs. Its op takes the parts in the weight's place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from coda_agent.graph.backend.bitsandbytes import replace_dequantizing
from coda_agent.graph.regions import Place
from coda_agent.graph.regions.editing import add_before, erase_unused
from coda_agent.graph.regions.kinds import CASTS, dequantized_by, is_view, name_of
from coda_agent.graph.saving.joint import reached
from coda_agent.primitives import parse
from coda_agent.primitives.ir import DTYPE_NAMES, DTYPES, Quantization
from coda_agent.primitives.verifier import needed_plain
from coda_agent.quantized import QuantizedTensor, quantize
from coda_agent.quantized.expanding import DEQUANTIZE, held_by
from coda_agent.quantized.tensor import blank


class Packing(NamedTuple):
    """A region's argument that comes as parts. It is a list in the op's JSON."""

    at: int
    parts: Sequence[str]  # their dtypes, as PyTorch names them
    shape: Sequence[int]
    format: Any
    group: int
    dtype: str

    @property
    def held(self) -> Quantization:
        return held_by([getattr(torch, name) for name in self.parts], self.format, self.group, DTYPES[self.dtype])


def keep_packed(module: fx.GraphModule) -> None:
    """Each pass of a joint graph then dequantizes for itself, so that no weight's value is saved."""
    replace_dequantizing(graph := module.graph)
    for node in graph.find_nodes(op="call_function", target=DEQUANTIZE):
        for cast in [user for user in node.users if _rounds(user)]:  # as autocast does
            cast.replace_all_uses_with(add_before(cast, DEQUANTIZE, *node.args[:-1], cast.meta["val"].dtype))
            erase_unused([cast, node])
    weights = graph.find_nodes(op="call_function", target=DEQUANTIZE)
    for node in reached(weights, lambda node: [x for x in node.users if is_view(x) or name_of(x) in CASTS]):
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.pop("ac_graph_id", None)  # or it would be saved from one checkpoint for the next
    if weights:
        module.recompile()


def _rounds(node: fx.Node) -> bool:
    if name_of(node) != "convert_element_type" or node.all_input_nodes[0].meta["val"].dtype != torch.float32:
        return False
    return node.meta["val"].dtype in (torch.bfloat16, torch.float16)


def sources(place: Place) -> dict[int, fx.Node]:
    """The arguments that are whole quantized weights, each with the node that dequantizes it."""
    found = {at: (port, dequantized_by(port.node)) for at, port in enumerate(place.arguments)}
    return {at: node for at, (port, node) in found.items() if node and port.shape == tuple(node.meta["val"].shape)}


def packings(place: Place, programs: Sequence[str] = ()) -> list[Packing]:
    """Of those weights, the ones that these programs only multiply by."""
    found = sources(place)
    for source in programs if found else ():
        plain = needed_plain(parse(source), place.region.examples(place.sizes), found)
        found = {at: node for at, node in found.items() if at not in plain}
    return [_packing(at, *node.args) for at, node in found.items()]


def _packing(at: int, parts: Any, shape: Any, format: Any, group: Any, dtype: Any) -> Packing:
    dtypes = tuple(str(part.meta["val"].dtype).removeprefix("torch.") for part in parts)
    return Packing(at, dtypes, tuple(shape), format, group, DTYPE_NAMES[dtype])


def quantized(arguments: Sequence[Any], packed: Sequence[Packing]) -> list[Any]:
    """Examples or drawn arguments of a region, as its kernels get them."""
    weights: Mapping[int, Quantization] = {each.at: each.held for each in packed}
    return [_as(weights[at], x) if at in weights else x for at, x in enumerate(arguments)]


def _as(held: Quantization, value: torch.Tensor) -> QuantizedTensor:
    if value.is_meta:
        return blank(value.shape, held, value.dtype)
    wide = held.rounded_to and not held.tabled
    weight = quantize(value.float() if wide else value, held.format, held.group, nested=held.nested)
    return QuantizedTensor(weight.parts(), weight.shape, replace(weight.quantization, rounded_to=held.rounded_to))


def erase_folded(module: fx.GraphModule) -> None:
    if weights := module.graph.find_nodes(op="call_function", target=DEQUANTIZE):
        erase_unused(weights)
        module.recompile()
