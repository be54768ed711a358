"""Holds a kernel's CUDA source, and maps its lines to those of the Python file that contains it."""

import difflib
import functools
import linecache
from dataclasses import dataclass
from typing import TypeVar

from workbench.languages.faults import LaunchFault

Fault = TypeVar("Fault", bound=LaunchFault)


@dataclass(frozen=True)
class CudaSource:
    text: str
    name: str
    defines: tuple[tuple[str, str], ...]
    python_file: str

    def python_line(self, line: int) -> int:
        """Returns the line of the Python file that holds this line of the CUDA source, or 0 if none is found."""
        return _alignment(self.text, self.python_file).get(line, 0)

    def describe(self, line: int) -> str:
        if found := self.python_line(line):
            return f"line {found}"
        return f"line {line} of the CUDA source"

    def fault(self, kind: type[Fault], message: str, line: int) -> Fault:
        lines = self.text.split("\n")
        if not self.python_line(line) and 0 < line <= len(lines):
            message += f"\nCUDA source, line {line}: {lines[line - 1].strip()}"
        fault = kind(message)
        fault.line = self.python_line(line)
        return fault


@functools.cache
def _alignment(text: str, python_file: str) -> dict[int, int]:
    """Maps CUDA lines to Python lines with a diff, because the source may be an f-string or joined from pieces."""
    cuda, python = (
        [line.strip().replace("{{", "{").replace("}}", "}") for line in lines]
        for lines in (text.split("\n"), linecache.getlines(python_file))
    )
    found: dict[int, int] = {}
    for _, start, end, other_start, other_end in difflib.SequenceMatcher(None, cuda, python, False).get_opcodes():
        if end - start == other_end - other_start:
            found |= {start + step + 1: other_start + step + 1 for step in range(end - start)}
    # A diff misses pieces that were joined in another order, and lines shared with Python code, so search for those.
    for number, line in enumerate(cuda, 1):
        if number not in found and len(places := [at for at, other in enumerate(python, 1) if line in other]) == 1:
            found[number] = places[0]
    return found
