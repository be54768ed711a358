"""Recognises a solution in a language that the workbench does not take. It may well be right, so it is `unverified`."""

import ast
from pathlib import Path

from workbench import bundle
from workbench.languages.faults import Unsupported
from workbench.problems.task_format import FOREIGN_LANGUAGE

_BY_IMPORT = {
    "cutlass": "CuTe DSL",
    "cuda.tile": "cuTile",
    "cudnn": "cuDNN's front end",
    "tilelang": "TileLang",
    "helion": "Helion",
    "numba.cuda": "Numba",
}
_ADVICE = "Write it in Triton, or give a __global__ function to workbench.CudaKernel (docs/cuda.md)."


def refuse_foreign(file: Path) -> None:
    """Raises Unsupported before the file spends minutes in another compiler, or fails for the lack of it."""
    source = file.read_text("utf-8")
    nodes = list(ast.walk(ast.parse(source, file)))
    if any("load_inline" in (getattr(node, "id", ""), getattr(node, "attr", "")) for node in nodes):
        raise Unsupported(f"it builds a C++ extension with load_inline, whose launches the judge cannot see. {_ADVICE}")
    found = [
        title
        for name in bundle.imports_of(source)
        for root, title in _BY_IMPORT.items()
        if f"{name}.".startswith(f"{root}.")
    ]
    found += [
        ast.unparse(node.value).strip("'")
        for node in nodes
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == FOREIGN_LANGUAGE
    ]
    if found:
        raise Unsupported(f"it is written in {found[0]}, a language that the workbench does not take. {_ADVICE}")
