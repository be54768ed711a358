"""Defines Bottleneck, a finding about a whole program."""

from typing import Literal

from workbench.records import Finding
from workbench.text import format_time


class Bottleneck(Finding):
    """`message` is the evidence, `advice` the fix, and `share` the part of the time that it costs."""

    source: Literal["timeline"] = "timeline"  # type: ignore[assignment]
    cause: str
    location: str | None = None
    cost_ns: int | None
    """The time that it costs, or None if the file cannot tell. `share` is then 0."""
    saving_ns: int | None = None
    """The most time that the fix could save."""
    max_speedup: float | None = None
    """The whole program's speedup if all of `saving_ns` were saved and nothing else changed."""


def bottleneck(
    id: str, cost_ns: float | None, message: str, *, cause: str, advice: str, location: str | None = None
) -> Bottleneck:
    cost = None if cost_ns is None else round(cost_ns)
    return Bottleneck(
        id=id, message=message, cause=cause, advice=advice, location=location, cost_ns=cost, saving_ns=cost
    )


def slight(id: str, cost_ns: float) -> Bottleneck:
    """Returns a below-threshold cost with no message. It counts only if another recording passes the threshold."""
    return bottleneck(id, cost_ns, "", cause="", advice="")


def saving(found: Bottleneck, saving_ns: float | None) -> Bottleneck:
    return found.model_copy(update={"saving_ns": None if saving_ns is None else round(saving_ns)})


def duration(time_ns: float) -> str:
    return f"{time_ns / 1e9:.2f} s" if time_ns >= 1e10 else format_time(time_ns / 1000)


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}" + ("" if round(count) == 1 else "es" if noun.endswith("ch") else "s")
