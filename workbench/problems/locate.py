"""Finds the file that a PROBLEM argument means, and what lies beside it, without importing anything."""

import ast
import re
from pathlib import Path

from workbench import catalog
from workbench.errors import UserError
from workbench.problems.task_format import TaskFormat, formats
from workbench.text import read_source


def locate(problem: str | Path) -> Path:
    path, shipped = Path(problem), catalog.problems()
    if path.is_file():
        names = defined_in(read_source(path))
        is_problem = names & {"reference", "Model"} or any(each.recognises(names) for each in formats().values())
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
        f"No problem {str(problem)!r}. Give a file, a folder that holds problem.py, or one of: {', '.join(shipped)}."
    )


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
    if not path.is_dir() or (path / "problem.py").is_file() or str(folder) in catalog.problems():
        return []

    def is_one(file: Path) -> bool:
        """Searches the text instead of parsing it, so that a broken problem is reported and not skipped."""
        pattern = b"|".join(each.pattern for each in formats().values())
        return file.is_file() and bool(re.search(pattern, file.read_bytes().replace(b"\0", b"")))

    def order(file: Path) -> list[tuple[int, str]]:
        return [(int(number or 0), rest) for number, rest in re.findall(r"([0-9]*)([^0-9]*)", name_of(file))]

    files = [*filter(is_one, path.glob("[!_.]*.py")), *path.glob("[!_.]*/problem.py")]
    return sorted((file.absolute() for file in files), key=order)


def name_of(file: Path) -> str:
    return file.parent.name if file.name == "problem.py" else file.stem


def summary_of(file: Path) -> str:
    """Returns the first line of a problem file's docstring."""
    try:
        return (ast.get_docstring(ast.parse(read_source(file))) or "").partition("\n")[0]
    except (SyntaxError, ValueError, UserError):
        return "(cannot be read)"
