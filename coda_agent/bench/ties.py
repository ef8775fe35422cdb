"""Draws tokens whose way through a model no rounding can change.

Where two experts nearly tie for a token, two right models may choose differently, and then differ by any amount.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MARGIN = 12  # times the scores' median error, which is eight standard deviations
_MOST_DRAWS = 100


class _Rankings(TorchDispatchMode):
    """For each choice of the best few, the scores of the last that is chosen and of the first that is not."""

    def __init__(self) -> None:
        super().__init__()
        self.edges: list[Tensor] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.topk.default and (count := args[1]) < (scores := args[0]).shape[-1]:
            self.edges.append(scores.double().topk(count + 1).values[..., -2:])
        return operator(*args, **(kwargs or {}))


def without_ties(tokens: Tensor, eager: Any, exact: Any, choices: range) -> Tensor:
    """Tokens are [sequences, positions]. One that meets a near tie is drawn again, which moves only those after it."""
    for _ in range(_MOST_DRAWS):
        if not (tied := _tied(tokens, eager, exact)).any():
            break
        tokens = torch.where(tied, torch.randint_like(tokens, choices.start, choices.stop), tokens)
    return tokens


def _tied(tokens: Tensor, eager: Any, exact: Any) -> Tensor:
    tied = torch.zeros_like(tokens, dtype=torch.bool)
    for rough, right in zip(_edges(eager, tokens), _edges(exact, tokens), strict=True):
        if right.numel() == 2 * tokens.numel():
            tied |= (right[..., 0] - right[..., 1] < _MARGIN * (rough - right).abs().nanmedian()).view_as(tied)
    return tied


def _edges(model: Any, tokens: Tensor) -> list[Tensor]:
    with torch.no_grad(), _Rankings() as rankings:
        model(input_ids=tokens)
    return rankings.edges
