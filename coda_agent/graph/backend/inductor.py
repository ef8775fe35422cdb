"""Our place in Inductor: after its passes over the joint graph, and before those over each half."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import CallFunctionVarArgs, PatternMatcherPass, register_graph_pattern
from torch._inductor.virtualized import V

from coda_agent.graph.backend import bitsandbytes
from coda_agent.graph.backend.adapters import join_adapters
from coda_agent.graph.backend.donating import compiler_settings
from coda_agent.graph.backend.dropout import DROPOUT, bernoulli, read_seeds_in_place, seed_dropouts
from coda_agent.graph.backend.masks import drop_plain_masks
from coda_agent.graph.backend.patches import multiply_patches
from coda_agent.graph.backend.weights import keep_packed
from coda_agent.graph.regions.kinds import is_view
from coda_agent.graph.saving import partition
from coda_agent.primitives.dropout import dropped

Pass = Literal["inference", "forward", "backward"]
Visit = Callable[[Mapping[Pass, fx.GraphModule]], None]

aten = torch.ops.aten
# The language has these, with cheaper code than their formulas would get. What no region takes is decomposed later.
WHOLE = (aten.silu.default, aten.gelu.default)
# Padding is chosen by a timing, so a region's key would vary from run to run. Our kernels align their own operands.
SETTINGS = {"shape_padding": False}
# Beside the interpreter, nothing is gained by waiting for a C++ compiler. PyTorch's own kernels then run the rest.
CPU_SETTINGS = {"fallback_by_default": True}
UNCACHED = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


def compile_with(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    visit: Visit,
    version: str,
    settings: Mapping[str, Any],
    finish: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Inductor's compilation, in which `visit` may change each graph, and `finish` may stand in for making its code.

    Nothing is visited if AOTAutograd's cache has the result, so `version` must change whenever `visit` would.
    """
    tag = compiler_settings.cache_key_tag  # a backward graph is compiled later, and must have the same

    def inner(graph: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
        if keywords.get("is_inference"):
            keep_packed(graph)
            seed_dropouts(graph)
            visit({"inference": graph})
        if not keywords.get("is_backward") and (finish or config.fallback_by_default):
            _detach_views(graph)
        # Our ops hold their programs, so from here on the graph alone is the key to Inductor's cache.
        with config.patch(custom_partitioner_fn=None), compiler_settings.patch(cache_key_tag=tag):
            return (finish or _finish)(graph, inputs, **keywords)

    multiply_patches(graph_module)
    join_adapters(graph_module)
    drop_plain_masks(graph_module)
    patches = SETTINGS | _patches(example_inputs, settings, finish)
    with config.patch(patches):
        decompositions = {op: rule for op, rule in select_decomp_table().items() if op not in WHOLE}
        decompositions |= {} if config.fallback_random else {aten.bernoulli.p: bernoulli}
        decompositions |= bitsandbytes.decompositions()
    patches["custom_partitioner_fn"] = _Partitioner(visit, version)
    compiled: Any = compile_fx(graph_module, example_inputs, inner, patches, decompositions)
    return compiled


def compile_plainly(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    settings: Mapping[str, Any],
    finish: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """With nothing of ours in it."""
    patches = _patches(example_inputs, settings, finish)
    compiled: Any = compile_fx(graph_module, example_inputs, finish or compile_fx_inner, patches)
    return compiled


def _patches(inputs: Sequence[Any], settings: Mapping[str, Any], finish: object) -> dict[str, Any]:
    on_cpu = all(x.device.type == "cpu" for x in inputs if isinstance(x, Tensor))
    return {**(CPU_SETTINGS if on_cpu else {}), **settings, **(UNCACHED if finish else {})}


@dataclass
class _Partitioner(CustomPartitionerFn):
    """It visits the backward graph too. Inductor compiles that lazily, when the step's memory is at its peak."""

    visit: Visit
    version: str

    def __call__(self, gm: fx.GraphModule, joint_inputs: Sequence[object], **options: Any) -> Any:
        keep_packed(gm)
        seed_dropouts(gm)
        forward, backward = partition(gm, joint_inputs, **options)
        self.visit({"forward": forward, "backward": backward})
        return forward, backward

    def uuid(self) -> str:
        return self.version

    def __reduce__(self) -> tuple[Any, ...]:
        """Inductor also pickles its whole configuration into the key."""
        return str, (self.version,)


def _detach_views(module: fx.GraphModule) -> None:
    """Autograd forbids writing to an output that PyTorch's own operators made as a view. Inductor's code makes none."""
    output = module.graph.output_node()
    for node in filter(is_view, output.all_input_nodes):
        if isinstance(value := node.meta.get("val"), Tensor):
            with module.graph.inserting_before(output):
                detached = module.graph.call_function(aten.detach.default, (node,))
            detached.meta["val"] = value
            output.replace_input_with(node, detached)
    module.recompile()


def _finish(graph: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
    rules = {op: select_decomp_table()[op] for op in WHOLE} | {DROPOUT: dropped}
    patterns = PatternMatcherPass()

    def decompose(match: Any, *arguments: Any, **named: Any) -> None:
        node = match.output_node()
        op, added, end = node.target, node.prev, node.next
        match.replace_by_example(lambda *values: rules[op](*values, **named), arguments)
        # A kernel is named after these, and with over 150 letters it would miss Inductor's quick launcher.
        while (added := added.next) is not end:
            added.meta["original_aten"] = op

    for op in rules:
        register_graph_pattern(CallFunctionVarArgs(op), pass_dict=patterns)(decompose)
    read_seeds_in_place(graph)
    with V.set_fake_mode(detect_fake_mode([node.meta.get("val") for node in graph.graph.nodes])):
        for module in graph.modules():
            if isinstance(module, fx.GraphModule) and patterns.apply(module):
                module.recompile()
    # From torch 2.13 our table is passed on, and would keep the graph out of the cache. Inductor's own will now do.
    keywords.pop("get_decomp_fn", None)
    return compile_fx_inner(graph, inputs, **keywords)
