"""`export`: a solved run as a module of your own project."""

import runpy
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from coda_agent.cli.output import JsonFlag, RunFolder, emit_json, say, show_table, warn
from coda_agent.errors import MachineError
from coda_agent.runs.replay import task_to_replay
from coda_agent.text import write_text

if TYPE_CHECKING:
    from coda_agent.tasks import Task

commands = typer.Typer()


@commands.command()
def export(
    run: RunFolder,
    backward: Annotated[
        Path | None, typer.Option(metavar="RUN", help="A backward task's run, in place of the derived pass.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.py", help="By default, the task's name.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    time: Annotated[bool, typer.Option("--time", help="Time both passes on the GPU, with their memory.")] = False,
    trust: Annotated[bool, typer.Option("--trust", help="Let --time run a task that is not built in.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write a solved run as a Python module with a PyTorch op."""
    import torch

    from coda_agent.runs.export import function_name, module_source, read_solved
    from coda_agent.runs.export.timing import with_gradients

    forward, joined = read_solved(run), read_solved(backward) if backward else None
    timed = task_to_replay((joined or forward).record, (joined or forward).origin, trust) if time else None
    timed = with_gradients(timed, forward.program) if timed and not joined else timed
    if timed and not torch.cuda.is_available():
        raise MachineError("--time needs a CUDA GPU, and PyTorch sees none")
    source, function = module_source(forward, joined, warn), function_name(forward.task)
    out = out or Path(f"{function}.py")
    write_text(out, source, if_taken="" if force else "choose another --out, or add --force")
    say(f"Wrote {out}, which defines `{function}`, with a backward pass.")
    timings = _time(runpy.run_path(str(out))[function], timed) if timed else []
    if json:
        emit_json({"module": str(out), "function": function, "backward": True, "timings": timings})


def _time(exported: Any, task: "Task") -> list[dict[str, Any]]:
    from coda_agent.runs.export.timing import measure
    from coda_agent.tasks.sizes import format_sizes

    timings = []
    for sizes in task.shapes:
        found = measure(exported, task, sizes)
        timings.append({"sizes": sizes, **{name: asdict(one) for name, one in found.items()}})
        rows = [(name, f"{one.us:.0f}", f"{one.peak_bytes / 2**20:.0f}") for name, one in found.items()]
        show_table((format_sizes(sizes), "forward and backward, us", "peak MiB"), rows)
    return timings
