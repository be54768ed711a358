"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import gc
import io
import json
import signal
import sys
from typing import Annotated

import typer

from workbench import __version__
from workbench.cli import (
    analyze,
    config,
    diffing,
    doctor,
    exporting,
    gpu_check,
    interactive,
    judging,
    profiling,
    replaying,
    reporting,
    reviewing,
    tuning,
)
from workbench.errors import REINSTALL, UserError, describe_os_error

app = typer.Typer(
    help="Makes GPU kernels faster: an agent proposes them, and a judge checks, times and logs them.\n\n"
    "Start with: workbench tune attention",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(tuning.new)
app.command()(tuning.tune)
app.command()(interactive.start)
app.command()(interactive.submit)
app.command()(interactive.stop)
app.command()(interactive.read)
app.command()(interactive.mcp)
app.command()(judging.inspect)
app.command()(judging.check)
app.command()(judging.bench)
app.command("list")(reviewing.list_content)
app.command()(reviewing.runs)
app.command()(reviewing.show)
app.command()(diffing.diff)
app.command()(reporting.report)
app.command()(replaying.replay)
app.command()(exporting.export)
app.command()(profiling.profile)
app.command()(analyze.analyze)
app.command()(doctor.doctor)
app.command()(gpu_check.gpu_check)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"workbench {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    if (command := context.invoked_subcommand) and "--help" not in sys.argv:
        context.default_map = {command: config.defaults_for(command)}


def main() -> None:
    gc.set_threshold(100_000)  # At the default, a fifth of the time to import PyTorch goes into looking for garbage.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale's encoding may lack a character in a name.
    try:
        app(prog_name="workbench")
    except UserError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        _fail(f"The package {error.name} is not installed for {sys.executable}. {REINSTALL}")
    except ImportError as error:
        _fail(f"A package of {sys.executable} is broken: {error}. {REINSTALL}")
    except OSError as error:
        _fail(f"{describe_os_error(error)}. What was already written is kept.")
    finally:
        if "triton" not in sys.modules:  # Triton 3.9 would list its objects as leaked.
            gc.freeze()  # This skips the garbage collections at exit.


def _fail(message: str) -> None:
    from workbench.text import printable

    if "--json" in sys.argv:
        print(json.dumps({"verdict": "error", "reason": message}))
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
