"""`optimize`: the loop on every region of a model."""

import logging
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coda_agent.agent.authors import DEFAULT_AUTHOR
from coda_agent.cli.commands.solve import FAILED_STATUS, BaseUrl, changed
from coda_agent.cli.commands.suite import (
    ContextTokens,
    Draft,
    Effort,
    Evaluators,
    Price,
    ReplyTokens,
    Scheduler,
    Temperature,
    resumable,
)
from coda_agent.cli.output import JsonFlag, publish, warn
from coda_agent.errors import InputError
from coda_agent.runs.record import Settings

if TYPE_CHECKING:
    from coda_agent.agent.optimize.subject import Subject

commands = typer.Typer()


class Only(StrEnum):
    training = "training"
    inference = "inference"


@commands.command()
def optimize(
    context: typer.Context,
    subject: Annotated[
        str, typer.Argument(metavar="FILE", help="Model, get_inputs and get_init_inputs; or hf:NAME_OR_FOLDER.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The library to make, or to add to.")],
    model: Annotated[str, typer.Option(metavar="SPEC", help="The author, as for `solve`.")] = DEFAULT_AUTHOR,
    tokens: Annotated[str | None, typer.Option(metavar="BxT", help="For hf:, the sequences and their length.")] = None,
    only: Annotated[Only | None, typer.Option(help="Serve one kind of step, and not both.")] = None,
    dtype: Annotated[str | None, typer.Option(metavar="NAME", help="Cast the model to bf16, fp16 or fp32.")] = None,
    autocast: Annotated[str | None, typer.Option(metavar="NAME", help="Run it under autocast to bf16 or fp16.")] = None,
    turns: Annotated[int, typer.Option(metavar="N", help="The most turns for one region.")] = 8,
    max_turns: Annotated[int | None, typer.Option(min=0, metavar="N", help="The most turns for all together.")] = None,
    max_cost: Annotated[float | None, typer.Option(metavar="DOLLARS", help="The most that all may cost.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens that all may use.")] = None,
    max_time: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="The longest that this call searches.")
    ] = None,
    base_url: BaseUrl = None,
    draft: Draft = False,
    samples: Annotated[int, typer.Option(metavar="K", help="As for `solve`.")] = 1,
    effort: Effort = None,
    temperature: Temperature = None,
    reply_tokens: ReplyTokens = None,
    context_tokens: ContextTokens = None,
    price: Price = None,
    runs: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="Gather winners from the runs here too."),
    ] = None,
    measure: Annotated[bool, typer.Option(help="On a GPU, time the whole step at the end.")] = True,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Regions at once: 4, or 1 under a limit.")
    ] = None,
    evaluators: Evaluators = 1,
    scheduler: Scheduler = None,
    json: JsonFlag = False,
) -> None:
    """Find fast kernels for a whole model, and keep them in a library. Run again, it does only what is missing."""
    from coda_agent.agent import optimize as optimizing
    from coda_agent.agent.suite import on_cluster, on_this_machine

    logging.getLogger("torch._subclasses.fake_tensor").disabled = True  # it logs a traceback of a model's own error
    wishes = optimizing.Wishes(model, changed(Settings(), context.params), max_turns, jobs, runs or ())
    chosen = _subject(subject, tokens, dtype, autocast)
    modes = [mode for mode in chosen.modes if only is None or mode.gradients == (only == Only.training)]
    place = on_this_machine(evaluators) if scheduler is None else on_cluster(scheduler, warn)
    with resumable():
        report = optimizing.optimize(chosen, modes, out, wishes, place, measure=measure, progress=warn)
    publish(json, report.model_dump(mode="json"), str(report))
    failed = [one.ending for one in report.regions if one.ending and one.ending.reason in FAILED_STATUS]
    for ending in failed[:1]:
        warn(f"{len(failed)} of the runs failed, and the same command goes on with them: {ending.detail}")
    status = 0 if all(one.solved for one in report.regions) else 1
    raise typer.Exit(max([status, *(FAILED_STATUS[ending.reason] for ending in failed)]))


def _subject(text: str, tokens: str | None, dtype: str | None, autocast: str | None) -> "Subject":
    from coda_agent.agent.optimize.subject import File
    from coda_agent.tasks.importer.module import float_dtype

    dtypes = float_dtype(dtype), float_dtype(autocast)
    if dtypes[1] and dtypes[1].itemsize > 2:
        raise InputError(f"--autocast is bf16 or fp16, not {autocast}")
    if not text.startswith("hf:"):
        if Path(text, "config.json").is_file():
            raise InputError(f"{text} is a model's folder: give it as hf:{text}, with --tokens BxT")
        if tokens is not None:
            raise InputError("--tokens is for hf:NAME_OR_FOLDER. A file's sizes come from its `get_inputs`")
        return File(Path(text), *dtypes)
    if not (match := re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", tokens or "")):
        raise InputError("hf: needs --tokens BxT, the number of sequences and their length, as in --tokens 8x2048")
    from coda_agent.agent.optimize.checkpoint import Checkpoint

    return Checkpoint(text.removeprefix("hf:"), (int(match[1]), int(match[2])), *dtypes)
