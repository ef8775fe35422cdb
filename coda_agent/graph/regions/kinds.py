"""What each node of an ATen graph is to a region: a view, a map, a reduction, a product, or none of these."""

import math
import operator
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from coda_agent.primitives.ir import DTYPE_NAMES


class Kind(Enum):
    VIEW = auto()
    MAP = auto()
    REDUCTION = auto()
    PRODUCT = auto()
    FOREIGN = auto()


RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "alias", "detach"}
PERMUTES = {"permute", "t", "transpose"}
PRODUCTS = {"mm", "addmm", "bmm"}
SPLITS = {"split", "split_with_sizes"}
CASTS = {"convert_element_type", "_to_copy", "clone"}
FILLS = {"full", "zeros", "ones", "scalar_tensor", "iota"}
# These take a `dim` that they reduce whole, and so are right at any length of it.
STATISTICS = {"sum", "mean", "var", "var_mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp", "any"}

_VIEWS = {*RESHAPES, *PERMUTES, *SPLITS, "expand", "slice", "select"}
_MAPS = {
    *CASTS,
    *FILLS,
    *("dropout", "copy", "cat", "constant_pad_nd", "full_like", "zeros_like", "ones_like", "masked_fill"),
    *("slice_scatter", "select_scatter", "slice_backward", "select_backward"),
    *("gelu", "gelu_backward", "silu", "silu_backward", "elu", "elu_backward", "softplus_backward", "mish_backward"),
    *("leaky_relu", "leaky_relu_backward", "hardswish", "hardswish_backward", "hardtanh_backward", "fma"),
    *("glu", "glu_backward", "scatter"),
}
_REDUCTIONS = {
    *STATISTICS,
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "gather", "topk"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
}
_KINDS = {
    **dict.fromkeys(_VIEWS, Kind.VIEW),
    **dict.fromkeys(_MAPS, Kind.MAP),
    **dict.fromkeys(_REDUCTIONS, Kind.REDUCTION),
    **dict.fromkeys(PRODUCTS, Kind.PRODUCT),
}


