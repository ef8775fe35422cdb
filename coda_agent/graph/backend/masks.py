"""Takes from attention a mask that hides nothing, or only the future, so that PyTorch can use its faster kernels.

A model that would leave such a mask out cannot look at it while it is traced. So it passes the mask, and repeats the
heads of its keys and values, which kernels with a mask cannot share. This changes Dynamo's graph, where no kernel has
yet been chosen.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx

from coda_agent.graph.backend.formulas import Formulas, NoFormula, indices, size_of

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WIDEST_SHARED_HEAD = 256


def drop_plain_masks(graph_module: fx.GraphModule) -> None:
    graph, causal = graph_module.graph, dict[fx.Node, bool | None]()
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_POSITIONAL, node.args, strict=False)) | node.kwargs
        if (mask := given.get("attn_mask")) is None or given.get("is_causal", False) is not False:
            continue
        if mask not in causal:
            causal[mask] = _is_causal(mask)
        lengths = [size_of(_example(given[name]).shape[-2]) for name in ("query", "key")]
        if causal[mask] is None or (causal[mask] and lengths != [*map(size_of, _example(mask).shape[-2:])]):
            continue
        given |= {"attn_mask": None, "is_causal": causal[mask]}
        node.args, node.kwargs = (), given | _sharing_heads(node, given)
        graph_module.recompile()


def _is_causal(mask: fx.Node) -> bool | None:
    """True if it hides just the keys after each query, False if it hides nothing, and otherwise None."""
    example = _example(mask)
    if example.dtype != torch.bool or example.ndim < 2:
        return None
    try:
        with torch.inference_mode(False), example.fake_mode, Formulas() as formulas:
            condition = formulas.at(_computed(mask, {}), index := indices(example.ndim))
    except NoFormula:
        return None
    corners = [dict(zip(index, ends, strict=True)) for ends in itertools.product(*map(_ends, example.shape))]
    margins = [_margin(term) for term in sympy.And.make_args(condition) if term is not sympy.true]
    future = index[-2] - index[-1]
    if any(margin is None or not _is_linear(margin, index) for margin in margins):
        return None
    needs = sympy.And(*(margin.xreplace(corner) >= 0 for margin in margins if margin != future for corner in corners))
    return future in margins if _holds(needs, example.fake_mode.shape_env) else None


def _computed(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """Runs a node again on fake tensors, if it comes of sizes alone and nothing writes to it."""
    if isinstance(size := node.meta.get("example_value"), torch.SymInt):
        return size
    if node.op not in ("call_function", "call_method") or getattr(size, "_version", 0):
        raise NoFormula
    if node not in known:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _computed(source, known))
        run = getattr(fx.Interpreter(node.graph.owning_module), node.op)
        known[node] = run(node.target, args, kwargs)
    return known[node]


def _ends(size: Any) -> set[Any]:
    return {sympy.S.Zero, size_of(size) - 1}


def _margin(term: Any) -> Any:
    """What is at least zero where an inequality of integers holds."""
    if isinstance(term, sympy.core.relational._Inequality):
        return term.gts - term.lts - int(isinstance(term, sympy.Lt | sympy.Gt))
    return None


def _is_linear(margin: Any, index: Sequence[Any]) -> bool:
    """It is then least at a corner."""
    return bool(margin.is_polynomial(*index)) and sympy.total_degree(margin, *index) <= 1


def _holds(needs: Any, sizes: Any) -> bool:
    """What holds only at these sizes, as a window that is wider than the sequence does, becomes a guard."""
    if not needs.free_symbols:
        return bool(needs)
    return not any(map(sizes.is_unbacked_symint, needs.free_symbols)) and bool(sizes.evaluate_expr(needs))


def _sharing_heads(node: fx.Node, given: dict[str, Any]) -> dict[str, Any]:
    """The keys and values from before their heads were repeated, where a fast kernel can share those."""
    sources = [source for name in ("key", "value") if (source := _before_repeating(given[name]))]
    if len(sources) < 2 or _example(node).dtype not in (torch.bfloat16, torch.float16):
        return {}
    key_shape, value_shape = ([*map(size_of, _example(source).shape)] for source in sources)
    if key_shape != value_shape or not (key_shape[-1].is_Integer and key_shape[-1] <= _WIDEST_SHARED_HEAD):
        return {}
    with node.graph.inserting_before(node):
        key, value = (node.graph.call_function(torch.squeeze, (source, 2)) for source in sources)
    return {"key": key, "value": value, "enable_gqa": True}


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """The [batch, heads, 1, keys, width] tensor, if this one is that expanded and then merged with its heads."""
    expanded: Any = node.args[0] if node.target == "reshape" else None
    if not (isinstance(expanded, fx.Node) and expanded.target == "expand"):
        return None
    source: Any = expanded.args[0]
    if _example(source)._version or _example(node)._version:
        return None
    match [[*map(size_of, _example(each).shape)] for each in (source, expanded, node)]:
        case [[batch, heads, 1, *rest], [_, _, copies, *_] as repeated, merged] if len(rest) == 2:
            if repeated == [batch, heads, copies, *rest] and merged == [batch, heads * copies, *rest]:
                return source
    return None


def _example(node: Any) -> Any:
    return node.meta["example_value"]
