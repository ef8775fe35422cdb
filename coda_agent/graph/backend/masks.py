"""Takes from attention a mask that hides nothing, or only the future, so that PyTorch can use its faster kernels.

A model that would leave such a mask out cannot look at it while it is traced. So it passes the mask, and repeats the
heads of its keys and values, which kernels with a mask cannot share. This changes Dynamo's graph, where no kernel has
yet been chosen.
"""

import contextlib
import itertools
from collections.abc import Sequence, Set
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, StrictMinMaxConstraint

from coda_agent.graph.backend.formulas import Formulas, NoFormula, indices, size_of
from coda_agent.graph.backend.tracing import example

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_WIDEST_SHARED_HEAD = 256
_UNCOUNTED_WRITERS = ("_foreach_", "triton_kernel_wrapper", "set_")  # they leave a fake tensor's version as it was


def drop_plain_masks(graph_module: fx.GraphModule) -> None:
    graph, causal = graph_module.graph, dict[fx.Node, bool | None]()
    attentions = graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    if not attentions or any(_name(node) == "_sdpa_kernel" for node in graph.nodes):  # the model picks its own kernel
        return
    written = _written(graph)
    for node in attentions:
        given: dict[str, Any] = dict(zip(_POSITIONAL, node.args, strict=False)) | node.kwargs
        if (mask := given.get("attn_mask")) is None or given.get("is_causal", False) is not False:
            continue
        if not (_is_plain(node) and _is_plain(mask)):
            continue
        if mask not in causal:
            causal[mask] = _is_causal(mask, written)
        lengths = [size_of(example(given[name]).shape[-2]) for name in ("query", "key")]
        if causal[mask] is None or (causal[mask] and lengths != [*map(size_of, example(mask).shape[-2:])]):
            continue
        given |= {"attn_mask": None, "is_causal": causal[mask]}
        with contextlib.suppress(GuardOnDataDependentSymNode):  # PyTorch cannot choose a kernel, so the mask stays
            _call_with(node, given | _sharing_heads(node, given, written))
    graph_module.recompile()


def _call_with(node: fx.Node, given: dict[str, Any]) -> None:
    """Another kernel may lay its result out in another order, and the model's code may take a view of it."""
    before, values = example(node), dict(fx.node.map_arg(given, example))
    with torch.inference_mode(False), before.fake_mode, enable_python_dispatcher():
        values |= {name: values[name].to(before.dtype) for name in _POSITIONAL[:3]}  # as autocast would
        order, new_order = before.dim_order(), F.scaled_dot_product_attention(**values).dim_order()
    if order == new_order:
        node.args, node.kwargs = (), given
        return
    with node.graph.inserting_before(node):
        call = node.graph.call_function
        result = call(torch.permute, (call(F.scaled_dot_product_attention, (), given), order))
        dense = call(torch.ops.aten.contiguous, (result,))
    node.target, node.args, node.kwargs = torch.permute, (dense, [*map(order.index, range(len(order)))]), {}


