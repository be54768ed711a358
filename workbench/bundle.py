"""Joins a candidate and the modules beside it that it imports into one text, and parts that text into files again.

One text can be sent to a worker, shown to a model, hashed and compared. A candidate of one file is its own text.
"""

import ast
import importlib.util
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from workbench.errors import UserError
from workbench.text import MAX_SOURCE_BYTES, read_source

_HELPER, _MAIN = "# ======== A file beside the kernel: ", "# ======== The kernel's own file\n"


def read(file: Path) -> str:
    """Returns the text of a candidate's file, behind that of each module in its folder that it needs."""

    def beside(path: str) -> str | None:
        return read_source(found) if (found := file.parent / path).is_file() and found != file else None

    text = source if is_joined(source := read_source(file)) else join(source, beside)
    if len(text) > MAX_SOURCE_BYTES:
        if all(importlib.util.find_spec(re.split(r"[./]", path)[0]) for path in part(text)[1]):
            return source  # It lies in the checkout of a large package that is installed.
        raise UserError(f"{file} and the files beside it that it imports are too long. Install those as a package.")
    return text


def is_joined(source: str) -> bool:
    return source.startswith(_HELPER) and _MAIN in source


def join(main: str, beside: Callable[[str], str | None]) -> str:
    """`beside` returns the text of the file at a relative path, or None if there is none."""
    helpers: dict[str, str] = {}
    waiting = [("", main)]
    while waiting:
        for path in _imported(*waiting.pop()):
            if path not in helpers and (text := beside(path)) is not None:
                helpers[path] = text if text.endswith("\n") else f"{text}\n"
                waiting.append((path, text))
    return "".join(f"{_HELPER}{path}\n{helpers[path]}" for path in sorted(helpers)) + _MAIN * bool(helpers) + main


def part(source: str) -> tuple[str, dict[str, str]]:
    """Returns the kernel's own text, and that of each helper by its path."""
    if not is_joined(source):
        return source, {}
    head, _, main = source.partition(_MAIN)
    pieces = re.split(rf"^{_HELPER}((?:\w+/)*\w+\.py)\n", head, flags=re.MULTILINE)
    return main, dict(zip(pieces[1::2], pieces[2::2], strict=True))


def files(path: str, source: str) -> dict[str, str]:
    """Returns the files to write so that `read` of `path` gives `source`. They stay joined if only that does."""
    (main, helpers), place = part(source), PurePosixPath(path)
    if {place.name, "problem.py"} & helpers.keys() or join(main, helpers.get) != source:
        return {path: source}
    return {str(place.parent / name): text for name, text in helpers.items()} | {path: main}


def imports_of(source: str, package: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the dotted names that a file imports anywhere. Relative ones are resolved within `package`."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # The judge reports that.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def _imported(path: str, source: str) -> Iterator[str]:
    """Yields each path from which one of a file's imports could be loaded."""
    for name in imports_of(source, PurePosixPath(path).parent.parts):
        parts = name.split(".")
        # Children have these loaded already, so a folder of that name beside the file is never imported.
        for count in range(1, len(parts) + 1) if parts[0] not in ("workbench", "torch", "triton", "numpy") else ():
            yield from ("/".join(parts[:count]) + ending for ending in (".py", "/__init__.py"))
