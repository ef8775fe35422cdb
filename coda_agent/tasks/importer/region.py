"""From a region of a model to a task.

A region is written in ATen's operators, at the model's own widths. Its task is written in ordinary PyTorch, and its
widths have names wherever they can, so that the checker can scale them down.
"""

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._ops import OpOverload

from coda_agent.graph.regions import Region
from coda_agent.graph.regions.kinds import name_of
from coda_agent.graph.regions.region import Value
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.tasks.importer.dimensions import Dimensions, find_dimensions, size_names
from coda_agent.tasks.importer.recorder import Recorder
from coda_agent.tasks.importer.script import VARIABLE, Script, Step, Tracked
from coda_agent.tasks.importer.writer import declaration, indices, write_reference, write_task
from coda_agent.tasks.loader import parse_task
from coda_agent.tasks.model import Task

_LONGEST_EXPRESSION = 80
_COUNT = 16  # a number up to this equals a width only by chance
_SAMPLED_ROWS = 64  # of the region's own random arguments, which show what values it takes
_SCALARS = {float: 0.5, int: 1024}
_SHAPES = ("size", "input_sizes", "normalized_shape")  # the parameters that state a tensor's sizes

# What a value is called, by the operator that makes it.
_STEMS = {
    **dict.fromkeys(("mm", "addmm"), "product"),
    **dict.fromkeys(("gelu", "silu", "relu", "tanh"), "activated"),
    **{"rsqrt": "rstd", "sum": "total", "mean": "mean", "cat": "joined", "dropout": "dropped", "slice": "part"},
}
_OPERATORS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_CALLS: dict[str, Callable[..., Any]] = {
    "mm": operator.matmul,
    "addmm": torch.addmm,
    "permute": lambda x, dims: x.T if list(dims) == [1, 0] else x.permute(*dims),
    "reshape": lambda x, sizes: x.reshape(*sizes),
    "_to_copy": lambda x, dtype: x.float() if dtype == torch.float32 else x.to(dtype),
    "_softmax": lambda x, dim, half_to_float: x.softmax(dim),
    "_log_softmax": lambda x, dim, half_to_float: x.log_softmax(dim),
    "sym_size": lambda x, dim: x.shape[dim],
    "dropout": torch.ops.coda_agent.dropout.default,
}


def from_region(region: Region, sizes: Mapping[str, int], name: str, about: str) -> Task:
    """It has the region's arguments and outputs, in their order, and is timed at these sizes of its variables."""
    script, sizes = Script(), {name: max(size, 2) for name, size in sizes.items()}  # a task holds a size of 1 to that
    variables, arguments = {}, []
    for value, example in zip(region.arguments, region.examples(sizes), strict=True):
        variables[variable := script.declare(example if value.shape is not None else _SCALARS[value.dtype])] = value
        arguments.append(example if value.shape is not None else script.number(script.values[variable], variable))
    with torch.enable_grad(), Recorder(script, adopt=lambda tensor: tensor):
        results = (replay := _Replay(region, script, arguments)).results()
    # Equal widths share a name, since a program may rely on that, as when it gives two products one block.
    names = dict(zip(replay.widths, size_names("", region.variables), strict=False))
    known = {
        (variable, axis): names.get(size, str(size))
        for variable, value in variables.items()
        for axis, size in enumerate(value.shape or ())
    }
    dimensions = find_dimensions(script, list(variables), list(variables), results, known)
    stems = replay.stems | dict.fromkeys(results, "out")
    steps = _inlined(script.live_steps(results), results, stems)
    reference = write_reference({variable: value.name for variable, value in variables.items()}, steps, results, stems)
    reference = _with_named_sizes(
        reference, {value.name: dimensions.shapes.get(x, []) for x, value in variables.items()}
    )
    sample = region.draw(dict.fromkeys(sizes, 2) | dict.fromkeys(region.variables[-1:], _SAMPLED_ROWS))
    inputs = {
        value.name: _declared(value, drawn, is_weight, dimensions.shapes.get(variable, []), dimensions)
        for (variable, value), drawn, is_weight in zip(variables.items(), sample, region.weights, strict=True)
    }
    return parse_task(write_task(name, about, (), inputs, reference, dimensions), name)


