"""From a task file's text to a Task. None of the task's code runs here."""

import keyword
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from coda_agent.documents import Entry, read_document, suggest
from coda_agent.errors import InputError
from coda_agent.primitives.blocks import MAX_EXPERTS
from coda_agent.primitives.ir import DTYPE_NAMES, DTYPES
from coda_agent.quantized import formats
from coda_agent.tasks.code import Code, parse_code
from coda_agent.tasks.inputs import Below, Experts, Gaussian, Input, Quantized, ScalarInput, TensorInput, Values
from coda_agent.tasks.model import Task
from coda_agent.tasks.sizes import Size, SizeError, Sizes, format_sizes, parse_size

NAME = re.compile(r"\w[\w.-]{0,99}", re.ASCII)
MAX_INPUTS = 256
MAX_RANK = 8
MAX_SHAPES = 64
MAX_INPUT_BYTES = 128 * 2**30

_REQUIRED = ("name", "inputs", "reference", "shapes")
_OPTIONAL = ("about", "fixed", "multiple_of", "prepare", "baseline", "gradients", "saved", "no_gradient")
_TYPE = re.compile(r"\s*([\w.]+)\s*\[([^\[\]]*)\]\s*")


def parse_task(text: str, origin: str = "<task>") -> Task:
    """The task that `text` describes. `origin` names the file in errors."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    entries = read_document(text, origin, "the task").mapping(_REQUIRED + _OPTIONAL, _REQUIRED)
    entries = {key: entry for key, entry in entries.items() if key in _REQUIRED or not entry.is_null}
    places = entries["inputs"].mapping()
    inputs = _inputs(entries["inputs"])
    names = _size_names(inputs)
    shapes = _shapes(entries["shapes"], names, places)
    codes = {key: _code(entries[key], key) for key in ("reference", "baseline", "prepare") if key in entries}
    for key, code in codes.items():
        if key != "baseline" or "gradients" not in entries:  # a backward task's baseline takes derived inputs too
            _check_parameters(code, list(places), names)
    floats = [entry.name for entry in inputs if isinstance(entry, TensorInput) and entry.dtype.is_floating_point]
    task = Task(
        name=_name(entries["name"]),
        about=entries["about"].text().strip() if "about" in entries else "",
        text=text,
        origin=origin,
        declared=inputs,
        shapes=shapes,
        fixed=frozenset(_known(item, names, "size") for item in _items(entries, "fixed")),
        multiple_of=_multiples(entries["multiple_of"], shapes) if "multiple_of" in entries else {},
        code=codes["reference"],
        baseline=codes.get("baseline"),
        prepare=codes.get("prepare"),
        gradients=_distinct(entries, "gradients", "input", lambda item: _known(item, floats, "float tensor input")),
        saved=_distinct(entries, "saved", "output", lambda item: item.integer(least=0)),
        no_gradient=entries["no_gradient"].text().strip() if "no_gradient" in entries else "",
    )
    if task.gradients and task.no_gradient:
        raise entries["no_gradient"].error(
            f"a backward task needs its reference's gradient, but {task.no_gradient}. "
            "Write the gradient that is meant into the reference, and delete `no_gradient`"
        )
    if task.saved and not task.gradients:
        raise entries["saved"].error("`saved` belongs to a backward task: name the inputs in `gradients` too")
    if task.gradients and (weights := [tensor.name for tensor in task.tensors if tensor.quantized]):
        raise entries["gradients"].error(
            f"a backward task cannot have the quantized input `{weights[0]}`: "
            "its gradients would multiply along the weight's rows, and kernels multiply only along K"
        )
    for sizes, entry in zip(shapes, entries["shapes"].items(), strict=True):
        _check_extents(task, sizes, entry)
    return task


def _items(entries: dict[str, Entry], key: str) -> list[Entry]:
    return entries[key].items() if key in entries else []


def _known(entry: Entry, known: Collection[str], noun: str) -> str:
    if (word := entry.text()) not in known:
        raise entry.error(f"unknown {noun} `{word}`; {suggest(word, known)}")
    return word


def _name(entry: Entry) -> str:
    if not NAME.fullmatch(name := entry.text()):
        raise entry.error(
            f"the name `{name[:100]}` is used in file names, so it must be up to 100 ASCII letters, digits, `_`, "
            "`-` or `.`, and not start with `-` or `.`"
        )
    return name


def _inputs(section: Entry) -> tuple[Input, ...]:
    entries = section.mapping()
    if len(entries) > MAX_INPUTS:
        raise section.error(f"a task may have {MAX_INPUTS} inputs, and this has {len(entries)}")
    inputs = tuple(_input(name, entry) for name, entry in entries.items())
    if not any(isinstance(entry, TensorInput) for entry in inputs):
        raise section.error("a task needs at least one tensor input, such as `x: bf16[M, K]`")
    return inputs


def _input(name: str, entry: Entry) -> Input:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise entry.error(f"an input's name is a Python parameter, which `{name}` cannot be")
    if entry.is_number:
        value = entry.number()
        return ScalarInput(name, entry.integer() if isinstance(value, int) else _finite(entry))
    fields = entry.mapping(("type", "values", "quantized"), ["type"]) if entry.is_mapping else {"type": entry}
    written = fields["type"]
    if not (match := _TYPE.fullmatch(written.text())):
        raise replace(written, label=f"`{name}`").expected("a number or a type such as bf16[M, K]")
    if (dtype := dtype_named(match[1])) is None:
        packed = f". For a quantized weight, give its value's dtype and `quantized: {match[1]}`"
        hint = packed if match[1] in formats.CODE_DTYPES else ""
        raise written.error(f"unknown dtype `{match[1]}`; expected one of: {', '.join(DTYPES)}{hint}")
    dimensions = match[2].strip().removesuffix(",").split(",") if match[2].strip() else []
    if len(dimensions) > MAX_RANK:
        raise written.error(f"a tensor may have {MAX_RANK} dimensions, and `{name}` has {len(dimensions)}")
    quantized = _quantized(fields["quantized"], len(dimensions)) if "quantized" in fields else None
    if quantized and not (dtype.is_floating_point and len(dimensions) in (2, 3)):
        raise written.error(f"`{name}` is quantized, so its type is that of its value: floats of [N, K] or [E, N, K]")
    values = _values(fields["values"]) if "values" in fields else "weight" if quantized else "normal"
    if isinstance(values, Experts) and (dtype not in (DTYPES["int32"], DTYPES["int64"]) or not dimensions):
        raise written.error(f"`{name}` holds each token's experts, so its type is int32 or int64, such as int32[T, k]")
    if values == "seed" and dtype != DTYPES["int64"]:
        raise written.error(f"`{name}` is a seed, so its type is int64[]")
    if values == "weight" and not dtype.is_floating_point:
        raise entry.error(f"`{name}` holds whole numbers, so it cannot be a `weight`; use `values: {{below: N}}`")
    return TensorInput(name, dtype, tuple(_size(text, written) for text in dimensions), values, quantized)


def dtype_named(name: str) -> torch.dtype | None:
    """The dtype that goes by our name or any of PyTorch's (`bfloat16`, `torch.half`, `long`), in either case."""
    name = name.lower().removeprefix("torch.")
    dtype = DTYPES.get(name, vars(torch).get(name))
    return dtype if isinstance(dtype, torch.dtype) and dtype in DTYPE_NAMES else None


