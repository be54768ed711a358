"""Imports a problem file in any format. It is the user's own code, so it is trusted."""

import contextlib
import sys
from modulefinder import ModuleFinder
from pathlib import Path

from workbench.errors import ProblemError
from workbench.problems import mistakes
from workbench.problems.locate import format_of
from workbench.problems.overrides import Overrides
from workbench.problems.problem import Problem
from workbench.text import read_source

_helpers: dict[Path, list[Path]] = {}


def load_file(file: Path) -> Problem:
    source = read_source(file)
    before, writes_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(file.parent))
    sys.dont_write_bytecode = True
    try:
        problem = format_of(source).load(source, file)
    except (Exception, SystemExit) as error:
        raise ProblemError(mistakes.blame(error, file)) from None
    finally:
        sys.path.remove(str(file.parent))
        sys.dont_write_bytecode = writes_bytecode
        _helpers[file] = sorted({*_forget_neighbours(set(sys.modules) - before, file.parent), *_shared(file, before)})
    problem.file = file
    return Overrides.recorded_in(source).apply(problem)


def helpers_of(file: Path) -> list[Path]:
    """Returns the modules in a loaded problem's folder that it imported."""
    return _helpers.get(file, [])


def _forget_neighbours(names: set[str], folder: Path) -> list[Path]:
    """Removes the folder's modules from sys.modules and returns their files. Another problem may reuse the names."""
    found = _neighbours(names, folder)
    for name in found:
        del sys.modules[name]
    return list(found.values())


def _shared(file: Path, loaded_before: set[str]) -> list[Path]:
    """Returns the problem's helper modules that were imported before it was loaded, and so did not show up as new."""
    finder = ModuleFinder([str(file.parent)], excludes=["workbench"])
    with contextlib.suppress(Exception):  # ModuleFinder may fail on code that it does not understand.
        finder.run_script(str(file))
    return list(_neighbours(loaded_before & (finder.modules.keys() - {"__main__"}), file.parent).values())


def _neighbours(names: set[str], folder: Path) -> dict[str, Path]:
    found = {}
    for name in names:
        path = Path(getattr(sys.modules.get(name), "__file__", None) or "/")
        stem = folder.joinpath(*name.split("."))
        if path in (stem.with_suffix(".py"), stem / "__init__.py") and name.partition(".")[0] != "workbench":
            found[name] = path
    return found
