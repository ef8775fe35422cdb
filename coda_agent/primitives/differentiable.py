"""A program's meaning as autograd differentiates it: products in their operands' dtype, and all else in fp32.

A program's *results* are its outputs, and then the new value of each argument that it writes.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from coda_agent.primitives import ir
from coda_agent.primitives.dropout import KEPT, dropout
from coda_agent.primitives.forms import ARITHMETIC, FOLDS, TAKE_CONDITIONS, Opaque
from coda_agent.primitives.ir import Block, Buffer, Described, Node, Program, Reduction, Store, View, described
from coda_agent.primitives.mainloops import Product
from coda_agent.primitives.maps import WHERE
from coda_agent.primitives.meaning import Machine
from coda_agent.primitives.saving import savable
from coda_agent.primitives.sizes import Size
from coda_agent.primitives.syntax import Syntax, parse
from coda_agent.primitives.verifier import verify

Tensors = tuple[Tensor, ...]

_RANKING = ("max", "min", "topk", "argmax", "argmin", "argtopk")


def result_views(program: Program) -> list[View]:
    buffers = {store.target.buffer.argument: store.target.buffer for block in program.blocks for store in block.stores}
    return [*program.outputs, *(View(buffers[index], buffers[index].shape) for index in program.mutated)]


def results(program: Program, arguments: Sequence[Any], saved: Sequence[str] = ()) -> tuple[Tensors, Tensors]:
    """The results, and the values of these names. Given fp64 tensors, it works in fp64 and rounds nothing.

    What follows a saved value is computed from that very tensor, so a tracer can cut the graph there.
    """
    values = savable(program)
    machine = _Differentiable(arguments, {values[name].source: values[name].view for name in saved})
    for block in program.blocks:
        machine.run(block)
    found = tuple(machine.held(view) for view in result_views(program))
    return found, tuple(machine.kept[values[name].source] for name in saved)


def gradients(
    program: Program,
    arguments: Sequence[Any],
    wanted: Sequence[int],
    upstream: Mapping[int, Tensor],
    saved: Sequence[str] = (),
) -> tuple[Tensors, Tensors]:
    """The gradients of the `wanted` arguments, from those of some results; and the saved values."""
    leaves = [x.detach().requires_grad_(at in wanted) if isinstance(x, Tensor) else x for at, x in enumerate(arguments)]
    with torch.enable_grad():
        found, kept = results(program, leaves, saved)
    inputs, live = [leaves[at] for at in wanted], [at for at in upstream if found[at].requires_grad]
    outputs, given = [found[at] for at in live], [upstream[at] for at in live]
    every = torch.autograd.grad(outputs, inputs, given, allow_unused=True) if live else [None] * len(inputs)
    return tuple(torch.zeros_like(x) if d is None else d for x, d in zip(inputs, every, strict=True)), kept


def as_reference(source: str, saved: Sequence[str], dtypes: Sequence[str | None]) -> Callable[..., Tensors]:
    """A program as a task's reference, which returns its results and then the saved values. Runs hold calls of this.

    `dtypes` are those that the task declares. They stand in for the arguments' own where the checker has widened those.
    """
    syntax = parse(source)

    def reference(*arguments: Any) -> Tensors:
        given = list(map(described, arguments))
        if any(isinstance(x, Described) and x.dtype == torch.float64 for x in given):
            given = [replace(x, dtype=ir.DTYPES[name]) if name else x for x, name in zip(given, dtypes, strict=True)]
        found, kept = results(verified_unseen(syntax, given), arguments, saved)
        return *found, *kept

    return reference


def verified_unseen(syntax: Syntax, arguments: Sequence[Any]) -> Program:
    """The verifier does arithmetic with tensors of its own, which no tracer should see."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        return verify(syntax, arguments)


