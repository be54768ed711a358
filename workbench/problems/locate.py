"""Finds the file that a PROBLEM argument means, and what lies beside it, without importing anything."""

import ast
import re
from pathlib import Path

from workbench import content
from workbench.errors import UserError
from workbench.records import Language
from workbench.text import read_source


def locate(problem: str | Path) -> Path:
    path, shipped = Path(problem), content.problems()
    if path.is_file():
        names = defined_in(read_source(path))
        if names & {"run", "ModelNew"} and not names & {"problem", "reference", "Model"}:
            raise UserError(f"{path} is a kernel, not a problem. The order is `workbench check PROBLEM FILE`.")
        return path.resolve()
    if (path / "problem.py").is_file():
        return (path / "problem.py").resolve()
    if str(problem) in shipped:
        return shipped[str(problem)]
    if inside := problems_in(path):
        example = path / inside[0].relative_to(path.absolute())
        raise UserError(f"{path} is a folder of {len(inside)} problems. Name one, such as {example}.")
    raise UserError(
        f"No problem {str(problem)!r}. Give a file, a folder that holds problem.py, or one of: {', '.join(shipped)}."
    )


def is_task(source: str) -> bool:
    """Whether this is a KernelBench task: it defines `Model` and `get_inputs`, and no `problem`."""
    names = defined_in(source)
    return {"Model", "get_inputs"} <= names and "problem" not in names


def defined_in(source: str) -> set[str]:
    """The names that a file defines or assigns at its top level."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return set()
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)}
    return names | {ast.unparse(target) for node in body if isinstance(node, ast.Assign) for target in node.targets}


def problems_in(folder: str | Path) -> list[Path]:
    """The tasks and problems in a folder that is not itself a problem, with 2_b.py before 10_a.py."""
    path = Path(folder)
    if not path.is_dir() or (path / "problem.py").is_file() or str(folder) in content.problems():
        return []

    def is_one(file: Path) -> bool:
        """By its text, so that a broken one is listed and refused, and not passed over."""
        return file.is_file() and bool(
            re.search(rb"def get_inputs\b|\bProblem\(", file.read_bytes().replace(b"\0", b""))
        )

    def order(file: Path) -> list[tuple[int, str]]:
        return [(int(number or 0), rest) for number, rest in re.findall(r"([0-9]*)([^0-9]*)", name_of(file))]

    files = [*filter(is_one, path.glob("[!_.]*.py")), *path.glob("[!_.]*/problem.py")]
    return sorted((file.absolute() for file in files), key=order)


def name_of(file: Path) -> str:
    return file.parent.name if file.name == "problem.py" else file.stem


def summary_of(file: Path) -> str:
    """The first line of its docstring."""
    try:
        return (ast.get_docstring(ast.parse(read_source(file))) or "").partition("\n")[0]
    except (SyntaxError, ValueError, UserError):
        return "(cannot be read)"


def language_of(kernel: Path) -> Language:
    return "cuda" if "CudaKernel" in read_source(kernel) else "triton"


def start_of(file: Path, language: Language = "triton") -> Path | None:
    """Only a folder's problem.py owns the starts and the variants beside it."""
    starts = (
        [file.with_name(name) for name in (f"start_{language}.py", "start.py")] if file.name == "problem.py" else []
    )
    return next((start for start in starts if start.is_file()), None)


def variants_of(file: Path, language: Language | None = None) -> list[Path]:
    variants = sorted(file.parent.glob("variants/[!_.]*.py")) if file.name == "problem.py" else []
    return [variant for variant in variants if language in (None, language_of(variant))]


def kernels_of(file: Path) -> list[Path]:
    """Every start and variant, in both languages."""
    return [*dict.fromkeys(filter(None, [start_of(file), start_of(file, "cuda")])), *variants_of(file)]
