"""Prints a kernel's IR or machine code with the candidate's source lines beside it."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from workbench.records import Record
from workbench.text import one_line

Row = tuple[str, int]
"""A row of compiled code, and the source line that it came from, or 0."""
_COMMENT_COLUMN = 56


class Listing(Record):
    kernel: str
    title: str
    rows: list[Row]
    file: str = ""
    """The name of the file that the lines are in, if it is not the candidate's own."""
    code: dict[int, str] = {}
    """The text of each source line that the rows name."""
    hot: list[int] = []
    """The source lines of the loop that runs the most instructions. It is empty if no loop does."""

    @property
    def offsets(self) -> dict[int, int]:
        """The source line of each SASS instruction, by its offset in the kernel."""
        return {int(found[1], 16): line for text, line in self.rows if (found := re.match(r"/\*(\w+)\*/", text))}

    def text(self, *, hot_only: bool = False) -> str:
        """Returns the rows, each with the number of its source line. The line's text is given where it first occurs."""
        rows, title = self.rows, self.title + f", with lines of {self.file}" * bool(self.file)
        if hot_only and (loop := self._hot_loop()):
            rows = [row for row in rows if row[0].startswith("#")] + loop  # These are TTGIR's layouts.
            title += ". Only the hot loop is shown"
        printed, seen = [f"// {title}"], set()
        for text, line in rows:
            code = "" if line in seen else f": {one_line(self.code.get(line, ''), 100)}"
            printed.append(f"{text:{_COMMENT_COLUMN}}  // line {line}{code}" if line else text)
            seen.add(line)
        return "\n".join(printed) + "\n"

    def _hot_loop(self) -> list[Row]:
        def likeness(loop: list[Row]) -> tuple[float, int]:
            lines = {line for _, line in loop if line}
            return len(lines & set(self.hot)) / len(lines | set(self.hot)), len(loop)

        return max(_loops(self.rows), key=likeness, default=[]) if self.hot else []


def _loops(rows: list[Row]) -> Iterator[list[Row]]:
    """Yields each stretch of rows from a label to a branch back to it, or from `scf.for` to its closing brace."""
    labels: dict[str, int] = {}
    opened: dict[int, int] = {}
    for place, (text, _) in enumerate(rows):
        indent = len(text) - len(text.lstrip())
        if re.search(r"\bscf\.(for|while)\b", text):
            opened[indent] = place
        elif text.lstrip().startswith("}") and not text.endswith("{") and indent in opened:
            yield rows[opened.pop(indent) : place + 1]
        elif label := re.fullmatch(r"\s*([.$\w]+):", text):
            labels[label[1]] = place
        elif re.search(r"\bbra\b|branch", text, re.IGNORECASE):
            yield from (rows[labels[word] : place + 1] for word in re.findall(r"[.$\w]+", text) if word in labels)


def ptx_rows(ptx: str, own_file: str) -> list[Row]:
    """Returns PTX without its comments and its debug information, whose paths are private."""
    own = next((number for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx) if path == own_file), "")
    # A location lists the callee first, and then its callers: by number from NVRTC, and by name from Triton.
    place = re.compile(rf"(?:\.loc|inlined_at)\s+{own or 1} (\d+)|\b{re.escape(PurePosixPath(own_file).name)}:(\d+)")
    rows, line = [], 0
    for row in re.split(r"\n\s*\.section\s", ptx)[0].splitlines():
        text = " ".join(row.partition("//")[0].split())
        if text.startswith(".loc "):
            line = int(found[1] or found[2]) if (found := place.search(row)) else line
        elif text and not text.startswith(".file"):
            rows.append((text, line if text.endswith(";") and not text.startswith(".") else 0))
    return rows
