"""Commands about one program, the language and the machine."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from coda_agent import evaluator
from coda_agent.cli.output import JsonFlag, TaskArgument, emit_json, publish, say, show_table
from coda_agent.errors import MachineError
from coda_agent.text import read_text

commands = typer.Typer()

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="A kernel program.")]
BackendOption = Annotated[
    Literal["hopper", "portable"] | None, typer.Option(help="By default, Hopper wherever it applies.")
]
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]


@commands.command()
def check(
    task: TaskArgument,
    file: FileArgument,
    confirm: Annotated[bool, typer.Option("--confirm", help="Also give it the full check of a run's winner.")] = False,
    device: DeviceOption = None,
    backend: BackendOption = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31, help="Chooses the shapes and values to check on.")] = 0,
    time_limit: Annotated[float, typer.Option(min=1, max=86400, help="Seconds for any one step.")] = 180,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a program is correct for a task, and how fast it is."""
    from coda_agent.tasks import load_task

    source, loaded = read_text(file), load_task(task)
    with evaluator.Evaluator(loaded, device=device, backend=backend, seed=seed, time_limit=time_limit) as judge:
        verdict = judge.submit(source)
        if confirm and verdict.correct:
            verdict = judge.confirm(source)
    feedback = evaluator.feedback(verdict)
    publish(as_json, verdict.model_dump(mode="json") | {"feedback": feedback}, feedback)
    if verdict.failure:
        raise typer.Exit(MachineError.exit_status if verdict.failure.ours else 1)


@commands.command()
def explain(
    task: TaskArgument,
    file: FileArgument,
    target: Annotated[
        Literal["sm_80", "sm_89", "sm_90", "sm_100"] | None,
        typer.Option(help="The GPU to compile for. By default this machine's, or else sm_90."),
    ] = None,
    backend: BackendOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a program's launch plan, layouts and source, before any tuning. It runs nothing, and needs no GPU."""
    from coda_agent.compiler import Target, lower
    from coda_agent.compiler.layout.report import describe_layouts
    from coda_agent.compiler.toolchain.emitted import Emitted
    from coda_agent.evaluator.feedback import describe_launch, describe_sizes
    from coda_agent.evaluator.machine import find_machine
    from coda_agent.evaluator.profile import estimate
    from coda_agent.primitives import parse, verify
    from coda_agent.tasks import load_task, meta_arguments

    source, loaded, machine = read_text(file), load_task(task), find_machine()
    sizes = loaded.shapes[0]
    arguments = meta_arguments(loaded, sizes)
    program = verify(parse(source), arguments)
    executable = lower(program, arguments, Target.named(target) if target else machine.target, backend=backend)
    profile = estimate(executable, sizes, arguments, machine.roofline)
    overview = [f"# Launches at {describe_sizes(sizes)}. Times are estimates for an {profile.estimated_for}."]
    launches, details = [], []
    for number, (launch, lowered) in enumerate(zip(profile.launches, executable.launches, strict=True), 1):
        work = lowered.work
        layouts = describe_layouts(work.layouts) if isinstance(work, Emitted) and work.layouts else []
        launches.append(launch.model_dump(mode="json") | {"layouts": layouts, "source": lowered.source})
        overview.append(f"# {number}. {describe_launch(launch)}")
        remarks = {"plan": launch.plan, "not on Hopper": launch.reason}
        overview += (f"#    {label}: {text}" for label, text in remarks.items() if text)
        if layouts:
            details.append(f"\n# Layouts in launch {number}, for one chunk of one consumer:")
            details += (f"#    {line}" for line in layouts)
        if lowered.source:
            details.append(f"\n\n# Launch {number}: {launch.name}\n\n{lowered.source.rstrip()}")
    publish(as_json, {"passes": program.passes, "sizes": sizes, "launches": launches}, "\n".join(overview + details))


@commands.command()
def language(
    stubs: Annotated[bool, typer.Option("--stubs", help="Print a __builtins__.pyi for Pyright and Pylance.")] = False,
) -> None:
    """Print the kernel language's reference."""
    from coda_agent.primitives import editor_stubs, language_reference

    say((editor_stubs() if stubs else language_reference()).rstrip())


@commands.command()
def doctor(device: DeviceOption = None, as_json: JsonFlag = False) -> None:
    """Show the versions, the device and the cache, and compile and run one small program."""
    from coda_agent.evaluator.doctor import examine

    findings = examine(device)
    if as_json:
        emit_json(findings)
    else:
        show_table(("item", "found"), ((name, str(value)) for name, value in findings.items() if name != "ok"))
    if not findings["ok"]:
        raise typer.Exit(MachineError.exit_status)
