"""Reads TTGIR, the IR in which tiles have layouts, row by row. Its text is a private interface of Triton."""

import re
from collections.abc import Iterator

from workbench.costmodel.features import Feature
from workbench.costmodel.listing import Row
from workbench.languages.triton.ir import Locations

_LOCATION = re.compile(r' loc\((?:"[^"]*+"|[^()"]++|\((?:"[^"]*+"|[^()"]++|\([^()]*+\))*+\))*+\)')
_DEFINITION = re.compile(r"\s*(%[\w.$-]+)\S* = (\S+) ?(%[\w.$-]+)?")
_VIEWS = ("ttg.memdesc_trans", "ttg.memdesc_reshape")


def rows(text: str) -> list[Row]:
    """Returns the rows without their locations, whose paths are private."""
    locations = Locations(text)
    return [
        (_LOCATION.sub("", row).rstrip(), 0 if row.endswith("{") else locations.line(row.partition(" loc(")[2]))
        for row in text.splitlines()
        if row.strip() and not row.startswith("#loc")
    ]


def without_locations(text: str) -> str:
    """Returns the IR without its locations. Every row keeps its number."""
    return "\n".join("" if row.startswith("#loc") else _LOCATION.sub("", row) for row in text.splitlines())


def moves(found: list[Row]) -> Iterator[tuple[Feature, int]]:
    """Yields the lines at which a tile changes its layout, or a computed one is put into shared memory."""
    ops = {each[1]: (each[2], each[3], line) for text, line in found if (each := _DEFINITION.match(text))}
    read = {operand for name, operand, _ in ops.values() if name == "ttg.local_load"}
    read |= {operand for result, (name, operand, _) in ops.items() if name in _VIEWS and result in read}
    for result, (name, operand, line) in ops.items():
        if name == "ttg.convert_layout":
            yield "conversion", line
        elif name == "ttg.local_alloc" and operand in ops and not ops[operand][0].endswith("load"):
            yield "round_trip" if result in read else "shared_operand", line
