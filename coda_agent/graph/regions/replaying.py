"""Compares what will run in a place with the graph's own nodes there, once, at the sizes that were traced.

`checking` judges a program finely, against its region, on few rows. This finds the gross faults that it cannot: a
region that is not what its nodes compute, and a plan that goes wrong only at the real sizes.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.graph.regions.checking import has_jumps
from coda_agent.graph.regions.extraction import Place
from coda_agent.graph.regions.kinds import formula, hint, is_view, name_of, tensors_of
from coda_agent.graph.regions.region import Region
from coda_agent.graph.regions.replacing import full_order

Run = Callable[[Sequence[Any]], Sequence[Tensor]]
Hold = Callable[[Sequence[Any]], list[Any]]  # gives drawn arguments as the kernels get them, with any weight quantized

# An element is far off if it differs by this share of its own size and a typical one's.
_FOR_A_REGION, _FOR_KERNELS = 1 / 64, 1 / 4
# The share of elements that may be: less than a tile of a large output, unless a rounding can move one any amount.
_STRAYS, _STRAYS_AFTER_A_JUMP, _STRAYS_AFTER_A_RANKING = 1e-5, 0.05, 0.5
_RANKINGS = {"topk", "argmax", "argmin", "max", "min"}  # 16 bits tie many values that our kernels tell apart
_PIECE = 1 << 24  # elements that are compared at a time


def replay(place: Place, device: torch.device, kernels: Run | None = None, held: Hold = list) -> str | None:
    """What differs, or None. A sum may cancel by luck, so a fault must show in two draws."""
    try:
        with DeviceLock.of(device).shared():  # or it would spoil another process's timing
            return _fault(place, device, kernels, held, 0) and _fault(place, device, kernels, held, 1)
    except torch.OutOfMemoryError:  # unfused, the nodes may need more memory than the model has left
        return None


def spelling(place: Place) -> Hashable:
    """The same for two places whose nodes do the same, as those of a model's layers do."""
    nodes = _nodes(place)
    numbers = {node: at for at, node in enumerate([*(port.node for port in place.arguments), *nodes])}
    calls = [(node.target, fx.map_arg((node.args, node.kwargs), numbers.get)) for node in nodes]
    layouts = [(x.dtype, list(map(formula, x.shape)), full_order(x)) for node in numbers for x in tensors_of(node)]
    return repr((calls, layouts, [numbers[port.node] for port in place.outputs]))


def _fault(place: Place, device: torch.device, kernels: Run | None, held: Hold, seed: int) -> str | None:
    region, arguments = place.region, held(place.region.draw(place.sizes, device, seed))
    for at, port in enumerate(place.arguments):
        if isinstance(size := port.node.meta["val"], torch.SymInt):  # a view may need it to be the true one
            arguments[at] = hint(size)
    wanted = _by_its_nodes(place, arguments)
    rivals: list[tuple[str, Run | None, float]] = [
        ("the region", lambda given: region(*given), _FOR_A_REGION),
        ("its kernels", kernels, _FOR_KERNELS),
    ]
    for name, run, tolerance in rivals:
        for value, got, want in zip(region.outputs, run(arguments), wanted, strict=True) if run else ():
            count = _far_off(got, want, tolerance)
            if count > want.numel() * _strays(region, want):
                return f"{name} and the graph's own operators differ in {count:,} elements of `{value.name}`"
    return None


def _strays(region: Region, output: Tensor) -> float:
    if not _RANKINGS.isdisjoint(map(name_of, region.graph.nodes)):
        return _STRAYS_AFTER_A_RANKING
    return _STRAYS if output.is_floating_point() and not has_jumps(region) else _STRAYS_AFTER_A_JUMP


def _far_off(got: Tensor, want: Tensor, tolerance: float) -> int:
    """Where the graph itself gives no finite number, anything is right."""
    count = torch.zeros((), dtype=torch.int64, device=want.device)
    for ours, theirs in zip(got.reshape(-1).split(_PIECE), want.reshape(-1).split(_PIECE), strict=True):
        finite, size = theirs.isfinite(), theirs.float().nan_to_num(0, 0, 0).abs_()
        limit = size.add_(size.square().mean().sqrt()).mul_(tolerance) if want.is_floating_point() else 0
        count += (finite & ~((ours.float() - theirs.float()).abs_() <= limit)).sum()
    return int(count)


def _nodes(place: Place) -> list[fx.Node]:
    """All that lie between its arguments and its outputs, with the views, in the graph's order."""
    given, found = {port.node for port in place.arguments}, set[fx.Node]()
    pending = [port.node for port in place.outputs]
    while pending:
        if (node := pending.pop()) not in found and node not in given and tensors_of(node):
            found.add(node)
            pending += [each for each in node.all_input_nodes if each in place.nodes or is_view(each)]
    return sorted(found)


def _by_its_nodes(place: Place, arguments: Sequence[Any]) -> list[Tensor]:
    """Arguments and outputs are in the order that the graph's tensors have in memory."""
    values: dict[fx.Node, Any] = {}
    for port, argument in zip(place.arguments, arguments, strict=True):
        if isinstance(fake := port.node.meta["val"], Tensor):
            order = full_order(fake)
            argument = argument.view([hint(fake.shape[at]) for at in order]).permute([*map(order.index, sorted(order))])
        values[port.node] = argument
    nodes, outputs = _nodes(place), [port.node for port in place.outputs]
    last_users = {each: node for node in nodes for each in node.all_input_nodes if each not in outputs}

    def value_of(node: fx.Node) -> Any:
        """The region leaves out a tensor whose values do not matter, such as one that is wholly overwritten."""
        if node in values or not isinstance(fake := node.meta["val"], Tensor):
            return values.get(node, hint(node.meta["val"]))
        return torch.ones([*map(hint, fake.shape)], dtype=fake.dtype, device=fake.device)

    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        # A real tensor's strides may differ from its fake's.
        target: Any = torch.reshape if name_of(node) in ("view", "_unsafe_view") else node.target
        values[node] = target(*args, **kwargs)
        for each in node.all_input_nodes:
            if last_users.get(each) is node:
                values.pop(each, None)
    return [values[node].permute(full_order(node.meta["val"])) for node in outputs]
