"""A run's winner, with the guards that keep it to the inputs that it is known to be right for."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch

from coda_agent.compiler.runtime.derivative import Derivative
from coda_agent.errors import InputError
from coda_agent.primitives import parse, verify
from coda_agent.primitives.differentiable import result_views
from coda_agent.runs.backward import gradient_refusals, subject_of
from coda_agent.runs.edits import require_unedited
from coda_agent.runs.record import Record
from coda_agent.runs.storage import BACKWARD_FOLDER, BEST_FILE, RECORD_FILE, read_record
from coda_agent.tasks import Task, parse_task
from coda_agent.tasks.guards import guards
from coda_agent.tasks.sizes import Size, parse_size
from coda_agent.text import read_text


def read_winner(folder: Path) -> tuple[str, str | None, list[Derivative], dict[int, str]]:
    """Its source, its guards, any backward program that was solved for it, and the gradients that it must refuse.

    None of the task's code runs.
    """
    if not (folder / BEST_FILE).exists():
        raise InputError(f"{folder} has no {BEST_FILE}: it is not a run, or the run found no correct program")
    source = read_text(folder / BEST_FILE)
    if not (folder / RECORD_FILE).exists():
        return source, None, [], {}
    record = read_record(folder)
    task = parse_task(record.task.text, f"{folder} (its task)")
    conditions = winner_guards(record, task, _derived_shapes(record, task))
    return source, conditions, solved_derivatives(folder, task, source), refused_gradients(record, task)


def refused_gradients(record: Record, task: Task) -> dict[int, str]:
    verdict = record.best and record.best.confirmation
    return gradient_refusals(task, verdict.other_gradients if verdict else None)


def solved_derivatives(folder: Path, task: Task, source: str) -> list[Derivative]:
    """The winner of the run's backward run, if there is one and it was solved for this very program."""
    if not (inner := folder / BACKWARD_FOLDER).joinpath(RECORD_FILE).exists():
        return []
    record = read_record(inner)
    backward = parse_task(record.task.text, f"{inner} (its task)")
    subject = subject_of(backward)
    if not (record.best and record.best.program and subject and subject.is_of(source)):
        return []
    require_unedited(record, inner)
    names, results = (
        [entry.name for entry in task.declared],
        result_views(verify(parse(source), task.placeholders(task.shapes[0]))),
    )
    upstream = tuple(at for at, view in enumerate(results) if view.dtype.is_floating_point)
    gradients = tuple(map(names.index, backward.gradients))
    return [Derivative(gradients, subject.saved, upstream, record.best.program, winner_guards(record, backward))]


def winner_guards(record: Record, task: Task, derived: Mapping[str, Sequence[Size]] = {}) -> str:
    if not (record.best and record.best.confirmation and record.best.program):
        return guards(task, (), derived)
    verdict, program = record.best.confirmation, record.best.program
    unpinned = _plainly_unpinned(program, task) if verdict.unpinned is None else verdict.unpinned
    dtypes = _unless_it_defers_a_scale(program, verdict.passes, task) if verdict.dtypes is None else verdict.dtypes
    return guards(task, unpinned, derived, dtypes)


def _derived_shapes(record: Record, task: Task) -> dict[str, list[Size]]:
    """Of a backward task's saved outputs and upstream gradients, as the end of every run's request lists them.

    Working them out again would run the task's code. An export needs none, since its forward op makes those tensors.
    """
    lines = record.prompt.request.rpartition("\n\n")[2].splitlines()[1 + len(task.declared) :]
    listed = re.findall(r"- (\w+): \w+\[(.*)\]", "\n".join(lines))
    return {name: [parse_size(size) for size in shape.split(",") if size] for name, shape in listed}


def _plainly_unpinned(program: str, task: Task) -> Collection[str]:
    """For a verdict that does not say. With no literal but 0, 1 and 2, a program has none that stands for a size."""
    tree = parse(program).tree
    nodes = list(ast.walk(tree))
    numbers = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, int | float)}
    read = {node.id for node in nodes if isinstance(node, ast.Name)}
    kernel = next(node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "kernel")
    ignored = {entry.name for entry, own in zip(task.declared, kernel.args.args, strict=False) if own.arg not in read}
    if task.gradients:  # it may read an integer off its upstream gradient's shape
        ignored.clear()
    return [name for name, values in task.pinned.items() if numbers <= {0, 1, 2} - values and name not in ignored]


def _unless_it_defers_a_scale(program: str, blocks: int | None, task: Task) -> dict[str, tuple[str, ...]]:
    """For a verdict that does not say. What one block stores for another to scale may be beyond fp16's range."""
    names = {node.id for node in ast.walk(parse(program).tree) if isinstance(node, ast.Name)}
    if blocks == 1 or not names >= {"store", "per_row"}:
        return {}
    return {x.name: ("bf16", "fp32") for x in task.tensors if x.dtype in (torch.bfloat16, torch.float32)}
