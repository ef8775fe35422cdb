"""Splits a joint graph into its forward and its backward pass, which decides what the first saves for the second.

PyTorch's minimum cut does the splitting. It takes a product's operand for something that only a pass of its own can
make again. An epilogue makes it for the price of a store, so `policies` tells the cut which values those are.
"""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._functorch import config
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from coda_agent.graph.saving.policies import policies


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph. `options` are those of PyTorch's `min_cut_rematerialization_partition`."""
    joint.graph.eliminate_dead_code()
    if config.cse:  # what a derivative computes again is then known to be the forward pass's own value
        joint.graph = fx_graph_cse(joint.graph)
    may_save = not _has_a_budget(joint.graph)  # a budget cannot take back what must be saved
    for node, policy in policies(joint.graph, options["num_fwd_outputs"]).items():
        if may_save or policy is not CheckpointPolicy.MUST_SAVE:
            node.meta = {**node.meta, "recompute": policy}
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _has_a_budget(graph: fx.Graph) -> bool:
    keys = {key for node in graph.nodes for key in (*node.meta, *(node.meta.get("custom") or ()))}
    return config.activation_memory_budget < 1 or any(str(key).endswith("memory_budget") for key in keys)
