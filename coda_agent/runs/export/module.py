"""Writes the exported module. A run's text reaches it only as checked identifiers and string literals."""

import ast
import keyword
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from coda_agent.compiler.runtime.derivative import Derivative
from coda_agent.compiler.runtime.differentiable import FORMAT
from coda_agent.compiler.runtime.fakes import empty_outputs
from coda_agent.compiler.runtime.ops import schema_of, written_by
from coda_agent.errors import InputError
from coda_agent.primitives import Argument, parse, verify
from coda_agent.runs.backward import literal
from coda_agent.runs.derivatives import every_derivative
from coda_agent.runs.edits import require_unedited
from coda_agent.runs.record import Record, digest
from coda_agent.runs.storage import read_record
from coda_agent.runs.winner import refused_gradients, solved_derivatives, winner_guards
from coda_agent.tasks import Task, TensorInput, parse_task

HEADER = '''\
"""`{function}` as a PyTorch op, written by `coda-agent export`."""

import torch as _torch

{imports}

__all__ = ["{function}"]

# The dtype that each input takes under autocast. None leaves it as it is.
_INPUTS = {inputs}


def {function}({parameters}):
    return _forward(*_cast({parameters}))


def _cast(*arguments):
    if not (_torch.is_autocast_enabled("cuda") or _torch.is_autocast_enabled("cpu")):
        return arguments
    cast = []
    for dtype, x in zip(_INPUTS.values(), arguments):
        applies = dtype and x.is_floating_point() and x.device.type != "meta"
        cast.append(x.to(dtype) if applies and _torch.is_autocast_enabled(x.device.type) else x)
    return cast
'''

OP = """

_{role} = _ProgramOp(
    "coda_export::{name}",
    "{schema}",
    {source},
    guards={guards},
    written={written},  # each input that it writes, and the output that returns it
)
"""

DERIVATIVES = """
# Each is a backward program. It takes the inputs, the `saved` values and the gradients of the `upstream` results, and
# returns the `gradients` of those inputs. A call uses the first that has what it needs and whose `guards` hold.
_DERIVATIVES = {derivatives}
_forward = _DifferentiableOp(_forward, format={format}, derivatives=_DERIVATIVES{refused})
"""

DERIVATIVE = """
    {{
        "gradients": {gradients},
        "saved": {saved},
        "upstream": {upstream},
        "source": {source},
        "guards": {guards},
    }},
"""

JOIN = """

_GRADIENTS = {gradients}  # the inputs that have one, in the backward op's order
_SAVED = {saved}  # the outputs that the backward op reads. No gradient flows through these
_UPSTREAM = {upstream}  # the outputs whose gradients it reads


def _save(ctx, inputs, output):
    outputs = output if isinstance(output, tuple) else (output,)
    saved = [outputs[index] for index in _SAVED]
    ctx.mark_non_differentiable(*saved)
    ctx.set_materialize_grads(False)  # or each saved output would be given a tensor of zeros
    ctx.save_for_backward(*(x if _torch.is_tensor(x) else None for x in (*inputs, *saved)))
    ctx.numbers = [None if _torch.is_tensor(x) else x for x in (*inputs, *saved)]
    ctx.outputs = [(y.shape, y.dtype, y.device) for y in outputs]


def _differentiate(ctx, *upstream):
    for name, needed in zip(_INPUTS, ctx.needs_input_grad):
        if needed and name not in _GRADIENTS:
            raise RuntimeError(f"the backward task has no gradient for `{{name}}`: detach it")
    arguments = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers)]
    for index in _UPSTREAM:
        d, (shape, dtype, device) = upstream[index], ctx.outputs[index]
        arguments.append(_torch.zeros(shape, dtype=dtype, device=device) if d is None else d.contiguous())
    found = _backward(*arguments)
    gradients = dict(zip(_GRADIENTS, found if isinstance(found, tuple) else (found,)))
    return tuple(gradients.get(name) for name in _INPUTS)


_forward.register_autograd(_differentiate, setup_context=_save)
"""

# Names that the text above uses, and that a task's or an input's name would hide.
BUILTINS_USED = {"RuntimeError", "dict", "isinstance", "tuple", "zip"}
PRIVATE_NAMES_USED = {"_torch", "_forward", "_cast"}


@dataclass(frozen=True)
class Solved:
    origin: str
    record: Record
    task: Task
    program: str


def read_solved(path: Path) -> Solved:
    """A run's confirmed winner. None of its task's code runs."""
    record = read_record(path)
    if not (record.best and record.best.program):
        raise InputError(f"{path} found no correct program, so there is nothing to export")
    require_unedited(record, path)
    return Solved(str(path), record, parse_task(record.task.text, f"{path} (its task)"), record.best.program)


