"""Statistics of rows, columns, groups of columns and whole vectors."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from coda_agent.primitives import blocks, maps
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.groups import GROUP, group_count
from coda_agent.primitives.ir import Kind, Node, Reduction, Statistic, Tile, Vector
from coda_agent.primitives.lanes import MAX_SPAN
from coda_agent.primitives.loads import checked_indices, column_index
from coda_agent.primitives.registry import primitive, register
from coda_agent.primitives.sizes import formula_of
from coda_agent.primitives.values import Derived, Misuse, describe, whole_number

MAX_TOP = 16


@dataclass(frozen=True)
class Elements:
    """What a program reduces: operands of one shape, and the runs of their elements that each get a result."""

    build: Builder
    axis: Literal["row", "column", "group", "vector"]
    operands: tuple[Node, ...]
    span: int  # the elements of a run
    fewest: int  # those of the last run, which is shorter if groups do not divide a row

    def reduced(self, statistic: Statistic) -> Node:
        build, span = self.build, self.span
        value, *payload = operands = [maps.as_kind(build, node, statistic.takes) for node in self.operands]
        reduction = Reduction(statistic, self.axis, value, span, tuple(payload), build.line)
        if isinstance(value.type, Vector):
            return build.reduced(reduction, (), max(node.type.after for node in operands))
        block = value.type.block
        if self.axis != "group":
            shape = build.blocks[block].row_shape if self.axis == "row" else (value.width,)
            return build.reduced(reduction, shape, block)
        if span > MAX_SPAN or statistic.shape:
            return build.reduced_groups(statistic, operands, span)
        type = Tile(statistic.kind, block, True, group_count(value.width, span), grouped=value, span=span)
        return build.node(GROUP, operands, type, (statistic, span))

    def count(self) -> Any:
        """How many elements each result covers."""
        return Derived(self.span) if self.fewest == self.span else self.reduced(COUNT)


def _of_tiles(build: Builder, axis: Literal["row", "column"], name: str, values: Sequence[Any]) -> Elements:
    nodes = _tiles(build, name, values)
    span = nodes[0].width or 0 if axis == "row" else build.block(name).rows
    return Elements(build, axis, nodes, span, span)


def _of_groups(build: Builder, name: str, values: Sequence[Any], width: Any) -> Elements:
    nodes, span = _tiles(build, name, values), whole_number(width, "a group's width", least=1)
    build.note(formula_of(left := (nodes[0].width or 0) % span))
    return Elements(build, "group", nodes, span, left or span)


def _tiles(build: Builder, name: str, values: Sequence[Any]) -> tuple[Node, ...]:
    block = build.block(name)
    nodes = build.align([build.on_chip(value) for value in values])
    width = next((node.width or 0 for node in nodes if node.definite), block.width)
    return tuple(build.fitted(node, width, value) for node, value in zip(nodes, values, strict=True))


def _of_vectors(build: Builder, name: str, values: Sequence[Any]) -> Elements:
    for value in values:
        if not isinstance(build.operand(value).type, Vector):
            hint = f"Inside a block, use `row_{name}` or `column_{name}`, and reduce that after the block."
            raise Misuse(f"`{name}` reduces a vector, but {{it}} is {describe(value)}", hint, value)
    nodes = build.align(values)
    return Elements(build, "vector", tuple(nodes), math.prod(nodes[0].shape), math.prod(nodes[0].shape))


_DOCS = {
    "row": """One fp32 number for each row. Its own block may use it too, as in `acc / row_sum(acc)`. That is still one
    launch for rows of up to 8,192 columns, or 16,384 under `tiles`; a wider block takes a second pass.""",
    "column": "One fp32 number for each column, complete only after the block.",
    "group": """One number for each `width` adjacent columns of a row; the last group may be short. Up to a width of 256
    it is ready at once: store it (pooling), or combine it with the full tile, over which it spreads (a norm for each
    head). At any width it is an fp32 [rows, groups] after the block, which `per_group` loads.""",
    "vector": "Of a whole vector, as for a row.",
}


def _define(name: str, rule: Callable[..., Any], doc: str = "", operands: Sequence[str] = ("x",)) -> None:
    """`row_NAME`, `column_NAME`, `group_NAME` and `NAME`. The rule takes the `Elements` and any options."""
    options = list(inspect.signature(rule).parameters.values())[1:]

    def form(axis: str, title: str, names: Sequence[str], elements: Callable[..., Elements]) -> None:
        def apply(build: Builder, *arguments: Any) -> Any:
            if axis != "vector" and not build.open:
                tiles = blocks.open_block(build, blocks.tiles(build, *arguments[: len(operands)]))
                result = apply(build, *tiles, *arguments[len(operands) :])
                build.open = False
                return result
            return rule(elements(build, title, *arguments[: len(names)]), *arguments[len(names) :])

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        family, text = ("between blocks", _DOCS[axis]) if axis == "vector" else ("reductions", doc or _DOCS[axis])
        register(title, family, inspect.Signature([*parameters, *options]), text, apply)

    form("row", f"row_{name}", operands, lambda build, title, *xs: _of_tiles(build, "row", title, xs))
    form("column", f"column_{name}", operands, lambda build, title, *xs: _of_tiles(build, "column", title, xs))
    form("group", f"group_{name}", [*operands, "width"], lambda b, title, *xs: _of_groups(b, title, xs[:-1], xs[-1]))
    form("vector", name, [*operands[:-1], "v"], lambda build, title, *xs: _of_vectors(build, title, xs))


def reduction(name: str, meaning: Callable[..., Tensor], doc: str = "", empty: float | None = None) -> Statistic:
    """Define a reduction by its meaning over the last dimension, whose parameters name its operands. `empty` is its
    value where PyTorch refuses no elements. The compiler finds its steps by its name, in `device/statistics.py`."""
    statistic = Statistic(name, meaning if empty is None else _or_if_empty(meaning, empty))
    _define(name, lambda elements: elements.reduced(statistic), doc, list(inspect.signature(meaning).parameters))
    return statistic


def _or_if_empty(meaning: Callable[[Tensor], Tensor], empty: float) -> Callable[[Tensor], Tensor]:
    return lambda x: meaning(x) if x.numel() else x.new_full(x.shape[:-1], empty)


def _mean(elements: Elements) -> Node:
    build = elements.build
    return maps.multiply(build, elements.reduced(SUM), maps.divide(build, 1.0, elements.count()))


def _variance(elements: Elements, correction: Any = 0) -> Node:
    """The variance, computed stably and divided by the count less `correction`; otherwise as for the sum."""
    build, result = elements.build, elements.reduced(VARIANCE)
    if correction == 0:
        return result
    freedom = maps.maximum(build, maps.subtract(build, elements.count(), correction), 0)
    return maps.multiply(build, result, maps.divide(build, elements.count(), freedom))


def _sumexp(elements: Elements) -> Node:
    """The sum of `exp(x - m)`, where `m` is the maximum. A softmax is `exp(x - m)` over this, however large `x` is."""
    return elements.reduced(SUMEXP) if elements.span else _zero(elements)


def _expectation(elements: Elements) -> Node:
    """The sum of `softmax(logits) * x`, in one pass. Where `logits` is -inf nothing is added, whatever `x` is. Such
    statistics of one tile share their exponentials."""
    return elements.reduced(EXPECTATION) if elements.span else _zero(elements)


def _entropy(elements: Elements) -> Node:
    """The entropy of `softmax(x)`. It is `row_logsumexp(x) - row_expectation(x, x)`, without the cancellation."""
    return elements.reduced(ENTROPY) if elements.span else _zero(elements)


def _zero(elements: Elements) -> Node:
    """The sum of no elements. A softmax's steps would take those for elements of -inf, and give NaN."""
    return replace(elements, operands=elements.operands[:1]).reduced(SUM)


