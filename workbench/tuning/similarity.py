"""Compares a run's kernels by their code, ignoring comments, docstrings and formatting."""

import ast
import contextlib
import difflib
from weakref import WeakKeyDictionary

from workbench.runs.edits import digest
from workbench.runs.reader import Run
from workbench.runs.schema import Round

RECENT = 12
LEAST_LIKENESS = 0.45
"""The share of lines that a kernel has in common with one of the same design, at least."""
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


def origin_of(run: Run, source: str, suggested: Round | None) -> tuple[Round | None, bool]:
    """Returns the round that a submitted kernel was probably changed from, and whether it is unlike all of them."""
    ours = _essence(source).splitlines()
    rounds = [each for each in (suggested, run.best, *run.rounds[: -RECENT - 1 : -1]) if each and each.judged.verdict]
    likeness = [
        difflib.SequenceMatcher(None, _essence(run.kernel(each.number) or "").splitlines(), ours).ratio()
        for each in rounds
    ]
    if not rounds or max(likeness) < LEAST_LIKENESS:
        return run.best, run.best is not None
    return rounds[likeness.index(max(likeness))], False
