"""Finds the kernels, agents and prompts that users read, copy and edit."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the three folders inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

Kind = Literal["kernels", "agents", "prompts"]


def folders(kind: Kind) -> list[Path]:
    """Where to look, in order: the working directory's folder overrides the shipped one."""
    return [folder for folder in dict.fromkeys([Path.cwd() / kind, SHIPPED / kind]) if folder.is_dir()]


def problems() -> dict[str, Path]:
    """Each problem's name and its problem.py."""
    found = {p.parent.name: p for folder in reversed(folders("kernels")) for p in folder.glob("*/problem.py")}
    return dict(sorted(found.items()))


def skill() -> Path:
    """The method, for a coding agent."""
    return next(path for folder in folders("agents") if (path := folder / "tune-kernel" / "SKILL.md").is_file())


def agent_profiles() -> dict[str, Path]:
    """Each profile's name and its TOML file."""
    found = {p.stem: p for folder in reversed(folders("agents")) for p in folder.glob("*.toml")}
    return dict(sorted(found.items()))
