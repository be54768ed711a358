"""How alike a run's kernels are, whatever their comments, docstrings and layout."""

import ast
import contextlib
import difflib
import functools

from workbench.runs.reader import Run
from workbench.runs.schema import Round


@functools.lru_cache(maxsize=1024)
def _essence(source: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.unparse(tree)
    return source


def twin_of(run: Run, source: str, *, before: int) -> int | None:
    """The first earlier round with the same code. A timeout may be a busy machine's, and does not count."""
    numbers = [each.number for each in run.rounds if each.outcome != "timeout"] + [each.round for each in run.waiting]
    for number in numbers:
        if number < before and (earlier := run.kernel(number)) is not None and _essence(earlier) == _essence(source):
            return number
    return None


def least_like_the_best(run: Run) -> Round | None:
    """The passing round that shares the fewest lines with the best one."""

    def lines(each: Round | None) -> list[str]:
        return _essence(run.kernel(each.number) or "").splitlines() if each else []

    best = lines(run.best)
    others = [each for each in run.rounds if each.outcome == "pass" and lines(each) != best]
    return min(others, key=lambda each: difflib.SequenceMatcher(None, lines(each), best).ratio(), default=None)