class _Differentiable(Machine):
    def __init__(self, arguments: Sequence[Any], saved: Mapping[Store | Node, View]) -> None:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self.exact = any(x.dtype == torch.float64 for x in tensors)
        super().__init__(arguments, not self.exact, torch.float64 if self.exact else torch.float32)
        self.traced = any(x.is_meta or is_fake(x) for x in tensors)
        numbers = (*arguments, *(size for x in tensors for size in x.shape))
        self.environment: Any = next((n.node.shape_env for n in numbers if isinstance(n, torch.SymInt)), None)
        self.saved, self.kept = saved, dict[Store | Node, Tensor]()
        self.stored: dict[Buffer, Tensor] = {}  # in their own dtypes
        self.factors: dict[Node, Tensor] = {}  # the first operand of each product of two values

    def sizes(self, sizes: Any) -> Any:
        if isinstance(sizes, tuple | list):
            return tuple(map(self.sizes, sizes))
        return self.environment.create_symintnode(sizes.formula, hint=int(sizes)) if isinstance(sizes, Size) else sizes

    def narrowed(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        return value if self.exact and dtype.is_floating_point else value.to(dtype)

    def held(self, view: View) -> Tensor:
        """As memory holds it."""
        buffer = view.buffer
        if buffer not in self.stored:
            untouched = buffer.argument is not None and buffer not in self.memory
            whole = self.arguments[buffer.argument or 0] if untouched else self.read(View(buffer, buffer.shape))
            self.stored[buffer] = self.narrowed(torch.as_tensor(whole), buffer.dtype)
        return self.seen(view, self.stored[buffer])

    def read(self, view: View) -> Tensor:
        if view.buffer.argument is not None and view.buffer not in self.memory:
            self.held(view)
        return super().read(view)

    def keep(self, source: Store | Node, value: Tensor) -> Tensor:
        """The value as it comes back from being saved."""
        view = self.saved[source]
        self.kept[source] = kept = self.narrowed(_shaped(value, self.sizes(view.shape)), view.dtype)
        return _shaped(kept.to(self.dtypes[ir.kind_of(view.dtype)]), value.shape)

    def run(self, block: Block) -> None:
        # With a product, a stored value stands for the one on chip, which spares the accumulator a store of its own.
        self.stand_ins = {
            store.value: store
            for store in reversed(block.stores)
            if store in self.saved and store.target.dtype in (block.dtype, torch.float32) and _is_mapped(store.value)
        }
        super().run(block)

    def write(self, store: Store, value: Tensor) -> None:
        buffer = store.target.buffer
        super().write(store, value)
        self.stored.pop(buffer, None)
        if store in self.saved:
            if store not in self.kept:
                self.keep(store, value)
            self.stored[buffer] = self.kept[store]
            self.memory[buffer] = self.kept[store].to(self.memory[buffer].dtype)

    def reduce(self, reduction: Reduction, tiles: Sequence[Tensor], block: Block) -> Tensor:
        statistic = reduction.statistic
        if statistic.name in ("topk", "argtopk"):
            return self.ranked(reduction, tiles[0], block)
        if reduction.axis == "row":  # in its own shape, since autograd may hold this very tensor
            tiles = [_shaped(tile, (*self.sizes(block.row_shape), tile.shape[1])) for tile in tiles]
        return self.statistic(reduction, super().reduce(reduction, tiles, block))

    def statistic(self, reduction: Reduction, value: Tensor) -> Tensor:
        node = next((node for node in self.saved if isinstance(node, Node) and node.attribute is reduction), None)
        return self.keep(node, value) if node else value

    def ranked(self, reduction: Reduction, tile: Tensor, block: Block) -> Tensor:
        """A top-k's values are those at its indices, so the two agree even where the indices were saved."""
        k, largest = reduction.statistic.options
        same = (
            other
            for other in block.reductions
            if (other.statistic.name, other.statistic.options) == ("argtopk", (k, largest))
            and (other.axis, other.value, other.span) == (reduction.axis, reduction.value, reduction.span)
        )
        indices = next(same, reduction)

        def order(x: Tensor) -> Tensor:  # only a sort has the language's order for ties, and no tracer follows one
            return (x.topk(k, -1, bool(largest)) if self.traced else x.sort(stable=True, descending=bool(largest)))[1]

        def by(meaning: Callable[[Tensor], Tensor]) -> Tensor:
            ours = replace(reduction, statistic=replace(reduction.statistic, meaning=meaning))
            return Machine.reduce(self, ours, [tile], block)

        if reduction.axis == "group":  # a short last group makes several tensors of it
            return self.statistic(reduction, by(reduction.statistic.meaning))
        if indices not in self.reduced:
            self.reduced[indices] = self.statistic(indices, by(lambda x: order(x)[..., :k]))
        found = self.reduced[indices]
        return found if reduction.statistic.name == "argtopk" else by(lambda x: x.gather(-1, found))

    def value(self, node: Node, operands: list[Tensor], block: Block | None) -> Tensor:
        value = self.computed(node, operands, block)
        if node.op is ir.ACCUMULATOR and node in self.saved:
            value = self.keep(node, value)
        if block and (store := self.stand_ins.get(node)):
            value = self.keep(store, value)
        return value

    def computed(self, node: Node, operands: list[Tensor], block: Block | None) -> Tensor:
        op = node.op
        if op is ir.SIZE and node.formula is not None and node.formula.free_symbols:
            return self.formula(node.formula).to(self.dtypes[node.kind])
        if op in (ir.CONSTANT, ir.SIZE, ir.SCALAR_ARGUMENT):
            return torch.full((), self.number(node), dtype=self.dtypes[node.kind], device=self.device)
        if op is ir.ACCUMULATOR and block and isinstance(block.mainloop, Product):
            # Rounding a product could change which element wins, and so move a gradient to another.
            ranks = not self.traced and any(each.statistic.name in _RANKING for each in block.reductions)
            product = block.mainloop.meaning(_Operands(self.read if ranks else self.held), node.attribute)
            return product.to(self.dtypes["float"]).reshape(self.sizes((block.rows, block.width)))
        if op is ir.LOAD and operands and self.traced:
            return self.read(node.attribute)[operands[0].flatten()]
        if op is KEPT:
            self.factors[node] = operands[0][(0,) * operands[0].ndim]
            return self.dropped(torch.ones(self.sizes(node.attribute), device=self.device), node) != 0
        if op.name == "multiply" and any(isinstance(x.type, ir.Scalar) for x in node.operands[1:]):
            self.factors[node] = operands[0]
        if op is WHERE and node.operands[0].op is KEPT:  # as one step, since at a `p` of 1 the scale is infinite
            return self.dropped(self.factors[node.operands[1]].expand(operands[0].shape), node.operands[0])
        return super().value(node, operands, block)

    def dropped(self, x: Tensor, mask: Node) -> Tensor:
        return dropout(x, self.number(mask.operands[1]), self.factors[mask])

    def number(self, node: Node) -> Any:
        """A scalar as a Python number, which may be symbolic."""
        if node.op in (ir.CONSTANT, ir.SIZE, ir.SCALAR_ARGUMENT):
            return self.arguments[node.attribute] if node.op is ir.SCALAR_ARGUMENT else self.sizes(node.attribute)
        if node.op.name in ARITHMETIC and node.op.meaning:
            return node.op.meaning(*map(self.number, node.operands))
        return self.vector(node).item()

    def formula(self, formula: Any) -> Tensor:
        """Arithmetic on symbolic sizes, as a tensor."""
        if formula.is_number or (formula.is_integer and formula.is_polynomial()):
            number = self.environment.create_symintnode(formula, hint=None) if formula.free_symbols else formula
            kind: ir.Kind = "int" if formula.is_integer else "float"
            number = number if formula.free_symbols else (int if formula.is_integer else float)(number)
            return torch.full((), number, dtype=self.dtypes[kind], device=self.device)
        if formula.is_Mul or formula.is_Pow:
            above, below = sympy.fraction(formula)
            if below != 1:
                return self.formula(above).to(self.dtypes["float"]) / self.formula(below)
        operands = list(map(self.formula, formula.args))
        if isinstance(formula, Opaque):
            conditions = TAKE_CONDITIONS.get(type(formula).__name__, 0)
            floats = (x.to(self.dtypes["float"]) for x in operands[conditions:])
            return formula.meaning(*(x != 0 for x in operands[:conditions]), *floats).to(self.dtypes["float"])
        return functools.reduce(next(fold for kind, fold in FOLDS.items() if isinstance(formula, kind)), operands)


class _Operands:
    """Where a product reads."""

    def __init__(self, read: Callable[[View], Tensor]) -> None:
        self._read = read
        # Autograd would make a gradient the size of all the experts for each one that is indexed.
        self._experts = functools.cache(lambda view: read(view).unbind())

    def read(self, view: View) -> Tensor:
        return self._read(view)

    def weight(self, view: View, expert: int) -> Tensor:
        return self._experts(view)[expert]


def _is_mapped(node: Node) -> bool:
    """Whether it is a whole tile that comes from an accumulator, and is no maximum that its elements must equal."""
    pooled = isinstance(node.type, ir.Tile) and node.type.grouped
    return not pooled and any(each.op is ir.ACCUMULATOR for each in ir.walk([node]))


def _shaped(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    same = tensor.ndim == len(shape) and all(map(operator.eq, tensor.shape, shape))
    return tensor if same else tensor.reshape(shape)
