"""Translates a warp's matrix instructions to calls of native/matrices.h. An unknown form raises KeyError."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from workbench.languages.cuda.ptx import PtxInstruction, bits

NAMES = ("mma", "wmma", "ldmatrix", "stmatrix", "movmatrix")
_ELEMENTS = {"s4", "u4", "s8", "u8", "e4m3", "e5m2", "f16", "bf16", "tf32", "s32", "f32", "f64"}
_MODIFIERS = {"sync", "aligned", "row", "col", "shared", "global", "satfinite", "rn", "trans", "x1", "x2", "x4"}
_MODIFIERS |= {"mma", "load", "store", "a", "b", "c", "d"}
_SHAPE = re.compile(r"m(\d+)n(\d+)(?:k(\d+))?")


class Fragment(NamedTuple):
    rows: int
    columns: int
    run: int
    element: str

    def __str__(self) -> str:
        if self.element not in _ELEMENTS or self.columns % (4 * self.run):  # The latter is Volta's m8n8k4.
            raise KeyError(self.element)
        return f"{{{self.rows}, {self.columns}, {self.run}, Element::{self.element}}}"


def is_product(op: PtxInstruction) -> bool:
    return op.name == "mma" or (op.name == "wmma" and "mma" in op.modifiers)


def flops(op: PtxInstruction) -> int:
    """Returns the FLOPs of one warp's product."""
    m, n, k = _shape(op)
    return 2 * m * n * k


def elements(op: PtxInstruction) -> list[str]:
    """Returns the element types of a product's d, a, b and c. For halves, wmma names only the first and the last."""
    return op.types if len(op.types) == 4 else [op.types[0], "f16", "f16", op.types[1]]


def statement(op: PtxInstruction, operands: Sequence[Sequence[str]], site: int) -> str:
    """Returns the C++ for an instruction. `operands` holds the C++ expressions for each operand's registers."""
    if any(each not in _MODIFIERS and each not in op.types and not _SHAPE.fullmatch(each) for each in op.modifiers):
        raise KeyError(op.name)
    word = "u64" if "f64" in op.types else "u32"

    def array(name: str, values: Sequence[str]) -> str:
        return f"{word} {name}[] = {{{', '.join(f'as<{word}>({value})' for value in values)}}}; "

    def results(call: str) -> str:
        puts = " ".join(f"put({value}, d[{at}]);" for at, value in enumerate(operands[0]) if value != "_")
        return f"{call}; {puts}"

    empty = f"{word} d[{len(operands[0])}] = {{}}; "
    if is_product(op):
        fragments = ", ".join(str(_fragment(op, *each)) for each in zip("dabc", elements(op), strict=True))
        product = f"static constexpr Product product{{{fragments}, {int('satfinite' in op.modifiers)}}}; "
        given = "".join(map(array, "abc", operands[1:]))
        return product + given + empty + results(f"multiply(product, d, a, b, c, {site})")
    if op.name != "wmma" and not {"m8n8", "b16"} <= set(op.modifiers):
        raise KeyError(op.name)
    if op.name == "movmatrix":
        return array("d", operands[1]) + results(f"transpose(d, {site})")
    (address,), registers = (operands[0], operands[1]) if op.stores else (operands[1], operands[0])
    if op.name == "wmma":
        fragment = _fragment(op, op.modifiers[1], op.types[0])
        by_rows = ("row" in op.modifiers) != (op.modifiers[1] == "b")
        line = fragment.columns if by_rows else fragment.rows
        if line * bits(fragment.element) < 128:
            raise KeyError(op.name)
        stride = operands[2][0] if len(operands) > 2 else line
        call = f"move_fragment({fragment}, {address}, {stride}, {int(by_rows)}, d, sizeof d"
    else:
        call = f"move_matrices({address}, d, {len(registers)}, {int('trans' in op.modifiers)}"
    call += f", {int(op.stores)}, {site})"
    return f"{array('d', registers)}{call};" if op.stores else empty + results(call)


def _shape(op: PtxInstruction) -> list[int]:
    return next([int(size or 0) for size in found.groups()] for found in map(_SHAPE.fullmatch, op.modifiers) if found)


def _fragment(op: PtxInstruction, role: str, element: str) -> Fragment:
    m, n, k = _shape(op)
    if role in "cd":
        return Fragment(m, n, 2, element)
    return Fragment(m if role == "a" else n, k, max(32 // bits(element), 1), element)
