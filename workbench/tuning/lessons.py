"""Collects what earlier runs on the same GPU and in the same language have to teach, for the prompt."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from workbench.errors import UserError
from workbench.runs.reader import Run, run_folders

MAX_RUNS = 20
MAX_OF_A_KIND = 10
MAX_NOTES = 12


class Lesson(NamedTuple):
    idea: str
    outcome: str
    won: bool


class Recollection(NamedTuple):
    lessons: list[Lesson] = []
    """The ideas of earlier runs of this problem, the winners first. One that was tried again has its latest outcome."""
    notes: list[tuple[str, str]] = []
    """The agents' own notes on any problem, each after that problem's name, the latest first."""


def for_run(run: Run) -> Recollection:
    others = list(_alike(run))
    latest: dict[str, Lesson] = {}
    for other in [each for each in others if each.info.problem_sha256 == run.info.problem_sha256][:MAX_RUNS]:
        for lesson in reversed(list(_of(other))):
            latest.setdefault(lesson.idea.casefold(), lesson)
    kinds = ([each for each in latest.values() if each.won == won] for won in (True, False))
    notes = dict.fromkeys(note for other in others for note in notes_of(other))
    lessons = [lesson for kind in kinds for lesson in kind[:MAX_OF_A_KIND]]
    return Recollection(lessons, list(itertools.islice(notes, MAX_NOTES)))


def notes_of(run: Run) -> list[tuple[str, str]]:
    return [(run.info.problem, each.notes) for each in reversed(run.proposals) if each.notes]


def _alike(run: Run) -> Iterator[Run]:
    def key(each: Run) -> tuple[str, ...]:
        return each.info.gpu.name, each.settings.language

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
