"""`bench`: the ten kernels beside their rivals, and a subcommand for every other benchmark."""

import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coda_agent.cli.output import JsonFlag, emit_json, say, warn
from coda_agent.errors import InputError, MachineError

if TYPE_CHECKING:
    from coda_agent.evaluator.machine import Machine

commands = typer.Typer()
bench = typer.Typer(rich_markup_mode=None)
commands.add_typer(bench, name="bench")

_OUT = Path("runs/bench")
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the JSON, which is named after the command.")]


@bench.callback(invoke_without_command=True, subcommand_metavar="[COMMAND [ARGS]...]")
def kernels(
    context: typer.Context,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="One of the ten kernels; by default all. Repeatable.")
    ] = None,
    lists: Annotated[
        list[str] | None, typer.Option("--list", metavar="NAME", help="paper or odd; by default both. Repeatable.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="MxNxK", help="A product's shape, in place of the lists. Repeatable.")
    ] = None,
    contender: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Who joins ours and cublas: portable, eager, compile, max-autotune, liger, quack, coda. Repeatable.",
        ),
    ] = None,
    burst: Annotated[int, typer.Option(min=1, metavar="MS", help="How long a contender runs at a stretch.")] = 100,
    rounds: Annotated[int, typer.Option(min=5, metavar="N", help="Bursts for each contender.")] = 9,
    seconds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this long.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Cases compiled at once; by default, one for each core.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for JSON, table and plots; by default runs/bench.")
    ] = None,
    earlier: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Time nothing: show this bench.json. Needs no GPU.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Time the ten kernels beside cuBLAS, PyTorch, and Liger, QuACK and coda-kernels if they are installed.

    The commands below measure other things, and take their options after their names.
    """
    if context.invoked_subcommand:
        if any(context.params[option.name or ""] not in (option.default, ()) for option in context.command.params):
            raise InputError(f"options go after the command's name: coda-agent bench {context.invoked_subcommand} ...")
        return
    from coda_agent.bench import cases, files, record, session, table

    if earlier:
        if kernel or lists or shape or contender:
            raise InputError("--from shows a whole file: it takes no --kernel, --list, --shape or --contender")
        results = record.read(earlier)
        if out:
            files.save(results, out)
    else:
        out = out or _OUT
        results = session.run(
            cases.select(kernel or (), lists or (), shape or ()), contender or (), out,
            burst_ms=burst, rounds=rounds, seconds=seconds, workers=workers, report=warn,
        )  # fmt: skip
    if json:
        emit_json(files.as_json(results))
    else:
        say(table.render(results).rstrip())
    if out:
        warn(f"the JSON, the table and the plots are in {out}")
    ours = [result for row in results.rows for name, result in row.results.items() if name in ("ours", "portable")]
    raise typer.Exit(0 if ours and all(result.status == "timed" for result in ours) else 1)


@bench.command("tasks")
def race_tasks(
    subjects: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TASK-or-RUN]...", help="Names, files or runs' folders; by default the built-in tasks."
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="N", help="Beside a task's own sizes; by default 24 and 1000. Repeatable."),
    ] = None,
    seconds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this long.")] = None,
    trust: Annotated[bool, typer.Option("--trust", help="Run the code of a run's task that is not built in.")] = False,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time tasks' programs, or runs' winners and the rewriter's programs, beside torch.compile."""
    from coda_agent.bench import tasks
    from coda_agent.tasks import builtin_names

    jobs = tasks.select(subjects or builtin_names(), tokens or (24, 1000), trust)
    result = _publish("tasks", lambda _: {"tables": tasks.measure(jobs, out, seconds or math.inf, warn)}, out, json)
    raise typer.Exit(int(any(row["status"] == "failed" for row in result["tables"].get("Not timed", ()))))


@bench.command()
def host(out: Out = _OUT, json: JsonFlag = False) -> None:
    """Time the Python that runs in a call of a kernel."""
    from coda_agent.bench.host import measure

    _publish("host", lambda machine: {"tables": measure(machine)}, out, json)


@bench.command()
def verdict(out: Out = _OUT, json: JsonFlag = False) -> None:
    """Time the evaluator's answers to right and wrong programs. Needs no GPU."""
    from coda_agent.bench.verdict import measure

    _publish("verdict", lambda machine: {"tables": measure(str(machine.device))}, out, json, needs_gpu=False)


