"""The command line. Each module of `commands` holds a Typer named `commands`, and imports torch only when called."""

import atexit
import importlib
import os
import sys
import threading
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from coda_agent import __version__
from coda_agent.cli.output import emit_json, json_stream, say, warn
from coda_agent.errors import CodaError, MachineError

ABOUT = """Fast, checked GPU kernels from a language model.

Exit status: 0 solved or correct; 1 not; 2 bad input or usage; 3 the machine or a service failed.
Add --debug to any command to see a failure's traceback."""

# The modules of `commands`, in the order in which --help lists them.
FAMILIES = (
    "solve",
    "optimize",
    "check",
    "tasks",
    "stepwise",
    "export",
    "replay",
    "score",
    "suite",
    "schedule",
    "bench",
    "data",
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help=ABOUT,
        callback=_options,
        invoke_without_command=True,  # for --version
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in FAMILIES:
        app.add_typer(importlib.import_module(f"{__name__}.commands.{name}").commands)
    return app


def main() -> None:
    """The command as a whole process."""
    status = 1
    atexit.register(lambda: _abandon_threads(status))  # before the command registers any, so that it runs after those
    try:
        run_command()
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise


def _abandon_threads(status: int) -> None:
    """A time limit or Ctrl-C leaves threads at work. One that is inside torch aborts an interpreter that shuts down."""
    if threading.active_count() > 1:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)


def run_command() -> None:
    arguments = sys.argv[1:]
    as_json = "--json" in arguments
    json_stream.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            build_app()([word for word in arguments if word != "--debug"], prog_name="coda-agent")
    except SystemExit as leaving:
        if as_json and (cause := _handled_by_typer(leaving)):
            emit_json({"error": cause, "exit_status": leaving.code})
        raise
    except Exception as error:
        if "--debug" in arguments:
            raise
        if not isinstance(error, CodaError):
            advice = "" if isinstance(error, OSError) else " (this is a bug in coda-agent; --debug shows where)"
            error = MachineError(f"{type(error).__name__}: {error}{advice}")
        warn(f"error: {error}")
        if as_json:
            emit_json({"error": str(error), "exit_status": error.exit_status})
        sys.exit(error.exit_status)


def _handled_by_typer(leaving: SystemExit) -> str | None:
    """The usage error or Ctrl-C that Typer turned into this exit. Typer does not export its errors' classes."""
    error = leaving.__context__
    if error and hasattr(error, "format_message"):
        return error.format_message()
    return "interrupted" if error and isinstance(error.__cause__, KeyboardInterrupt) else None


def _options(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """The options that come before a command."""
    if version:
        say(f"coda-agent {__version__}")
        raise typer.Exit
