"""From an nn.Module and example inputs to a task."""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_with_path

from coda_agent.errors import InputError
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.tasks.catalog import task_name
from coda_agent.tasks.importer.dimensions import Dimensions, find_dimensions
from coda_agent.tasks.importer.recorder import Recorder, leaves
from coda_agent.tasks.importer.script import VARIABLE, Script, Step, storage
from coda_agent.tasks.importer.writer import declaration, indices, input_name, write_reference, write_task
from coda_agent.tasks.lint import Finding, lint
from coda_agent.tasks.loader import dtype_named, parse_task
from coda_agent.tasks.model import Task

Role = Literal["argument", "parameter", "buffer"]


@dataclass(frozen=True)
class Imported:
    task: Task  # `task.text` is the file to save
    notices: tuple[str, ...]


@dataclass(frozen=True)
class _Source:
    """Where an input of the task came from."""

    name: str
    role: Role
    original: Any
    stand_in: Any
    variable: str


@dataclass
class _Inputs:
    script: Script
    dtype: torch.dtype | None
    sources: list[_Source] = field(default_factory=list)

    def add(self, name: str, role: Role, value: Any) -> Any:
        """Makes the value an input of the task, and returns what the module is to get in its place."""
        if isinstance(value, torch.Tensor):
            dtype = self.dtype if self.dtype and value.is_floating_point() else value.dtype
            if dtype not in DTYPE_NAMES:
                raise InputError(f"`{name}` is {dtype}, and a task's tensors are {', '.join(DTYPE_NAMES.values())}")
            stand_in = torch.empty(value.shape, dtype=dtype, device="meta")
            variable = self.script.declare(stand_in)
        elif type(value) in (int, float):
            stand_in = self.script.number(value, variable := self.script.declare(value))
        elif any(isinstance(leaf, torch.Tensor) for leaf in leaves(value)):
            return self._add_each(name, role, value)
        else:
            return value  # a flag or a mode, whose branch is the one recorded
        self.sources.append(
            _Source(input_name(name, [one.name for one in self.sources]), role, value, stand_in, variable)
        )
        return stand_in

    def take_constants(self) -> list[_Source]:
        """Removes the scalar arguments whose values Python has seen. The script holds only for those values."""
        scalars = [source for source in self.sources if not isinstance(source.original, torch.Tensor)]
        constants = [source for source in scalars if source.variable in self.script.inspected]
        self.sources = [source for source in self.sources if all(source is not one for one in constants)]
        for one in constants:
            self.script.steps.insert(0, Step(f"{one.variable} = {self.script.write(one.original)}", (one.variable,)))
        return constants

    def _add_each(self, name: str, role: Role, container: Any) -> Any:
        def add(path: tuple[Any, ...], leaf: Any) -> Any:
            if not path:
                raise InputError(f"`{name}` is a {type(leaf).__name__} of tensors; use a tuple, a list or a dict")
            return self.add(name + "".join(map(str, path)), role, leaf)

        return tree_map_with_path(add, container)


