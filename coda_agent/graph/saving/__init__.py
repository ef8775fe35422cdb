"""Splits a joint graph into its forward and its backward pass, which decides what the first saves for the second.

PyTorch's minimum cut does the splitting. It takes a product's operand for something that only a pass of its own can
make again. An epilogue makes it for the price of a store, so `policies` tells the cut which values those are.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch._functorch import config
from torch._functorch.compile_utils import fx_graph_cse
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from coda_agent.graph.saving.joint import forward_results
from coda_agent.graph.saving.policies import policies
from coda_agent.graph.saving.slopes import hoist_slopes


def partition(joint: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph. `options` are those of PyTorch's `min_cut_rematerialization_partition`."""
    joint.graph.eliminate_dead_code()
    if config.cse:  # what a derivative computes again is then known to be the forward pass's own value
        joint.graph = fx_graph_cse(joint.graph)
    graph, count = joint.graph, options["num_fwd_outputs"]
    may_save = not _has_a_budget(graph)  # a budget cannot take back what must be saved
    if may_save and (slopes := hoist_slopes(graph, forward_results(graph, count))):
        _require(slopes, forward_results(graph, count)[-1])
        graph.eliminate_dead_code()
    for node, policy in policies(graph, forward_results(graph, count)).items():
        if may_save or policy is not CheckpointPolicy.MUST_SAVE:
            node.meta = {**node.meta, "recompute": policy}
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    for node in forward.graph.find_nodes(op="call_function", target=_beside):
        node.replace_all_uses_with(node.all_input_nodes[0])
        forward.graph.erase_node(node)
        forward.recompile()
    return forward, backward


def _has_a_budget(graph: fx.Graph) -> bool:
    keys = {key for node in graph.nodes for key in (*node.meta, *(node.meta.get("custom") or ()))}
    return config.activation_memory_budget < 1 or any(str(key).endswith("memory_budget") for key in keys)


def _require(values: list[fx.Node], result: fx.Node) -> None:
    """The cut can be made to save only what one of the forward pass's results depends on."""
    output = result.graph.output_node()
    with result.graph.inserting_before(output):
        node = result.graph.call_function(_beside, (result, *values))
    node.meta = {"val": result.meta["val"]}
    replacements = iter([node])  # a gradient may be the same node, and comes later
    output.args = fx.map_arg(output.args, lambda each: next(replacements, each) if each is result else each)


def _beside(result: Tensor, *_: Tensor) -> Tensor:
    return result
