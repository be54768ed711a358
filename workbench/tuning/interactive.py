"""`start`, `submit` and `stop`: the loop of `tune`, paused wherever it would ask its agent."""

import contextlib
import fcntl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.agents.interactive import NAME, InteractiveAgent
from workbench.agents.reply import with_notes
from workbench.errors import UserError
from workbench.problems.locate import read_candidate
from workbench.records import Evaluation, Progress, quiet
from workbench.runs import best_file
from workbench.runs.reader import RESULTS, Run, open_run
from workbench.runs.schema import Round
from workbench.runs.writer import Writer, check_writable
from workbench.text import one_line
from workbench.tuning import api, lessons
from workbench.tuning.loop import CLOSED
from workbench.tuning.prompt import build_prompt


@dataclass(frozen=True)
class Turn:
    """What `start` and `submit` return to the person or coding agent that drives a run."""

    run: Run
    briefing: str
    """The system prompt, with the problem, the GPU and the rules. It is the same in every round."""
    feedback: str

    @property
    def round(self) -> Round | None:
        return self.run.rounds[-1] if self.run.rounds else None

    @property
    def evaluation(self) -> Evaluation | None:
        return self.run.evaluation(self.round.number) if self.round else None


def start(problem: str | Path, *, by: str | None = None, **arguments: Any) -> Turn:
    """Opens a run that `submit` drives, and judges its starting kernel.

    Args:
        problem: The name of a shipped problem, or the path of a problem's file or folder.
        by: Who writes the kernels, for the log.
        **arguments: The other arguments of `tune`, but for the agent.
    """
    agent = _agent(by)
    return _turn(api.tune(problem, agent=agent, proposer=InteractiveAgent(agent), **arguments))


def submit(
    run: str | Path,
    file: str | Path,
    *,
    note: str = "",
    notes: str | None = None,
    reopen: bool = False,
    by: str | None = None,
    rounds: int | None = None,
    out: str | Path = RESULTS,
    progress: Progress = quiet,
) -> Turn:
    """Judges, times and logs one kernel as a run's next round.

    Args:
        run: The run's folder, its name under `out`, or `latest`.
        file: The path of the kernel.
        note: The idea in one line, and then why it should be faster.
        notes: What you learnt that holds for other problems too. Later runs on this GPU are shown it.
        reopen: Whether to go on with a run that has stopped.
        by: Who wrote the kernel, if that has changed.
        rounds: A new limit on the run's rounds.
        out: The folder that holds the runs.
        progress: Is called with the current step.
    """
    # A copy of best.py includes its WINNERS table, which does not apply to the edited kernel.
    source, folder = best_file.without_table(read_candidate(Path(file))), open_run(run, out).folder
    with _in_turn(folder, progress) as before:
        if before.stopped and before.stopped.reason != "interrupted" and not reopen:
            raise UserError(_stopped(before))
        agent = before.settings.agent if before.is_driven and not by else _agent(by)
        # An interrupted submission is judged first. If the same file is sent again, it does not start a second round.
        is_repeat = before.pending is not None and before.kernel(before.pending.round) == source
        proposer = InteractiveAgent(agent, None if is_repeat else source, with_notes(note, notes))
        after = api.tune(resume=folder, agent=agent, rounds=rounds, proposer=proposer, progress=progress)
        if after.stopped and after.stopped.reason == "interrupted":
            raise KeyboardInterrupt
        if proposer.waiting:
            raise UserError(_stopped(after))
        return _turn(after)


def stop(run: str | Path, *, out: str | Path = RESULTS, progress: Progress = quiet) -> Run:
    """Closes a run that is open for submissions, and times a measured winner afresh. A closed run stays as it is.

    Args:
        run: The run's folder, its name under `out`, or `latest`.
        out: The folder that holds the runs.
        progress: Is called with the current step.
    """
    with _in_turn(open_run(run, out).folder, progress) as before:
        if before.stopped and not before.is_open:
            return before
        if not before.is_driven:
            raise UserError(f"{before.folder} is not open for submissions. Ctrl-C stops a `tune` that is running.")
        if before.waiting or before.info.evidence == "measured":
            proposer = InteractiveAgent(before.settings.agent, closes=True)
            return api.tune(resume=before.folder, proposer=proposer, progress=progress)
        with Writer(before.folder) as writer:
            writer.append(CLOSED)
            writer.publish()
            return writer.run


@contextlib.contextmanager
def _in_turn(folder: Path, progress: Progress) -> Iterator[Run]:
    check_writable(folder)
    with (folder / "run.json").open("r+b") as queue:  # NFS locks only a file that is open for writing.
        try:
            fcntl.flock(queue, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress("waiting for another submission to this run")
            fcntl.flock(queue, fcntl.LOCK_EX)
        yield Run(folder)


def _agent(by: str | None) -> str:
    return f"{NAME}:{one_line(by, 80)}" if by else NAME


def _stopped(run: Run) -> str:
    assert run.stopped is not None
    reason = run.stopped.reason
    step = {
        "rounds": "To go on, add --reopen and a higher --rounds (over MCP, `reopen` and `rounds`).",
        "time": f"To go on, start a new run with --start {run.folder / 'best.py'}",
    }.get(reason, "To go on, add --reopen (over MCP, `reopen`).")
    detail = run.stopped.detail.partition(". ")[0].rstrip(".")
    return f"The kernel was not judged, because the run has stopped ({reason}): {detail}. {step}"


def _turn(run: Run) -> Turn:
    request = build_prompt(run, api.STRATEGY.next_moves(run, 1)[0], lessons.for_run(run), "submit")
    return Turn(run, request.system, request.prompt)
