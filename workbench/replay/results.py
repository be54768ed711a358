"""What a replay found. These models are the JSON of `replay`, which `--against` reads back."""

import json
from pathlib import Path

from pydantic import computed_field

from workbench.errors import UserError
from workbench.records import Evaluation, Evidence, Record
from workbench.replay.drift import Status, same_footing


class Replayed(Record):
    round: int
    file: str
    status: Status
    why: str
    edited: bool
    then: Evaluation
    now: Evaluation
    same_model: bool = True
    """Whether the cost model is unchanged. It is False for two estimates from different versions of it."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def time_compared(self) -> bool:
        return self.same_model and same_footing(self.then, self.now) and self.then.verdict == self.now.verdict == "pass"


class Difference(Record):
    what: str
    then: str | None
    now: str | None


class Replay(Record):
    run: str
    name: str
    evidence: Evidence
    gpu: str
    threshold: float
    best: int | None
    """The round that won the run."""
    problem_edited: bool
    kernels: list[Replayed]
    environment: dict[str, str]
    differences: list[Difference]

    @property
    def timed(self) -> dict[int, Evaluation]:
        """The new evaluations of the rounds that pass, unedited."""
        return {each.round: each.now for each in self.kernels if each.now.time_us and not each.edited}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ranking(self) -> list[int]:
        """The rounds that pass here, the fastest first. Measured ones are ranked by their speedup over the baseline."""
        slowness = {number: 1 / now.speedup if now.speedup else now.time_us or 0 for number, now in self.timed.items()}
        return sorted(slowness, key=slowness.__getitem__)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def status(self) -> Status:
        found = {each.status for each in self.kernels}
        if self.problem_edited or "broke" in found:
            return "broke"
        if "drifted" in found:
            return "drifted"
        is_unproven = any(each.status == "not comparable" and each.then.verdict == "pass" for each in self.kernels)
        return "not comparable" if is_unproven else "holds"


def read_replays(file: Path) -> dict[str, Replay]:
    """Returns the replays in a file of `replay --json` output, by the names of their runs."""
    try:
        data = json.loads(file.read_bytes())
        return {each["name"]: Replay.model_validate(each) for each in data.get("runs", [data])}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} is not a replay. Give --against what `workbench replay --json` printed.") from None
