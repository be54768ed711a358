"""The three presets of --effort, each of which sets all of a run's budgets."""

from workbench.records import Record
from workbench.runs.schema import Effort


class Budgets(Record):
    rounds: int
    patience: int
    """The number of passing batches in a row with no gain that make a plateau. Without --jobs, a batch is one round."""
    failures: int
    """The number of failed batches in a row that end the run."""
    configs: int
    """The number of configs that the search tries for each shape of each candidate."""


EFFORTS: dict[Effort, Budgets] = {
    "quick": Budgets(rounds=6, patience=2, failures=3, configs=4),
    "normal": Budgets(rounds=20, patience=3, failures=5, configs=16),
    "thorough": Budgets(rounds=60, patience=6, failures=8, configs=64),
}
