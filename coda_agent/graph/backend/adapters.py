"""Rewrites each adapter, `y + (x @ a.T) @ b.T * s` with a narrow middle, so that it can be a term of the sum `y`.

This changes Dynamo's graph, so autograd derives a backward pass of the same form.

- The scale moves to the narrow tensor, so no wide one is scaled in either pass.
- Adapters that read one `x` share one product, with their `a`s stacked. Each `b` gets zeros for the others' columns.
  So `x` is read once in each pass, and accumulators that share `x` share all their left operands.
- Each rank is padded with zeros to whole rows for TMA.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch._subclasses import FakeTensor

from coda_agent.graph.backend.tracing import example, tracing

aten = torch.ops.aten

ALIGNED_RANK = 8
MOST_STACKED = 64  # ranks together: one step of a mainloop, in which the zeros cost nothing
_MATMULS = (operator.matmul, torch.matmul, torch.mm, "matmul", "mm")
_SUMS = (operator.add, operator.iadd, torch.add, "add", "add_")
_SCALINGS = (operator.mul, torch.mul, "mul")
_CASTS = ("to", "type", "type_as", "float", "bfloat16")


@dataclass(frozen=True)
class _Linear:
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None

    @property
    def width(self) -> int:
        return example(self.node).shape[-1]

    def matrix(self, traced: Any) -> Any:
        """As [out, in]."""
        return aten.t(traced(self.weight)) if self.node.target in _MATMULS else traced(self.weight)


@dataclass(frozen=True)
class _Adapter:
    down: _Linear
    up: _Linear
    scale: Any
    result: fx.Node
    x: fx.Node  # before any step that changes no value

    @property
    def dtype(self) -> torch.dtype:
        """Of its products."""
        return example(self.up.node).dtype

    @property
    def rank(self) -> int:
        return self.down.width + -self.down.width % ALIGNED_RANK


def join_adapters(graph_module: fx.GraphModule) -> None:
    for module in graph_module.modules():  # a checkpointed function is a graph of its own
        if isinstance(module, fx.GraphModule) and (adapters := list(filter(None, map(_adapter, module.graph.nodes)))):
            _sum_masked_gradients_first(adapters)
            replaced: dict[fx.Node, fx.Node] = {}
            for stack in _stacks(adapters):
                replaced |= _rewritten(stack)
            for old, new in replaced.items():
                old.replace_all_uses_with(new)
            for adapter in adapters:
                for node in dict.fromkeys((adapter.result, adapter.up.node, adapter.down.node)):
                    module.graph.erase_node(node)
            module.recompile()


def _calls(node: Any, targets: Sequence[Any]) -> bool:
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target in targets


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _linear(node: Any) -> _Linear | None:
    if not _calls(node, (F.linear, *_MATMULS)) or node.kwargs:
        return None
    x, weight, *bias = node.args
    if not all(type(example(each)) is FakeTensor for each in (node, x, weight)):  # and so no subclass
        return None
    matrix = example(weight)
    plain = matrix.ndim == 2 and matrix.is_floating_point() and all(isinstance(size, int) for size in matrix.shape)
    return _Linear(node, x, weight, *bias) if plain else None


def _adapter(node: fx.Node) -> _Adapter | None:
    """The one whose second product this is."""
    if not (up := _linear(node)) or not (down := _linear(up.x)) or down.bias or _only_user(down.node) is not node:
        return None
    if not 0 < down.width < min(example(down.weight).numel() // max(down.width, 1), up.width):
        return None
    scale: Any
    result, scale = node, 1
    if (user := _only_user(node)) and _calls(user, _SCALINGS) and len(user.args) == 2:
        result, scale = user, user.args[user.args[0] is node]
    if not isinstance(example(scale), int | float | torch.SymFloat) or not _is_a_term(result):
        return None
    adapter = _Adapter(down, up, scale, result, _unchanged(down.x))
    return adapter if _can_move(adapter) else None


def _is_a_term(node: fx.Node) -> bool:
    """Of a sum, perhaps after a cast, as in PEFT's layers for bitsandbytes."""
    user = _only_user(node)
    return _is_a_term(user) if user and _calls(user, _CASTS) else _calls(user, _SUMS)


