"""What a program is once it has verified: blocks, in order, over a graph of values.

Every tensor that a block touches is seen as a matrix of its flattened rows. A size is a plain number, or a `Size` with
its formula where the arguments had those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol

import sympy
import torch

from coda_agent.primitives.sizes import from_torch, span, within

Kind = Literal["float", "int", "bool"]
Shape = tuple[int, ...]
Argument = torch.Tensor | float | int

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
    "int64": torch.int64,
    "bool": torch.bool,
}
FP8_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}  # for `cast` alone
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
DEFAULT_DTYPES: dict[Kind, torch.dtype] = {"float": torch.float32, "int": torch.int64, "bool": torch.bool}


def kind_of(dtype: torch.dtype) -> Kind:
    return "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


@dataclass(frozen=True)
class Quantization:
    """How a weight of [N, K] or [E, N, K] is held. Its value is (code - zero) * scale, rounded once to its dtype."""

    format: Literal["int4", "int8", "fp8", "nf4", "fp4"]
    group: int  # how many entries along K share a scale
    rounded_to: torch.dtype | None = None  # its dtype, where that is narrower than its scales, which are then fp32
    nested: bool = False  # the scales of a tabled weight are quantized in turn

    @property
    def bits(self) -> int:
        return 8 if self.format in ("int8", "fp8") else 4

    @property
    def tabled(self) -> bool:
        """Whether a code stands for one of 16 levels. Codes and groups then run on from row to row."""
        return self.format in ("nf4", "fp4")


def quantization_of(argument: Argument | Described) -> Quantization | None:
    return getattr(argument, "quantization", None)


def parts_of(weight: Any) -> tuple[torch.Tensor, ...]:
    """A quantized weight's plain tensors: its codes, its scales, and any zero points or scales' own factors."""
    return weight._parts


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory: an argument, a computed vector, or else a place that blocks store to."""

    shape: Shape
    dtype: torch.dtype
    argument: int | None = None
    computed: Node | None = None
    quantization: Quantization | None = None


@dataclass(frozen=True)
class View:
    """A buffer, seen through a chain of (ATen operator, arguments) steps."""

    buffer: Buffer
    shape: Shape
    steps: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def is_whole(self) -> bool:
        """Whether it shows all of its buffer, in order."""
        return all(step == "reshape" for step, _ in self.steps)

    def then(self, step: str, *arguments: Any) -> View:
        getattr(torch.ops.aten, step)(torch.empty(self.shape, device="meta"), *arguments)  # raises if there is none
        shape = _shape_after(self.shape, step, *arguments)
        if shape == self.shape and step != "permute":
            return View(self.buffer, shape, self.steps)
        if step in ("reshape", "expand"):
            arguments = (shape,)
        earlier = self.steps[:-1] if step == "reshape" and self.steps and self.steps[-1][0] == step else self.steps
        return View(self.buffer, shape, (*earlier, (step, arguments)))

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        for step, arguments in self.steps:
            tensor = getattr(torch.ops.aten, step)(tensor, *arguments)
        return tensor

    def __str__(self) -> str:
        quantization = self.buffer.quantization
        return f"{quantization.format if quantization else DTYPE_NAMES[self.dtype]}{list(self.shape)}"


