"""Drawing each token's experts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# For each distribution of activations, a routing: its description, and the log of each expert's odds from its rank.
ROUTINGS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "normal": ("uniform routing", lambda rank: 0 * rank),
    "tiny": ("every token routed alike", lambda rank: -100 * rank),
    "large": ("routing by a power law", lambda rank: -2 * rank.log1p()),
    "shifted": ("half of the experts idle", lambda rank: -100 * (rank % 2)),
    "row_scales": ("one expert in every token", lambda rank: 100.0 * (rank == 0)),
    "outliers": ("one expert idle", lambda rank: -100.0 * (rank == 0)),
}


def draw_experts(shape: tuple[int, ...], count: int, distribution: str, generator: torch.Generator) -> Tensor:
    """Ids below `count` that are distinct along the last dimension, in no order."""
    tokens, device = math.prod(shape[:-1]), generator.device
    ranks = torch.randperm(count, generator=generator, device=device).float()
    # The largest of log odds plus Gumbel noise are a sample without replacement.
    noise = torch.empty(2, tokens, count, dtype=torch.float32, device=device).exponential_(generator=generator)
    scores = ROUTINGS[distribution][1](ranks) - noise[0].log()
    if distribution == "normal":  # both ends of the range, which chance would seldom reach
        scores[:1, 0], scores[-1:, -1] = math.inf, math.inf
    chosen = scores.topk(shape[-1]).indices
    return chosen.gather(1, noise[1, :, : shape[-1]].argsort()).view(shape)
