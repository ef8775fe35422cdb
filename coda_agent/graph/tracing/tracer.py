"""Runs a function on meta tensors of symbolic sizes, and records it as a graph.

The tracer keeps a node for the contents of each storage. A tensor's value is that node seen through the tensor's own
strides, so PyTorch works out every view, and a write through one view shows in the others.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import Max

from coda_agent.errors import InputError
from coda_agent.graph.algebra import apply, concat, constant, part_of_concat, view
from coda_agent.graph.layout import Layout, columns, inverse, strided
from coda_agent.graph.nodes import (
    CannotRewrite,
    Concat,
    Graph,
    Input,
    Node,
    Output,
    Unknown,
    bearer,
    layout_of,
    rows_of,
    unviewed,
)
from coda_agent.graph.tracing.composites import COMPLEX, COMPOSITES
from coda_agent.graph.tracing.operators import HALVES, OPERATORS, Array, Result
from coda_agent.graph.tracing.variables import SYMBOLIC, Variables
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.primitives.sizes import Size, sized
from coda_agent.primitives.tracing import is_composite

TRACING = threading.Lock()  # PyTorch's symbolic tracing has global state

_VIEWS_BY_ANOTHER_NAME = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_QUADRATIC = {"cumsum", "cumprod"}  # PyTorch decomposes a scan into a masked reduction for every element
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
_FROM_NUMBERS = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)


def trace(function: Callable[..., Any], arguments: Mapping[str, Any], variables: Variables) -> Graph:
    """`function` returns a sequence of tensors. `arguments` are meta tensors and numbers, made from `variables`."""
    tracer = Tracer(variables, arguments)
    for name, argument in arguments.items():
        if isinstance(argument, torch.Tensor):
            tracer.write(argument, tracer.input(name, argument))
    return expressible(tracer.run(function, list(arguments.values())))


def expressible(graph: Graph) -> Graph:
    for node in graph.nodes:
        if isinstance(node, Unknown):
            raise _no_rule(node.cause)
    return graph


def _no_rule(cause: str) -> CannotRewrite:
    return CannotRewrite(f"the rewriter has no rule for {cause}")


class _NumbersAsTensors(TorchFunctionMode):
    """`torch.tensor(2.0, device=x.device)` would lose its value on the meta device before the tracer saw it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FROM_NUMBERS and args and not isinstance(args[-1], torch.Tensor):
            like = args[0].dtype if func is torch.Tensor.new_tensor else None
            numbers = tree_leaves(args[-1])
            if len(numbers) > 1:
                raise CannotRewrite("a tensor written out as a list")
            shape = (1,) if isinstance(args[-1], list | tuple) else ()
            return torch.full(shape, numbers[0], dtype=kwargs.get("dtype", like))
        if func in _SUBSCRIPTS:
            index = tuple(map(_as_index, args[1])) if isinstance(args[1], tuple) else _as_index(args[1])
            args = (args[0], index, *args[2:])
        return _REPLACED.get(func, func)(*args, **kwargs)


def _as_index(item: Any) -> Any:
    """A list of numbers, too, would become a tensor on the meta device."""
    return torch.tensor(item) if isinstance(item, list) and item and isinstance(item[0], int) else item


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """PyTorch's own wants both on one device, and indices whose values are known are not on the meta device."""
    if dim is None:
        return input.flatten()[indices.flatten()]
    shape = list(torch.broadcast_shapes(input.narrow(dim, 0, 1).shape, indices.narrow(dim, 0, 1).shape))
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape))


def _max_pool1d(input: torch.Tensor, kernel_size: Any, **options: Any) -> Any:
    """PyTorch's own makes a plain number of the width."""
    sides = (kernel_size, 1), (options["stride"] or kernel_size, 1), (options["padding"], 0), (options["dilation"], 1)
    kernel, stride, padding, dilation = ([across, *tree_leaves(along)] for along, across in sides)
    return torch.max_pool2d(input.unsqueeze(-2), kernel, stride, padding, dilation, options["ceil_mode"]).squeeze(-2)


_REPLACED: dict[Any, Callable[..., Any]] = {
    torch.take_along_dim: _take_along_dim,
    torch.Tensor.take_along_dim: _take_along_dim,
    torch.nn.functional.max_pool1d: _max_pool1d,
}


