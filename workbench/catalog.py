"""Finds the kernels, agents and prompts that users read, copy and edit."""

from pathlib import Path
from typing import Literal

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the three folders inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

Kind = Literal["kernels", "agents", "prompts"]


def folders(kind: Kind) -> list[Path]:
    """Returns the folders to search, in order. The one in the working directory overrides the shipped one."""
    return [folder for folder in dict.fromkeys([Path.cwd() / kind, SHIPPED / kind]) if folder.is_dir()]


def problems() -> dict[str, Path]:
    """Returns the path of each problem's problem.py, by the problem's name."""
    found = {p.parent.name: p for folder in reversed(folders("kernels")) for p in folder.glob("*/problem.py")}
    return dict(sorted(found.items()))


def skill() -> Path:
    """Returns the path of SKILL.md, which tells a coding agent how to tune a kernel."""
    return next(path for folder in folders("agents") if (path := folder / "tune-kernel" / "SKILL.md").is_file())


def agent_profiles() -> dict[str, Path]:
    """Returns the path of each agent profile's TOML file, by the profile's name."""
    found = {p.stem: p for folder in reversed(folders("agents")) for p in folder.glob("*.toml")}
    return dict(sorted(found.items()))


def python_files(folder: Path) -> list[str]:
    """Returns the paths within a folder of its Python files. Hidden ones, such as an editor's copies, do not count."""
    found = (path.relative_to(folder) for path in folder.rglob("*.py"))
    return sorted(path.as_posix() for path in found if not any(part.startswith(".") for part in path.parts))
