"""Three presets in place of many knobs."""

from workbench.records import Record
from workbench.runs.schema import Effort


class Budgets(Record):
    rounds: int
    patience: int
    """Passing candidates in a row that are no faster."""
    failures: int
    """Failed rounds in a row."""
    configs: int
    """Tried for each shape of each candidate."""


EFFORTS: dict[Effort, Budgets] = {
    "quick": Budgets(rounds=6, patience=2, failures=3, configs=4),
    "normal": Budgets(rounds=20, patience=3, failures=5, configs=16),
    "thorough": Budgets(rounds=60, patience=6, failures=8, configs=64),
}
