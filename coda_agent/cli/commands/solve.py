"""`solve` and `resume`: the loop, with an author that we call."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError

from coda_agent import agent, evaluator
from coda_agent.agent.author import terms_of
from coda_agent.agent.authors import DEFAULT_AUTHOR
from coda_agent.agent.budget import cost_of
from coda_agent.agent.redact import MASK, redact_setting
from coda_agent.agent.step import without_keys
from coda_agent.cli.output import JsonFlag, RunFolder, TaskArgument, publish, warn
from coda_agent.errors import InputError, MachineError
from coda_agent.runs.record import Record, Settings, Usage
from coda_agent.runs.storage import BEST_FILE, Run

if TYPE_CHECKING:
    from coda_agent.tasks import Task

commands = typer.Typer()

_SPECS = "rewriter, openai:NAME, anthropic:NAME, chat:NAME (any Chat Completions server) or command:CMD."
FAILED_STATUS = {"rejected": 2, "context": 3, "quota": 3, "service": 3, "error": 3}
_INTERRUPTED_STATUS = 130

OutFolder = Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder; by default a new one in runs/.")]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="The model's server, if not the provider's own.")]
MaxCost = Annotated[float | None, typer.Option(metavar="DOLLARS", help="The most that the run may cost.")]
MaxTokens = Annotated[int | None, typer.Option(metavar="N", help="The most tokens, in and out, that the run may use.")]
MaxTime = Annotated[float | None, typer.Option(metavar="SECONDS", help="The longest that the run may take.")]
BackwardFlag = Annotated[bool, typer.Option("--backward", help="Then solve the winner's backward pass too.")]
Authors = Callable[["Task", Settings], agent.Author]


@commands.command()
def solve(
    context: typer.Context,
    task: TaskArgument,
    model: Annotated[str, typer.Option(metavar="SPEC", help=f"The author: {_SPECS}")] = DEFAULT_AUTHOR,
    base_url: BaseUrl = None,
    turns: Annotated[int, typer.Option(metavar="N", help="The most turns.")] = 8,
    samples: Annotated[int, typer.Option(metavar="K", help="Replies asked for at once in each turn.")] = 1,
    draft: Annotated[bool, typer.Option("--draft", help="Start the model from the rewriter's program.")] = False,
    effort: Annotated[str | None, typer.Option(metavar="LEVEL", help="Reasoning effort, from none to max.")] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="For openai: and chat:.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The sampling seed, for chat:.")] = None,
    reply_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens in one reply.")] = None,
    context_tokens: Annotated[int | None, typer.Option(metavar="N", help="The model's context window.")] = None,
    price: Annotated[
        tuple[float, float] | None, typer.Option(metavar="IN OUT", help="Dollars a million tokens.")
    ] = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    backward: BackwardFlag = False,
    out: OutFolder = None,
    json: JsonFlag = False,
) -> None:
    """Find a fast, correct kernel for a task."""
    settings = changed(Settings(), context.params | {"draft": draft and model != DEFAULT_AUTHOR})
    loaded = sound_task(task)
    author = agent.make_author(model, loaded, settings)
    authors = _backward_authors(model, loaded, settings) if backward else None
    with Run.create(agent.new_record(loaded, author.credit, settings), out) as run:
        _finish(run, loaded, author, json, authors)


@commands.command()
def resume(
    context: typer.Context,
    folder: RunFolder,
    turns: Annotated[int | None, typer.Option(metavar="N", help="A new limit, counting the turns taken.")] = None,
    max_cost: MaxCost = None,
    max_tokens: MaxTokens = None,
    max_time: MaxTime = None,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="The run's author again, if it held a key.")] = None,
    base_url: BaseUrl = None,
    backward: BackwardFlag = False,
    json: JsonFlag = False,
) -> None:
    """Go on with a run of yours from where it stopped. Limits count what it has already used."""
    with Run.open(folder) as run:
        record = run.record
        if record.author.kind == "outside":
            raise InputError(f"{folder} was begun with `start`; go on with `coda-agent submit {folder} FILE`")
        settings = changed(record.settings, context.params)
        spec = model or record.author.name
        for flag, value in (("--model", spec), ("--base-url", settings.base_url or "")):
            if MASK in value:
                raise InputError(f"the run's {flag} held a key, which was not recorded; give {flag} again")
        if model and redact_setting(model) != record.author.name:
            raise InputError(f"a run has one author, and this one's is {record.author.name}")
        task = agent.task_of(record)
        author = agent.make_author(spec, task, settings)
        record.settings = without_keys(settings)
        _finish(run, task, author, json, _backward_authors(spec, task, settings) if backward else None)


def sound_task(name_or_path: str) -> "Task":
    """A task that is worth a run: one whose reference raises or is random is refused before any reply is bought."""
    from coda_agent.tasks import is_builtin, load_task
    from coda_agent.tasks.lint import require_sound

    task = load_task(name_or_path)
    for finding in [] if is_builtin(task) else require_sound(task):
        warn(f"warning: {finding.message}")
    return task


def changed(settings: Settings, options: Mapping[str, Any]) -> Settings:
    """The settings with those of a command's options that were given, and that have a setting's name."""
    given = {name: value for name, value in options.items() if name in Settings.model_fields and value is not None}
    try:
        return settings.model_validate(settings.model_dump() | given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--{str(first['loc'][0]).replace('_', '-')}: {first['msg']}") from None


def _finish(run: Run, task: "Task", author: agent.Author, json: bool, backward: Authors | None) -> None:
    status, summary, words = _run_to_end(run, task, author), _summary(run), _in_words(run)
    if backward:
        summary["backward"] = None
    if backward and run.record.solved and status == 0 and not run.record.stopped_short:
        from coda_agent.agent.backward import open_backward_run

        if opened := open_backward_run(run, task, warn):
            with opened[0] as inner:
                status = _run_to_end(inner, opened[1], backward(opened[1], inner.record.settings))
                summary["backward"], words = _summary(inner), f"{words}\n\nThe backward pass:\n\n{_in_words(inner)}"
    publish(json, summary, words)
    raise typer.Exit(status)


def _run_to_end(run: Run, task: "Task", author: agent.Author) -> int:
    """Its exit status."""
    warn(f"{task.name}: recording in {run.folder}")
    if author.credit.kind == "model" and cost_of(Usage(), author, run.record.settings) is None:
        warn(f"the price of {author.credit.name} is not known; --price gives it, and --max-tokens limits the run")
    try:
        with evaluator.Evaluator(task, seed=run.record.check_seed) as judge:
            status = exit_status(agent.solve(run, author, judge, progress=warn))
    except KeyboardInterrupt:
        status = _INTERRUPTED_STATUS
    if ending := run.record.ending:
        warn(f"stopped: {ending.detail}{_advice(run, ending.reason, terms_of(author).free)}")
    return status


def _backward_authors(spec: str, task: "Task", settings: Settings) -> Authors:
    """This refuses a task that can have no backward task, before any reply is bought."""
    from coda_agent.runs.backward import require_backward_task

    require_backward_task(task)
    # A record holds no key, so the server's address comes from the command.
    return lambda task, recorded: agent.make_author(
        spec, task, recorded.model_copy(update={"base_url": settings.base_url})
    )


def exit_status(record: Record) -> int:
    if record.solved:
        return 0
    judged = [turn for turn in record.turns if turn.outcome]
    if judged and all(turn.failed_by_us for turn in judged):
        return MachineError.exit_status
    return FAILED_STATUS.get(record.ending.reason, 1) if record.ending else 1


def dollars(cost: float | None) -> str:
    return "cost unknown" if cost is None else f"${cost:.2f}"


def _summary(run: Run) -> dict[str, object]:
    record, best = run.record, run.record.best
    verdict = best and best.confirmation
    return {
        "solved": record.solved,
        "run": str(run.folder),
        "author": record.author.label,
        "task": record.task.name,
        "best": best and str(run.folder / BEST_FILE),
        "best_by": best and best.by,
        "passes": verdict and verdict.passes,
        "speedup": verdict and verdict.speedup,
        "turns": record.rounds,
        "tokens": record.tokens,
        "cost": record.cost,
        "seconds": record.seconds,
        "ending": record.ending and record.ending.model_dump(),
        "verdict": verdict and verdict.model_dump(mode="json"),
    }


def _in_words(run: Run) -> str:
    record, best = run.record, run.record.best
    spent = f", {record.tokens:,} tokens, {dollars(record.cost)}" if record.tokens else ""
    effort = f"{record.rounds} turn{'' if record.rounds == 1 else 's'}{spent}"
    if best and best.confirmation:
        by = record.author.label if best.round else best.name
        found = f"{best.program}\n{evaluator.feedback(best.confirmation)}"
        return f"{found}\n\nSolved by {by} ({effort}): {run.folder / BEST_FILE}"
    last = record.turns[-1].feedback if record.turns else None
    return f"{last}\n\n" * bool(last) + f"Not solved by {record.author.label} ({effort}): {run.folder}"


def _advice(run: Run, reason: str, free: bool) -> str:
    if reason in ("interrupted", "service", "quota", "error"):
        return f"\n`coda-agent resume {run.folder}` goes on from here."
    if reason == "context":
        return "\nThe model needs a larger context window, or --context-tokens must state the one that it has."
    if free and not run.record.solved:
        return "\nA model may do better: try --model anthropic:NAME, openai:NAME or chat:NAME."
    return ""
