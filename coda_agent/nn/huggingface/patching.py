"""Gives a model's modules their stand-ins. No class is changed."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from coda_agent.nn import fusing, standins
from coda_agent.nn.huggingface import families, forwards
from coda_agent.nn.huggingface.families import family_of
from coda_agent.nn.standins import STATE, Forward

OBSTACLES: dict[Forward, Callable[[Any], str]] = {
    forwards.layer_forward: partial(families.layer_obstacle, sharded=True),
    forwards.norm_forward: partial(families.norm_obstacle, sharded=True),
    forwards.causal_lm_forward: forwards.loss_obstacle,
}


def suits(model: nn.Module) -> bool:
    """Whether every layer is one of a family's, with nothing added to it."""
    layers = [layer for _, layer in fusing.layers(model)]
    # Under another name the cache would reach attention unused, and `generate` would be silently wrong.
    known = any(family_of(module, "Model") for module in model.modules()) and families.cache_argument()
    return bool(known) and not any(families.layer_obstacle(layer, sharded=True) for layer in layers)


def fuse(model: nn.Module, loss: bool) -> None:
    names = {module: name for name, module in model.named_modules()}
    holders = {module: forwards.decoder_forward for module in names if family_of(module, "Model")}
    holders |= {module: forwards.causal_lm_forward for module in names if loss and family_of(module, "ForCausalLM")}
    parts = {part: forward for holder in holders for _, part, forward in forwards.parts(holder)}
    left = defaultdict(list)
    for part, forward in (parts | holders).items():  # a model's loss depends on its head's stand-in
        obstacle = OBSTACLES[forward](part) if forward in OBSTACLES else ""
        if not standins.install(part, forward, names[part]) and forward in OBSTACLES:
            obstacle = f"a {type(part).__name__} has been given another `forward`"
        if obstacle:
            vars(part)[STATE] = names[part], obstacle
            left[obstacle].append(names[part.lm_head if forward is forwards.causal_lm_forward else part])
    for obstacle, listed in left.items():
        warnings.warn(f"left {', '.join(listed)} unfused: {obstacle}", stacklevel=4)