def _is_written(node: fx.Node) -> bool:
    """In place, anywhere in the graph. Of a tensor made in inference mode, nothing tells."""
    return example(node).is_inference() or example(node)._version > 0


def _can_move(adapter: _Adapter) -> bool:
    """Dynamo's graph may write in place, and may switch autograd or autocast between any two nodes."""
    nodes = (adapter.x, adapter.down.weight, adapter.up.weight, adapter.up.bias, adapter.result)
    if any(map(_is_written, filter(None, nodes))):
        return False
    node = adapter.down.node
    while node is not adapter.result and not node.is_impure():
        node = node.next
    return node is adapter.result


def _is_dropout(node: fx.Node) -> bool:
    return _calls(node, [F.dropout]) and len(node.args) == 4 and not node.args[3]  # as `nn.Dropout` calls it


def _unchanged(node: fx.Node) -> fx.Node:
    """What it was before it was widened, or went through a dropout that is off."""
    if _is_written(node):
        return node
    source: Any = node.args[0] if node.args else None
    if _calls(node, _CASTS):
        before, after = example(source), example(node)
        same = before.is_floating_point() and after.dtype in (before.dtype, torch.float32) and before.itemsize <= 4
        if same and (before.device, before.requires_grad) == (after.device, after.requires_grad):
            return _unchanged(source)
    return _unchanged(source) if _is_dropout(node) and not all(node.args[1:3]) else node


def _unmasked(node: fx.Node) -> fx.Node:
    node = _unchanged(node)
    return _unchanged(node.all_input_nodes[0]) if _is_dropout(node) else node


def _stacks(adapters: Sequence[_Adapter]) -> Iterator[list[_Adapter]]:
    alike: dict[Hashable, list[_Adapter]] = {}
    for adapter in sorted(adapters, key=lambda adapter: adapter.result):
        down = adapter.down
        modes = [(x.dtype, x.requires_grad) for x in map(example, (down.node, down.weight))]
        stack = alike.setdefault((adapter.x, adapter.scale, adapter.dtype, *modes), [])
        if stack and (sum(x.rank for x in (*stack, adapter)) > MOST_STACKED or down.weight > stack[0].result):
            yield stack.copy()
            stack.clear()
        stack.append(adapter)
    yield from alike.values()


def _rewritten(stack: Sequence[_Adapter]) -> dict[fx.Node, fx.Node]:
    """What is to take the place of each one's result."""
    first, dtype, found = stack[0], stack[0].dtype, {}
    starts = [0, *itertools.accumulate(adapter.rank for adapter in stack)]
    with tracing(first.result, first.down.node) as traced:
        rows = []
        for adapter in stack:
            rows.append(matrix := adapter.down.matrix(traced))
            if missing := adapter.rank - adapter.down.width:
                rows.append(aten.new_zeros(matrix, [missing, example(adapter.x).shape[-1]]))
        stacked = torch.cat(rows) if len(rows) > 1 else rows[0]
        low: Any = F.linear(aten.to(traced(first.x), dtype), aten.to(stacked, dtype))
        low = low if first.scale == 1 else low * traced(first.scale)
    for adapter, start in zip(stack, starts, strict=False):
        with tracing(adapter.result, adapter.up.node) as traced:
            matrix, zeros = aten.to(adapter.up.matrix(traced), dtype), [start, starts[-1] - start - adapter.down.width]
            matrix = aten.constant_pad_nd(matrix, zeros) if any(zeros) else matrix
            result: Any = F.linear(traced(low.node), matrix)
            if bias := adapter.up.bias:
                result = result + aten.to(traced(bias) * traced(adapter.scale), example(adapter.result).dtype)
            found[adapter.result] = result.node
    return found


def _sum_masked_gradients_first(adapters: Sequence[_Adapter]) -> None:
    """Behind a dropout an adapter's part of `dx` is no term of a sum. With one alias of `x`, they make one tile."""
    aliases: dict[fx.Node, fx.Node] = {}
    for reader in sorted({adapter.x for adapter in adapters if _is_dropout(adapter.x)}):
        if _is_written(source := _unmasked(reader)) or not example(reader).requires_grad:
            continue
        with tracing(reader, reader) as traced:
            aliases[source] = aliases.get(source) or aten.alias(traced(source)).node
            reader.update_arg(0, aten.to(traced(aliases[source]), example(reader).dtype).node)
