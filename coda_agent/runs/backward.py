"""The backward task of a run's winner. `solve --backward` records its run in a folder inside the winner's.

Its reference is the winning program itself, run by PyTorch, since only that program has the values that it saves.
"""

import ast
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from coda_agent.errors import InputError, ProgramError
from coda_agent.primitives import parse, verify
from coda_agent.primitives.differentiable import result_views
from coda_agent.primitives.ir import DTYPE_NAMES
from coda_agent.primitives.saving import savable
from coda_agent.tasks import Task, TensorInput, builtin_names, load_task, parse_task
from coda_agent.tasks.inputs import Experts
from coda_agent.text import printable

FORMAT = 1
_SUFFIX = "-backward"
_OWN_BACKWARD = ("register_hook", "Function")  # it may differ only at gradients that no check draws, as a clip does
_STOPS = ("detach", "detach_", "data", "requires_grad_", "no_grad", "inference_mode", "set_grad_enabled")

_ABOUT = (
    "The backward pass of the program in FORWARD. The reference runs that program in PyTorch. It returns the program's "
    "outputs, the new value of any input that it writes, and then the values in SAVED."
)
_REFERENCE = """\
from coda_agent.primitives.differentiable import as_reference

FORMAT = {format}
FORWARD = {forward}
SAVED = {saved}  # each kind is counted from 0, through the whole program
_forward_in_pytorch = as_reference(FORWARD, SAVED, {dtypes})


def reference({parameters}):
    ({results},) = _forward_in_pytorch({parameters})
    return {results}
"""


@dataclass(frozen=True)
class Subject:
    """What a backward task differentiates: a program that saves these values."""

    forward: str
    saved: tuple[str, ...]

    def is_of(self, source: str) -> bool:
        return ast.dump(parse(self.forward).tree) == ast.dump(parse(source).tree)


def gradient_refusals(task: Task, others: Collection[str] | None) -> dict[int, str]:
    """For each argument whose gradient through a winner need not be the reference's, the reason.

    `others` are the `other_gradients` of the winner's verdict, or None where they are not known.
    """
    advice = "solve a task with `gradients` for it, and join the two runs with `coda-agent export --backward`"
    nodes = ast.walk(task.code.tree)
    names = {getattr(node, field, None) for node in nodes for field in ("attr", "name")}
    steering = [name for name in _OWN_BACKWARD + _STOPS * (others is None) if name in names]
    if task.no_gradient:
        reason = f"{task.name} has no gradient, since {task.no_gradient}"
    elif steering:
        reason = f"the reference of {task.name} uses `{steering[0]}`, so its gradient may differ from this program's: "
        reason += advice
    else:
        return {
            at: f"this program gives `{x.name}` another gradient than the reference of {task.name} does: "
            f"detach that input, or {advice}"
            for at, x in enumerate(task.declared)
            if x.name in (others or ())
        }
    return dict.fromkeys(range(len(task.declared)), reason)


def require_backward_task(task: Task) -> None:
    """Raises unless a winner of this task can have one."""
    if task.gradients:
        raise InputError(f"{task.name} is a backward task already")
    if refusals := gradient_refusals(task, ()):
        raise InputError(refusals[0])
    if not any(x.dtype.is_floating_point for x in task.tensors):
        raise InputError(f"{task.name} has no float input, and so no backward pass")
    if others := [x.name for x in task.tensors if x.quantized or isinstance(x.values, Experts)]:
        raise InputError(f"a backward task cannot have quantized weights or experts, as `{others[0]}` is or holds")


def backward_task(task: Task, subject: Subject, gradients: tuple[str, ...]) -> Task:
    count = len(result_views(verify(parse(subject.forward), task.placeholders(task.shapes[0]))))
    results = [*(f"result_{at}" for at in range(count)), *(re.sub(r"\W", "_", name) for name in subject.saved)]
    reference = _REFERENCE.format(
        format=FORMAT,
        forward=literal(subject.forward),
        saved=list(subject.saved),
        dtypes=[DTYPE_NAMES[x.dtype] if isinstance(x, TensorInput) else None for x in task.declared],
        parameters=", ".join(x.name for x in task.declared),
        results=", ".join(results),
    )
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 120
    fields = yaml.load(task.text)
    fields.pop("baseline", None)
    fields.update(
        name=task.name[: 100 - len(_SUFFIX)] + _SUFFIX, about=_ABOUT, reference=LiteralScalarString(reference)
    )
    fields.update(gradients=_on_one_line(gradients), saved=_on_one_line(range(count, len(results))))
    yaml.dump(fields, text)
    return parse_task(text.getvalue(), f"the backward task of {task.name}")


def subject_of(task: Task) -> Subject | None:
    """None for a task that `backward_task` did not write. None of its code runs."""
    found: dict[str, Any] = {}
    for statement in task.code.tree.body:
        match statement:
            case ast.Assign(targets=[ast.Name(name)], value=ast.Constant(value)):
                found[name] = value
            case ast.Assign(targets=[ast.Name("SAVED")], value=ast.List(items)):
                found["SAVED"] = tuple(str(getattr(item, "value", "")) for item in items)
    match found:
        case {"FORMAT": int(format), "FORWARD": str(forward), "SAVED": tuple(saved)} if task.gradients:
            if format > FORMAT:
                raise InputError(
                    f"{task.origin} has format {format}, and this version reads up to {FORMAT}; upgrade coda-agent"
                )
            return Subject(forward, saved)
    return None


def as_we_write_it(task: Task) -> Task | None:
    """The same backward task of a built-in one, written anew. Its code is ours, whatever program it holds."""
    name, subject = task.name.removesuffix(_SUFFIX), subject_of(task)
    if not subject or name not in builtin_names():
        return None
    forward = load_task(name)
    try:
        known = savable(verify(parse(subject.forward), forward.placeholders(forward.shapes[0])))
        ours = backward_task(forward, subject, task.gradients) if set(subject.saved) <= known.keys() else None
    except (ProgramError, InputError):
        return None
    return ours if ours and ours.digest == task.digest else None


def literal(program: str) -> str:
    """A program as a Python string. It may differ in the white space at its end."""
    readable = printable(program) == program and '"""' not in program and "\\" not in program
    return f'"""\\\n{program.rstrip()}\n"""' if readable else ascii(program)


def _on_one_line(items: Any) -> CommentedSeq:
    sequence = CommentedSeq(items)
    sequence.fa.set_flow_style()
    return sequence
