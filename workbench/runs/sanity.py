"""Checks stored records beyond their types, so that damage is reported on reading and does not break a chart."""

from typing import Any, TypeVar

from workbench.records import Evaluation, Record
from workbench.runs.schema import Judged

Stored = TypeVar("Stored", bound=Record)
_FREE = {"settings", "config", "trials", "counters", "findings", "samples_us", "coverage"}
"""The fields that are not range-checked, because their numbers come from the user or a tool, or are only printed."""
_LARGEST, _SMALLEST = 1e20, 1e-20


def checked(record: Stored) -> Stored:
    """Returns the record if its numbers are in range and agree with its verdict. Raises ValueError otherwise."""
    _check_numbers(record)
    if isinstance(record, Judged | Evaluation) and record.verdict == "pass":
        if min(record.time_us or 0, record.speedup or 0) <= 0 or record.roofline_share is None:
            raise ValueError("a pass without its figures")
        if isinstance(record, Evaluation) and not (
            record.shapes and all(e.time_us and e.speedup for e in record.shapes)
        ):
            raise ValueError("a pass without its shapes")
    elif isinstance(record, Judged) and record.improved:
        raise ValueError("a best kernel that did not pass")
    return record


def _check_numbers(value: Any) -> None:
    if isinstance(value, Record):
        value = [each for name, each in vars(value).items() if name not in _FREE]
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            _check_numbers(each)
    elif isinstance(value, int | float) and value != 0 and not _SMALLEST < abs(value) < _LARGEST:
        raise ValueError(f"the number {value}")
