"""Compares a run's kernels by their code, ignoring comments, docstrings and formatting."""

import ast
import contextlib
import difflib
from weakref import WeakKeyDictionary

from workbench.runs.edits import digest
from workbench.runs.reader import Run
from workbench.runs.schema import Round

_FINGERPRINTS: WeakKeyDictionary[Run, dict[int, str]] = WeakKeyDictionary()
"""Each round's code hash by run, cached so that a long run does not read all its kernels again in every round."""


def _essence(source: str) -> str:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
                del node.body[0]
        return ast.unparse(tree)
    return source


def _fingerprint(run: Run, number: int) -> str:
    known = _FINGERPRINTS.setdefault(run, {})
    if number not in known:
        known[number] = digest(_essence(run.kernel(number) or ""))
    return known[number]


def twin_of(run: Run, source: str, *, before: int) -> int | None:
    """Returns the first earlier round with the same code, skipping timeouts, crashes and errors as maybe transient."""
    ours = digest(_essence(source))
    numbers = [each.number for each in run.rounds if each.judged.verdict not in (None, "timeout", "crash", "error")]
    numbers += [each.round for each in run.waiting if each.round < before]
    return next((number for number in numbers if _fingerprint(run, number) == ours), None)


def least_like_the_best(run: Run) -> Round | None:
    """Returns the passing round whose code is least like the best one's, line by line."""

    def lines(each: Round | None) -> list[str]:
        return _essence(run.kernel(each.number) or "").splitlines() if each else []

    best = lines(run.best)
    others = [each for each in run.rounds if each.outcome == "pass" and lines(each) != best]
    return min(others, key=lambda each: difflib.SequenceMatcher(None, lines(each), best).ratio(), default=None)
