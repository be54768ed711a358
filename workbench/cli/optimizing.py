"""The `optimize` command."""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from workbench.cli import config, options
from workbench.errors import UserError


def optimize(
    context: typer.Context,
    script: options.Script,
    package: Annotated[Path, Option(metavar="DIR", help="Where to write the package. Its name is the name to import.")],
    arguments: options.ScriptArguments = None,
    install: Annotated[bool, Option("--install", help="Then install the package with pip, in this Python.")] = False,
    check: Annotated[
        bool, Option("--check", help="Only compare the model with and without an existing package.")
    ] = False,
    agent: options.Agent = None,
    language: Annotated[str | None, Option(hidden=True)] = None,
    base_url: options.BaseUrl = None,
    hint: options.Hint = None,
    effort: options.Effort = None,
    rounds: Annotated[
        int | None, Option(min=0, metavar="N", help="For the heaviest region; the others get fewer.")
    ] = None,
    turns: options.Turns = None,
    max_cost: options.MaxCost = None,
    max_minutes: options.MaxMinutes = None,
    jobs: options.Jobs = None,
    ray: options.Ray = None,
    resume: Annotated[str | None, Option(hidden=True)] = None,
    out: options.Out = Path("results"),
    allow: options.Allow = None,
    gpu: options.Gpu = None,
    seed: options.Seed = None,
    timeout: options.Timeout = None,
    agent_timeout: options.AgentTimeout = None,
    as_json: options.Json = False,
) -> None:
    """Make a package of kernels for a script's model.

    It finds the regions worth fusing, tunes each, and checks the whole patched model. The same command goes on after
    a stop. --max-cost and --max-minutes are for all the regions together.
    """
    from workbench.cli.screen import Screen
    from workbench.text import read_source

    read_source(script)
    if resume not in (None, "latest"):
        raise UserError("`optimize` has a run for each region. To go on with them, give the same command again.")
    settings = config.settings_of(context)
    for name in config.overruled(context, resuming=False):
        settings.pop(name, None)
    with Screen(as_json) as screen:
        from workbench.optimizing import api

        if check:
            parity = api.check(script, arguments or [], package, screen.progress)
            screen.say(parity.verdict, "green" if parity.ok else "red")
            if as_json:
                screen.print_json({"package": str(package), "parity": parity.model_dump()})
            raise typer.Exit(int(not parity.ok))
        try:
            news: dict = {"announce": screen.say, "progress": screen.progress}
            result = api.optimize(script, arguments, package=package, out=out, ray=ray, **news, **settings)
        except KeyboardInterrupt:
            screen.say("Stopped. The runs are kept, and the same command goes on.")
            raise typer.Exit(130) from None
    if result.regions:
        screen.table(result.regions_table())
    else:
        screen.say(f"\n{result.model} has no chain of operators that one kernel could replace.")
    for line in (*result.omissions, *result.warnings):
        screen.say(line, "yellow")
    screen.say(result.parity.verdict, "bold")
    screen.table(result.step_table())
    screen.say(f"{result.conclusion} {result.method}".lstrip())
    if result.package:
        place = str(package) if package.is_absolute() else f"./{package}"
        screen.verbatim(f"\nReport:  {package / 'README.md'}")
        if install:
            _install(place)
        else:
            screen.verbatim(f"Install: pip install {shlex.quote(place)}")
        screen.verbatim(f"Use:     import {result.module}; {result.module}.apply(model)")
    if as_json:
        screen.print_json(result.model_dump(mode="json"))


def _install(place: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--force-reinstall", place]
    if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
        raise UserError(
            f"pip could not install {place}, for the reason above. The package is kept: install it yourself."
        )
