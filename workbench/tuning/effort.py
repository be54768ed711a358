"""The three presets of --effort, each of which sets all of a run's budgets."""

from workbench.records import Record
from workbench.runs.schema import Effort


class Budgets(Record):
    rounds: int
    turns: int
    """The most replies of a model in one round."""
    patience: int
    """The number of passing batches with no gain that make a plateau near the roofline. It grows with the headroom."""
    failures: int
    """The number of failed batches in a row that end the run."""
    configs: int
    """The number of configs that the search tries for each shape of each candidate."""


EFFORTS: dict[Effort, Budgets] = {
    "quick": Budgets(rounds=6, turns=8, patience=2, failures=3, configs=4),
    "normal": Budgets(rounds=20, turns=16, patience=3, failures=5, configs=16),
    "thorough": Budgets(rounds=60, turns=32, patience=6, failures=8, configs=64),
}
