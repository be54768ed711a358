"""The `replay` command."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from workbench.cli import options
from workbench.errors import UserError

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.records import Evaluation
    from workbench.replay.results import Replay

_STYLES = {"holds": "green", "not comparable": "yellow", "drifted": "red", "broke": "red"}


def replay(
    run: options.OptionalRun = None,
    every: Annotated[bool, Option("--all", help="Every run in --out.")] = False,
    best: Annotated[bool, Option("--best", help="Only a run's best kernel.")] = False,
    require_gpu: Annotated[bool, Option("--require-gpu", help="Exit with 2 instead of estimating.")] = False,
    threshold: Annotated[
        str | None, Option(metavar="PERCENT", help="The drift allowed.  [default: 5%, and 0.1% for an estimate]")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE", help="Compare with an earlier replay's --json, not with the run.")
    ] = None,
    gpu: Annotated[
        str | None, Option(metavar="NAME", help="The target.  [default: the GPU here, or else the run's]")
    ] = None,
    timeout: Annotated[
        float | None, Option(min=0.001, metavar="SECONDS", help="For each kernel.  [default: the run's]")
    ] = None,
    out: options.Out = Path("results"),
    as_json: options.Json = False,
) -> None:
    """Judge and time a run's kernels again. It says whether each holds, drifted or broke, and changes nothing."""
    from workbench.cli.screen import Screen
    from workbench.hardware.detect import choose_target
    from workbench.harness.fork_server import ForkServer
    from workbench.replay.results import read_replays
    from workbench.runs.reader import Run

    share, folders = _share(threshold), options.chosen_runs(run, every, out)
    earlier = read_replays(against) if against else {}
    replays: list[Replay] = []
    errors: dict[str, str] = {}
    with contextlib.closing(ForkServer()) as server, Screen(as_json) as screen:
        here = choose_target(gpu)
        if require_gpu and here.evidence != "measured":
            raise UserError(
                f"--require-gpu: there is no usable {gpu or 'GPU'} here, so nothing was replayed. "
                "`workbench doctor` says why."
            )
        from workbench.replay.replayer import Replayer  # The fork server imports PyTorch at the same time.

        replayer = Replayer(server, gpu, best, share, timeout, screen.progress)
        for folder in folders:
            try:
                opened = Run(folder)
                if against and opened.name not in earlier:
                    screen.say(f"warning: {against} has no replay of {opened.name}.", "yellow")
                replays.append(replayer.replay(opened, here, earlier.get(opened.name)))
                show_replay(screen, replays[-1])
            except UserError as error:
                if not every:
                    raise
                errors[str(folder)] = str(error)
                screen.say(f"error: {error}\n", "red")
    statuses = [each.status for each in replays] + ["error"] * len(errors)
    if every:
        timed = sum(any(kernel.time_compared for kernel in each.kernels) for each in replays)
        counts = ", ".join(f"{status}: {statuses.count(status)}" for status in dict.fromkeys(statuses))
        screen.say(f"Runs: {len(statuses)} ({counts}). With a time to compare: {timed}.", "bold")
    if as_json:
        dumped = [each.model_dump(mode="json") for each in replays]
        screen.print_json({"runs": dumped, "errors": errors} if every else dumped[0])
    # A run that cannot be replayed exits with 1, because in a nightly job 2 must mean that no GPU was found.
    raise typer.Exit(1 if {"drifted", "broke", "error"} & set(statuses) else 3 if "not comparable" in statuses else 0)


def _share(text: str | None) -> float | None:
    """Parses --threshold into a fraction. 5%, 5 and 0.05 are the same, and the output shows what was understood."""
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        value = float(text.removesuffix("%"))
        if 0 < value < 1 and not text.endswith("%"):
            return value
        if 0 <= value < 100:
            return value / 100
    raise UserError(f"Cannot read --threshold {text}. Give a percentage from 0 to below 100, such as 5%.")


def _figures(evaluation: "Evaluation") -> str:
    from workbench.runs.wording import time_with_interval

    time = time_with_interval(evaluation.time_us, evaluation.interval_us)
    if evaluation.verdict != "pass":
        return evaluation.verdict
    if evaluation.speedup_interval is None:
        return f"est. {time}"
    low, high = evaluation.speedup_interval
    return f"{time}, {evaluation.speedup:.2f}x PyTorch ({low:.2f} to {high:.2f})"


def show_replay(screen: "Screen", done: "Replay") -> None:
    from workbench.runs.comparison import speedup_between

    how = "measured on" if done.evidence == "measured" else "estimated, not measured, for"
    screen.say(f"{done.run}: {how} the {done.gpu}; drift allowed: {100 * done.threshold:g}%", "bold")
    if done.problem_edited:
        screen.say("The run's problem has been edited, so nothing was replayed. Undo that.", "red")
    elif not done.kernels:
        screen.say("It has no kernel to replay.", "yellow")
    else:
        ranks = {number: str(rank) for rank, number in enumerate(done.ranking, 1)}
        rows = [
            [
                *(str(each.round), each.file, _figures(each.then), _figures(each.now)),
                *("" if each.edited else ranks.get(each.round, ""), each.status),
            ]
            for each in done.kernels
        ]
        screen.table((["round", "file", "then", "now", "rank", "status"], rows))
    for each in done.kernels:
        if each.why:
            screen.say(f"{each.file}: {each.why}", _STYLES[each.status])
    for warning in dict.fromkeys(warning for each in done.kernels for warning in each.now.warnings):
        screen.say(f"warning: {warning}", "yellow")
    if done.best in done.ranking and done.best is not None and (leader := done.ranking[0]) != done.best:
        ratio, is_noise = speedup_between(done.timed[done.best], done.timed[leader])
        screen.say(
            f"Here round {leader} is the fastest: {ratio:.2f}x the speed of round {done.best}, which won the run"
            f"{'. That is within the noise' * is_noise}."
        )
    if done.differences:
        rows = [[each.what, each.then or "not recorded", each.now or "none"] for each in done.differences]
        screen.table((["what differs", "then", "now"], rows))
    else:
        screen.say("The environment is the same.")
    if done.ranking and not any(each.time_compared for each in done.kernels):
        why = "the recorded times are of another GPU or kind of evidence"
        if any(not each.same_model and each.then.evidence == "estimated" for each in done.kernels):
            why = "the cost model has changed, so the estimates are not comparable"
        advice = "To watch the times here, keep this replay's --json and give it to --against."
        screen.say(f"Only verdicts were compared: {why}. {advice}", "yellow")
    screen.say(f"{done.name}: {done.status}\n", f"bold {_STYLES[done.status]}")
