"""Collects the ideas that won and failed in earlier runs of the same problem on the same GPU, for the prompt."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from workbench.errors import UserError
from workbench.runs.reader import Run, run_folders

MAX_RUNS = 20
MAX_OF_A_KIND = 10


class Lesson(NamedTuple):
    idea: str
    outcome: str
    won: bool


def for_run(run: Run) -> list[Lesson]:
    """Returns the lessons, the winning ideas first. An idea that was tried more than once has its latest outcome."""
    latest: dict[str, Lesson] = {}
    for other in itertools.islice(_comparable(run), MAX_RUNS):
        for lesson in reversed(list(_of(other))):
            latest.setdefault(lesson.idea.casefold(), lesson)
    kinds = ([each for each in latest.values() if each.won == won] for won in (True, False))
    return [lesson for kind in kinds for lesson in kind[:MAX_OF_A_KIND]]


def _comparable(run: Run) -> Iterator[Run]:
    def key(each: Run) -> tuple[str, ...]:
        return each.info.problem_sha256, each.info.gpu.name, each.settings.language

    for folder in reversed(run_folders(run.folder.parent)):
        with contextlib.suppress(UserError):  # A damaged run must not stop a new one.
            if folder.name != run.folder.name and key(other := Run(folder)) == key(run):
                yield other


def _of(run: Run) -> Iterator[Lesson]:
    best = None
    for each in run.rounds:
        judged = each.judged
        if each.number and judged.verdict and judged.same_as is None:
            outcome: str = judged.verdict
            if judged.speedup and best:
                ratio = f"{judged.speedup / best:.2f}x the best before it, {judged.evidence}"
                outcome = f"{'won' if judged.improved else 'no gain'}: {ratio}"
            yield Lesson(each.proposed.idea, outcome, judged.improved)
        best = judged.speedup if judged.improved else best
