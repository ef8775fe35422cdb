"""The rewriter's graph. Each node is a flat array in row-major order, so a reshape is no operation at all.

Nodes are interned: two that are built alike are the same object. Build them with the functions in `algebra`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import sympy
import torch

from coda_agent.errors import CodaError
from coda_agent.graph.layout import Layout, Shape, dense, moving
from coda_agent.primitives.sizes import Size

# Whether a head or group of this width fits in one tile at every shape. The flag says that it is a whole row.
Narrow = Callable[[int, bool], bool]

_SMALL = 128  # an input is small beside an array of this many times its size
POSITIONS = ("argmax", "argmin")
_CONDITIONS = {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"}
_EXACT = {"add", "sub", "mul", "neg", "abs", "floordiv", "mod", "minimum", "maximum", "clamp", "where"}  # on integers


class CannotRewrite(CodaError):
    """The reference does something that the rewriter has no rule for."""

    exit_status = 1


class Real(float):
    """A float that also carries its formula, as a `Size` does. A condition is one too, of value 1."""

    formula: sympy.Expr

    def __new__(cls, value: float, formula: sympy.Expr) -> "Real":
        number = super().__new__(cls, value)
        number.formula = formula
        return number


def as_float(number: float) -> float:
    return Real(number, number.formula) if isinstance(number, Size | Real) else float(number)


_NODES: ContextVar[dict[tuple[Any, ...], Any]] = ContextVar("nodes")


@contextmanager
def interning() -> Iterator[None]:
    """Nodes are built inside this. Sizes compare by value, so those of other variables must not meet them."""
    token = _NODES.set({})
    try:
        yield
    finally:
        _NODES.reset(token)


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        # 1, 1.0 and True are three constants, and so are two formulas that have one value.
        kind = (type(fields[-1]), getattr(fields[-1], "formula", None)) if cls is Constant else None
        return _NODES.get().setdefault((cls, *fields, kind), super().__call__(*fields))


@dataclass(frozen=True, eq=False, repr=False)
class Node(metaclass=_Interned):
    size: int
    args: "tuple[Node, ...]"

    @cached_property
    def depth(self) -> int:
        """The most products in a chain that ends here."""
        return isinstance(self, Product) + max((arg.depth for arg in self.args), default=0)

    @cached_property
    def kind(self) -> torch.dtype:
        """The dtype in which a block holds the value: bool, int64 or fp32."""
        return _kind(self)


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    shape: Shape
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class Collapsed(Input):
    """An input with only k experts. They are its first dimension, or with `by_token`, the last of [tokens, experts]."""

    whole: Input
    by_token: bool


@dataclass(frozen=True, eq=False, repr=False)
class Routed(Input):
    """As a right operand, one expert's part of the input: for each row, the expert that the argument names."""

    @property
    def ids(self) -> Input:
        assert isinstance(self.args[0], Input)
        return self.args[0]


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    value: bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """0, 1, 2 and so on."""


@dataclass(frozen=True, eq=False, repr=False)
class Unknown(Node):
    """What cannot be expressed. It is an error only if an output depends on it."""

    cause: str


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """One of the language's maps, on arguments of one size."""

    op: str


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    layout: Layout

    @property
    def base(self) -> Node:
        return self.args[0]


@dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    """A sum of products. Its arguments alternate: [batch, rows, K], then [batch, K, columns]."""

    batch: int
    rows: int
    columns: int
    dtype: torch.dtype

    @property
    def terms(self) -> list[tuple[Node, Node]]:
        return list(zip(self.args[::2], self.args[1::2], strict=True))

    def inner(self, left: Node) -> int:
        return left.size // (self.batch * self.rows)

    @property
    def ids(self) -> Input | None:
        """Each row's expert, if the product is routed."""
        return right.ids if isinstance(right := unviewed(self.args[1]), Routed) else None


