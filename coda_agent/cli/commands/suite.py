"""`suite`: many runs at once."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from coda_agent.agent.authors import DEFAULT_AUTHOR
from coda_agent.cli.commands.solve import BaseUrl, changed, dollars, exit_status, sound_task
from coda_agent.cli.output import JsonFlag, publish, warn
from coda_agent.runs.record import Settings, total_cost
from coda_agent.runs.storage import sole_writer

commands = typer.Typer()

_UNFINISHED_STATUS = {"shared_cap": 1, "rejected": 2}

Draft = Annotated[bool, typer.Option("--draft", help="Start each model from the rewriter's program.")]
Effort = Annotated[str | None, typer.Option(metavar="LEVEL", help="As for `solve`.")]
Temperature = Annotated[float | None, typer.Option(metavar="T", help="As for `solve`.")]
ReplyTokens = Annotated[int | None, typer.Option(metavar="N", help="As for `solve`.")]
ContextTokens = Annotated[int | None, typer.Option(metavar="N", help="As for `solve`.")]
Price = Annotated[tuple[float, float] | None, typer.Option(metavar="IN OUT", help="As for `solve`.")]
Evaluators = Annotated[int, typer.Option(min=1, metavar="N", help="Local evaluators for each GPU.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Evaluate on this Dask cluster.")]


@commands.command()
def suite(
    context: typer.Context,
    tasks: Annotated[
        list[str] | None, typer.Argument(metavar="[TASK]...", help="Names or YAML files; by default, all built in.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="An author, as for `solve`. It may be repeated.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="Separate runs of each task by each author.")] = 1,
    turns: Annotated[int, typer.Option(metavar="N", help="The most turns in a run.")] = 8,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the runs.")] = Path("runs/suite"),
    max_cost: Annotated[
        float | None, typer.Option(metavar="DOLLARS", help="The most that all the runs may cost, earlier calls too.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens that one run may use.")] = None,
    base_url: BaseUrl = None,
    draft: Draft = False,
    effort: Effort = None,
    temperature: Temperature = None,
    reply_tokens: ReplyTokens = None,
    context_tokens: ContextTokens = None,
    price: Price = None,
    jobs: Annotated[int, typer.Option(min=1, metavar="N", help="Runs under way at once.")] = 8,
    evaluators: Evaluators = 1,
    scheduler: Scheduler = None,
    json: JsonFlag = False,
) -> None:
    """Run tasks x authors x samples. Run again, it does only what is missing."""
    from coda_agent.agent.suite import on_cluster, on_this_machine, plan, sweep
    from coda_agent.tasks import builtin_names

    settings = changed(Settings(), context.params | {"samples": None, "max_cost": None})  # those two are the suite's
    planned = plan(map(sound_task, tasks or builtin_names()), model or [DEFAULT_AUTHOR], samples, settings, out)
    place = on_this_machine(evaluators) if scheduler is None else on_cluster(scheduler, warn)
    with resumable(), place as evaluate, sole_writer(out, f"another suite is running in {out}"):
        before = sweep(planned, evaluate, at_once=jobs, max_cost=max_cost, progress=warn)
    records = [job.record for job in planned if job.record]
    unfinished = [_UNFINISHED_STATUS.get(job.ending.reason, 3) for job in planned if job.ending and not job.done]
    solved, cost = sum(record.solved for record in records), total_cost(record.cost for record in records)
    totals = {"out": str(out), "total": len(planned), "solved": solved, "unfinished": len(unfinished), "cost": cost}
    lines = [f"{solved} of {len(planned)} runs solved, {dollars(cost)}: {out}"]
    if unfinished:
        lines.append(f"{len(unfinished)} unfinished: the same command goes on with them.")
    lines.append(f"`coda-agent score {shlex.quote(str(out))}` compares the authors.")
    publish(json, totals | {"done_before": before, "runs": [job.summary() for job in planned]}, "\n".join(lines))
    raise typer.Exit(max(unfinished or map(exit_status, records), default=0))


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        warn("interrupted: the same command goes on from here")
        raise
