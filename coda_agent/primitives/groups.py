"""The nodes for groups of columns that fit in one tile, and so have their statistics at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.primitives.ir import Node, Op, Statistic
from coda_agent.primitives.lanes import Lanes, Placement
from coda_agent.primitives.sizes import formula_of


def group_count(width: int, span: int) -> int:
    """With a short last group, if there is one. Where there is none at any size, the formula stays simple."""
    return width // span if formula_of(width % span) == 0 else (width + span - 1) // span


def of_groups(statistic: Statistic, span: int, tiles: Sequence[Tensor]) -> Tensor:
    """The statistic of every `span` columns, and then of any that are left."""
    tiles = torch.broadcast_tensors(*tiles)
    whole, left = tiles[0].shape[1] // span, tiles[0].shape[1] % span
    if left and not whole:
        return statistic.meaning(*(tile[:, None] for tile in tiles))
    filled = [tile[:, : whole * span] for tile in tiles] if left else tiles
    results = statistic.meaning(*(tile.unflatten(1, (whole, span)) for tile in filled))
    return torch.cat([results, statistic.meaning(*(tile[:, None, -left:] for tile in tiles))], 1) if left else results


def over_groups(statistic: Tensor, span: int, width: int) -> Tensor:
    """Each group's entry in all of that group's columns."""
    spread = statistic[:, :, None].expand(-1, -1, width if statistic.shape[1] == 1 else span).flatten(1)
    return spread if spread.shape[1] == width else spread[:, :width]


def _group(*arguments: Any) -> Tensor:
    *tiles, (statistic, span) = arguments
    return of_groups(statistic, span, tiles)


def _group_lanes(placement: Placement, node: Node) -> Lanes:
    lanes, columns = placement.of_operands(node), node.attribute[1]
    return Lanes(lanes.scale / placement.hold(node, lanes, columns), max(lanes.period // columns, 1))


def _spread(statistic: Tensor, wide: Tensor, span: int) -> Tensor:
    return over_groups(statistic, span, wide.shape[1])


GROUP = Op("group", _group, lanes=_group_lanes)  # attribute: a statistic, and a group's width
SPREAD = Op("spread", _spread, lanes=lambda placement, node: placement.of(node.operands[1]))  # attribute: a width