@dataclass(frozen=True, eq=False, repr=False)
class Mixture(Product):
    """What `combine` does: for each token, its weights, [1, k], times its experts' results, [k, columns].

    `dtype` is that of the results alone.
    """


@dataclass(frozen=True, eq=False, repr=False)
class Statistic(Node):
    """A few numbers for each run of the first argument's elements."""


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Statistic):
    """`spread` would repeat the result over the argument: the runs that it repeats are the ones reduced.

    An `expectation` has two arguments: the logits, and the values that their softmax weighs. Where each row's last
    group is short, `spread` is larger than the argument.
    """

    op: str
    spread: Layout
    correction: float

    @property
    def count(self) -> int:
        return math.prod(run.extent for run in self.spread.runs if not run.stride)


@dataclass(frozen=True, eq=False, repr=False)
class Top(Statistic):
    """The `k` largest or least of every `count` adjacent elements, in order, or else their `indices`."""

    count: int
    k: int
    largest: bool
    indices: bool

    def of(self, x: Node, indices: bool) -> "Top":
        return Top(self.size, (x,), self.count, self.k, self.largest, indices)


@dataclass(frozen=True, eq=False, repr=False)
class Dropout(Node):
    """Of `x`, then `p` and the seed. It is no map, since its mask goes by each element's place in `x`."""


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    """Its arguments side by side, each as `outer` rows."""

    outer: int

    @property
    def width(self) -> int:
        return self.size // self.outer

    @property
    def bounds(self) -> list[tuple[int, int]]:
        stops = [sum(part.size for part in self.args[: i + 1]) // self.outer for i in range(len(self.args))]
        return list(zip([0, *stops], stops, strict=False))


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Node):
    """`table[positions]`, for a table of rows."""

    @property
    def width(self) -> int:
        return self.size // self.args[1].size


@dataclass(frozen=True, eq=False, repr=False)
class Pick(Statistic):
    """`x[row, labels[row]]`, and zero where the label is `ignore`."""

    ignore: int | None


@dataclass(frozen=True)
class Output:
    """A value that is returned, or else written over `into`, which is an input or a view of one.

    One that `aliases` is a view of an input's own memory, and so shows what is written there.
    A gradient names the input that it is the `gradient_of`.
    """

    node: Node
    shape: Shape
    dtype: torch.dtype
    into: Node | None = None
    aliases: bool = False
    gradient_of: str | None = None


@dataclass(frozen=True)
class Graph:
    """`names` are the reference's own variables, and `rounded` the values that it holds in 16 bits.

    `upstream` names the inputs of a backward task that are gradients.
    """

    outputs: tuple[Output, ...]
    names: dict[Node, str]
    rounded: dict[Node, torch.dtype]
    upstream: frozenset[str] = frozenset()

    @cached_property
    def nodes(self) -> list[Node]:
        return list(walk(output.node for output in self.outputs))

    @cached_property
    def written(self) -> set[Node]:
        return {unviewed(output.into) for output in self.outputs if output.into}

    @cached_property
    def vectors(self) -> set[Node]:
        """What is small enough to compute between blocks: statistics, arrays like those, and small inputs."""
        sizes = {1} | {node.size for node in self.nodes if isinstance(node, Statistic)}
        found: set[Node] = set()
        few = max(node.size for node in self.nodes) // _SMALL
        for node in self.nodes:
            match node:
                case _ if unviewed(node) in self.written:  # only a block may read what a block overwrites
                    small = False
                case Statistic() | Constant():
                    small = True
                case Input():
                    small = node.size in {*sizes, *node.shape} or node.size <= few or not node.dtype.is_floating_point
                case View() if isinstance(node.base, Input) and not node.layout.repeats:
                    small = node.size in sizes or node.base in found
                case View():
                    small = node.base in found and (
                        not node.layout.repeats or node.base.size == 1 or node.size in sizes
                    )
                case _:
                    small = isinstance(node, Map) and found.issuperset(node.args)
            if small:
                found.add(node)
        return found

    def returning(self, nodes: Iterable[Node]) -> "Graph":
        pairs = zip(self.outputs, nodes, strict=True)
        return replace(self, outputs=tuple(replace(output, node=node) for output, node in pairs))


