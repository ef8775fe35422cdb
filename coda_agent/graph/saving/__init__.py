"""Splits a joint graph into its forward and its backward pass, which decides what the first saves for the second."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition


def partition(joint: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph. `options` are those of PyTorch's `min_cut_rematerialization_partition`."""
    return min_cut_rematerialization_partition(joint, joint_inputs, **options)
