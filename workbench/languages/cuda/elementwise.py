"""Runs a snippet of inline PTX on arrays, for Triton's `inline_asm_elementwise`, through the emulator's translation."""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from workbench.languages.cuda import host_compiler, ptx
from workbench.languages.cuda.source import CudaSource
from workbench.languages.cuda.translate import Translation
from workbench.languages.faults import Unsupported

_REGISTERS = {"b": "pred", "c": "b8", "h": "b16", "r": "b32", "f": "f32", "l": "b64", "d": "f64", "n": "b64"}
_DRIVER = """
extern "C" void each_row(char* rows, u64 count, u64 row_bytes) {{
    u32 visits[{blocks}]{{}};
    Thread me{{.steps_left = 1ll << 62, .visits = visits}};
    for (u64 row = 0; row < count; row++) function0(me, rows + row * row_bytes);
}}
"""


def function(text: str, constraints: str, pack: int, results: Sequence[np.dtype]) -> Callable[..., list[np.ndarray]]:
    """Returns a function of arrays of one shape, which runs `text` on each `pack` neighbours.

    As in Triton, elements of under 32 bits share a register, and the results' registers are numbered first.
    """
    each_row, registers, outputs = _compiled(text, constraints)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        shape, size = (arrays[0].shape, arrays[0].size) if arrays else ((1,), 1)
        rows = np.zeros((-(-size // pack), registers, 8), np.uint8)
        places = iter(range(registers))

        def lanes(dtype: np.dtype) -> np.ndarray:
            """Returns the bytes of the next registers, which hold `pack` elements of this type in each row."""
            together = min(max(4 // dtype.itemsize, 1), pack)
            first, *_ = [next(places) for _ in range(pack // together)]
            return rows[:, first : first + pack // together, : together * dtype.itemsize]

        answers = [lanes(dtype) for dtype in results]
        if sum(each.shape[1] for each in answers) != outputs:
            raise Unsupported("the constraints of the inline PTX do not match its results and its `pack`")
        for array in arrays:
            target = lanes(array.dtype)
            target[...] = np.resize(array, len(rows) * pack).view(np.uint8).reshape(target.shape)
        each_row(rows.ctypes.data, len(rows), 8 * registers)
        return [
            np.ascontiguousarray(each).ravel().view(dtype)[:size].reshape(shape)
            for each, dtype in zip(answers, results, strict=True)
        ]

    return run


@functools.cache
def _compiled(text: str, constraints: str) -> tuple[Callable[[int, int, int], None], int, int]:
    """Returns the function, the number of registers in each of its rows, and how many of those are results."""
    codes = [code.strip() for code in constraints.split(",") if code.strip() and "~" not in code]
    outputs = sum(code.startswith("=") for code in codes)
    before, after = [], []
    for number, code in enumerate(codes):
        register = int(code) if code.isdigit() else number  # An input may be tied to a result's register.
        if (kind := _REGISTERS.get(codes[register].lstrip("=&"))) is None:
            raise Unsupported(f"only a GPU can run inline PTX with the constraint {code}")
        before.append(f".reg .{kind} %operand{number};")
        if number < outputs:
            after.append(f"st.param.{kind} [row+{8 * number}], %operand{number};")
        else:
            before.append(f"ld.param.{kind} %operand{register}, [row+{8 * number}];")
    body = re.sub(r"\$\$|\$\{(\d+)\}|\$(\d+)", lambda at: f"%operand{at[1] or at[2]}" if at.lastindex else "$", text)
    module = ptx.parse_snippet("row", "\n".join([*before, "{", body, "}", *after]))
    translation = Translation(module, CudaSource("", "", (), ""))
    if translation.sites or translation.special_registers:
        what = next(iter([*translation.sites, *translation.special_registers]))
        raise Unsupported(f"only a GPU can run inline PTX that uses memory or a thread's place, as {what} does")
    each_row = host_compiler.load(translation.functions + _DRIVER.format(blocks=len(module.blocks))).each_row
    each_row.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64]
    return each_row, len(codes), outputs