def walk(roots: Iterable[Node], below: Callable[[Node], Iterable[Node]] = lambda node: node.args) -> Iterator[Node]:
    """Every node that the roots reach, once, after those below it."""
    seen: set[Node] = set()
    path: list[Node] = []
    children = [iter(roots)]
    while children:
        for node in children[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                children.append(iter(below(node)))
                break
        else:
            children.pop()
            if path:
                yield path.pop()


def unviewed(node: Node) -> Node:
    return node.base if isinstance(node, View) else node


def bearer(node: Node) -> Node:
    """The node that takes this one's name. A slice has a name of its own, and a transpose or a repetition has not."""
    return node.base if isinstance(node, View) and moving(node.layout).size == node.base.size else node


def layout_of(node: Node) -> Layout:
    return node.layout if isinstance(node, View) else dense(node.size)


def is_broadcast(node: Node) -> bool:
    return isinstance(node, Constant) or (isinstance(node, View) and node.layout.repeats)


def is_number(node: Node, value: float) -> bool:
    return (
        isinstance(node, Constant)
        and node.value == value
        and isinstance(node.value, Size | Real) == isinstance(value, Size)
    )


def reductions_in(node: Node) -> list[Statistic]:
    """The reductions that the node reads with no product or other reduction in between."""
    nodes = walk([node], lambda node: () if isinstance(node, Statistic | Product) else node.args)
    return [node for node in nodes if isinstance(node, Statistic)]


def _kind(node: Node) -> torch.dtype:
    match node:
        case Input():
            return (
                torch.float32
                if node.dtype.is_floating_point
                else torch.bool
                if node.dtype == torch.bool
                else torch.int64
            )
        case Constant():
            return (
                torch.bool
                if isinstance(node.value, bool)
                else torch.int64
                if isinstance(node.value, int)
                else torch.float32
            )
        case Map() if node.op in _CONDITIONS:
            return torch.bool
        case Iota() | Top(indices=True) | Map(op="int") | Reduce(op="argmax" | "argmin"):
            return torch.int64
        case Map() if node.op in _EXACT:
            return reduce(torch.promote_types, (arg.kind for arg in node.args))
        case View() | Lookup() | Concat():
            return node.args[0].kind
    return torch.float32


def rows_of(node: Node) -> int:
    """Where the node's rows would naturally end: as those of the product or the input that it comes from."""
    match node:
        case Product():
            return node.batch * node.rows
        case Input():
            return node.size // next((size for size in reversed(node.shape) if size > 1), 1)
        case Map():
            return rows_of(leading(node.args))
        case Dropout():
            return rows_of(node.args[0])
        case Top():
            rows = rows_of(node.args[0])
            return node.size // node.k if node.size // node.k % rows else rows
        case Lookup():
            return node.args[1].size
        case Pick() if is_broadcast(node.args[0]):  # several from each row
            return rows_of(node.args[1])
        case Concat():
            rows = rows_of(leading(node.args))
            return rows if node.outer % rows == 0 else node.outer
        case Reduce() if node.spread.pattern == (True, False) and node.size % rows_of(node.args[0]) == 0:
            return rows_of(node.args[0])
        case View() if node.layout.runs:
            rows, (extent, stride) = rows_of(node.base), node.layout.runs[0]
            whole = extent * stride == node.base.size and extent % rows == 0 and moving(node.layout).size > 1
            return rows if whole and (rows > 1 or not node.layout.repeats) else node.size // node.layout.runs[-1].extent
    return node.size


def leading(nodes: Iterable[Node]) -> Node:
    """The node that sets the order of elements for the others: a full array, and the latest computed."""
    return max(nodes, key=lambda node: (not is_broadcast(node), node.depth))
