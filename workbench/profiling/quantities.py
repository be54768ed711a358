"""Parses numbers as any locale prints them, and ncu's scaled units."""

import math
import re
import unicodedata

DECIMAL_MARKS = ".,"
_UNKNOWN = re.compile(r"(?:\(!\) *)?(?:#?n/?a|n\.a\.|[-+]?nan|[-+]?inf|no data|none|null|[-\u2013\u2014]*)", re.I)
# A metric with instances is followed by their values or their count.
_TRAILER = re.compile(r"\s*%$|\s+[({].*$")
_NANOSECONDS = {"n": 1.0, "u": 1e3, "\u03bc": 1e3, "m": 1e6, "": 1e9}
_TIME = re.compile(r"([num\u03bc]?)s(?:ec(?:onds?)?)?")
_SCALED = re.compile(r"([kmgtp]?)(i?)(bytes?|b|hz)")


def _pattern(mark: str) -> re.Pattern[str]:
    separator = "[" + DECIMAL_MARKS.replace(mark, "") + " '\u2019]"
    grouped = rf"[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}"  # Indian locales group digits in twos.
    return re.compile(rf"([-+]?)({grouped}|\d+|(?=[{mark}]\d))(?:[{mark}](\d*))?([eE][-+]?\d+)?", re.ASCII)


_NUMBERS = {mark: _pattern(mark) for mark in DECIMAL_MARKS}


def means_unknown(text: str) -> bool:
    return _UNKNOWN.fullmatch(text) is not None


def number(text: str, mark: str) -> float | None:
    """Parses `text` with `mark` as the decimal mark. Returns None if it is not a number when read that way."""
    parts = _NUMBERS[mark].fullmatch(_TRAILER.sub("", unicodedata.normalize("NFKC", text)).lstrip("'"))
    if parts is None:
        return None
    sign, whole, fraction, exponent = parts.groups("")
    value = float(f"{sign}0{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")
    return value if math.isfinite(value) else None


def base_unit(unit: str) -> tuple[str, float]:
    """Returns the base unit and the factor to it. Times are in ns, rates per second, and a Kbyte is 1000 bytes."""
    above, _, below = (part.strip() for part in unit.casefold().partition("/"))
    name, factor = above, 1.0
    if time := _TIME.fullmatch(above):
        name, factor = "ns", _NANOSECONDS[time[1]]
    elif scaled := _SCALED.fullmatch(above):
        name = "cycle/s" if scaled[3] == "hz" else "byte"
        factor = (1024.0 if scaled[2] else 1000.0) ** " kmgtp".index(scaled[1] or " ")
    if time := _TIME.fullmatch(below):
        return f"{name}/s", factor * 1e9 / _NANOSECONDS[time[1]]
    return f"{name}/{below}" if below else name, factor
