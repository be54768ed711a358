"""Finds the file that a PROBLEM argument means, and what lies beside it, without importing anything."""

import ast
import functools
import hashlib
import re
from pathlib import Path

from workbench import bundle, catalog, scratch
from workbench.errors import UserError
from workbench.problems.task_format import TaskFormat, formats
from workbench.text import read_source


def locate(problem: str | Path) -> Path:
    path, shipped = Path(problem), catalog.problems()
    if str(problem) not in shipped and (file := _translated(path)):
        return file
    if path.is_file():
        names = defined_in(read_source(path))
        is_problem = names & {"reference", "Model", "ref_kernel"} or any(
            each.recognises(names) for each in formats().values()
        )
        if not is_problem and names & {each.solution_name for each in formats().values()}:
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
        f"No problem {str(problem)!r}. Give a problem's or a task's file or folder, or one of: {', '.join(shipped)}."
    )


def _translated(path: Path) -> Path | None:
    """Returns the problem file that stands for another project's task, if the path is one that is no Python file."""
    if (path / "problem.py").is_file():
        return None
    task = next(filter(None, (each.translate(path) for each in formats().values())), None)
    if task is None:
        return None
    folder = Path(_scratch().path, hashlib.sha256(task.model_dump_json().encode()).hexdigest()[:12], task.name)
    for name, text in task.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "problem.py"


@functools.cache
def _scratch() -> scratch.Folder:
    return scratch.Folder()


def read_candidate(path: Path) -> str:
    """Returns a candidate's text, with the files beside it that it imports, or that of a solution in another form."""
    return next(filter(None, (each.read_solution(path) for each in formats().values())), None) or bundle.read(path)


def format_of(source: str) -> TaskFormat:
    """Returns a file's format. An unrecognised file gets the native format, whose loader says what is missing."""
    names = defined_in(source)
    return next((each for each in formats().values() if each.recognises(names)), formats()["native"])


def defined_in(source: str) -> set[str]:
    """Returns the names that a file defines or assigns at its top level."""
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return set()
    names = {node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {ast.unparse(node.target) for node in body if isinstance(node, ast.AnnAssign)}
    return names | {ast.unparse(target) for node in body if isinstance(node, ast.Assign) for target in node.targets}


def problems_in(folder: str | Path) -> list[Path]:
    """Returns the tasks and problems in a folder that is not itself a problem, with 2_b.py before 10_a.py."""
    path = Path(folder)
    markers = [each.marker for each in formats().values() if each.marker]
    if not path.is_dir() or any((path / name).is_file() for name in markers) or str(folder) in catalog.problems():
        return []

    def is_one(file: Path, pattern: bytes) -> bool:
        """Searches the text instead of parsing it, so that a broken problem is reported and not skipped."""
        return file.is_file() and bool(re.search(pattern, file.read_bytes().replace(b"\0", b"")))

    def order(file: Path) -> list[tuple[int, str]]:
        return [(int(number or 0), rest) for number, rest in re.findall(r"([0-9]*)([^0-9]*)", name_of(file))]

    searched = [each for each in formats().values() if each.pattern]
    files = {file for each in searched for file in path.glob(f"[!_.]*{each.suffix}") if is_one(file, each.pattern)}
    files |= {*path.glob("[!_.]*/problem.py")}
    files |= {file.parent for name in markers for file in path.glob(f"[!_.]*/{name}")} - {each.parent for each in files}
    return sorted((file.absolute() for file in files), key=order)


def name_of(file: Path) -> str:
    return file.parent.name if file.name == "problem.py" else file.name if file.is_dir() else file.stem


def summary_of(file: Path) -> str:
    """Returns the first line of a problem file's docstring."""
    try:
        return (ast.get_docstring(ast.parse(read_source(file))) or "").partition("\n")[0]
    except (SyntaxError, ValueError, UserError):
        return "(cannot be read)"
