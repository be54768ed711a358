"""Fills the templates in prompts/ from a run's state. The result is bounded however long the run."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import jinja2

from workbench import catalog, text
from workbench.agents.protocol import Channel, Prompt
from workbench.errors import UserError
from workbench.languages.registry import languages
from workbench.runs import best_file, wording
from workbench.runs.reader import Run
from workbench.runs.schema import MAX_JOBS, Round
from workbench.templates import environment
from workbench.tuning.lessons import Lesson
from workbench.tuning.strategy import Move

MAX_KERNEL_CHARS = 24_000
MAX_IDEAS = 60
MAX_FINDINGS = 6


def build_prompt(
    run: Run,
    move: Move,
    lessons: Sequence[Lesson] = (),
    channel: Channel = "reply",
    *,
    place: int = 0,
    together: int = 1,
) -> Prompt:
    """Builds a round's prompt. A redesign shows another parent's code, if any, and only the best kernel's figures.

    Each of the `together` requests of a batch is shown the attempt at its own `place` in the previous batch.
    """
    redesign, parent = move.redesign and not run.stopped, move.parent
    batch = [each for each in run.rounds[-MAX_JOBS:] if each.batch == run.rounds[-1].batch]
    best, last = run.best, batch[place % len(batch) if together > 1 else -1] if batch else None
    # Beyond MAX_IDEAS, the history keeps the ideas that won and the latest ones.
    ideas = {(each.proposed.idea, each.outcome, each.judged.improved): each for each in run.rounds}.values()
    winners = [each.number for each in ideas if each.judged.improved][-MAX_IDEAS // 2 :]
    kept = sorted(ideas, key=lambda each: (each.number in winners, each.number))[-MAX_IDEAS:]
    values = {
        "problem": text.shorten(text.read_source(run.folder / "problem" / "problem.py"), MAX_KERNEL_CHARS),
        "gpu": run.info.gpu,
        "language": run.settings.language,
        "language_title": languages()[run.settings.language].title,
        "allow": run.info.allow,
        "evidence": run.info.evidence,
        "triton_version": tuple(map(int, re.findall(r"[0-9]{1,4}", run.info.versions.get("triton", ""))[:2])),
        "hint": text.shorten(run.settings.hint or "", 4000),
        "best": _attempt(run, best) if best else None,
        "last": _attempt(run, last) if last and last is not best else None,
        "channel": channel,
        "stopped": run.stopped,
        "redesign": redesign,
        "parent": _attempt(run, parent) if redesign and parent else None,
        "lessons": lessons,
        "place": place,
        "together": together,
        "under_way": [each.idea for each in run.waiting],
        "history": sorted(kept, key=lambda each: each.number),
        "ideas_left_out": len(ideas) - len(kept),
        "max_findings": MAX_FINDINGS,
    }
    evaluation = run.evaluation(best.number) if best else None
    current = parent or (None if best else next((each for each in reversed(run.rounds) if each.judged.verdict), None))
    return Prompt(
        kernel=best_file.without_table(run.kernel(current.number) or "") if current else "",
        system=_render("system.md.j2", values),
        prompt=_render("round.md.j2", values),
        findings=evaluation.findings if evaluation else [],
        tried=[each.origin for each in run.proposals if each.origin],
    )


def _attempt(run: Run, each: Round) -> dict[str, Any]:
    source = run.kernel(each.number)
    code = text.shorten(best_file.without_table(source), MAX_KERNEL_CHARS) if source else None
    return {"round": each, "code": code, "evaluation": run.evaluation(each.number)}


def _render(name: str, values: dict[str, Any]) -> str:
    templates = environment(catalog.folders("prompts"), speed=wording.speed, roofline=wording.roofline)
    try:
        return templates.get_template(name).render(values).strip() + "\n"
    except (jinja2.TemplateError, UnicodeError) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else name
        raise UserError(
            f"The prompt template {place} fails: {error}. Fix it, or remove it to use the shipped one."
        ) from None
