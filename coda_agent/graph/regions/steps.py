"""A node as one operator with named arguments, in one spelling where ATen has several."""

import functools
import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.regions.kinds import PERMUTES, RESHAPES, SPLITS, STATISTICS, formula, name_of, tensors_of

aten = torch.ops.aten

_IGNORED = ("layout", "pin_memory", "memory_format", "requires_grad", "non_blocking", "implicit")


@dataclass(frozen=True)
class Step:
    """A reshape or a copy has no operator."""

    node: fx.Node
    op: Any
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__ if isinstance(self.op, OpOverload) else ""

    @property
    def place(self) -> int:
        """Of a `getitem`: which of the tensors it takes, where some results may be None."""
        return sum(isinstance(each, Tensor) for each in self.inputs[0].meta["val"][: self.arguments["index"]])

    @functools.cached_property
    def inputs(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg(self.arguments, found.append)
        return [node for node in found if tensors_of(node)]

    @functools.cached_property
    def rank(self) -> int:
        return max(tensor.ndim for node in (self.node, *self.inputs) for tensor in tensors_of(node))

    @functools.cached_property
    def dimensions(self) -> list[int]:
        """Those that it works along."""
        if count := len(self.arguments.get("normalized_shape", ())) or len(self.arguments.get("pad", ())) // 2:
            return list(range(self.rank - count, self.rank))
        given = self.arguments.get("dim")
        if given is None or (not isinstance(given, int) and not given):
            return list(range(self.rank)) if self.name in STATISTICS else []
        return sorted(at % self.rank for at in ([given] if isinstance(given, int) else given) if self.rank)


def _bound(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | dict(node.kwargs)
    bound = {each.name: given.get(each.name, each.default_value) for each in schema if each.name not in _IGNORED}
    return dict(fx.map_arg(bound, _literal))


def _literal(node: fx.Node) -> Any:
    value = formula(node.meta["val"])
    return value if isinstance(value, int | float) else node


def step_of(node: fx.Node) -> Step:
    name, result = name_of(node), node.meta["val"]
    if name == "getitem":
        whole, index = node.args
        assert isinstance(whole, fx.Node)
        assert isinstance(index, int)
        if name_of(whole) not in SPLITS:
            return Step(node, operator.getitem, {"self": whole, "index": index})
        split = _bound(whole)
        ends = [0, *itertools.accumulate(formula(part.shape[split["dim"]]) for part in whole.meta["val"])]
        bounds = {"start": ends[index], "end": ends[index + 1], "step": 1}
        return Step(node, aten.slice.Tensor, {"self": split["self"], "dim": split["dim"], **bounds})
    arguments = _bound(node)
    first = next(iter(arguments.values()))
    if name in PERMUTES:
        order = [at % result.ndim for at in arguments.get("dims", range(result.ndim))]
        if name != "permute" and result.ndim > 1:
            a, b = arguments.get("dim0", 0), arguments.get("dim1", 1)
            order[a], order[b] = order[b], order[a]
        return Step(node, aten.permute.default, {"self": first, "dims": order})
    if name in ("convert_element_type", "_to_copy") and first.meta["val"].dtype != result.dtype:
        return Step(node, aten._to_copy.default, {"self": first, "dtype": result.dtype})
    if name in (*RESHAPES, "clone", "convert_element_type", "_to_copy") or (
        name in ("expand", "slice") and _count(first.meta["val"]) == _count(result)
    ):
        return Step(node, None, {"self": first})
    if name == "slice_scatter" and _count(arguments["src"].meta["val"]) == _count(result):
        return Step(node, None, {"self": arguments["src"]})
    if name == "iota":
        if (arguments["start"], arguments["step"]) != (0, 1):
            raise CannotRewrite("the rewriter has no rule for an `arange` that does not count from 0 by ones")
        return Step(node, aten.arange.default, {"end": None, "dtype": result.dtype, "device": None})
    if name == "slice" and isinstance(length := formula(first.meta["val"].shape[arguments["dim"]]), int):
        given = [arguments[each] for each in ("start", "end", "step")]
        if not any(isinstance(bound, fx.Node) for bound in given):
            arguments |= dict(zip(("start", "end", "step"), slice(*given).indices(length), strict=True))
    if "device" in arguments:  # which makes a tensor, in the default dtype unless it is told another
        arguments["dtype"] = result.dtype
    return Step(node, node.target, arguments)


def _count(tensor: Tensor) -> Any:
    return math.prod(map(formula, tensor.shape))
