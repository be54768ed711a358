"""Fills the templates in prompts/ from a run's state. The result is bounded however long the run."""

import re
import traceback
from typing import Any

import jinja2

from workbench import catalog, text
from workbench.agents.protocol import Channel, Prompt
from workbench.errors import UserError
from workbench.languages.registry import languages
from workbench.records import Compilation, Evaluation
from workbench.runs import best_file, wording
from workbench.runs.reader import Run
from workbench.runs.schema import MAX_JOBS, Round
from workbench.templates import environment
from workbench.tuning import lessons, reading, strategy
from workbench.tuning.lessons import Recollection
from workbench.tuning.strategy import Move

MAX_PROBLEM_CHARACTERS = 24_000
MAX_IDEAS = 60
MAX_SETBACKS = 8
"""The number of recent rounds without a gain whose plans and reasons are shown."""
MAX_FINDINGS = 6


def build_prompt(
    run: Run,
    move: Move,
    memory: Recollection | None = None,
    channel: Channel = "reply",
    *,
    has_tools: bool = False,
    place: int = 0,
    together: int = 1,
) -> Prompt:
    """Builds a round's prompt. No kernel in it is ever cut, because the agent may have to edit it.

    Each of the `together` requests of a batch is shown the attempt at its own `place` in the previous batch.
    """
    memory, best = memory or Recollection(), run.best
    batch = [each for each in run.rounds[-MAX_JOBS:] if each.batch == run.rounds[-1].batch]
    last = batch[place % len(batch) if together > 1 else -1] if batch else None
    parent = move.parent or next((each for each in reversed(run.rounds) if each.judged.verdict), None)
    parent = best if run.stopped else parent
    # Beyond MAX_IDEAS, the history keeps the ideas that won and the latest ones.
    ideas = {(each.proposed.idea, each.outcome, each.judged.improved): each for each in run.rounds}.values()
    winners = [each.number for each in ideas if each.judged.improved][-MAX_IDEAS // 2 :]
    kept = sorted(ideas, key=lambda each: (each.number in winners, each.number))[-MAX_IDEAS:]
    setbacks = [each for each in kept if each.number and not each.judged.improved and each is not last][-MAX_SETBACKS:]
    values = _of_the_run(run) | {
        "problem": text.shorten(text.read_source(run.folder / "problem" / "problem.py"), MAX_PROBLEM_CHARACTERS),
        "gpu": run.info.gpu,
        "language": run.settings.language,
        "language_title": languages()[run.settings.language].title,
        "extended": run.settings.extended,
        "allow": run.info.allow,
        "triton_version": tuple(map(int, re.findall(r"[0-9]{1,4}", run.info.versions.get("triton", ""))[:2])),
        "hint": text.shorten(run.settings.hint or "", 4000),
        "last": _attempt(run, last) if last and last is not best else None,
        "channel": channel,
        "has_tools": has_tools and strategy.turns_of(run) > 1,
        "turns": strategy.turns_of(run),
        "recipes": reading.recipe_titles(),
        "stopped": run.stopped,
        "redesign": move.redesign and not run.stopped,
        "is_maturing": move.is_maturing,
        "is_stuck": move.is_stuck and not run.stopped,
        "parent": _attempt(run, parent) if parent and parent is not best else None,
        "lessons": memory.lessons,
        "notes": list(dict.fromkeys([*lessons.notes_of(run)[: lessons.MAX_NOTES], *memory.notes])),
        "rounds_left": left if (left := strategy.rounds_left(run)) < strategy.MOST_ROUNDS / 2 else None,
        "dollars_left": None if (usd := strategy.dollars_left(run)) is None else text.format_cost(usd),
        "minutes_left": strategy.minutes_left(run),
        "place": place,
        "together": together,
        "under_way": [each.idea for each in run.waiting],
        "history": sorted(kept, key=lambda each: each.number),
        "setbacks": {each.number: _why_not(run, each) for each in setbacks},
        "ideas_left_out": len(ideas) - len(kept),
    }
    evaluation = run.evaluation(best.number) if best else None
    return Prompt(
        kernel=best_file.without_table(run.kernel(parent.number) or "") if parent else "",
        system=_render("system.md.j2", values),
        prompt=_render("round.md.j2", values),
        gpu=run.info.gpu,
        findings=evaluation.findings if evaluation else [],
        tried=[each.origin for each in run.proposals if each.origin],
    )


def tool_answer(
    run: Run, *, evaluation: Evaluation | None, compiled: Compilation | None = None, is_timed: bool = False
) -> str:
    values = {"evaluation": evaluation, "compiled": compiled, "is_timed": is_timed}
    return _render("tool.md.j2", _of_the_run(run) | values).strip()


def _of_the_run(run: Run) -> dict[str, Any]:
    best = _attempt(run, run.best) if run.best else None
    over = wording.yardstick(run).replace("the start", "the starting kernel")
    return {"evidence": run.info.evidence, "over": over, "best": best, "max_findings": MAX_FINDINGS}


def _attempt(run: Run, each: Round) -> dict[str, Any]:
    source = run.kernel(each.number)
    return {
        "round": each,
        "code": source and best_file.without_table(source),
        "evaluation": run.evaluation(each.number),
    }


def _why_not(run: Run, each: Round) -> str:
    """Returns the reason why a round failed, or else the highest finding on a kernel that was no faster."""
    if (evaluation := run.evaluation(each.number)) is None or each.judged.same_as is not None:
        return ""
    return evaluation.reason if evaluation.verdict != "pass" else "".join(e.message for e in evaluation.findings[:1])


def _render(name: str, values: dict[str, Any]) -> str:
    filters: dict[str, Any] = {"speed": wording.speed, "roofline": wording.roofline, "unexplained": wording.unexplained}
    filters |= {"estimate": wording.compiled_estimate}
    templates = environment(catalog.folders("prompts"), **filters)
    try:
        return templates.get_template(name).render(values).strip() + "\n"
    except (jinja2.TemplateError, UnicodeError) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else name
        raise UserError(
            f"The prompt template {place} fails: {error}. Fix it, or remove it to use the shipped one."
        ) from None