class Tracer(TorchDispatchMode):
    def __init__(self, variables: Variables, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.variables = variables
        self.contents: dict[torch.UntypedStorage, Node] = {}
        self.inputs: dict[torch.UntypedStorage, Node] = {}
        self.dtypes = {tensor.dtype for tensor in arguments.values() if isinstance(tensor, torch.Tensor)}
        self.rounded: dict[Node, torch.dtype] = {}
        self.frames: dict[FrameType, None] = {}
        self.decomposing: list[Any] = []

    def input(self, name: str, tensor: torch.Tensor) -> Input:
        result = self.result(tensor)
        if not result.size:
            raise CannotRewrite(f"the rewriter cannot trace `{name}`, which is empty")
        return Input(result.size, (), name, result.shape, result.dtype)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Graph:
        self.inputs = dict(self.contents)
        try:
            with _NumbersAsTensors(), self:
                results = function(*arguments)
        except (CannotRewrite, InputError) as error:  # a task's code blames whatever passes through it on its line
            if isinstance(cause := error if isinstance(error, CannotRewrite) else error.__cause__, CannotRewrite):
                raise _no_rule(str(cause)) from None
            raise
        return Graph((*map(self.output, results), *self.writes()), self.names(), self.rounded)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        self._note_frames()
        if is_composite(op):
            with self, enable_reentrant_dispatch():
                return op.decompose(*args, **kwargs)
        if (
            (op.is_view and name not in COMPOSITES)
            or torch.Tag.inplace_view in op.tags
            or name in _VIEWS_BY_ANOTHER_NAME
        ):
            return self._view(op, args, kwargs)
        if any(argument.name == "device" for argument in op._schema.arguments):
            kwargs["device"] = "meta"
        if op.namespace == "prims" and hasattr(op, "prim_impl") and op not in self.decomposing:
            return self.decompose(op, op.prim_impl, args, kwargs)
        in_place = name.endswith("_")
        target, name = args[0] if in_place else kwargs.pop("out", None), name.removesuffix("_")
        if target is not None and not in_place:
            op = op.overloadpacket
        is_complex = any(isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in tree_leaves(args))
        if name == "_local_scalar_dense":
            raise CannotRewrite("a tensor's value read in Python, as by `.item()` or an `if`")
        if is_complex and name not in COMPLEX:
            raise CannotRewrite(f"`{name}` of complex numbers")
        if name in OPERATORS and not is_complex:
            return self._record(op, name, args, kwargs, target)
        rule = (COMPLEX if is_complex else COMPOSITES).get(name) or decomposition_table.get(op)
        random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if rule is None or random or name in _QUADRATIC or op in self.decomposing:
            raise CannotRewrite(f"`{name}`, which is random" if random else f"`{name}`")
        result = self.decompose(op, rule, args, kwargs)
        if result is NotImplemented:
            raise CannotRewrite(f"`{name}`")
        if target is not None and result is not target:
            self.write(target, self.read(result).node)
        return result if target is None else target

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is torch.ops.aten.view.dtype:
            raise CannotRewrite("a view of a tensor's bits")
        if op is torch.ops.aten._conj.default:
            return self.decompose(op, lambda z: torch.complex(z.real, -z.imag), args, kwargs)
        if op is torch.ops.aten.slice.Tensor:
            for end in (end for end in args[2:4] if end is not None and end < sys.maxsize):
                self.variables.note_slice(-end if end < 0 else end, args[0].shape[args[1]])
        return op(*args, **kwargs)

    def decompose(self, op: Any, rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.decomposing.append(op)
        args, kwargs = tree_map_only(float, self.variables.restored, (args, kwargs))
        try:
            with self, enable_reentrant_dispatch():
                return rule(*args, **kwargs)
        except CannotRewrite:
            if len(self.decomposing) > 1 or rule is not decomposition_table.get(op):
                raise
            raise CannotRewrite(f"`{op.overloadpacket.__name__}`") from None  # the name that the user wrote
        finally:
            self.decomposing.pop()

    def _record(self, op: Any, name: str, args: Any, kwargs: Any, target: torch.Tensor | None) -> Any:
        if name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1]):
            raise CannotRewrite("indexing by a mask, whose result has no fixed shape")
        arrays, options = tree_map_only(torch.Tensor, self.read, (args, kwargs))
        arrays, options = tree_map_only(SYMBOLIC, self.variables.known, (arrays, options))
        result = op(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        result = result if target is None else target
        nodes = OPERATORS[name](tree_map_only(torch.Tensor, self.result, result), *arrays, **options)
        if name == "_to_copy" and result.is_floating_point() and args[0].dtype in HALVES - self.dtypes - {result.dtype}:
            nodes = apply(DTYPE_NAMES[args[0].dtype], nodes)  # a trip through a dtype that no input has is on purpose
        for tensor, node in zip(tree_leaves(result), tree_leaves(nodes), strict=True):
            self.write(tensor, node)
        return result

    def result(self, tensor: torch.Tensor) -> Result:
        return Result(self.variables.shape(tensor.shape), tensor.dtype)

    def layout(self, tensor: torch.Tensor) -> Layout:
        strides = map(_not_empty, self.variables.shape(tensor.stride()))
        runs = zip(self.variables.shape(tensor.shape), strides, strict=True)
        return strided(runs, self.variables.known(tensor.storage_offset()))

    def read(self, tensor: torch.Tensor) -> Array:
        result, contents = self.result(tensor), self.contents.get(tensor.untyped_storage())
        if not result.size:
            node = constant(0, 0)
        elif contents is not None:
            node = view(contents, self.layout(tensor))
        elif result.size == 1 and not tensor.is_meta:
            node = constant(tensor.item(), 1)
        else:
            node = Unknown(result.size, (), "a tensor that is not among the inputs")
        return Array(result.shape, result.dtype, node)

    def write(self, tensor: torch.Tensor, node: Node) -> None:
        storage, layout = tensor.untyped_storage(), self.layout(tensor)
        if not layout.size:
            return
        if tensor.dtype in HALVES:
            self.rounded[unviewed(node)] = tensor.dtype
        self.contents[storage] = overwritten(self.contents.get(storage), layout, node)

    def output(self, tensor: torch.Tensor) -> Output:
        array, original = self.read(tensor), self.inputs.get(tensor.untyped_storage())
        node = view(original, self.layout(tensor)) if original else array.node
        return Output(node, array.shape, array.dtype, aliases=bool(original))

    def writes(self) -> Iterator[Output]:
        """An output for each range of an input that now holds something else."""
        for storage, old in self.inputs.items():
            if (new := self.contents[storage]) is old:
                continue
            if type(old) is not Input:
                raise _no_rule("a write to the experts' weights")
            parts: list[tuple[Node, Node]] = [(new, old)]
            if isinstance(new, Concat):
                ranges = (view(old, columns(new.outer, new.width, *bounds)) for bounds in new.bounds)
                parts = list(zip(new.args, ranges, strict=True))
            for part, target in parts:
                if part is not target:
                    runs = layout_of(target).runs
                    rows = runs[0].extent if len(runs) > 1 else rows_of(target)
                    yield Output(part, (rows, part.size // rows), old.dtype, target)

    def _note_frames(self) -> None:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is self.variables.scope:
                self.frames[frame] = None

    def names(self) -> dict[Node, str]:
        """The reference's own names for its values. An outer function's name wins over its helper's."""
        names: dict[Node, str] = {}
        for frame in sorted(self.frames, key=lambda frame: len(inspect.getouterframes(frame, 0))):
            for name, value in frame.f_locals.items():
                if isinstance(value, torch.Tensor) and not value.is_complex():
                    names.setdefault(bearer(self.read(value).node), name)
        return names


def _not_empty(stride: int) -> int:
    """PyTorch's strides have `max(1, size)`, for the sake of empty tensors."""
    if not isinstance(stride, Size) or not stride.formula.has(Max):
        return stride
    return sized(stride, stride.formula.replace(Max, lambda *sizes: Max(*(n for n in sizes if n != 1))))


def overwritten(old: Node | None, layout: Layout, new: Node) -> Node:
    """An array after a write to all of it, to one range of its columns, or to every nth element."""
    if old is None or old.size == new.size:
        return view(new, inverse(layout))
    new, layout = view(new, inverse(layout)), strided(sorted(layout.runs, key=lambda run: -run.stride), layout.offset)
    width = layout.runs[-1].extent if layout.runs and layout.runs[-1].stride == 1 else 1
    outer, start = layout.size // width, layout.offset
    total = old.size // outer
    if layout != columns(outer, total, start, start + width) or outer * total != old.size:
        raise CannotRewrite("a write to a slice of more than one dimension")

    def kept(first: int, stop: int) -> list[Node]:
        part = columns(outer, total, first, stop)
        return [(isinstance(old, Concat) and part_of_concat(old, part)) or view(old, part)] if first < stop else []

    return concat([*kept(0, start), new, *kept(start + width, total)], outer)
