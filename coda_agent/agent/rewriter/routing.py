"""Finds the input of a task that chooses experts, and the ways to trace the reference with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from coda_agent.graph.experts.routing import Routing
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.tasks import Task
from coda_agent.tasks.inputs import Below, Experts, Input, TensorInput
from coda_agent.tasks.sizes import Size

_FEW = 11  # tokens and choices are traced at about this many, since a loop over experts runs in full
_WIDEST = 1024


# How every token comes to have experts 0 to k - 1. The last two suit a reference that has its numbers written in.
Way = Literal["only k experts", "as many choices as experts", "the others idle"]


@dataclass(frozen=True)
class Routed:
    task: Task
    ids: TensorInput
    count: Size
    way: Way

    @property
    def small(self) -> Task:
        """The task at sizes that are quick to trace."""
        task, ids, rank = self.task, self.ids, len(self.ids.shape)
        tokens, choices = _names(ids.shape[:-1] or ids.shape), _names(ids.shape[1:][-1:])
        kept = set() if self.way == "only k experts" else choices | _names([self.count])
        fixed = task.fixed | (kept & task.shapes[0].keys())

        def near(name: str, size: int) -> int:
            few = name in tokens or (name in choices and size > 1)
            return size if name in fixed else _FEW if few else min(size, _WIDEST)

        def declared(entry: Input) -> Input:
            if not isinstance(entry, TensorInput):
                return entry
            values, shape = Below(self.count) if entry is ids else entry.values, entry.shape  # k may exceed E here
            if self.way == "as many choices as experts" and rank > 1 and shape[:rank] == ids.shape:
                shape = (*shape[: rank - 1], self.count, *shape[rank:])
            return replace(entry, values=values, shape=shape)

        shapes = tuple({name: near(name, size) for name, size in sizes.items()} for sizes in task.shapes)
        return replace(task, shapes=shapes, fixed=fixed, declared=tuple(map(declared, task.declared)))

    @property
    def routing(self) -> Routing:
        ids, count = self.ids, self.count
        if self.task.backward:
            raise CannotRewrite("the rewriter has no rule for the backward pass of experts")
        if isinstance(ids.values, Below) and ids.values.ignore is not None:
            raise CannotRewrite(f"kernels cannot ignore an id in `{ids.name}`: give that choice a weight of zero")
        stacks = [entry for entry in self.task.tensors if count in entry.shape]
        for entry in stacks:
            if entry.shape[0] != count and entry.shape != (*(ids.shape[:-1] or ids.shape), count):
                raise CannotRewrite(f"the rewriter needs the experts to be the first dimension of `{entry.name}`")
        axes = {entry.name: entry.shape.index(count) for entry in stacks}
        return Routing(ids.name, axes, str(count), idle=self.way == "the others idle")

    @property
    def refusal(self) -> CannotRewrite:
        """What to say where the program is wrong on a random routing."""
        repeats = not isinstance(self.ids.values, Experts) and len(self.ids.shape) > 1
        hint = f". If a token's experts are distinct, declare `values: {{experts: {self.count}}}`" * repeats
        return CannotRewrite(
            f"the rewriter needs `{self.ids.name}` only to choose each row's weights, "
            f"but the reference depends on it in another way, such as by an expert's number or load{hint}"
        )


def routings(task: Task) -> list[Routed]:
    """The ways to trace an input that chooses among stacked weights. There are none if the task has no such input."""
    for ids in task.tensors:
        if ids.dtype.is_floating_point or ids.dtype == torch.bool or not ids.shape:
            continue
        for stack in (tensor for tensor in task.tensors if len(tensor.shape) > 2):
            count = stack.shape[0]
            if isinstance(ids.values, Below | Experts):
                chooses = ids.values.limit == count
            else:
                chooses = bool(task.prepare) and stack.values != "normal"
            if chooses and count not in ids.shape:
                sizes = task.bind(task.shapes[0])
                written_in = any(size.at(sizes) in task.code.numbers for size in (count, ids.shape[-1]))
                return [Routed(task, ids, count, way) for way in get_args(Way)[: None if written_in else 1]]
    return []


def _names(sizes: Sequence[Size]) -> set[str]:
    return {name for size in sizes for name in size.names}