def _quantized(entry: Entry, rank: int) -> Quantized:
    fields = entry.mapping(("format", "group", "nested"), ["format"]) if entry.is_mapping else {"format": entry}
    format: Any = _known(fields["format"], formats.CODE_DTYPES, "format")
    group: Any = formats.DEFAULT_GROUPS[format]
    if "group" in fields:
        group = fields["group"].integer() if fields["group"].is_number else fields["group"].text()
    nested = "nested" in fields and fields["nested"].boolean()
    try:
        formats.check_group(group)
        formats.check_tabled(format, group, rank, nested)
    except InputError as error:
        raise fields.get("group", entry).error(str(error)) from None
    return Quantized(format, group, nested)


def _size(text: str, entry: Entry) -> Size:
    try:
        return parse_size(text)
    except SizeError as error:
        raise entry.error(str(error)) from None


def _finite(entry: Entry) -> float:
    value = entry.number()
    if not abs(value) <= 1e308:
        raise entry.error(f"{entry.label} must be finite")
    return float(value)


def _values(entry: Entry) -> Values:
    if not entry.is_mapping:
        return _known(entry, ("normal", "weight", "positive", "seed"), "kind of values")  # type: ignore[return-value]
    fields = entry.mapping(("mean", "std", "below", "ignore", "experts"))
    if "experts" in fields:
        entry.mapping(("experts",))
        return Experts(_size(fields["experts"].text(), fields["experts"]))
    if fields.keys() <= {"mean", "std"}:
        moments = {"mean": 0.0, "std": 1.0} | {key: _finite(field) for key, field in fields.items()}
        if moments["std"] < 0:
            raise fields["std"].error("`std` cannot be negative")
        return Gaussian(**moments)
    fields = entry.mapping(("below", "ignore"), ["below"])
    ignore = fields["ignore"].integer() if "ignore" in fields else None
    return Below(_size(fields["below"].text(), fields["below"]), ignore)


