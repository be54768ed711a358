"""The `doctor` command."""

from pathlib import Path

import typer

from workbench.cli import config, options


def doctor(as_json: options.Json = False) -> None:
    """Say what works on this machine, and how to fix the rest."""
    from workbench.cli.screen import Screen
    from workbench.diagnostics import doctor as diagnostics

    checks = []
    with Screen(as_json) as screen:
        screen.progress("checking")
        for check in diagnostics.checks(Path(config.defaults_for("runs").get("out", "results"))):
            checks.append(check)
            style = {"ok": "green", "absent": "yellow", "broken": "bold red"}[check.state]
            screen.say(f"{check.state:7}{check.name}: {check.detail}", style)
    if as_json:
        screen.print_json({"checks": [check._asdict() for check in checks]})
    raise typer.Exit(2 if any(check.state == "broken" for check in checks) else 0)
