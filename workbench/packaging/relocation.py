"""Rewrites a file's imports, so that it works inside an exported package, without the workbench."""

import ast
import importlib
from collections.abc import Mapping

from workbench.errors import UserError


def relocate(source: str, file: str, homes: Mapping[str, str]) -> str:
    """Rewrites the imports of `source`, whose path in the package is `file`. `homes` maps old names to new ones."""
    lines, dots = [line.encode() for line in source.split("\n")], "." * len(file.split("/"))

    def home(name: str) -> str | None:
        known = [old for old in homes if name == old or name.startswith(f"{old}.")]
        return homes[old := max(known, key=len)] + name[len(old) :] if known else None

    def statement(name: str, bound: str) -> str:
        if (new := home(name)) is None:
            return f"{bound} = {_constant(name, file)!r}"
        parent, _, leaf = new.rpartition(".")
        return f"from {dots}{parent} import {leaf}" + (f" as {bound}" if bound != leaf else "")

    def is_ours(name: str) -> bool:
        return name.partition(".")[0] == "workbench" or home(name) is not None

    def rewritten(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> list[str]:
        if isinstance(node, ast.ImportFrom):
            return [statement(f"{node.module}.{alias.name}", alias.asname or alias.name)]
        if not is_ours(alias.name):
            return [ast.unparse(ast.Import([alias]))]
        top = alias.name.partition(".")[0]
        if alias.asname or alias.name == top:
            return [statement(alias.name, alias.asname or top)]
        return [statement(alias.name, "_"), statement(top, top)]

    imports = [
        node
        for node in ast.walk(ast.parse(source))
        if (isinstance(node, ast.Import) and any(is_ours(alias.name) for alias in node.names))
        or (isinstance(node, ast.ImportFrom) and not node.level and is_ours(node.module or ""))
    ]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        text = "; ".join(part for alias in node.names for part in rewritten(node, alias))
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        lines[first : last + 1] = [lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]]
    return b"\n".join(lines).decode()


def imported_at_top(source: str) -> set[str]:
    """Returns the packages that a file imports at its top level, and so cannot be loaded without."""
    names = []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(node.module or "")
    return {name.partition(".")[0] for name in names}


def _constant(name: str, file: str) -> int | float:
    module, _, leaf = name.rpartition(".")
    try:
        value = getattr(importlib.import_module(module), leaf)
    except (ImportError, AttributeError, ValueError):
        value = None
    if not isinstance(value, int | float):
        raise UserError(
            f"{file} imports {name}, which an export cannot take along. "
            "Import only `Problem` or `CudaKernel` from the workbench, and tune again."
        )
    return value
