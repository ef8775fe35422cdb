"""What a part of a graph would cost without us: cuBLAS for each product, and Inductor's kernels between them.

Compiling each region a second time, only to time it, would double the first step. So we credit Inductor with moving
each tensor to or from memory once, which it does for maps and for reductions along rows. Where it must also reduce
across rows or join tensors it needs further kernels, and in eight architectures took 1.1 to 2.1 times as long.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import flop_registry

from coda_agent.compiler.estimate import Estimate
from coda_agent.compiler.estimate.chip import H200
from coda_agent.compiler.runtime.timer import Clock, Run, race
from coda_agent.errors import CodaError
from coda_agent.graph.regions.editing import values_given
from coda_agent.graph.regions.kinds import PRODUCTS, STATISTICS, is_view, name_of, operands, tensors_of
from coda_agent.primitives import parse, verify

BURST, ROUNDS, REPLAYS = 0.008, 6, 20
MOST_BYTES = 96 << 20  # that are read and written to time the traffic. It is twice the L2 cache
IN_SEVERAL_KERNELS = 1.5
_BARE = "def kernel(a, b):\n    with gemm(a, b) as acc:\n        out = store(acc)\n    return out\n"
_ATTENTION = "_scaled_dot_product_flash_attention"
# PyTorch counts no operations for the CPU's attention, which a graph has when there is no GPU.
_FLOPS = flop_registry | {
    getattr(torch.ops.aten, f"{_ATTENTION}_for_cpu{end}"): flop_registry[getattr(torch.ops.aten, _ATTENTION + end)]
    for end in ("", "_backward")
}
_TYPICAL_SIZE = 1024  # stands in for one that depends on data


def example(value: Any) -> Any:
    """A node's value at the sizes that were traced, on the meta device. This adds no guard."""
    if isinstance(value, Tensor):
        shape, strides = tree_map(example, (tuple(value.shape), value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return _TYPICAL_SIZE if value.node.hint is None else value.node.hint
    return value


def program_us(source: str, arguments: Sequence[Any]) -> float:
    return Estimate.uncompiled(verify(parse(source), arguments), arguments).us()


def estimates(nodes: Collection[fx.Node]) -> dict[fx.Node, float]:
    """Each node's share of the time, in microseconds on an H200."""
    times = {node: moved / H200.bandwidth for node, moved in _traffic(nodes).items()}
    for node in filter(_is_heavy, nodes):
        arguments, keywords, value = tree_map(example, (*values_given(node), node.meta["val"]))
        if matrices := _operands([node]):
            times[node] = _product_us(*((x.shape, x.stride(), x.dtype) for x in matrices[0]))
        else:
            arguments = _with_all_heads(arguments) if name_of(node).startswith("_scaled_dot_product") else arguments
            count = _FLOPS[node.target.overloadpacket]  # type: ignore[union-attr]
            times[node] = count(*arguments, **keywords, out_val=value) / H200.sustained_flops
        times[node] += H200.launch  # of the kernel that follows it
    return times


def _with_all_heads(arguments: Sequence[Any]) -> list[Any]:
    """torch 2.11 cannot count attention in which several heads share their keys."""
    heads = arguments[0].shape[1]
    return [x[:, :1].expand(-1, heads, -1, -1) if isinstance(x, Tensor) and x.ndim == 4 else x for x in arguments]


def flops(nodes: Collection[fx.Node]) -> int:
    return sum(2 * left.numel() * right.shape[1] for left, right in _operands(nodes))


def ratio(ours: Run, nodes: Collection[fx.Node], device: torch.device) -> float:
    """The time of `ours` over that of the nodes, side by side on this GPU."""
    generator = torch.Generator(device)  # zeros would draw less power, and so run faster
    pairs = [
        [torch.empty_like(x, device=device).normal_(generator=generator) for x in pair] for pair in _operands(nodes)
    ]
    moved = sum(_traffic(nodes).values())
    passed = torch.zeros(max(1, min(moved // 2, MOST_BYTES) // 4), device=device)

    def products() -> None:
        for left, right in pairs:
            torch.mm(left, right)

    timings = race(
        {"ours": ours, "products": products, "pass": passed.neg_}, Clock(device), BURST, ROUNDS, most_replays=REPLAYS
    )
    return timings["ours"].us / (timings["products"].us + timings["pass"].us * moved / (2 * passed.nbytes))


def _operands(nodes: Collection[fx.Node]) -> list[tuple[Tensor, Tensor]]:
    """A batch that shares its right operand is one product."""
    pairs = [[example(x.meta["val"]) for x in operands(node)] for node in nodes if name_of(node) in PRODUCTS]
    plain = [(left, right) for left, right in pairs if right.ndim == 2]
    return plain + [(left.flatten(0, 1), right[0]) for left, right in pairs if right.ndim == 3 and not right.stride(0)]


@functools.cache
def _product_us(*layouts: tuple[Any, Any, torch.dtype]) -> float:
    """Our own kernel stands for cuBLAS, so that the estimate errs alike on both sides."""
    matrices = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in layouts]
    try:
        return program_us(_BARE, matrices)
    except CodaError:  # of a dtype that we lack, say
        return 2 * matrices[0].numel() * matrices[1].shape[1] / H200.sustained_flops


def _traffic(nodes: Collection[fx.Node]) -> dict[fx.Node, int]:
    """The bytes that each of the fusible nodes is the first to read from memory, or has to write there."""
    moved = {node: 0 for node in nodes if not _is_heavy(node) and not is_view(node)}
    read: set[fx.Node] = set()
    for node in moved:
        for argument in node.all_input_nodes:
            if (base := _base(argument)) not in moved and base not in read:
                read.add(base)
                moved[node] += min(_bytes(argument), _bytes(base))
        if any(reader not in moved for reader in _readers(node)):
            moved[node] += _bytes(node)
    factor = IN_SEVERAL_KERNELS if any(map(_needs_another_kernel, moved)) else 1
    return {node: round(size * factor) for node, size in moved.items()}


def _needs_another_kernel(node: fx.Node) -> bool:
    if name_of(node) not in STATISTICS:
        return name_of(node) in ("cat", "slice_scatter")
    dims, rank = node.args[1] if len(node.args) > 1 else None, node.all_input_nodes[0].meta["val"].ndim
    return isinstance(dims, Sequence) and bool(dims) and not {-1, rank - 1} & set(dims)


def _is_heavy(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _FLOPS


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if is_view(node) else node


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _bytes(node: fx.Node) -> int:
    return sum(math.prod(map(example, x.shape)) * x.itemsize for x in tensors_of(node))