def _size_names(inputs: tuple[Input, ...]) -> dict[str, str]:
    """Each name that a shape must bind, with the first input that uses it."""
    integers = {entry.name for entry in inputs if isinstance(entry, ScalarInput) and isinstance(entry.value, int)}
    users: dict[str, str] = {}
    for entry in inputs:
        if isinstance(entry, TensorInput):
            limits = [entry.values.limit] if isinstance(entry.values, Below | Experts) else []
            for name in (name for size in (*entry.shape, *limits) for name in size.names if name not in integers):
                users.setdefault(name, entry.name)
    return users


def _shapes(section: Entry, names: dict[str, str], places: dict[str, Entry]) -> tuple[Sizes, ...]:
    entries = section.items()
    if not 1 <= len(entries) <= MAX_SHAPES:
        raise section.error(f"`shapes` must list 1 to {MAX_SHAPES} shapes to time, such as `- {{M: 4096, K: 2048}}`")
    for entry in entries:
        given = entry.mapping()
        for name, user in names.items():
            if name not in given:
                spare = [key for key in given if key not in names]
                hint = f" (it gives `{spare[0]}`, which no input uses)" if spare else ""
                raise places[user].error(
                    f"the size `{name}` of `{user}` is unbound: the shape at line {entry.line} gives it no value{hint}"
                )
    shapes = [entry.mapping(names) for entry in entries]
    return tuple({name: shape[name].integer(least=1) for name in names} for shape in shapes)


def _multiples(section: Entry, shapes: tuple[Sizes, ...]) -> dict[str, int]:
    multiples = {}
    for name, entry in section.mapping(shapes[0]).items():
        multiples[name] = step = entry.integer(least=1)
        for sizes in shapes:
            if sizes[name] % step:
                raise entry.error(f"`{name}` is timed at {sizes[name]}, which is not a multiple of {step}")
    return multiples


def _code(entry: Entry, key: str) -> Code:
    source = entry.text()
    if entry.node.style == ">":
        raise entry.error(f"`>` joins the lines of the code; write `{key}: |`")
    return parse_code(key, source, entry.origin, entry.text_line)


def _check_parameters(code: Code, inputs: list[str], sizes: Collection[str]) -> None:
    parameters, signature = code.parameters, code.definition.args
    if code.name == "prepare":
        for name in parameters:
            if name not in inputs and name not in sizes:
                raise code.error(f"takes `{name}`, which is no input or size; {suggest(name, [*inputs, *sizes])}")
        return
    too_many = len(parameters) - len(signature.defaults) > len(inputs)
    too_few = len(parameters) < len(inputs) and not signature.vararg
    swapped = any(name in inputs and name != expected for name, expected in zip(parameters, inputs, strict=False))
    if too_many or too_few or swapped:
        raise code.error(f"takes ({', '.join(parameters)}), but the inputs are, in order, ({', '.join(inputs)})")


def _distinct(entries: dict[str, Entry], key: str, noun: str, read: Callable[[Entry], Any]) -> tuple[Any, ...]:
    values = tuple(map(read, _items(entries, key)))
    if len(set(values)) < len(values):
        raise entries[key].error(f"`{key}` names an {noun} twice")
    return values


def _check_extents(task: Task, sizes: Sizes, entry: Entry) -> None:
    bound, total = task.bind(sizes), 0
    for tensor in task.tensors:
        try:
            total += math.prod(tensor.shape_at(bound)) * tensor.dtype.itemsize
            if isinstance(tensor.values, Below) and not 0 < tensor.values.limit.at(bound) < 2**63:
                raise SizeError(f"`below: {tensor.values.limit}` must be positive, and fit in 64 bits")
            if isinstance(tensor.values, Experts) and not 0 < tensor.values.limit.at(bound) <= MAX_EXPERTS:
                raise SizeError(f"`experts: {tensor.values.limit}` must come to between 1 and {MAX_EXPERTS}")
        except SizeError as error:
            raise entry.error(f"in `{tensor.name}` at {format_sizes(sizes)}, {error}") from None
        if total > MAX_INPUT_BYTES:
            raise entry.error(
                f"a task's inputs may take {MAX_INPUT_BYTES // 2**30} GiB of memory, "
                f"and `{tensor}` takes them past that at {format_sizes(sizes)}"
            )
