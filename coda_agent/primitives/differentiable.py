"""A program's meaning as autograd differentiates it: products in their operands' dtype, and all else in fp32.

A program's *results* are its outputs, and then the new value of each argument that it writes.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from coda_agent.errors import InputError
from coda_agent.primitives import ir
from coda_agent.primitives.dropout import KEPT, dropout
from coda_agent.primitives.forms import ARITHMETIC, FOLDS, TAKE_CONDITIONS, Opaque
from coda_agent.primitives.ir import Block, Buffer, Described, Node, Program, Reduction, Store, View, described
from coda_agent.primitives.mainloops import Product
from coda_agent.primitives.maps import WHERE
from coda_agent.primitives.meaning import Machine
from coda_agent.primitives.saving import savable
from coda_agent.primitives.sizes import Size, solve
from coda_agent.primitives.syntax import parse
from coda_agent.primitives.verifier import verify

Tensors = tuple[Tensor, ...]

_RANKING = ("max", "min", "topk", "argmax", "argmin", "argtopk")
_CLAMPS: dict[Any, Callable[..., Tensor]] = {torch.maximum: torch.clamp_min, torch.minimum: torch.clamp_max}


def result_views(program: Program) -> list[View]:
    buffers = {store.target.buffer.argument: store.target.buffer for block in program.blocks for store in block.stores}
    return [*program.outputs, *(View(buffers[index], buffers[index].shape) for index in program.mutated)]


def no_gradient(program: Program) -> str | None:
    """Why not even PyTorch can differentiate it."""
    lines = [block.line for block in program.blocks if block.counts]
    return f"the block at line {lines[0]} has `live_rows` or `live_k`, and so no gradient" if lines else None


def results(program: Program, arguments: Sequence[Any], saved: Sequence[str] = ()) -> tuple[Tensors, Tensors]:
    """The results, and the values of these names. Given fp64 tensors, it works in fp64 and rounds nothing.

    What follows a saved value is computed from that very tensor, so a tracer can cut the graph there.
    """
    if refusal := no_gradient(program):
        raise InputError(refusal)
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
        with unseen():
            program = verify(syntax, given)
        found, kept = results(program, arguments, saved)
        return *found, *kept

    return reference


@contextmanager
def unseen() -> Iterator[None]:
    """The verifier does arithmetic with tensors of its own, which no tracer should see."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class _Differentiable(Machine):
    def __init__(self, arguments: Sequence[Any], saved: Mapping[Store | Node, View]) -> None:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self.exact = any(x.dtype == torch.float64 for x in tensors)
        super().__init__(arguments, not self.exact, torch.float64 if self.exact else torch.float32)
        self.traced = any(x.is_meta or is_fake(x) for x in tensors)
        numbers = (*arguments, *(size for x in tensors for size in x.shape))
        self.symbolic = {n.node.expr: n for n in numbers if isinstance(n, torch.SymInt)}
        self.saved, self.kept = saved, dict[Store | Node, Tensor]()
        self.stored: dict[Buffer, Tensor] = {}  # in their own dtypes
        self.factors: dict[Node, Tensor] = {}  # the first operand of each product of two values

    def sizes(self, sizes: Any) -> Any:
        if isinstance(sizes, tuple | list):
            return tuple(map(self.sizes, sizes))
        return self.size(sizes.formula) if isinstance(sizes, Size) else sizes

    def size(self, formula: Any) -> Any:
        """By arithmetic on the arguments' own sizes, which a tracer can follow."""
        if formula not in self.symbolic:
            given = {sympy.Dummy(integer=True, positive=True): each for each in self.symbolic}
            numbers = {name: self.symbolic[each] for name, each in given.items()}
            spelt = formula.xreplace({each: name for name, each in given.items() if not each.is_Symbol})
            spelt = spelt.xreplace(solve(given)[0])
            if formula.is_polynomial():
                spelt = FloorDiv(*sympy.fraction(sympy.together(spelt)))
            return sympy_interp(PythonReferenceAnalysis, numbers, spelt)
        return self.symbolic[formula]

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
        if reduction in self.reduced:  # another statistic needed it first
            return self.reduced[reduction]
        if reduction.axis == "row":  # in its own shape, since autograd may hold this very tensor
            tiles = [_shaped(tile, (*self.sizes(block.row_shape), tile.shape[-1])) for tile in tiles]

        def by(meaning: Callable[..., Tensor]) -> Tensor:
            ours = replace(reduction, statistic=replace(reduction.statistic, meaning=meaning))
            return Machine.reduce(self, ours, tiles, block)

        def sibling(name: str) -> Reduction | None:
            """Another statistic of the same elements."""
            key = name, reduction.axis, reduction.value, reduction.statistic.options
            others = (x for x in block.reductions if (x.statistic.name, x.axis, x.value, x.statistic.options) == key)
            return next(others, None)

        def of(other: Reduction) -> Tensor:
            self.reduced[other] = self.reduce(other, tiles[:1], block)
            return self.reduced[other]

        name, meaning = reduction.statistic.name, reduction.statistic.meaning
        if reduction.axis == "group":
            return self.statistic(reduction, by(meaning))
        if name == "argtopk":
            return self.statistic(reduction, by(lambda x: self.top(x, *reduction.statistic.options)))
        if name == "topk":  # the values at its indices, so that the two agree where the indices were saved
            indices = (
                of(other) if (other := sibling("argtopk")) else by(lambda x: self.top(x, *reduction.statistic.options))
            )
            return self.statistic(reduction, by(lambda x: x.gather(-1, indices)))
        if name == "expectation" and (other := sibling("logsumexp")):
            # Through the softmax itself, a backward pass would take both statistics again, and so store the logits.
            lse, mean = of(other).detach()[..., None], self.statistic(reduction, by(meaning).detach())
            model = by(lambda z, x: ((z - lse).exp() * (x - mean[..., None]).where(z != -math.inf, 0)).sum(-1))
            return _Modelled.apply(mean, model)
        return self.statistic(reduction, by(meaning))

    def statistic(self, reduction: Reduction, value: Tensor) -> Tensor:
        node = next((node for node in self.saved if isinstance(node, Node) and node.attribute is reduction), None)
        return self.keep(node, value) if node else value

    def top(self, x: Tensor, k: int, largest: int) -> Tensor:
        """Only a sort has the language's order for ties, but the rewriter knows only `topk`."""
        ranked = x.topk(k, -1, bool(largest)) if self.traced else x.sort(stable=True, descending=bool(largest))
        return ranked.indices[..., :k]

    def value(self, node: Node, operands: list[Tensor], block: Block | None) -> Tensor:
        value = self.computed(node, operands, block)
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
            return self.accumulator(node, block, block.mainloop)
        if op is ir.ACCUMULATOR and node in self.saved:
            return self.keep(node, super().value(node, operands, block))
        if op is ir.LOAD and operands and self.traced:
            return self.read(node.attribute)[operands[0].flatten()]
        if op is KEPT:
            self.factors[node] = operands[0][(0,) * operands[0].ndim]
            return self.dropped(torch.ones(self.sizes(node.attribute), device=self.device), node) != 0
        if op.name == "multiply" and any(isinstance(x.type, ir.Scalar) for x in node.operands[1:]):
            self.factors[node] = operands[0]
        if op.meaning in _CLAMPS and node.kind == "float":  # against a scalar, these stand for a one-sided `clamp`
            scalar = [isinstance(x.type, ir.Scalar) for x in node.operands]
            if scalar[0] != scalar[1]:
                return _CLAMPS[op.meaning](*(operands if scalar[1] else operands[::-1]))
        if op is WHERE and node.operands[0].op is KEPT:  # as one step, since at a `p` of 1 the scale is infinite
            return self.dropped(self.factors[node.operands[1]].expand(operands[0].shape), node.operands[0])
        return super().value(node, operands, block)

    def accumulator(self, node: Node, block: Block, mainloop: Product) -> Tensor:
        def product(read: Callable[[View], Tensor], multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            if mainloop.batch == 1 and type(mainloop) is Product:  # `mm` gives each gradient its operand's strides
                terms = ((self.held(x.left), self.held(x.right)) for x in mainloop.sums[node.attribute])
                total = functools.reduce(torch.add, (multiply(a.squeeze(0), b.squeeze(0)) for a, b in terms))
            else:
                total = mainloop.meaning(_Operands(read), node.attribute)
            return _shaped(total, self.sizes((block.rows, block.width)))

        rounded = product(self.held, torch.mm)
        if node in self.saved:
            return self.keep(node, rounded)
        # Rounding a product could change which element wins, or set it against a softmax's sum of other values.
        kept = {source.attribute for source in self.saved if isinstance(source, Node)}
        names = {each.statistic.name for each in block.reductions if each in kept or each.statistic.name in _RANKING}
        if names - {"sum", "var"} and rounded.dtype.itemsize == 2:
            return _Modelled.apply(product(lambda view: self.read(view).detach(), _unrounded_product), rounded)
        return rounded.to(self.dtypes["float"])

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
            number = self.size(formula) if formula.free_symbols else (int if formula.is_integer else float)(formula)
            return torch.full(
                (), number, dtype=self.dtypes["int" if formula.is_integer else "float"], device=self.device
            )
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


class _Modelled(torch.autograd.Function):
    """A value that has the derivative of another tensor, its model. Nothing reads the model's own value."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, model: Tensor) -> Tensor:
        ctx.dtype = model.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.to(ctx.dtype)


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


def _unrounded_product(left: Tensor, right: Tensor) -> Tensor:
    left, right = left.detach(), right.detach()
    if left.is_cuda and left.dtype.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def _is_mapped(node: Node) -> bool:
    """Whether it is a whole tile that comes from an accumulator, and is no maximum that its elements must equal."""
    pooled = isinstance(node.type, ir.Tile) and node.type.grouped
    return not pooled and any(each.op is ir.ACCUMULATOR for each in ir.walk([node]))


def _shaped(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    same = tensor.ndim == len(shape) and all(map(operator.eq, tensor.shape, shape))
    return tensor if same else tensor.reshape(shape)
