"""The `tune` command on a folder of tasks."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.tuning.suite import TaskResult


def tune_all(files: list[Path], out: Path, settings: dict[str, Any], ray: str | None, as_json: bool) -> int:
    """Tunes every task, prints the summary, and returns the exit status."""
    from workbench.cli.screen import Screen
    from workbench.text import format_cost, format_time, one_line
    from workbench.tuning.suite import Suite, totals

    outcomes: list[TaskResult] = []
    with (
        Screen(as_json) as screen,
        contextlib.closing(Suite(files, out, settings, ray, screen.say, screen.progress)) as suite,
        contextlib.suppress(KeyboardInterrupt),
    ):
        screen.say(suite.target.announcement)
        screen.say(f"Agent: {suite.agent_description}.")
        if (limit := suite.settings.max_cost_usd) is not None:
            screen.say(f"--max-cost is for each task: {format_cost(limit * len(files))} for all {len(files)}.")
        for each in suite.outcomes():
            outcomes.append(each)
            verdict, why = verdict_of(each)
            screen.say(f"{len(outcomes)}/{len(files)} {each.name}: {verdict}. {one_line(why, 600)}".rstrip())

    measured, figures = suite.target.evidence == "measured", totals(outcomes)
    time, over = ("time", "vs PyTorch") if measured else ("est. time", "est. vs start")
    rows = [
        [
            one_line(each.name, 60),
            verdict_of(each)[0],
            *([format_time(result.time_us or 0), f"{result.speedup:.2f}x"] if (result := each.result) else ["", ""]),
            format_cost(each.run.cost_usd) if each.run else "",
        ]
        for each in outcomes
    ]
    screen.table((["task", "verdict", time, over, "cost"], rows))
    mean = figures["geometric_mean_speedup"]
    shares = [f"{figures[name]} ({figures[f'share_{name}']:.0%})" for name in ("correct", "faster")]
    screen.table(
        (
            ["tasks", "correct", f"faster ({over})", f"geometric mean ({over})", "cost"],
            [[str(len(outcomes)), *shares, f"{mean:.2f}x" if mean else "", format_cost(figures["cost_usd"])]],
        )
    )
    if not measured:
        screen.say("These speedups are estimates over each task's first kernel. Only a GPU can compare with PyTorch.")
    last = outcomes[-1] if outcomes and not outcomes[-1].refusal else None
    stop_reason = last.stop_reason if last and last.stop_reason in ("interrupted", "agent_error") else None
    stop_reason = stop_reason or ("interrupted" if len(outcomes) < len(files) else None)
    if stop_reason:
        screen.say(f"Stopped ({stop_reason}) at {len(outcomes)} of {len(files)} tasks. The same command goes on.")
    screen.verbatim(f"Runs:    {out}")
    if as_json:
        tasks = [
            {"name": each.name, "verdict": verdict_of(each)[0], "reason": verdict_of(each)[1]}
            | (each.run.summary() if each.run else {"run": None, "best": None})
            for each in outcomes
        ]
        speedup_over = "pytorch" if measured else "start"
        head = {"evidence": suite.target.evidence, "speedup_over": speedup_over, "stop_reason": stop_reason}
        screen.print_json(head | figures | {"tasks": tasks})
    return 130 if stop_reason == "interrupted" else int(stop_reason is not None or not figures["correct"])


def verdict_of(outcome: "TaskResult") -> tuple[str, str]:
    """Returns a task's verdict in one word, and the reason if it is not `pass`."""
    run = outcome.run
    if outcome.result:
        return "pass", outcome.refusal
    if outcome.refusal or run is None:
        return "no_start" if outcome.lacks_a_start else "refused", outcome.refusal
    if run.stopped and (not run.rounds or run.stopped.reason in ("interrupted", "agent_error")):
        return run.stopped.reason, run.stopped.detail
    if run.starts_from_pytorch and not run.agent_rounds:
        return "pytorch", "The start is PyTorch's, with no kernel of its own."
    last = run.result or run.evaluation(run.rounds[-1].number)
    return (last.verdict, last.reason) if last else (run.rounds[-1].outcome, "")
