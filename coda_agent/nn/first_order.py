"""Our backward passes cannot be differentiated, and say so."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coda_agent.errors import InputError

Backward = Callable[..., tuple[Tensor | None, ...]]


def first_order(backward: Backward) -> Backward:
    """PyTorch's `once_differentiable` would hand a gradient penalty constants, with no error."""

    @functools.wraps(backward)
    def checked(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError("coda_agent.nn has no second derivatives, so it cannot take `create_graph=True`")
        return backward(ctx, *upstream)

    return checked
