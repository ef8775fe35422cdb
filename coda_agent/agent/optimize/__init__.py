"""The loop, pointed at a whole model: each distinct region becomes a task, and its winner goes into a library."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from coda_agent.agent.author import Progress
from coda_agent.agent.authors import make_author
from coda_agent.agent.optimize import timing
from coda_agent.agent.optimize.report import RegionReport, Report, StepReport, unfused_in
from coda_agent.agent.optimize.search import Search, Wishes
from coda_agent.agent.optimize.subject import DEVICE, Mode, Subject
from coda_agent.agent.optimize.survey import enter, regions_of, steps_of
from coda_agent.agent.suite.places import Evaluate
from coda_agent.errors import CompilerError, MachineError, one_line
from coda_agent.evaluator.machine import find_machine
from coda_agent.graph.library import LIBRARY_FILE, REWRITER, Library
from coda_agent.runs.record import total_cost
from coda_agent.runs.storage import sole_writer
from coda_agent.tasks import Task, parse_task
from coda_agent.tasks.catalog import starter_text

__all__ = ["Report", "Wishes", "optimize"]


def optimize(
    subject: Subject,
    modes: Sequence[Mode],
    out: Path,
    wishes: Wishes,
    place: AbstractContextManager[Evaluate],
    *,
    measure: bool = True,
    progress: Progress = lambda line: None,
) -> Report:
    """Add the subject's regions to the library in `out`, and solve those that need it. `place` judges programs."""
    # A damaged library, a missing key and the like are refused before any work is done.
    if (out / LIBRARY_FILE).exists():
        Library.open(out)
    make_author(wishes.author, starter := parse_task(starter_text(), "the starter task"), wishes.settings)
    steps = steps_of(subject, modes, progress)
    notes = list(dict.fromkeys(note for step in steps for note in step.explanation.notes))
    with sole_writer(out, f"another `optimize` is running in {out}"), place as evaluate:
        library, regions = Library.create(out), []
        for found in regions_of(steps):
            try:
                regions.append(enter(found, library, subject.name))
            except CompilerError as error:
                notes.append(str(error))
                continue
            shares = ", ".join(f"{share:.0%} of {step}" for step, share in found.shares.items())
            progress(f"{regions[-1].entry.name}: {shares or f'only in {found.uses[0][0].mode.name}'}")
        search = Search(regions, library, wishes, _device_of(evaluate, starter))
        contests = search.run(evaluate, progress)

    notes += search.damaged.values()
    if search.timed_out:
        notes.append("--max-time was reached. The same command goes on from here.")
    if strays := [entry.name for entry in search.strays]:
        notes.append(
            f"These entries match nothing here. Delete their folders if nothing needs them: {', '.join(strays)}."
        )
    endings = {job.task: job.ending for job in search.asking or search.rewriting}
    reports = [RegionReport.of(one, endings[one.listed.task]) for one in contests]
    gains = {one.key: one.gain for one in reports if one.author not in (None, REWRITER)}
    steps, costs = [step for step in steps if not step.mode.variant], {}
    if measure and DEVICE != "cpu" and not search.timed_out:
        libraries = {timing.WITHOUT: None, timing.WITH: out} if gains else {timing.WITH: out}
        try:
            costs = timing.measured(subject, [step.mode for step in steps], libraries, find_machine(), progress)
        except Exception as error:  # the model may not fit, and the rest of the report is still wanted
            notes.append(f"The whole step could not be measured, so it is estimated. {one_line(error)}")
    records = [job.record for job in search.asking if job.record]
    return Report(
        library=str(out),
        device=search.device,
        regions=reports,
        steps=[
            StepReport(
                name=step.mode.name,
                measured=step.mode in costs,
                contenders=costs.get(step.mode) or timing.estimated(step, gains),
                unfused=unfused_in(step, gains),
            )
            for step in steps
        ],
        unmatched=strays,
        notes=notes,
        turns=sum(record.rounds for record in records),
        tokens=sum(record.tokens for record in records),
        cost=total_cost(record.cost for record in records),
    )


def _device_of(evaluate: Evaluate, task: Task) -> str:
    """Even the verdict on an empty program names the device, which on a cluster is known in no other way."""
    verdict = evaluate(task, "", False)
    if verdict.cut_short and verdict.failure:
        raise MachineError(f"the evaluator failed: {verdict.failure.message}")
    return verdict.device