def name_of(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return node.target.overloadpacket.__name__
    return getattr(node.target, "__name__", str(node.target)) if node.op == "call_function" else node.op


def tensors_of(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [value] if isinstance(value, Tensor) else [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def formula(size: Any) -> Any:
    """An int, or else a SymPy formula in the graph's own symbols."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def hint(size: Any) -> int:
    """Its value in the call that was traced. Unlike `int`, this adds no guard."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def elements(node: fx.Node) -> int:
    return max((math.prod(map(hint, tensor.shape)) for tensor in tensors_of(node)), default=0)


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions from the outermost in memory, without those of size 1."""
    dimensions = [at for at, size in enumerate(tensor.shape) if formula(size) != 1]
    strides = list(map(hint, tensor.stride()))
    return sorted(dimensions, key=lambda at: -strides[at]) if all(strides[at] for at in dimensions) else dimensions


def operands(product: fx.Node) -> tuple[fx.Node, fx.Node]:
    left, right = product.args[1:3] if name_of(product) == "addmm" else product.args[:2]
    assert isinstance(left, fx.Node)
    assert isinstance(right, fx.Node)
    return left, right


def sums_over_tokens(product: fx.Node) -> bool:
    """As a weight's gradient does, whose left operand is a transposed view."""
    return memory_order(operands(product)[0].meta["val"]) == [1, 0]


def symbols_given(graph: fx.Graph) -> dict[sympy.Expr, tuple[fx.Node, int | None]]:
    """The symbolic sizes that the graph's inputs give, each with an input and, of a tensor, the dimension."""
    given: dict[sympy.Expr, tuple[fx.Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for dimension, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.hint is not None and size.node.expr.is_Symbol:
                given.setdefault(size.node.expr, (node, dimension))
    return given


def is_size(node: fx.Node, symbols: Collection[sympy.Expr]) -> bool:
    """Whether it is an integer that can be worked out from the inputs' sizes alone."""
    value = node.meta.get("val")
    return isinstance(value, int | torch.SymInt) and _is_known(value, symbols)


def _is_known(size: Any, symbols: Collection[sympy.Expr]) -> bool:
    return not isinstance(size, torch.SymInt) or all(symbol in symbols for symbol in size.node.expr.free_symbols)


def is_view(node: fx.Node) -> bool:
    """Whether it shares its first input's memory. One of several results does."""
    return getattr(node.target, "is_view", False) or name_of(node) in ("getitem", "_unsafe_view")


def dequantized_by(node: fx.Node) -> fx.Node | None:
    """The `coda_agent::dequantize` of which it is a view."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node if str(node.target) == "coda_agent.dequantize.default" else None


def mutates(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target._schema.is_mutable
    return node.op == "call_function" and "mutation" in name_of(node)  # as a user's Triton kernel may


def keeps_its_turn(node: fx.Node) -> bool:
    """Whether it is a collective or draws random numbers. Every rank and every run must have those in one order."""
    if not isinstance(op := node.target, OpOverload):
        return False
    collective = "c10d" in op.namespace or op.namespace == "_dtensor"
    return (collective and name_of(node) != "wait_tensor") or torch.Tag.nondeterministic_seeded in op.tags


def kind_of(node: fx.Node, symbols: Collection[sympy.Expr]) -> tuple[Kind, str]:
    """A foreign node comes with the reason, unless it computes no tensor."""
    if node.target is operator.getitem and isinstance(whole := node.args[0], fx.Node):
        return kind_of(whole, symbols)[0], ""
    if node.op != "call_function" or not tensors_of(node):
        return Kind.FOREIGN, ""
    op, name = node.target, name_of(node)
    if name == "baddbmm" or (name == "bmm" and formula(operands(node)[1].meta["val"].stride(0)) != 0):
        return Kind.FOREIGN, "a batched product, such as attention's, stays with PyTorch"
    kind = None
    if isinstance(op, OpOverload) and op.namespace in (("coda_agent",) if name == "dropout" else ("aten", "prims")):
        pure = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
        kind = _KINDS.get(name, Kind.MAP if torch.Tag.pointwise in op.tags else None) if pure else None
    if kind is None or op is torch.ops.aten.view.dtype:
        return Kind.FOREIGN, f"the language has no `{name}`"
    reason = _obstacle(node, kind, symbols)
    return Kind.FOREIGN if reason else kind, reason


def _obstacle(node: fx.Node, kind: Kind, symbols: Collection[sympy.Expr]) -> str:
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    sizes = [size for tensor in tensors for size in tensor.shape]
    numbers = [each.meta.get("val") for each in node.all_input_nodes if not tensors_of(each)]
    if dtype := next((tensor.dtype for tensor in tensors if tensor.dtype not in DTYPE_NAMES), None):
        return f"kernels take no {dtype}"
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "kernels take no sparse tensor"
    if len({tensor.device for tensor in tensors}) > 1:
        return "its tensors are on different devices"
    if not all(_is_known(size, symbols) for size in (*sizes, *numbers)):
        return "a size depends on the data"
    if not all(isinstance(number, int | float | torch.SymInt | torch.SymFloat) for number in numbers):
        return "an argument is neither a tensor nor a number"
    if any(formula(size) == 0 for size in sizes):
        return "a tensor is empty"
    if kind is Kind.PRODUCT and not tensors[0].is_floating_point():
        return "kernels multiply only floats"
    if kind is not Kind.VIEW and not all(map(_is_dense, tensors_of(node))):
        return "its result has gaps in memory"
    return ""


def _is_dense(tensor: Tensor) -> bool:
    extent = 1
    for dimension in reversed(memory_order(tensor)):
        if hint(tensor.stride(dimension)) != extent:
            return False
        extent *= hint(tensor.shape[dimension])
    return formula(tensor.storage_offset()) == 0
