"""Begins the run that solves a winner's backward pass. The derived backward program is its draft."""

from dataclasses import replace

from coda_agent.agent.author import Progress
from coda_agent.agent.authors.rewriting import Rewriter
from coda_agent.agent.prompt import fenced
from coda_agent.agent.step import new_record, receive, task_of
from coda_agent.compiler.runtime.derivative import NoDerivative
from coda_agent.errors import InputError
from coda_agent.runs import Record, Run, Settings
from coda_agent.runs.backward import Subject, backward_task, subject_of
from coda_agent.runs.derivatives import derived, usual_request
from coda_agent.runs.record import Reply
from coda_agent.runs.storage import BACKWARD_FOLDER, RECORD_FILE
from coda_agent.runs.winner import refused_gradients
from coda_agent.tasks import Task

_LEAST_SECONDS = 1e-3  # a limit of time must be more than 0


def open_backward_run(forward: Run, task: Task, progress: Progress) -> tuple[Run, Task] | None:
    """A new run inside a solved one, or the one that is there, with its task. None if no output has a gradient."""
    record, folder = forward.record, forward.folder / BACKWARD_FOLDER
    assert record.best and record.best.program
    source = record.best.program
    if (folder / RECORD_FILE).exists():
        return _reopened(Run.open(folder), source, record)
    derivative, refused = usual_request(task, source), refused_gradients(record, task)
    for reason in dict.fromkeys(refused.values()):
        progress(reason)
    derivative = replace(derivative, gradients=tuple(at for at in derivative.gradients if at not in refused))
    if not (derivative.gradients and derivative.upstream):
        progress("the winner has no backward pass to solve: no float output gives a float input a gradient")
        return None
    progress("deriving the winner's backward pass")
    try:
        derivative = derived(task, source, derivative)
    except NoDerivative as error:
        progress(f"no draft: {error}")
    gradients = tuple(task.declared[at].name for at in derivative.gradients)
    backward = backward_task(task, Subject(source, derivative.saved), gradients)
    settings = _what_is_left(record, draft=bool(derivative.source))
    run = Run.create(new_record(backward, record.author, settings, record.check_seed), folder)
    if derivative.source:
        receive(run, 0, Rewriter.credit.kind, Reply(text=fenced(derivative.source)), derivative.source)
    return run, backward


def _reopened(run: Run, source: str, forward: Record) -> tuple[Run, Task]:
    task = task_of(run.record)
    if not ((subject := subject_of(task)) and subject.is_of(source)):
        run.close()
        raise InputError(f"{run.folder} is the backward pass of an earlier winner: move it away, and resume again")
    run.record.settings = _what_is_left(forward, run.record.settings.draft)
    return run, task


def _what_is_left(forward: Record, draft: bool) -> Settings:
    """The two runs share their limits of cost, tokens and time. Each has its own turns."""
    limits = forward.settings
    spent = {"max_cost": forward.cost or 0.0, "max_tokens": forward.tokens, "max_time": forward.seconds}
    least = {"max_cost": 0.0, "max_tokens": 0, "max_time": _LEAST_SECONDS}
    given = {name: limit for name in spent if (limit := getattr(limits, name)) is not None}
    left = {name: max(limit - spent[name], least[name]) for name, limit in given.items()}
    return limits.model_copy(update=left | {"draft": draft})
