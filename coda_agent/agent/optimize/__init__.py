"""The loop, pointed at a whole model: each distinct region becomes a task, and its winner goes into a library."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from coda_agent.agent.author import Progress
from coda_agent.agent.optimize import timing
from coda_agent.agent.optimize.report import RegionReport, Report, StepReport, unfused_in
from coda_agent.agent.optimize.search import Search, Wishes
from coda_agent.agent.optimize.subject import DEVICE, NO_GRAD, Mode, Subject
from coda_agent.agent.optimize.survey import Step, enter, regions_of, steps_of
from coda_agent.agent.suite.places import Evaluate
from coda_agent.evaluator.machine import find_machine
from coda_agent.graph.library import LIBRARY_FILE, REWRITER, Library
from coda_agent.runs.record import total_cost
from coda_agent.runs.storage import sole_writer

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
    if (out / LIBRARY_FILE).exists():
        Library.open(out)  # to refuse a damaged one before any work is done
    steps = steps_of(subject, modes, progress)
    with sole_writer(out, f"another `optimize` is running in {out}"), place as evaluate:
        library, regions = Library.create(out), []
        for found in regions_of(steps):
            regions.append(enter(found, library, subject.name))
            shares = ", ".join(f"{share:.0%} of {step}" for step, share in found.shares.items())
            progress(f"{regions[-1].entry.name}: {shares or 'only under no_grad, in training mode'}")
        # Even the verdict on an empty program names the device, which on a cluster is known in no other way.
        device = evaluate(regions[0].task, "", False).device if regions else "cpu"
        search = Search(regions, library, wishes, device)
        contests = search.run(evaluate, progress)

    notes = [*dict.fromkeys(note for step in steps for note in step.explanation.notes), *search.damaged.values()]
    if search.timed_out:
        notes.append("--max-time was reached. The same command goes on from here.")
    if strays := [entry.name for entry in search.strays]:
        notes.append(f"These entries match nothing that was captured, and are kept: {', '.join(strays)}.")
    endings = {job.task: job.ending for job in search.asking or search.rewriting}
    records = [job.record for job in search.asking if job.record]
    timed = [step for step in steps if step.mode is not NO_GRAD]
    return Report(
        library=str(out),
        device=device,
        regions=[RegionReport.of(one, endings[one.listed.task]) for one in contests],
        steps=_whole_steps(subject, timed, library, measure and not search.timed_out, notes, progress),
        unmatched=strays,
        notes=notes,
        turns=sum(record.rounds for record in records),
        tokens=sum(record.tokens for record in records),
        cost=total_cost(record.cost for record in records),
    )


def _whole_steps(
    subject: Subject, steps: Sequence[Step], library: Library, measure: bool, notes: list[str], progress: Progress
) -> list[StepReport]:
    authored = [entry.key for entry in library.entries if entry.source and entry.author != REWRITER]
    costs = {}
    if measure and DEVICE != "cpu":
        libraries = {timing.WITHOUT: None} if authored else {}
        try:
            modes, machine = [step.mode for step in steps], find_machine()
            costs = timing.measured(subject, modes, {**libraries, timing.WITH: library.folder}, machine, progress)
        except Exception as error:  # the model may not fit, and the rest of the report is still wanted
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            notes.append(f"The whole step could not be measured, so it is estimated. {cause}")
    return [
        StepReport(
            name=step.mode.name,
            measured=step.mode in costs,
            contenders=costs.get(step.mode) or timing.estimated(step, library),
            unfused=unfused_in(step, authored),
        )
        for step in steps
    ]
