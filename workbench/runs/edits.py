"""Finds the kernels in a run's folder that are no longer the ones that were judged."""

import hashlib
from pathlib import Path

from workbench import bundle
from workbench.agents.reply import parse_reply
from workbench.errors import UserError
from workbench.runs import best_file
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.text import read_source


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def edited_files(run: Run, each: Round) -> list[Path]:
    """Returns the round's kernel.py if it was edited or removed, or else the copies of it that differ from it."""
    if each.judged.verdict is None:
        return []
    own = run.file(each.number, "kernel.py")
    source = text_of(own)
    if source is None or not _was_judged(run, each, source):
        return [own]
    copies = {}
    if each.number == 0:
        copies["problem/start.py"] = source
    elif (origin := each.proposed.origin or "").startswith("variants/"):
        copies[f"problem/{origin}"] = source
    if each is run.best and (evaluation := run.evaluation(each.number)):
        copies["best.py"] = best_file.compose(source, evaluation.shapes)
    paths = {run.folder / name: text for name, text in copies.items()}
    return [path for path, text in paths.items() if path.exists() and text_of(path) != text]


def check_best(run: Run) -> None:
    """Raises UserError if the best round's kernel is not the judged one, since best.py is written from it."""
    if run.best and (own := run.file(run.best.number, "kernel.py")) in edited_files(run, run.best):
        raise UserError(
            f"{own} is not the kernel that round {run.best.number} judged. Restore it from a copy of the run."
        )


def notices(run: Run, rounds: list[Round]) -> list[str]:
    return [
        f"{path.relative_to(run.folder)} is not the kernel that round {each.number} judged: it was edited or removed."
        for each in rounds
        for path in edited_files(run, each)
    ]


def _was_judged(run: Run, each: Round, source: str) -> bool:
    if each.judged.kernel_sha256:
        return digest(source) == each.judged.kernel_sha256
    # Older logs hold no digest, so compare with the run's other copy of the kernel.
    if each.number == 0:
        return text_of(run.folder / "problem" / "start.py") in (source, None)
    reply = text_of(run.file(each.number, "reply.md"))
    sent = reply and parse_reply(reply).kernel
    return not sent or sent.strip() == source.strip()


def text_of(path: Path, *, alone: bool = False) -> str | None:
    """Returns a file's text, and unless `alone` that of the files that it imports, or None if it cannot be read."""
    try:
        return bundle.read(path) if path.suffix == ".py" and not alone else read_source(path)
    except UserError:
        return None