def _written(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory something writes to. `x.data` shares its memory with `x`, but not its version."""
    memory = {node: example(node).untyped_storage()._cdata for node in graph.nodes if _is_plain(node)}
    changed = {
        place
        for node, place in memory.items()
        if example(node)._version or any(_name(user).startswith(_UNCOUNTED_WRITERS) for user in node.users)
    }
    return {node for node, place in memory.items() if place in changed}


def _is_causal(mask: fx.Node, written: Set[fx.Node]) -> bool | None:
    """True if it hides just the keys after each query, False if it hides nothing, and otherwise None."""
    value = example(mask)
    if value.dtype != torch.bool or value.ndim < 2:
        return None
    sizes = value.fake_mode.shape_env
    try:
        with (
            torch.inference_mode(False),
            value.fake_mode,
            sizes.ignore_fresh_unbacked_symbols(),
            Formulas() as formulas,
        ):
            condition = formulas.at(_computed(mask, written, {}), index := indices(value.ndim))
    except NoFormula:
        return None
    corners = [dict(zip(index, ends, strict=True)) for ends in itertools.product(*map(_ends, value.shape))]
    margins = [_margin(term) for term in sympy.And.make_args(condition) if term is not sympy.true]
    future = index[-2] - index[-1]
    if any(margin is None or not _is_linear(margin, index) for margin in margins):
        return None
    needs = {margin.xreplace(corner) for margin in margins if margin != future for corner in corners}
    return future in margins if _none_negative(needs, sizes) else None


def _computed(node: fx.Node, written: Set[fx.Node], known: dict[fx.Node, Any]) -> Any:
    """Runs a node again on fake tensors, if it comes of sizes alone and nothing writes to it."""
    if isinstance(size := example(node), torch.SymInt):
        return size
    if node.op not in ("call_function", "call_method") or node in written:
        raise NoFormula
    if node not in known:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: _computed(source, written, known))
        module: Any = node.graph.owning_module
        run = getattr(fx.Interpreter(module, garbage_collect_values=False), node.op)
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


def _none_negative(margins: Set[Any], sizes: Any) -> bool:
    """What holds only at these sizes, as a window that is wider than the sequence does, becomes a guard."""
    needs = sympy.And(*(margin >= 0 for margin in margins if not sizes.bound_sympy(margin).lower >= 0))
    if not needs.free_symbols:
        return bool(needs)
    if any(map(sizes.is_unbacked_symint, needs.free_symbols)) or _promises_a_range(sizes):
        return False
    return bool(sizes.evaluate_expr(needs))


def _promises_a_range(sizes: Any) -> bool:
    """After `mark_dynamic(x, dim, min=, max=)`, a guard that narrows the range is an error."""
    each = (getattr(tracked.symbolic_context, "constraint_sizes", None) for tracked in sizes.tracked_fakes or ())
    return any(isinstance(limit, StrictMinMaxConstraint) for limits in each for limit in limits or ())


def _sharing_heads(node: fx.Node, given: dict[str, Any], written: Set[fx.Node]) -> dict[str, Any]:
    """The keys and values from before their heads were repeated, where a fast kernel can share those."""
    sources = [source for name in ("key", "value") if (source := _before_repeating(given[name], written))]
    if len(sources) < 2 or example(node).dtype not in (torch.bfloat16, torch.float16):
        return {}
    query, repeated = ([*map(size_of, example(given[name]).shape)] for name in ("query", "key"))
    if query[:-2] != repeated[:-2] or not torch.backends.cuda.flash_sdp_enabled():
        return {}
    key_shape, value_shape = ([*map(size_of, example(source).shape)] for source in sources)
    if key_shape != value_shape or not (key_shape[-1].is_Integer and key_shape[-1] <= _WIDEST_SHARED_HEAD):
        return {}
    with node.graph.inserting_before(node):
        key, value = (node.graph.call_function(torch.squeeze, (source, 2)) for source in sources)
    with example(node).fake_mode, enable_python_dispatcher():
        key.meta["example_value"], value.meta["example_value"] = (example(source).squeeze(2) for source in sources)
    return {"key": key, "value": value, "enable_gqa": True}


def _before_repeating(node: fx.Node, written: Set[fx.Node]) -> fx.Node | None:
    """The [batch, heads, 1, keys, width] tensor, if this one is that expanded and then merged with its heads."""
    expanded: Any = node.args[0] if node.target == "reshape" else None
    if not (isinstance(expanded, fx.Node) and expanded.target == "expand"):
        return None
    source: Any = expanded.args[0]
    if source in written or node in written:
        return None
    match [[*map(size_of, example(each).shape)] for each in (source, expanded, node)]:
        case [[batch, heads, 1, *rest], [_, _, copies, *_] as repeated, merged] if len(rest) == 2:
            if repeated == [batch, heads, copies, *rest] and merged == [batch, heads * copies, *rest]:
                return source
    return None


def _is_plain(node: fx.Node) -> bool:
    """Whether it is a dense tensor, of no subclass, and outside `vmap` and its like."""
    return isinstance(value := example(node), FakeTensor) and value.layout == torch.strided


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