def from_module(
    module: torch.nn.Module,
    example_inputs: Sequence[Any] | Mapping[str, Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    dtype: str | torch.dtype | None = None,
) -> Imported:
    """The task of computing `module(*example_inputs, **kwargs)`. The module is left as it is, and may be on meta.

    Its inputs are the example's, then the parameters in the module's order, then the buffers that it reads.
    `dtype` converts every float tensor. Raises InputError for a module that is random, or whose result is constant.
    """
    if isinstance(example_inputs, Mapping):
        return from_module(module, (), {**example_inputs, **(kwargs or {})}, name=name, dtype=dtype)
    examples = [example_inputs] if isinstance(example_inputs, torch.Tensor) else list(example_inputs)
    inputs = _Inputs(script := Script(), float_dtype(dtype))
    results = _record(module, examples, kwargs or {}, inputs)
    constants = inputs.take_constants()
    steps = script.live_steps(results)
    read = {*results, *(name for step in steps for name in VARIABLE.findall(step.code))}
    sources = [source for source in inputs.sources if source.role != "buffer" or source.variable in read]
    names = {source.variable: source.name for source in sources}
    reference = write_reference(names, steps, results)
    dimensions = find_dimensions(script, [source.variable for source in inputs.sources], list(names), results)
    updates = any(source.role == "buffer" and storage(source.stand_in) in script.written for source in inputs.sources)
    notices = _notices(module, sources, constants, updates)
    if script.unseen - {storage(source.stand_in) for source in inputs.sources if source.role == "buffer"}:
        script.steering.append("changes a tensor in place with gradients off")
    no_gradient = "".join(f"the module {what}" for what in script.steering[:1])
    notices += [f"A winner will refuse a backward pass, since {no_gradient}."] * bool(no_gradient)
    name = task_name(name or type(module).__name__)

    def build(positive: bool) -> tuple[Task, list[Finding]]:
        declarations = {source.name: _declaration(source, dimensions, positive) for source in sources}
        text = write_task(name, _about(module), notices, declarations, reference, dimensions)
        task = parse_task(text + f"no_gradient: {no_gradient}\n" * bool(no_gradient), name)
        return task, _findings(task, module.training)

    task, findings = build(positive=False)
    if any(finding.kind == "not_finite" for finding in findings):
        notices.append("Normal inputs give results that are not finite, so the inputs are drawn positive.")
        task, findings = build(positive=True)
    return Imported(task, (*notices, *(finding.message for finding in findings)))


def _findings(task: Task, training: bool) -> list[Finding]:
    """Lint's warnings, said of the module: the lines that lint cites are in a file that nobody has seen yet."""
    citation = str(task.code.error(""))
    findings = [replace(one, message=one.message.replace(citation, "the module ")) for one in lint(task)]
    if fatal := next((one for one in findings if one.fatal), None):
        advice = ". It is in training mode, where dropout is random; `eval()` turns that off"
        raise InputError(fatal.message + (advice if fatal.kind == "random" and training else ""))
    return findings


def float_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    found = None if dtype is None else dtype_named(str(dtype))
    if dtype is not None and not (found and found.is_floating_point):
        raise InputError(f"unknown dtype `{dtype}`; expected bf16, fp16 or fp32")
    return found


def _record(module: torch.nn.Module, examples: list[Any], kwargs: Mapping[str, Any], inputs: _Inputs) -> list[str]:
    """Runs the module. Returns the variables of its results."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    names += [f"x{index}" for index in range(len(names), len(examples))]
    arguments = tuple(inputs.add(name, "argument", value) for name, value in zip(names, examples, strict=False))
    keywords = {name: inputs.add(name, "argument", value) for name, value in kwargs.items()}
    state = {name: inputs.add(name, "parameter", value) for name, value in module.named_parameters()}
    state |= {name: inputs.add(name, "buffer", value) for name, value in module.named_buffers()}
    attributes = {id(value): key for part in module.modules() for key, value in vars(part).items()}

    def adopt(tensor: torch.Tensor) -> torch.Tensor:
        known = (source.stand_in for source in inputs.sources if source.original is tensor)
        found = next(known, None)
        return inputs.add(attributes.get(id(tensor), "constant"), "buffer", tensor) if found is None else found

    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), Recorder(inputs.script, adopt):
            returned = torch.func.functional_call(module, dict(state), arguments, keywords)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the module's forward raised {type(error).__name__}: {error}") from error
    results = [value for value in leaves(returned) if value is not None]
    if not results or not all(isinstance(value, torch.Tensor) for value in results):
        raise InputError("the module must return a tensor, or a tuple, list or dict of tensors")
    return [inputs.script.write(x if inputs.script.knows(x) else adopt(x)) for x in results]


def _declaration(source: _Source, dimensions: Dimensions, positive: bool) -> str:
    if not isinstance(source.original, torch.Tensor):
        return repr(source.original)
    dtype, shape = DTYPE_NAMES[source.stand_in.dtype], dimensions.shapes[source.variable]
    return declaration(dtype, shape, _values(source, dimensions, positive))


def _values(source: _Source, dimensions: Dimensions, positive: bool) -> str:
    tensor = source.original.detach()
    known = not tensor.is_meta and tensor.numel() > 0
    if tensor.dtype == torch.bool or (not tensor.is_floating_point() and not known):
        return "normal"
    if not tensor.is_floating_point():
        return indices(tensor, dimensions.shapes[source.variable], dimensions)
    if source.role == "buffer" and known and tensor.numel() == 1 and tensor.isfinite().all():
        return f"{{mean: {tensor.item():.8g}, std: 0}}"
    if source.role == "buffer" and known and bool((tensor > 0).all()):
        return "positive"  # a variance, say
    if positive:
        return "positive"
    return "weight" if source.role != "argument" and sum(size > 1 for size in tensor.shape) > 1 else "normal"


def _notices(
    module: torch.nn.Module, sources: list[_Source], constants: list[_Source], drops_updates: bool
) -> list[str]:
    notices = [
        f"The module uses `{one.name}` in Python, so it is no input of the task, but the constant {one.original}."
        for one in constants
    ]
    if any(source.role == "parameter" for source in sources):
        notices.append("The parameters are inputs of the task, and their values are drawn afresh.")
    if buffers := [source.name for source in sources if source.role == "buffer"]:
        notices.append(f"These buffers and constants are inputs too: {', '.join(buffers)}.")
    if drops_updates:
        mode = "Training mode is kept" if module.training else "The module updates its buffers"
        notices.append(f"{mode}, but updates to buffers (running statistics) are dropped.")
    return notices


def _about(module: torch.nn.Module) -> str:
    """The first paragraph of the module's own docstring."""
    own = type(module).__doc__ if not type(module).__module__.startswith("torch.") else None
    return " ".join((own or "").strip().split("\n\n")[0].split()) or f"The forward pass of {type(module).__name__}."