@bench.command()
def checker(
    tasks: Annotated[list[str] | None, typer.Argument(metavar="[TASK]...", help="Built-in; by default all.")] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="For each right program.")] = 3,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Count the planted mistakes that the evaluator rejects. Runs on the CPU, and exits with 1 if it misjudges any."""
    from coda_agent.bench.checker.study import measure
    from coda_agent.tasks import builtin_names

    if unknown := sorted(set(tasks or ()) - set(builtin_names())):
        raise InputError(f"`{unknown[0]}` is not a built-in task: `coda-agent tasks list` names them")
    names = tasks or builtin_names()
    result = _publish(
        "checker", lambda _: {"gpu": "cpu", "tables": measure(names, seeds, warn)}, out, json, needs_gpu=False
    )
    raise typer.Exit(int("Misjudged" in result["tables"]))


@bench.command()
def quantized(
    tokens: Annotated[
        list[int],
        typer.Option(
            min=1,
            metavar="N",
            default_factory=list,
            show_default=False,
            help="By default from 1 to 16384, and to 4096 for the experts. Repeatable.",
        ),
    ],
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time 4-bit and 8-bit products, their inputs' gradients, and a layer of experts, beside PyTorch's kernels."""
    from coda_agent.bench.quantized import measure

    _publish("quantized", lambda machine: {"tables": measure(machine, tokens)}, out, json)


