"""A program's meaning in PyTorch, in fp64: what any compiled kernel must compute, rounding apart."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from coda_agent.primitives import ir
from coda_agent.primitives.fitting import repeat_to
from coda_agent.primitives.groups import GROUP, of_groups, over_groups
from coda_agent.primitives.ir import Argument, Block, Buffer, IndexCheck, Node, Program, Reduction, Store, Tile, View
from coda_agent.primitives.mainloops import Product
from coda_agent.primitives.maps import CAST, EXACT_DTYPES
from coda_agent.primitives.rows import ROW, stages

Watch = Callable[[Node, list[Tensor]], None]
"""Sees each map and each statistic with its operands, and may replace those. A statistic reduces the last dimension."""


def meaning(
    program: Program,
    arguments: Sequence[Argument],
    rounded: bool | Collection[torch.dtype] = False,
    dtype: torch.dtype = torch.float64,
    watch: Watch | None = None,
) -> tuple[Tensor, ...]:
    """The outputs, with floats in `dtype`. The arguments stay as they are.

    Stores and casts to a float dtype round only if `rounded` is true or holds that dtype. A cast to fp8 always does.
    """
    machine = Machine(arguments, rounded, dtype, watch)
    with torch.no_grad():
        check_guards(program, arguments)
        for block in program.blocks:
            machine.run(block)
        for check in program.checks:
            check_indices(check, machine.read(check.indices))
        outputs = [machine.read(view).detach() for view in program.outputs]
    return tuple(t if t.is_floating_point() else t.to(v.dtype) for t, v in zip(outputs, program.outputs, strict=True))


def check_guards(program: Program, arguments: Sequence[Argument]) -> None:
    numbers = [0 if isinstance(argument, Tensor) else argument for argument in arguments]  # so it stays on the CPU
    for guard in program.guards:
        if not Machine(numbers, False, torch.float64).vector(guard.condition):
            raise guard.error()


def bad_indices(check: IndexCheck, indices: Tensor) -> Tensor:
    bad = (indices < 0) | (indices >= check.bound)
    return bad if check.ignore is None else bad & (indices != check.ignore)


def check_indices(check: IndexCheck, indices: Tensor) -> None:
    bad = bad_indices(check, indices)
    if bad.any():
        raise IndexError(f"index {indices[bad][0].item()} is out of range for size {check.bound} (line {check.line})")


class Machine:
    """Runs a program's blocks on whole tensors."""

    def __init__(
        self,
        arguments: Sequence[Argument],
        rounded: bool | Collection[torch.dtype],
        dtype: torch.dtype,
        watch: Watch | None = None,
    ) -> None:
        self.dtypes = EXACT_DTYPES | {"float": dtype}
        self.arguments, self.watch = arguments, watch
        self.rounded = ir.DTYPES.values() if rounded is True else rounded or ()
        self.device = next((a.device for a in arguments if isinstance(a, Tensor)), torch.device("cpu"))
        self.memory: dict[Buffer, Tensor] = {}
        self.vectors: dict[Node, Tensor] = {}
        self.reduced: dict[Reduction, Tensor] = {}

    def sizes(self, sizes: Any) -> Any:
        """A size, or anything that holds sizes, as PyTorch is to get it."""
        return sizes

    def seen(self, view: View, tensor: Tensor) -> Tensor:
        return replace(view, steps=self.sizes(view.steps)).of(tensor)

    def read(self, view: View) -> Tensor:
        buffer = view.buffer
        if buffer not in self.memory:
            exact = self.dtypes[ir.kind_of(buffer.dtype)]
            if buffer.argument is not None:
                self.memory[buffer] = torch.as_tensor(self.arguments[buffer.argument]).to(exact)
            elif buffer.computed:
                self.memory[buffer] = self.vector(buffer.computed)
            else:
                shape = self.sizes(buffer.shape)
                self.memory[buffer] = torch.full(shape, _blank(exact), dtype=exact, device=self.device)
        return self.seen(view, self.memory[buffer])

    def vector(self, root: Node) -> Tensor:
        stack = [root]
        while stack:
            node = stack[-1]
            inputs = list(node.operands)
            if node.view and node.view.buffer.computed:
                inputs.append(node.view.buffer.computed)
            if node.op is ir.REDUCED and node.attribute.axis == "vector":
                inputs += node.attribute.operands
            if missing := [operand for operand in inputs if operand not in self.vectors]:
                stack += missing
            elif stack.pop() not in self.vectors:
                self.vectors[node] = self.value(node, [self.vectors[operand] for operand in inputs], None)
        return self.vectors[root]

    def run(self, block: Block) -> None:
        uses = Counter([operand for node in ir.walk(block.results) for operand in node.operands] + block.results)
        values: dict[Node, Tensor] = {}
        for stage in stages(block):
            for node in list(ir.walk(stage.results, values.__contains__)):
                values[node] = self.value(node, [values[operand] for operand in node.operands], block)
                for operand in node.operands:
                    uses[operand] -= 1
                    if not uses[operand]:
                        del values[operand]  # a tile here is the whole matrix
            for reduction in stage.reductions:
                tiles = [values[node].expand(self.sizes(block.rows), -1) for node in reduction.operands]
                self.reduced[reduction] = self.defined(self.reduce(reduction, tiles, block), block)
            for store in stage.stores:
                self.write(store, self.defined(values[store.value].expand(self.sizes(store.target.shape)), block))

    def defined(self, result: Tensor, block: Block) -> Tensor:
        """Past the live rows, a result is as blank as memory that nothing has written."""
        if not block.live_rows:
            return result
        dead = torch.arange(len(result), device=self.device) >= self.read(block.live_rows)
        return result.masked_fill(dead.view(-1, *[1] * (result.ndim - 1)), _blank(result.dtype))

    def reduce(self, reduction: Reduction, tiles: Sequence[Tensor], block: Block) -> Tensor:
        statistic = self.watched(reduction.statistic, reduction.line or reduction.value.line)
        if reduction.axis == "group":
            return of_groups(statistic, self.sizes(reduction.span), tiles)
        return statistic.meaning(*(tile.T if reduction.axis == "column" else tile for tile in tiles))

    def watched(self, statistic: ir.Statistic, line: int) -> ir.Statistic:
        def meaning(*given: Tensor) -> Tensor:
            operands = list(given)
            if self.watch:
                self.watch(Node(ir.Op(statistic.name), (), ir.Scalar(statistic.kind), None, line), operands)
            return statistic.meaning(*operands)

        return replace(statistic, meaning=meaning)

    def weight(self, view: View, expert: int) -> Tensor:
        """One expert's [K, N]. An argument is widened an expert at a time: all of them in fp64 may not fit."""
        buffer = view.buffer
        if buffer.argument is None or buffer in self.memory:
            return self.read(view)[expert]
        whole = torch.as_tensor(self.arguments[buffer.argument])
        if buffer.quantization and whole.ndim == 3:  # any view of it but an expert dequantizes them all
            blank, size = torch.empty(buffer.shape, device="meta"), math.prod(buffer.shape[1:])
            seen = view.of(blank)[expert]
            index, first = divmod(int(seen.storage_offset()), max(size, 1))
            last = first + sum((length - 1) * stride for length, stride in zip(seen.shape, seen.stride(), strict=True))
            if seen.numel() and last < size and seen.untyped_storage() is blank.untyped_storage():
                return (
                    whole[index]
                    .to(self.dtypes["float"])
                    .contiguous()
                    .view(-1)[first:]
                    .as_strided(seen.shape, seen.stride())
                )
        return view.of(whole)[expert].to(self.dtypes["float"])

    def write(self, store: Store, value: Tensor) -> None:
        buffer, value = store.target.buffer, self.cast(value, store.target.dtype)
        if store.target.is_whole:
            self.memory[buffer] = value.reshape(self.sizes(buffer.shape))
        else:
            self.memory[buffer] = with_part(
                self.read(View(buffer, buffer.shape)), self.sizes(store.target.steps), value
            )

    def cast(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        rounds = dtype in self.rounded or not dtype.is_floating_point
        return (value.to(dtype) if rounds else value).to(self.dtypes[ir.kind_of(dtype)])

    def value(self, node: Node, operands: list[Tensor], block: Block | None) -> Tensor:
        op, attribute, width = node.op, self.sizes(node.attribute), self.sizes(node.width or 0)
        if op in (ir.CONSTANT, ir.SIZE, ir.SCALAR_ARGUMENT):
            number = self.arguments[attribute] if op is ir.SCALAR_ARGUMENT else attribute
            return torch.tensor(number, dtype=self.dtypes[node.kind], device=self.device)
        if op is ir.REDUCED:
            statistic = self.watched(attribute.statistic, node.line)
            finished = statistic.meaning(*map(torch.flatten, operands)) if operands else None
            return (self.reduced[attribute] if finished is None else finished).reshape(self.sizes(node.shape))
        if op is ROW:
            return self.vector(attribute).reshape(-1, 1)
        if op is ir.LOAD and operands:
            table = self.read(attribute)
            blank = table.new_full((1, table.shape[1]), math.nan if node.kind == "float" else 0)
            return torch.cat([table, blank])[operands[0].flatten().clamp(-1, len(table))]  # a bad position finds it
        if op in (ir.READ, ir.LOAD):
            return self.read(attribute)
        if op is ir.LOAD_GROUPS:
            return over_groups(self.read(attribute), self.sizes(node.span), width)
        if op is ir.COLUMN_INDEX:
            return torch.arange(width, device=self.device)[None]
        if op is ir.ROW_INDEX and block:
            return torch.arange(self.sizes(block.rows), device=self.device)[:, None]
        if op is ir.ACCUMULATOR and block:
            mainloop = block.mainloop
            if block.live_k and isinstance(mainloop, Product):
                mainloop = mainloop.up_to(max(int(self.read(block.live_k)), 0))
            return mainloop.meaning(self, attribute).reshape(self.sizes((block.rows, block.width)))
        if op is GROUP:
            return of_groups(self.watched(attribute[0], node.line), attribute[1], operands)
        if op is CAST:
            return self.cast(operands[0], attribute)
        if op.elementwise and isinstance(node.type, Tile) and node.width is not None:
            operands = [repeat_to(x, width) if x.ndim and x.shape[1] > 1 else x for x in operands]
        if self.watch and op.elementwise:
            self.watch(node, operands)
        assert op.meaning
        return op.meaning(*operands, *([] if attribute is None else [attribute]))


def _blank(dtype: torch.dtype) -> float:
    return math.nan if dtype.is_floating_point else 0


def with_part(whole: Tensor, steps: Sequence[tuple[str, tuple[Any, ...]]], value: Tensor) -> Tensor:
    """A copy of the tensor, with `value` where these steps of a view lead."""
    if not steps:
        return value
    (step, arguments), *rest = steps
    part = with_part(getattr(torch.ops.aten, step)(whole, *arguments), rest, value)
    if step == "reshape":
        return part.reshape(whole.shape)
    if step == "permute":
        return part.movedim(tuple(range(whole.ndim)), tuple(arguments[0]))
    return getattr(torch.ops.aten, f"{step}_scatter")(whole, part, *arguments)