def _ranked(elements: Elements, least: int, purpose: str) -> Kind:
    """The kind in which elements are compared: fp32 could not tell large integers apart."""
    if elements.fewest < least:
        run = f"a {elements.axis}" if elements.fewest == elements.span else "the last group"
        raise Misuse(f"{purpose} needs {least} or more elements, but {run} has {elements.fewest}")
    return "int" if elements.operands[0].kind == "int" else "float"


def _position_of(name: str, meaning: Callable[..., Tensor]) -> None:
    def rule(elements: Elements) -> Node:
        """The index of the largest or the least element, as int64. The first of equal elements wins, and a NaN beats
        any number. A group's index counts from the group's start."""
        return elements.reduced(Statistic(name, lambda x: meaning(x, -1), "int", takes=_ranked(elements, 1, name)))

    _define(name, rule, rule.__doc__ or "")


def _top(elements: Elements, k: Any, largest: Any = True) -> tuple[Node, Node]:
    """`values, indices = row_topk(x, k)`: the `k` largest or least elements in order, and their int64 indices, for `k`
    up to 16. Each has a last dimension of `k`, and is complete only after the block. Equal elements come in the order
    of their indices, and a NaN counts as the largest. `with tiles(values) as v:` can then normalize the values."""
    k = whole_number(k, "`k`", least=1)
    if k > MAX_TOP:
        raise Misuse(f"`k` is at most {MAX_TOP}, not {k}")
    if not isinstance(largest, bool):
        raise Misuse(f"`largest` is True or False, but {{it}} is {describe(largest)}", "", largest)
    takes = _ranked(elements, k, f"a top {k}")

    def result(name: str, kind: Kind, which: int) -> Node:
        def meaning(x: Tensor) -> Tensor:
            return x.sort(stable=True, descending=largest)[which][..., :k]

        return elements.reduced(Statistic(name, meaning, kind, (k,), (int(k), largest), takes))

    return result("topk", takes, 0), result("argtopk", "int", 1)