@bench.command()
def estimate(
    earlier: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Time nothing: use these timings. Needs no GPU.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the programs, their sizes and those held out.")] = 0,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time varied programs, fit the estimate's constants to some of them, and show its error on the others."""
    from coda_agent.bench.estimate import records, scoring, timing

    saved = earlier and records.read(earlier)

    def measure(machine: "Machine") -> dict[str, Any]:
        timings = saved or timing.time_corpus(seed, machine, out, warn)
        return {"gpu": timings.gpu, "versions": timings.versions, "tables": scoring.tables(timings)}

    _publish("estimate", measure, out, json, needs_gpu=not earlier)


@bench.command()
def training(out: Out = _OUT, json: JsonFlag = False) -> None:
    """Time a 1B Llama's training step beside torch.compile, and Liger if it is installed. Needs the hf extra."""
    _require_transformers("training")
    from coda_agent.bench.training import measure

    _publish("training", lambda machine: {"tables": measure(machine)}, out, json, "transformers", "liger-kernel")


@bench.command()
def steps(
    workloads: Annotated[
        list[str] | None, typer.Argument(metavar="[WORKLOAD]...", help="By default those with no adapters.")
    ] = None,
    seconds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this long.")] = None,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time forward and backward passes, with or without LoRA, beside torch.compile. Needs the hf extra."""
    _require_transformers("steps")
    from coda_agent.bench.cases import require_known
    from coda_agent.bench.steps import WORKLOADS, measure

    names = workloads or [name for name, each in WORKLOADS.items() if not each.prepare]
    require_known("workload", names, list(WORKLOADS))
    if any(WORKLOADS[name].prepare for name in names) and not find_spec("peft"):
        raise InputError("a workload with adapters needs peft: pip install peft")

    def tables(machine: "Machine") -> dict[str, Any]:
        return {"tables": measure(names, machine, out, seconds or math.inf, warn)}

    raise typer.Exit(int("Not timed" in _publish("steps", tables, out, json, "transformers")["tables"]))


@bench.command()
def losses(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[LOSS]...", help="cross_entropy, log_probs or kl; by default all.")
    ] = None,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time the chunked losses, forward and backward, beside torch.compile, and Liger if it is installed."""
    from coda_agent.bench.cases import require_known
    from coda_agent.bench.losses import LOSSES, measure

    require_known("loss", chosen := names or list(LOSSES), list(LOSSES))
    _publish("losses", lambda machine: {"tables": measure(machine, chosen)}, out, json, "liger-kernel")


@bench.command("first-step")
def first_step(
    workload: Annotated[str, typer.Argument(metavar="[WORKLOAD]", help="A decoder of `bench steps`.")] = "llama-1b",
    layers: Annotated[int, typer.Option(min=1, metavar="N", help="The model's depth.")] = 32,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Time a deep model's first step, with cold and warm caches, beside torch.compile. Needs the hf extra."""
    _require_transformers("first-step")
    from coda_agent.bench.cases import require_known
    from coda_agent.bench.first_step import case_of, measure
    from coda_agent.bench.steps import WORKLOADS

    decoders = [name for name, each in WORKLOADS.items() if "head_dim" in each.settings and not each.prepare]
    require_known("workload", [workload], decoders)

    def tables(machine: "Machine") -> dict[str, Any]:
        case = case_of(WORKLOADS[workload].model_type, WORKLOADS[workload].settings, layers, machine.device)
        return {"case": case, "tables": measure(case, out, warn)}

    _publish("first-step", tables, out, json, "transformers", needs_gpu=False)


def _require_transformers(command: str) -> None:
    if not find_spec("transformers"):
        raise InputError(f"bench {command} needs transformers: pip install 'coda-agent[hf]'")


@bench.command()
def models(
    types: Annotated[
        list[str] | None, typer.Argument(metavar="[TYPE]...", help="A `model_type`, such as gemma2; by default all.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, metavar="N", help="Give up on a type after this long.")] = 900,
    workers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Types judged at once; by default, one for each core.")
    ] = None,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """Fuse and check a tiny model of each of transformers' causal language models. Needs the hf extra, and no GPU."""
    if not find_spec("transformers"):
        raise InputError("bench models needs transformers: pip install 'coda-agent[hf]'")
    from coda_agent.bench import figures
    from coda_agent.bench.models import UNFINISHED, WRONG, measure, select

    chosen = select(types or ())

    def sweep(machine: "Machine") -> dict[str, Any]:
        tables = measure(chosen, workers or figures.cores(), seconds, out, warn)
        return {"gpu": machine.name if machine.clock else "cpu", "tables": tables}

    result = _publish("models", sweep, out, json, "transformers", needs_gpu=False)
    raise typer.Exit(int(any(row["verdict"] in (WRONG, UNFINISHED) for row in result["tables"]["Models"])))


@bench.command()
def acceptance(
    pytest_arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- PYTEST ARGUMENTS]")] = None,
    part: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="tests, sanitizer or solve; by default all. Repeatable.")
    ] = None,
    seconds: Annotated[int, typer.Option(min=1, metavar="N", help="Cut off a part after this long.")] = 520,
    digest: Annotated[bool, typer.Option("--digest", help="Run nothing, and print the source's digest.")] = False,
    out: Out = _OUT,
    json: JsonFlag = False,
) -> None:
    """In a clone, on an H100 or H200: run the GPU tests, compute-sanitizer on a share of them, and solve."""
    from coda_agent.bench.acceptance import run, source_digest

    if digest:
        return emit_json({"source": source_digest()}) if json else say(source_digest())
    result = _publish("acceptance", lambda _: run(part or (), pytest_arguments or (), seconds, out), out, json)
    failures = [f"{name}: {failure}" for name, found in result["parts"].items() for failure in found["failures"]]
    warn("\n".join([*failures, "accepted" if result["accepted"] else "not accepted" if failures else "a partial run"]))
    raise typer.Exit(1 if failures else 0)


def _publish(
    name: str,
    measure: "Callable[[Machine], dict[str, Any]]",
    out: Path,
    json: bool,
    *peers: str,
    needs_gpu: bool = True,
) -> dict[str, Any]:
    """Measures, and then saves and prints the result with the machine that it is of."""
    from coda_agent.bench import figures, files
    from coda_agent.evaluator.machine import find_machine

    start, machine, versions = time.monotonic(), find_machine(), figures.versions(*peers)
    if needs_gpu and not machine.clock:
        raise MachineError(f"bench {name} needs a CUDA GPU, and PyTorch sees none")
    files.write(out, {f"{name}.json": None})  # a folder that cannot be written shows now, and no old result stays
    found = measure(machine)
    result: dict[str, Any] = {
        "format": 1,
        "gpu": machine.name,
        "versions": versions,
        "seconds": round(time.monotonic() - start),
    } | found
    files.write(out, {f"{name}.json": dumps(result, indent=1) + "\n"})
    if json:
        emit_json(result)
    else:
        software = ", ".join(f"{package} {version}" for package, version in result["versions"].items())
        say(f"{result['gpu']}; {software}.\n\n{figures.render(found['tables'])}")
    warn(f"that took {result['seconds']} s, and the JSON is in {out}")
    return result