class _Replay:
    """Makes the region's calls as a person would spell them, with each width in terms of a tensor's shape."""

    def __init__(self, region: Region, script: Script, arguments: Sequence[Any]) -> None:
        self.graph, self.script, self.arguments = region.graph, script, arguments
        self.stems: dict[str, str] = {}
        self.widths: dict[int, Any] = {}
        for value, tensor in zip(region.arguments, arguments, strict=True):
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, int):
                    self.widths.setdefault(size, tensor.shape[axis])
            if len(value.shape or ()) > 3 and isinstance((value.shape or ())[-1], int):
                script.frozen.append(tensor.shape[-1])  # a head's width, which a program may rely on

    def results(self) -> list[str]:
        values = dict(zip(self.graph.nodes, self.arguments, strict=False))
        *nodes, output = list(self.graph.nodes)[len(self.arguments) :]
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = self._call(node, list(args), dict(kwargs))
            if name_of(node) in _STEMS:
                self.stems[self.script.write(values[node])] = _STEMS[name_of(node)]
        return [self.script.write(values[node]) for node in output.args[0]]

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        op, name = node.target, name_of(node)
        if not isinstance(op, OpOverload) or name in _CALLS:
            return _CALLS.get(name, op)(*args, **kwargs)  # type: ignore[operator]
        if name in _OPERATORS and len(args) == 2 and not kwargs:  # a width among them is a mean's, or its gradient's
            return _OPERATORS[name](*(self._width(x) if type(x) is int and x > _COUNT else x for x in args))
        parameters = op._schema.arguments
        given = dict(zip((one.name for one in parameters), args, strict=False)) | kwargs
        for key in given.keys() & _SHAPES:
            given[key] = list(map(self._width, given[key]))
        if name in ("slice", "slice_scatter"):
            x, dim = given["self"], given.get("dim", 0) % given["self"].ndim
            given |= self._bounds(x.shape[dim], given)
            if name == "slice":
                part = slice(given["start"], given["end"], given.get("step"))
                return x[..., part] if dim == x.ndim - 1 > 1 else x[(*[slice(None)] * dim, part)]
            given = {key: value for key, value in given.items() if value is not None}
        elif "pad" in given or any(type(given.get(key)) is int for key in ("index", "start")):
            shape = given.get("input_sizes") or given["self"].shape  # it counts along an axis, which must not change
            axes = shape[-len(given["pad"]) // 2 :] if "pad" in given else [shape[given.get("dim", -1)]]
            self.script.frozen += [size for size in axes if isinstance(size, Tracked)]
        if name == "arange":
            given["end"] = self._width(given["end"])
        required = [given.pop(one.name) for one in parameters if not one.has_default_value() and not one.kwarg_only]
        for space in (F,) * (name in ("gelu", "silu")) + (Tensor,) * (parameters[0].name == "self") + (torch,):
            with suppress(AttributeError, TypeError):  # PyTorch has no such function, or it takes other parameters
                return getattr(space, name)(*required, **given)
        return op(*required, **given)

    def _width(self, size: Any) -> Any:
        return size if isinstance(size, Tracked) else self.widths.get(size, size)

    def _bounds(self, whole: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """The ends of a slice, which keeps its share of the axis."""
        step = given.get("step", 1)
        self.script.multiples.append((whole, math.gcd(step, whole.value)))

        def bound(index: int) -> Any:
            if index >= whole.value:
                return None
            if (index := index + whole.value * (index < 0)) < step:  # as in `x[1::2]`
                return index or None
            share = Fraction(index, whole.value)
            self.script.multiples.append((whole, share.denominator))
            return whole // share.denominator * share.numerator if share.numerator > 1 else whole // share.denominator

        return {end: None if given.get(end) is None else bound(given[end]) for end in ("start", "end")}


def _with_named_sizes(reference: str, shapes: Mapping[str, Sequence[str]]) -> str:
    """An input's size goes by the name that the task declares for it."""
    definitions: dict[str, str] = {}

    def named(match: re.Match[str]) -> str:
        if match[1] not in shapes or not (name := shapes[match[1]][int(match[2])]).isidentifier():
            return match[0]
        definitions.setdefault(name, match[0])
        return name

    signature, _, body = re.sub(r"(\w+)\.shape\[(-?\d+)\]", named, reference).partition("\n")
    return "\n".join([signature, *(f"    {name} = {size}" for name, size in definitions.items()), body])


def _inlined(steps: Sequence[Step], results: Sequence[str], stems: Mapping[str, str]) -> list[Step]:
    """A value that has no name of its own and is used once is written where it is used, while lines stay short."""
    uses = Counter(VARIABLE.findall(" ".join([*results, *(step.code.partition(" = ")[2] for step in steps)])))
    lines: dict[str, Step] = {}
    for step in steps:
        targets, _, expression = step.code.partition(" = ")
        for used in VARIABLE.findall(expression):
            if used in lines and uses[used] == 1 and used not in stems:
                inner = f"({lines[used].code.partition(' = ')[2]})"
                merged = VARIABLE.sub(lambda match: inner if match[0] == used else match[0], expression)  # noqa: B023
                if len(ast.unparse(ast.parse(merged))) <= _LONGEST_EXPRESSION:
                    expression = merged
                    del lines[used]
        lines[targets] = Step(f"{targets} = {expression}", step.targets)
    return list(lines.values())


def _declared(value: Value, drawn: Any, is_weight: bool, shape: Sequence[str], dimensions: Dimensions) -> str:
    if value.shape is None:
        return repr(_SCALARS[value.dtype])
    varies = [isinstance(size, sympy.Symbol) for size in value.shape]
    if drawn.dtype == torch.bool:
        values = "normal"
    elif not drawn.is_floating_point():
        values = "seed" if value.name.startswith("seed") else indices(drawn, shape, dimensions)
    elif (varies and all(varies)) or drawn.min() > 0:  # the former is a row's statistic
        values = "positive"
    else:
        values = "weight" if is_weight else "normal"
    return declaration(DTYPE_NAMES[value.dtype], shape, values)