COUNT = Statistic("count", lambda x: x.new_full(x.shape[:-1], x.shape[-1]))
VARIANCE = Statistic("var", _or_if_empty(lambda x: x.var(-1, correction=0), math.nan))
SUMEXP = Statistic("sumexp", lambda x: (x - x.amax(-1, keepdim=True)).exp().sum(-1))
EXPECTATION = Statistic("expectation", lambda logits, x: (logits.softmax(-1) * x.where(logits != -math.inf, 0)).sum(-1))
ENTROPY = Statistic("entropy", lambda x: -(x.softmax(-1) * x.log_softmax(-1).where(x != -math.inf, 0)).sum(-1))

SUM = reduction("sum", lambda x: x.sum(-1))
_define("mean", _mean)
reduction("max", lambda x: x.amax(-1), empty=-math.inf)
reduction("min", lambda x: x.amin(-1), empty=math.inf)
_define("var", _variance, _variance.__doc__ or "")
reduction("logsumexp", lambda x: x.logsumexp(-1))
_define("sumexp", _sumexp, _sumexp.__doc__ or "")
_define("expectation", _expectation, _expectation.__doc__ or "", ("logits", "x"))
_define("entropy", _entropy, _entropy.__doc__ or "")
_position_of("argmax", torch.argmax)
_position_of("argmin", torch.argmin)
_define("topk", _top, _top.__doc__ or "")


@primitive("reductions")
def spread(build: Builder, x: Any) -> Node:
    """A group's statistic, repeated over the group's columns. Arithmetic with the full tile does this by itself."""
    node = build.whole_tile(x, "spread")
    if not isinstance(node.type, Tile) or not node.type.grouped:
        raise Misuse("{it} is not a statistic of groups", "Earlier blocks' statistics are loaded with `per_group`.", x)
    return build.spread(node)


@primitive("reductions")
def pick(build: Builder, x: Any, labels: Any, ignore: Any = -100) -> Node:
    """`x[row, labels[row]]` for each row, and 0 where the label is `ignore`. It is a row's statistic."""
    node = build.whole_tile(x, "pick")
    ignored = None if ignore is None else whole_number(ignore, "the ignored label")
    label = checked_indices(build, labels, node.width or 0, ignored)
    chosen = maps.equal(build, column_index(build, node), maps.cast(build, label, torch.int32))
    picked = _of_tiles(build, "row", "pick", [maps.where(build, chosen, node, 0.0)]).reduced(SUM)
    flat = build.memory(labels)
    if math.prod(flat.shape) == math.prod(picked.shape):
        flat = flat.then("reshape", picked.shape)
    valid = maps.both(build, maps.greater_equal(build, flat, 0), maps.less(build, flat, Derived(node.width or 0)))
    picked = maps.where(build, valid, picked, math.nan)
    return picked if ignored is None else maps.where(build, maps.equal(build, flat, ignore), 0.0, picked)