def _shape_after(shape: Shape, step: str, first: Any, *more: Any) -> Shape:
    """A meta tensor would find the same numbers, but lose their formulas."""
    if step == "reshape":
        known = math.prod(size for size in first if size != -1)
        return tuple(math.prod(shape) // known if size == -1 else size for size in first)
    if step == "expand":
        return tuple(shape[at - len(first)] if size == -1 else size for at, size in enumerate(first))
    if step == "permute":
        return tuple(shape[at] for at in first)
    if step == "select":
        return (*shape[:first], *shape[first + 1 :])
    start, stop, stride = more
    size = shape[first]
    length = span(0 if start is None else within(start, size), size if stop is None else within(stop, size), stride)
    return (*shape[:first], length, *shape[first + 1 :])


@dataclass(frozen=True)
class Described:
    """A tensor argument as far as verifying needs it. Unlike a meta tensor, it can have symbolic sizes."""

    dtype: torch.dtype
    shape: Shape
    quantization: Quantization | None = None


def described(argument: Any) -> Any:
    """An argument as the verifier takes it. Its sizes may be PyTorch's symbols. A quantized weight counts as plain."""
    if isinstance(argument, torch.Tensor):
        return Described(argument.dtype, tuple(map(from_torch, argument.shape)))
    if isinstance(argument, torch.SymFloat):
        return 0.0 if argument.node.hint is None else argument.node.hint
    return from_torch(argument)


@dataclass(frozen=True)
class Scalar:
    """Made of numbers and scalar arguments only, so any kernel can compute it."""

    kind: Kind


@dataclass(frozen=True)
class Vector:
    """A value between blocks."""

    kind: Kind
    shape: Shape
    after: int = -1  # the last block that must have ended


@dataclass(frozen=True)
class Tile:
    """A value inside a block."""

    kind: Kind
    block: int
    by_row: bool
    width: int | None  # None where it is the same in every column
    repeats: bool = False  # it fits any multiple of its width
    grouped: Node | None = None  # the value whose groups of columns these columns stand for
    span: int = 1  # of `grouped`'s groups, or of a load's; the last may have fewer columns


@dataclass(frozen=True)
class Op:
    name: str
    meaning: Callable[..., torch.Tensor] | None = None  # of the operands' values, then the attribute if there is one
    elementwise: bool = False
    lanes: Callable[..., Any] | None = None  # if it moves columns: its `Lanes`, from a `Placement` and the node


CONSTANT = Op("constant")  # attribute: the number
SIZE = Op("size")  # attribute: a number worked out from sizes, which reaches the kernel at run time
SCALAR_ARGUMENT = Op("scalar_argument")  # attribute: its index
ACCUMULATOR = Op("accumulator")  # attribute: its index in the block
READ = Op("read")  # attribute: a View; a vector between blocks
LOAD = Op("load")  # attribute: a View [rows or 1, columns or 1]; an operand, if any, is the row to look up
LOAD_GROUPS = Op("load_groups")  # attribute: a View [rows or 1, groups]
ROW_INDEX = Op("row_index")
COLUMN_INDEX = Op("column_index")
REDUCED = Op("reduced")  # attribute: a Reduction


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    operands: tuple[Node, ...]
    type: Scalar | Vector | Tile
    attribute: Any
    line: int
    formula: sympy.Expr | None = None  # in the sizes, if no data reaches it; for an index, that of its last value

    @property
    def kind(self) -> Kind:
        return self.type.kind

    @property
    def width(self) -> int | None:
        return self.type.width if isinstance(self.type, Tile) else None

    @property
    def span(self) -> int:
        return self.type.span if isinstance(self.type, Tile) else 1

    @property
    def definite(self) -> bool:
        """Whether it is a tile of just one width."""
        return isinstance(self.type, Tile) and self.type.width is not None and not self.type.repeats

    @property
    def shape(self) -> Shape:
        return self.type.shape if isinstance(self.type, Vector) else ()

    @property
    def view(self) -> View | None:
        return self.attribute if isinstance(self.attribute, View) else None


@dataclass(frozen=True)
class Statistic:
    """One result of a reduction. Top-k has two, which the compiler takes from the same pass over the elements."""

    name: str
    meaning: Callable[..., torch.Tensor] = field(compare=False)  # of its operands, over their last dimension
    kind: Kind = "float"
    shape: Shape = ()  # of each result: one number, or else a list of so many
    options: tuple[int, ...] = ()  # constants for the compiler's steps
    takes: Kind = "float"


@dataclass(frozen=True, eq=False)
class Reduction:
    """A statistic that crosses tiles: kernels write partials, and a later kernel finishes it."""

    statistic: Statistic
    axis: Literal["row", "column", "group", "vector"]
    value: Node
    span: int  # how many elements each result covers; a row's last group may have fewer
    payload: tuple[Node, ...] = ()  # further operands, each with an element for each of the value's
    line: int = 0

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.value, *self.payload


@dataclass(frozen=True)
class Term:
    left: View  # [batch, M, K]; with experts, each of its rows may serve several adjacent rows of the block
    right: View  # [batch or experts, K, N]


class Reader(Protocol):
    """Where a mainloop's meaning gets its operands' values."""

    def read(self, view: View) -> torch.Tensor: ...
    def weight(self, view: View, expert: int) -> torch.Tensor: ...


class Mainloop:
    """The first part of a block, which fills the accumulators for its epilogue. `mainloops.py` has each kind."""

    name: ClassVar[Literal["gemm", "tiles", "combine"]]  # of the primitive that opens such a block
    batch: int = 1  # more than 1 where each batch of rows has operands of its own
    sums: tuple[tuple[Term, ...], ...] = ()  # for each accumulator, the matrix products that it adds up

    @property
    def accumulator_count(self) -> int:
        return len(self.sums)

    @property
    def terms(self) -> list[Term]:
        return [term for terms in self.sums for term in terms]

    @property
    def operands(self) -> list[View]:
        """All that it reads."""
        return [view for term in self.terms for view in (term.left, term.right)]

    def meaning(self, reader: Reader, accumulator: int) -> torch.Tensor:
        """One accumulator's value over the whole block."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Store:
    value: Node
    target: View  # [rows, width]


@dataclass(frozen=True)
class Hints:
    tile: tuple[int, int] | None = None
    schedule: str | None = None


@dataclass(eq=False)
class Block:
    """One launch: a mainloop, and an epilogue that is given by its stores and its reductions."""

    line: int
    row_shape: Shape
    width: int
    dtype: torch.dtype
    mainloop: Mainloop
    hints: Hints = Hints()
    # Counts in memory, each of [1]. Rows past the first need not be computed, and products' sums end at the second.
    live_rows: View | None = None
    live_k: View | None = None
    stores: list[Store] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return math.prod(self.row_shape)

    @property
    def batch(self) -> int:
        return self.mainloop.batch

    @property
    def height(self) -> int:
        """The rows of one batch."""
        return self.rows // max(self.batch, 1)

    @property
    def terms(self) -> list[Term]:
        return self.mainloop.terms

    @property
    def accumulator_count(self) -> int:
        return self.mainloop.accumulator_count

    @property
    def flops(self) -> int:
        return sum(2 * self.rows * self.width * term.left.shape[2] for term in self.terms)

    @property
    def quantized(self) -> bool:
        return any(term.right.buffer.quantization for term in self.terms)

    @property
    def results(self) -> list[Node]:
        return [store.value for store in self.stores] + [node for each in self.reductions for node in each.operands]

    @property
    def counts(self) -> list[View]:
        return [count for count in (self.live_rows, self.live_k) if count]

    @property
    def reads(self) -> list[View]:
        return [*self.mainloop.operands, *self.counts, *(node.view for node in walk(self.results) if node.view)]


@dataclass(frozen=True)
class IndexCheck:
    """Labels, positions or experts, which must lie in 0..bound-1 or be the ignored value."""

    indices: View
    bound: int
    ignore: int | None
    line: int


@dataclass(frozen=True)
class Guard:
    """An `assert` on a float argument, which may hold in one call and not in the next."""

    condition: Node
    error: Callable[[], Exception]


@dataclass(frozen=True)
class Program:
    blocks: tuple[Block, ...]
    outputs: tuple[View, ...]
    checks: tuple[IndexCheck, ...]
    guards: tuple[Guard, ...] = ()
    branches: tuple[tuple[sympy.Expr, int], ...] = ()  # formulas of symbolic sizes that have several forms, with lines
    statistics: tuple[
        Node, ...
    ] = ()  # the REDUCED nodes of its blocks, in the order in which the program asks for them

    @property
    def passes(self) -> int:
        return len(self.blocks)

    @cached_property
    def mutated(self) -> tuple[int, ...]:
        """The arguments that `into=` writes."""
        written = {store.target.buffer.argument for block in self.blocks for store in block.stores}
        return tuple(sorted(index for index in written if index is not None))


def views_behind(views: Sequence[View]) -> Iterator[View]:
    """These views, and all that the computed vectors among them read."""
    nodes: list[Node] = []
    buffers: set[Buffer] = set()
    while views or nodes:
        yield from views
        fresh = dict.fromkeys(view.buffer for view in views if view.buffer not in buffers)
        buffers.update(fresh)
        vectors = list(walk([*nodes, *(buffer.computed for buffer in fresh if buffer.computed)]))
        views = [node.view for node in vectors if node.view]
        reductions = (node.attribute for node in vectors if node.op is REDUCED)
        nodes = [operand for reduction in reductions if reduction.axis == "vector" for operand in reduction.operands]


def walk(roots: Iterable[Node], known: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Each node that the roots depend on, once, operands first. It neither yields nor enters known nodes."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            yield node
        elif node not in seen and not known(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
