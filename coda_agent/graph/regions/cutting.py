"""Cuts a graph into regions that the rewriter has programs for."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.regions.extraction import Place, extract
from coda_agent.graph.regions.flow import Flow
from coda_agent.graph.regions.grouping import Group, Groups
from coda_agent.graph.regions.growing import grow
from coda_agent.graph.regions.kinds import (
    CASTS,
    Kind,
    dequantized_by,
    formula,
    memory_order,
    name_of,
    operands,
    tensors_of,
)
from coda_agent.graph.regions.searching import programs, refusing

_BARE = "a product with nothing to fuse stays with cuBLAS"
_FAR = "no product's epilogue can take it"
_MOST_CHAINED = 6  # each may need a block, and the search grows steeply with those: Sinkhorn's iteration has dozens


@dataclass(frozen=True)
class Cut:
    """`left_out` has each node that still computes a tensor outside the regions, with the reason."""

    places: list[Place]
    left_out: dict[fx.Node, str]


def cut(module: fx.GraphModule) -> Cut:
    """The graph is functional ATen, and each node has its fake value in `meta["val"]`. It is left as it is.

    Where the rewriter refuses a region, that is first made smaller. Then the node at fault is left out, and the graph
    is cut again.
    """
    refused: dict[fx.Node, str] = {}
    apart: set[fx.Node] = set()
    while True:
        flow = Flow(module.graph, refused)
        groups = Groups(flow, apart)
        grow(groups, apart)
        parts, outside = _parts(groups)
        places = []
        for members, outputs in parts:
            try:
                places.append(_accepted(members, outputs, flow))
            except CannotRewrite as error:
                culprit, reason = _culprit(members, outputs, flow, str(error))
                products = {node for node in members if flow.kinds[node] is Kind.PRODUCT}
                if _is_in_an_epilogue(culprit, members, flow) or apart.issuperset(products):
                    refused[culprit] = reason
                else:
                    apart |= products
        if len(places) == len(parts):
            reasons = {node: _reason(node, flow) for node in flow.inputs if node in outside}
            return Cut(places, {node: reason for node, reason in reasons.items() if reason})


def _reason(node: fx.Node, flow: Flow) -> str:
    if flow.kinds[node] is Kind.FOREIGN or name_of(node) == "getitem":
        return flow.reasons.get(node, "")
    return _BARE if flow.kinds[node] is Kind.PRODUCT else _FAR


def _accepted(members: Sequence[fx.Node], outputs: Sequence[fx.Node], flow: Flow) -> Place:
    if _chained_reductions(members, flow) > _MOST_CHAINED:
        raise CannotRewrite(f"it is in a chain of more than {_MOST_CHAINED} reductions")
    with refusing():
        place = extract(dict.fromkeys(members), outputs, flow)
    programs(place.region)
    return place


def _chained_reductions(members: Sequence[fx.Node], flow: Flow) -> int:
    """The most on any one path."""
    depth: dict[fx.Node, int] = {}
    for node in members:
        before = max((depth.get(each, 0) for each in flow.inputs[node]), default=0)
        depth[node] = before + (flow.kinds[node] is Kind.REDUCTION)
    return max(depth.values())


def _culprit(members: list[fx.Node], outputs: list[fx.Node], flow: Flow, reason: str) -> tuple[fx.Node, str]:
    """A node that the rewriter refuses, though it takes all those before it, and why it does."""
    ends = [at + 1 for at, node in enumerate(members) if len(tensors_of(node)) == 1]
    accepted, failed = -1, len(ends) - 1
    while failed - accepted > 1:
        middle = (accepted + failed) // 2
        first, rest = members[: ends[middle]], set(members[ends[middle] :])
        wanted = [node for node in first if node in outputs or rest.intersection(flow.users[node])]
        wanted = [node for node in wanted if len(tensors_of(node)) == 1]
        try:
            if any(flow.inputs[node] for node in first):
                _accepted(first, wanted, flow)
            accepted = middle
        except CannotRewrite as error:
            failed, reason = middle, str(error)
    culprit = members[ends[failed] - 1]
    return flow.inputs[culprit][0] if name_of(culprit) == "getitem" else culprit, reason


def _is_in_an_epilogue(node: fx.Node, members: Collection[fx.Node], flow: Flow) -> bool:
    after: set[fx.Node] = set()
    for each in members:
        if flow.kinds[each] is Kind.PRODUCT or after.intersection(flow.inputs[each]):
            after.add(each)
    return node in after and flow.kinds[node] is not Kind.PRODUCT


def _parts(groups: Groups) -> tuple[list[tuple[list[fx.Node], list[fx.Node]]], set[fx.Node]]:
    """The members and the outputs of each group that is worth a region, and the nodes that stay outside."""
    flow, owner = groups.flow, dict(groups.owner)
    while True:
        members, outputs, outside = _demanded(flow, owner)
        idle = {group for group, nodes in members.items() if not _gains(nodes, flow)}
        if not idle:
            break
        owner = {node: group for node, group in owner.items() if group not in idle}
    position = flow.position.__getitem__
    ordered = sorted(members, key=groups.rank)
    return [(sorted(members[group], key=position), sorted(outputs[group], key=position)) for group in ordered], outside


def _demanded(
    flow: Flow, owner: Mapping[fx.Node, Group]
) -> tuple[dict[Group, set[fx.Node]], dict[Group, set[fx.Node]], set[fx.Node]]:
    """Follows the graph back from its results, to see what each group must compute and return, and what stays."""
    members: dict[Group, set[fx.Node]] = defaultdict(set)
    outputs: dict[Group, set[fx.Node]] = defaultdict(set)
    outside: set[fx.Node] = set()
    pending: list[tuple[fx.Node, Group | None]] = [(x, None) for x in flow.inputs if flow.kinds[x] is Kind.FOREIGN]
    while pending:
        node, group = pending.pop()
        if not (group and (node in group.nodes or node in group.copies)):
            group = None if _only_widens(node, flow) else owner.get(node)
            if group:
                outputs[group].add(node)
        if node not in (found := members[group] if group else outside):
            found.add(node)
            pending += [(each, group) for each in flow.inputs[node]]
    return members, outputs, outside


def _only_widens(node: fx.Node, flow: Flow) -> bool:
    """Whether it is a cast or a copy that its readers had better do, since it makes more bytes than it reads."""
    if name_of(node) not in CASTS or flow.kinds[node] is not Kind.MAP:
        return False
    (source,) = flow.inputs[node]
    wider = tensors_of(node)[0].dtype.itemsize > tensors_of(source)[0].dtype.itemsize
    return flow.size[node] > flow.size[source] or (wider and not flow.is_stored(node))


def _gains(members: Collection[fx.Node], flow: Flow) -> bool:
    """Whether there is a product, and more to do than it and a cast, or a weight or width that cuBLAS is bad at."""
    products = [node for node in members if flow.kinds[node] is Kind.PRODUCT]
    fuses = len(products) > 1 or any(node not in products and name_of(node) not in CASTS for node in members)
    fuses |= any(dequantized_by(operands(product)[1]) for product in products)
    matrices = [node.meta["val"] for product in products for node in (product, *operands(product))]
    widths = [formula(x.shape[at]) * x.dtype.itemsize for x in matrices for at in memory_order(x)[1:]]
    return bool(products) and (fuses or any(isinstance(width, int) and width % TMA_ALIGNMENT for width in widths))