def function_name(task: Task) -> str:
    name = re.sub(r"\W", "_", task.name, flags=re.ASCII)
    usable = name[:1].isalpha() and not keyword.iskeyword(name) and name not in BUILTINS_USED
    return name if usable else f"op_{name}"


def module_source(
    forward: Solved, backward: Solved | None = None, notify: Callable[[str], None] = lambda _: None
) -> str:
    """With no `backward` run, it carries the winner's own derivatives. `notify` is told if there are none."""
    task = forward.task
    if task.gradients:
        raise InputError(f"{forward.origin} solved a backward task: export its forward run, with this as --backward")
    if backward:
        _check_pair(forward, backward)
    names = [entry.name for entry in task.declared]
    if clashes := PRIVATE_NAMES_USED.intersection(names):
        raise InputError(f"the exported module needs the name `{min(clashes)}` itself: rename that input")
    arguments, guards = task.placeholders(task.shapes[0]), winner_guards(forward.record, task)
    written = verify(parse(forward.program), arguments).mutated
    casts = [
        f"{entry.name!r}: {f'_{entry.dtype}' if isinstance(entry, TensorInput) and at not in written else None}"
        for at, entry in enumerate(task.declared)
    ]
    inputs, function = "\n".join(["{", *(f"    {cast}," for cast in casts), "}"]), function_name(task)
    refused = {} if backward else refused_gradients(forward.record, task)
    for reason in dict.fromkeys(refused.values()):
        notify(f"A backward pass may raise an error, since {reason}")
    derivatives = [] if backward else _derivatives(forward, guards, refused, notify)
    # Two exports of one task may be loaded together, and compilers cache by an op's name.
    content = forward.program, guards, (backward.program, backward.task.digest) if backward else (derivatives, refused)
    name = f"{function}_{digest(repr(content))[:8]}"
    quantized = any(tensor.quantized for tensor in task.tensors)
    op = "quantized.ops import QuantizedProgramOp" if quantized else "compiler import ProgramOp"
    imports = "from coda_agent.compiler import DifferentiableOp as _DifferentiableOp\n" * (not backward)
    source = HEADER.format(
        imports=f"{imports}from coda_agent.{op} as _ProgramOp",
        function=function,
        inputs=inputs,
        parameters=", ".join(names),
    )
    source += _op("forward", name, arguments, forward.program, guards)
    if backward:
        return source + _backward(f"{name}_backward", backward, forward, arguments)
    fields = (asdict(each) | {"source": literal(each.source), "guards": literal(each.guards)} for each in derivatives)
    listed = "".join(DERIVATIVE.format(**each) for each in fields)
    refusals = f", refused={refused!a}" * bool(refused)
    return source + DERIVATIVES.format(derivatives=f"[{listed}]", format=FORMAT, refused=refusals)


def _derivatives(
    forward: Solved, guards: str, refused: Collection[int], notify: Callable[[str], None]
) -> list[Derivative]:
    if all(at in refused for at in forward.task.differentiable):
        return []
    path = Path(forward.origin)
    solved = solved_derivatives(path if path.is_dir() else path.parent, forward.task, forward.program)
    derived, reason = every_derivative(forward.task, forward.program, guards)
    if reason and not solved:
        notify(f"PyTorch will compute the gradients, since {reason}")
    return solved + derived


def _check_pair(forward: Solved, backward: Solved) -> None:
    ours, theirs = forward.task, backward.task
    if not theirs.gradients:
        raise InputError(f"{backward.origin} is not a backward run: its task has no `gradients`")
    if list(map(str, ours.declared)) != list(map(str, theirs.declared)):
        raise InputError(f"{backward.origin} is not the backward run of {forward.origin}: their inputs differ")
    if ast.dump(ours.code.tree) != ast.dump(theirs.code.tree):
        raise InputError(f"{backward.origin} is not the backward run of {forward.origin}: their references differ")


def _backward(name: str, backward: Solved, forward: Solved, arguments: Sequence[Argument]) -> str:
    saved, outputs = list(backward.task.saved), empty_outputs(parse(forward.program), arguments)
    upstream = [index for index, y in enumerate(outputs) if index not in saved and y.is_floating_point()]
    given = [*arguments, *(outputs[index] for index in saved + upstream)]
    op = _op("backward", name, given, backward.program, winner_guards(backward.record, backward.task))
    return op + JOIN.format(gradients=list(backward.task.gradients), saved=saved, upstream=upstream)


def _op(role: str, name: str, arguments: Sequence[Argument], source: str, guards: str) -> str:
    program = verify(parse(source), arguments)
    schema, written = schema_of(arguments, len(program.outputs)), written_by(program)
    texts = {"source": literal(source), "guards": literal(guards)}
    return OP.format(role=role, name=name, schema=schema, written=written, **texts)
