"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import gc
import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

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
    optimizing,
    profiling,
    replaying,
    reporting,
    reviewing,
    signals,
    tuning,
)
from workbench.errors import OUT_OF_MEMORY, REINSTALL, UserError, bytes_refused, describe_os_error

_COMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Make it faster": {"tune": tuning.tune, "optimize": optimizing.optimize, "new": tuning.new},
    "Try one kernel": {"check": judging.check, "bench": judging.bench, "inspect": judging.inspect},
    "Drive a run yourself, or with a coding agent": {
        "start": interactive.start,
        "submit": interactive.submit,
        "stop": interactive.stop,
        "read": interactive.read,
        "mcp": interactive.mcp,
    },
    "Review and ship": {
        "runs": reviewing.runs,
        "show": reviewing.show,
        "diff": diffing.diff,
        "report": reporting.report,
        "replay": replaying.replay,
        "export": exporting.export,
    },
    "Find the bottleneck": {"profile": profiling.profile, "analyze": analyze.analyze},
    "This machine": {"list": reviewing.list_content, "doctor": doctor.doctor, "gpu-check": gpu_check.gpu_check},
}


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Lists the commands in groups, each with its whole first sentence."""
        width = max(map(len, self.commands))
        for job, names in _COMMANDS.items():
            with formatter.section(job):
                summaries = (self.commands[name].get_short_help_str(limit=200) for name in names)
                formatter.write_dl([(name.ljust(width), each) for name, each in zip(names, summaries, strict=True)])


app = typer.Typer(
    cls=_ByJob,
    help="Makes GPU kernels faster: an agent proposes them, and a judge checks, times and logs them.\n\n"
    "Start with: workbench tune attention",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _group in _COMMANDS.values():
    for _name, _command in _group.items():
        app.command(_name)(_command)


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
    with signals.stopping_cleanly():
        _run()


def _run() -> None:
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
    except (MemoryError, RuntimeError) as error:
        if bytes_refused(error) is None:
            raise
        _fail(f"{OUT_OF_MEMORY} What was already written is kept.")
    finally:
        if "triton" not in sys.modules:  # Triton 3.9 would list its objects as leaked.
            gc.freeze()  # This skips the garbage collections at exit.


def _fail(message: str) -> None:
    from workbench.text import printable

    if "--json" in sys.argv:
        print(json.dumps({"verdict": "error", "reason": message}))
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
