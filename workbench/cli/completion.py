"""Shell completions for problems, agents, GPUs and runs. Where none is offered, the shell completes file names."""

from pathlib import Path

from workbench import catalog


def problems() -> list[str]:
    return list(catalog.problems())


def agents() -> list[str]:
    return ["builtin", *catalog.agent_profiles()]


def gpus() -> list[str]:
    from workbench.hardware.gpus import GPUS

    return list(GPUS)


def runs() -> list[str]:
    from workbench.cli import config
    from workbench.errors import UserError

    try:
        out = Path(config.defaults_for("runs").get("out", "results"))
    except UserError:
        return []
    return ["latest", *sorted(path.parent.name for path in out.glob("[!.]*/run.json"))]
