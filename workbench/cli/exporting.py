"""The `export` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from workbench.cli import config, options
from workbench.languages.registry import languages


def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="DIR", help="Where to write. For a package, a new or empty folder.")],
    kind: Annotated[
        str,
        Option("--format", metavar="F", help="package, file, hub, or a task's form: kernelbench, gpumode, solution."),
    ] = "package",
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Of the package or the file.  [default: from the problem]")
    ] = None,
    measure: Annotated[bool, Option(help="With a GPU, time the operator against PyTorch, for its fall-backs.")] = True,
    as_json: options.Json = False,
) -> None:
    """Write a run's winner as a PyTorch operator. It does not need the workbench."""
    from workbench.cli.screen import Screen
    from workbench.packaging import export as exporting
    from workbench.runs import wording
    from workbench.runs.reader import open_run

    runs = config.defaults_for("runs").get("out")
    with Screen(as_json) as screen:
        done = exporting.export(
            open_run(run, runs) if runs else run, out, format=kind, name=name, measure=measure, progress=screen.progress
        )
    winner, path = done.winner, shlex.quote(str(done.path))
    screen.say(f"Exported the kernel of round {winner.round}. {wording.speed(winner.result)}", "bold")
    screen.warnings(winner.result)
    if done.package is None:
        if languages()[winner.language].carried_modules():
            screen.say("It imports from the workbench, which must be installed where it runs.", "yellow")
        screen.verbatim(f"\n{'File' if kind == 'file' else 'Solution'}: {path}")
    else:
        from workbench.packaging.package_readme import operator_table

        for gpu, each in done.measured.items():
            screen.say(f"The operator on the {gpu}, host overhead included:")
            screen.table(operator_table(each["rows"]))
        if done.why_unmeasured:
            screen.say(
                f"The operator was not measured against PyTorch, and may be slower. {done.why_unmeasured}",
                "yellow",
            )
        if kind == "hub":
            screen.verbatim(f"\nUse:      kernels.get_local_kernel(Path({str(done.path)!r})).{done.function}")
        else:
            screen.verbatim(f"\nInstall:  pip install {path if done.path.is_absolute() else f'./{path}'}")
            screen.verbatim(f"Use:      from {done.package} import {done.function}")
        screen.verbatim(f"Test:     python -m pytest {path}")
        if done.why_unmeasured and kind != "hub":
            screen.verbatim(f"On a GPU: python -m {done.package}.measure")
    if as_json:
        fields = {key: getattr(done, key) for key in ("package", "function", "measured", "why_unmeasured")}
        screen.print_json({"path": str(done.path), "round": winner.round, "evidence": winner.result.evidence, **fields})
