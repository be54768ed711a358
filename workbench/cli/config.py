"""Reads workbench.toml in the working directory, which holds default values for the flags."""

import difflib
import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args

import typer

from workbench.errors import UserError
from workbench.text import one_line, read_source

FILE = Path(os.environ.get("WORKBENCH_CONFIG") or "workbench.toml")
_EVALUATING = ("tune", "optimize", "start", "check", "bench")
_WITH_RUNS = ("tune", "optimize", "start", "submit", "stop", "runs", "show", "diff", "report", "replay")
KEYS = {
    **dict.fromkeys(
        ("agent", "base-url", "hint", "ray", "max-cost", "max-minutes", "agent-timeout", "jobs", "turns"),
        ("tune", "optimize"),
    ),
    **dict.fromkeys(("effort", "rounds"), ("tune", "optimize", "start")),
    "language": ("tune", "start"),
    **dict.fromkeys(("gpu", "timeout"), (*_EVALUATING, "inspect")),
    "seed": _EVALUATING,
    "out": _WITH_RUNS,
}
"""The commands that each key applies to. The values' types and bounds are those of `Settings`."""
_KINDS = {str: "text in quotes", int: "a whole number", float: "a number"}


def defaults_for(command: str) -> dict[str, Any]:
    """Returns the file's values that apply to a command, by the names of the command's parameters."""
    if not (FILE.exists() or os.environ.get("WORKBENCH_CONFIG")):
        return {}
    try:
        written = tomllib.loads(read_source(FILE, "TOML"))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{FILE} is not valid TOML: {error}. Its lines are such as: effort = "quick"') from None
    values = dict(_checked(key, value) for key, value in written.items())
    return {key.replace("-", "_"): value for key, value in values.items() if command in KEYS[key]}


def overruled(context: typer.Context, *, resuming: bool) -> list[str]:
    """Returns the file's settings to ignore: all on a resume, as a run keeps its own, or another agent's base URL."""
    sources = {key: getattr(context.get_parameter_source(key.replace("-", "_")), "name", "") for key in KEYS}
    ours = [key for key, source in sources.items() if source == "DEFAULT_MAP"]
    other_agent = sources["agent"] == "COMMANDLINE" and defaults_for("tune").get("agent") not in (
        None,
        context.params["agent"],
    )
    no_server = context.params["agent"] in (None, "builtin")
    return [_setting(key) for key in ours if resuming or (key == "base-url" and (other_agent or no_server))]


def settings_of(context: typer.Context) -> dict[str, Any]:
    """Returns the fields of `Settings` that this command has flags for."""
    from workbench.problems.overrides import parse_shape

    given = context.params | {"shapes": [parse_shape(each) for each in context.params.get("shape") or []] or None}
    given["allow"] = list(given["allow"] or []) or None
    return {name: given[flag] for flag, name in _settings().items() if flag in given}


def _settings() -> dict[str, str]:
    """Returns each `Settings` field by the name of its flag, which is the field's name without the unit."""
    from workbench.runs.schema import Settings

    return {re.sub(r"_(usd|s)$", "", name): name for name in Settings.model_fields}


def _setting(key: str) -> str:
    return _settings().get(key.replace("-", "_"), key)


def _checked(written: str, value: Any) -> tuple[str, Any]:
    from pydantic import ValidationError

    from workbench.hardware import gpus
    from workbench.runs.schema import Settings

    key = written.replace("_", "-")
    if key not in KEYS:
        guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(key.lower(), KEYS, n=1))
        place = " Keys stand at the top, under no [heading]." * isinstance(value, dict)
        raise UserError(
            f"{FILE} has the unknown key {one_line(written)!r}.{place or guess} The keys are: {', '.join(KEYS)}."
        )
    field = Settings.model_fields.get(_setting(key))
    kinds = (field.annotation, *get_args(field.annotation)) if field else ()
    kind = next((each for each in (int, float) if each in kinds), str)
    said = f"{FILE} has {written} = {one_line(repr(value), 60)}"
    if type(value) not in (kind, int if kind is float else kind) or (kind is float and not math.isfinite(value)):
        raise UserError(f"{said}. Give {_KINDS[kind]}.")
    try:
        if key == "gpu":
            gpus.named(value)
        Settings.model_validate({_setting(key): value} if field else {})
    except ValidationError as error:
        raise UserError(f"{said}. {error.errors()[0]['msg']}.") from None
    except UserError as error:
        raise UserError(f"{said}. {error}") from None
    return key, str(Path(value).expanduser()) if key == "out" else value
