"""Opens a run's folder. The log is the source of truth; best.py and README.md are derived from it."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from workbench import bundle
from workbench.agents import interactive
from workbench.agents.conversation import Entry, seconds_of, spending, usage_of
from workbench.errors import UserError
from workbench.records import Evaluation, KernelInfo, Usage
from workbench.runs import sanity, unfinished
from workbench.runs.schema import (
    EVENT,
    FORMAT,
    Event,
    Judged,
    Proposed,
    Resumed,
    Retimed,
    Round,
    RunInfo,
    SavedTiming,
    Stopped,
)

if TYPE_CHECKING:
    import pandas

RESULTS = Path("results")


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._begin(_read_info(folder))
        judged = [path.parent for path in folder.glob("rounds/*/evaluation.json")]  # Before the log, which may grow.
        self._read_log()
        self._check_the_log_has(judged)
        finished = {each.conversation for each in self.proposals}
        self.unfinished: dict[str, list[Entry]] = {
            name: entries for name, entries in unfinished.read(folder).items() if name not in finished
        }

    def _begin(self, info: RunInfo) -> None:
        self.info = info
        self.settings, self.agent_description = self.info.settings, self.info.agent_description
        self.agents = [self.settings.agent]
        """The agents that the run has used, in order. There are several if it was resumed with another agent."""
        self.rounds: list[Round] = []
        """The judged rounds, in order. Round 0 is the starting kernel, if there is one."""
        self._by_number: dict[int, Round] = {}
        self.best: Round | None = None
        self.first_passing: Round | None = None
        """The first round that passed, which estimated speedups are relative to."""
        self.waiting: list[Proposed] = []
        """Replies that have not been judged yet, in the order in which they will be."""
        self.stopped: Stopped | None = None
        self.fresh_from = 0
        """The index in `rounds` where the plateau count starts. Resuming after a plateau, or a new hint, moves it."""
        self.retimed: int | None = None
        self.paid: list[Proposed] = []
        """The proposals that the workbench asked for, and not those that were submitted to it."""
        self.limited_from = 0
        """The index in `paid` at which the present agent and --max-cost began."""
        self.unfinished = {}
        """The conversations that have not become rounds yet, by name. Their spending is the run's too."""
        self.whole_bytes = 0
        """The length of the log without a last line that a crash cut short."""

    def _read_log(self) -> None:
        log = self.folder / "log.jsonl"
        for number, line in enumerate((log.read_bytes() if log.exists() else b"").splitlines(keepends=True), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    self.apply(sanity.checked(EVENT.validate_json(text)))
            except ValueError:
                if not line.endswith((b"\n", b"\r")):
                    break
                raise UserError(
                    f"{log}, line {number}, is damaged. Restore it, or delete it and the lines after it, and move "
                    "their rounds out of rounds/."
                ) from None
            self.whole_bytes += len(line)

    def _check_the_log_has(self, judged: list[Path]) -> None:
        """A round is logged before it is judged. Going on without its line would write over what was paid for."""
        log, known = self.folder / "log.jsonl", {each.round for each in self.proposals}
        lost = sorted(each.name for each in judged if each.name.isdecimal() and int(each.name) not in known)
        if lost or (not log.exists() and any(self.folder.glob("rounds/[0-9]*"))):
            fault = f"lacks rounds/{lost[0]}{f' to {lost[-1]}' * (len(lost) > 1)}" if log.exists() else "is missing"
            raise UserError(
                f"{log} {fault}, so the run is left as it is. Restore the log from a copy of the run, or begin a new "
                f"run with --start {self.folder / 'best.py'}"
            )

    def __repr__(self) -> str:
        best = f"round {self.best.number} is the best" if self.best else "no kernel has passed"
        return f"<Run {self.folder}: {self.info.evidence}, {best}>"

    def apply(self, event: Event) -> None:
        match event:
            case Proposed():
                self.waiting.append(event)
                self.paid += [] if self.is_driven else [event]
                self.unfinished = {name: each for name, each in self.unfinished.items() if name != event.conversation}
            case Judged():
                if self.pending is None or self.pending.round != event.round:
                    raise ValueError("a verdict without a proposal")
                each = self._by_number[event.round] = Round(proposed=self.waiting.pop(0), judged=event)
                self.rounds.append(each)
                if event.improved:
                    self.best, self.first_passing = each, self.first_passing or each
            case Retimed():
                self.retimed = event.round
            case Resumed():
                reason = self.stopped and self.stopped.reason
                is_reopened = reason == "plateau" or (
                    reason == "roofline" and interactive.is_named(event.settings.agent)
                )
                if is_reopened or event.settings.hint != self.settings.hint:
                    self.fresh_from = len(self.rounds)
                if any(
                    getattr(event.settings, name) != getattr(self.settings, name) for name in ("agent", "max_cost_usd")
                ):
                    self.limited_from = len(self.paid)
                self.agents += [event.settings.agent] * (event.settings.agent != self.settings.agent)
                self.settings, self.agent_description, self.stopped = event.settings, event.agent_description, None
            case Stopped():
                self.stopped = event

    @property
    def name(self) -> str:
        """The name of the run's folder, even if the folder was given as `.`."""
        return self.folder.resolve().name

    @property
    def is_driven(self) -> bool:
        """Whether its kernels come through `submit`."""
        return interactive.is_named(self.settings.agent)

    @property
    def is_open(self) -> bool:
        """Whether it is waiting for a submission. One that was interrupted does not close it."""
        return self.is_driven and (self.stopped is None or self.stopped.reason == "interrupted")

    @property
    def pending(self) -> Proposed | None:
        return self.waiting[0] if self.waiting else None

    @property
    def last_passing(self) -> Evaluation | None:
        """The evaluation of the latest round that passed."""
        return next((self.evaluation(each.number) for each in reversed(self.rounds) if each.outcome == "pass"), None)

    @property
    def starts_from_pytorch(self) -> bool:
        return bool(self.rounds) and self.rounds[0].is_pytorchs

    @property
    def agent_rounds(self) -> int:
        return self.rounds[-1].number if self.rounds else 0

    @property
    def proposals(self) -> list[Proposed]:
        return [each.proposed for each in self.rounds] + self.waiting

    @property
    def usage(self) -> Usage:
        """All that the run has used, with the attempts that have not become a round."""
        return Usage.total([*(each.usage for each in self.proposals), *map(usage_of, self.unfinished.values())])

    @property
    def cost_usd(self) -> float | None:
        return self.usage.cost_usd

    @property
    def paid_usd(self) -> float:
        """What the workbench is known to have paid for. It is what --max-cost limits."""
        attempts = [each for entries in self.unfinished.values() for each in spending(entries).values()]
        return sum(each.usage.cost_usd or 0.0 for each in self.paid) + sum(e.usage.cost_usd or 0.0 for e in attempts)

    @property
    def minutes(self) -> float:
        """The minutes that the rounds took. A batch of parallel rounds counts as long as its slowest one."""
        spans = [(each.batch, each.proposed.seconds + each.judged.seconds) for each in self.rounds]
        spans += [(each.batch or each.round, each.seconds) for each in self.waiting]
        spans += [(unfinished.opening(entries).batch, seconds_of(entries)) for entries in self.unfinished.values()]
        return sum(dict(sorted(spans)).values()) / 60

    def round(self, number: int) -> Round:
        found = self._by_number.get(number)
        if found is None:
            has = f"rounds {self.rounds[0].number} to {self.rounds[-1].number}" if self.rounds else "no finished round"
            raise UserError(f"The run has no round {number}. It has {has}.")
        return found

    def file(self, number: int, name: str) -> Path:
        return self.folder / "rounds" / f"{number:03d}" / name

    def kernel(self, number: int) -> str | None:
        path = self.file(number, "kernel.py")
        return bundle.read(path) if path.exists() else None

    def evaluation(self, number: int, name: str = "evaluation.json") -> Evaluation | None:
        """Returns a round's evaluation, or None if its reply held no kernel."""
        if self.round(number).judged.verdict is None:
            return None
        path = self.file(number, name)
        try:
            evaluation = sanity.checked(Evaluation.model_validate_json(path.read_text("utf-8-sig")))
            if name == "evaluation.json" and evaluation.verdict != self.round(number).judged.verdict:
                raise ValueError("not the log's verdict")
            return evaluation
        except (OSError, ValueError):
            raise UserError(f"{path} is missing or damaged. Restore it from a copy of the run.") from None

    def saved_timing(self, number: int) -> SavedTiming | None:
        """Returns the timing of a round that has no verdict yet. A damaged one is simply taken again."""
        with contextlib.suppress(OSError, ValueError):
            saved = SavedTiming.model_validate_json(self.file(number, "timed.json").read_bytes())
            sanity.checked(saved.evaluation)
            return saved
        return None

    def machine_code(self, number: int | None) -> tuple[int, list[KernelInfo], str]:
        """Returns the number, the kernels and the machine code listing of a round, by default the best one.

        A listing is kept only for the start and the best. It is empty for other rounds, which `show --sass` compiles.
        """
        each = self.best if number is None else self.round(number)
        evaluation = self.evaluation(each.number) if each else None
        if each is None or evaluation is None:
            raise UserError(f"Name a round that has a kernel. `workbench show {self.folder.name}` lists them.")
        holder = each.number if each.judged.same_as is None else each.judged.same_as
        file = self.file(holder, "machine_code.txt")
        return each.number, evaluation.kernels, file.read_text("utf-8") if file.exists() else ""

    @property
    def result(self) -> Evaluation | None:
        """The best kernel's evaluation, from the final retiming if there was one."""
        if self.best is None:
            return None
        return self.evaluation(
            self.best.number, "retimed.json" if self.retimed == self.best.number else "evaluation.json"
        )

    def to_frame(self) -> "pandas.DataFrame":
        """Returns a row per round. Estimated speedups are over the first passing round, measured ones over PyTorch."""
        import pandas

        rows = [
            (
                *(each.number, each.proposed.idea, each.outcome, each.judged.improved, each.judged.evidence),
                *(each.judged.time_us, *(each.judged.interval_us or (None, None))),
                *(each.judged.speedup, *(each.judged.speedup_interval or (None, None)), each.judged.roofline_share),
                *(each.proposed.usage.cost_usd, each.proposed.seconds + each.judged.seconds),
                *(each.proposed.usage.input_tokens, each.proposed.usage.output_tokens),
            )
            for each in self.rounds
        ]
        figures = ["time_us", "time_low_us", "time_high_us", "speedup", "speedup_low", "speedup_high"]
        figures += ["roofline_share", "cost_usd", "seconds"]
        columns = ["round", "idea", "verdict", "improved", "evidence", *figures, "input_tokens", "output_tokens"]
        return pandas.DataFrame(rows, columns=columns).astype(dict.fromkeys(figures, float)).set_index("round")

    def summary(self) -> dict[str, Any]:
        """Returns the summary that `workbench tune --json` prints."""
        best, result = self.best, self.result
        fields = {"evidence", "verdict", "time_us", "interval_us", "speedup", "speedup_interval", "roofline_share"}
        fields |= {"own_share"}
        return {
            "run": str(self.folder),
            "problem": self.info.problem,
            "agent": self.settings.agent,
            "gpu": self.info.gpu.name,
            "evidence": self.info.evidence,
            "allow": self.info.allow,
            "rounds": self.agent_rounds,
            "stop_reason": self.stopped.reason if self.stopped else None,
            "stop_detail": self.stopped.detail if self.stopped else None,
            "open": self.is_open,
            "cost_usd": self.cost_usd,
            "paid_usd": self.paid_usd,
            "best": {"file": str(self.folder / "best.py"), "round": best.number, **result.model_dump(include=fields)}
            if best and result
            else None,
        }


def _read_info(folder: Path) -> RunInfo:
    path = folder / "run.json"
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise UserError(
                f"{folder} has format {data['format']}, and this release reads up to {FORMAT}. Upgrade the workbench."
            )
        return sanity.checked(RunInfo.model_validate(data))
    except (OSError, ValueError, KeyError, TypeError, ValidationError):
        raise UserError(f"{path} is missing or damaged. Restore it from a copy of the run.") from None


def run_folders(out: Path = RESULTS) -> list[Path]:
    """Returns the run folders, oldest first by recorded start time, because a git checkout does not keep mtimes."""

    def started(folder: Path) -> str:
        try:
            return str(json.loads((folder / "run.json").read_bytes())["started"])  # This reads newer formats too.
        except (OSError, ValueError, KeyError, TypeError):
            return ""

    return sorted(
        (path.parent for path in out.glob("[!.]*/run.json")), key=lambda folder: (started(folder), folder.name)
    )


def open_run(run: str | Path, out: str | Path = RESULTS) -> Run:
    """Opens a run for reading.

    Args:
        run: The run's folder, its name under `out`, or `latest`.
        out: The folder that holds the runs.
    """
    for folder in (Path(run), Path(out) / run):
        if (folder / "run.json").is_file():
            return Run(folder)
    if str(run) == "latest" and (folders := run_folders(Path(out))):
        return Run(folders[-1])
    raise UserError(f"No run {str(run)!r} in {out}/. `workbench runs` lists them; for another folder, add --out DIR.")
