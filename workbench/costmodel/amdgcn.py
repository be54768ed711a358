"""Reads AMD's machine code from the assembly text that Triton keeps."""

import re
from collections.abc import Iterator

from workbench.costmodel.listing import Row
from workbench.costmodel.machine_code import Classifier, Instruction, MachineCode, split_loops

_kind = Classifier(
    {
        "matrix": r"v_s?mfma",
        "special": r"v_(?:exp|log|rcp|rsq|sqrt|sin|cos)_",
        "double": r"v_\w+_f64",
        "mask": r"v_cndmask|v_cmp_\w+_[iu]\d",
        "fma": r"v_(?:pk_)?(?:fma|fmac|mul|add|sub)_f",
        "address": r"v_(?:add|sub|mul|mad|lshl|xad)\w*_[iu]\d",
        "alu": r"v_",
        "spill": r"scratch_",
        "shared": r"ds_",
        "global": r"(?:buffer|global|flat)_(?:load|store|atomic)",
        "barrier": r"s_barrier",
    }
)
_WIDTHS = {"x4|b128|2(?:st64)?_b64": 16, "x3|b96": 12, "x2|b64|2(?:st64)?_b32": 8, "short|[bui]16": 2, "byte|[bui]8": 1}


def read(text: str) -> MachineCode:
    code = text.partition(".Lfunc_end")[0]
    registers, stack_bytes = (
        int(re.findall(rf"\.{key}:\s+(\d+)", text)[0]) for key in ("vgpr_count", "private_segment_fixed_size")
    )
    rows = list(_rows(code))
    return MachineCode(rows, registers, stack_bytes, *split_loops(_parse(*row) for row in rows))


def _rows(code: str) -> Iterator[Row]:
    own_file, line = None, 0
    for row in code.splitlines():
        if row.startswith("\t.loc"):
            # The comment names the line and then each call site that it was inlined at.
            places = re.findall(r"([^\s/\[:]+):(\d+)(?::\d+)?", row.partition(";")[2])
            own_file = own_file or (places[-1][0] if places else None)
            line = next((int(number) for file, number in places if file == own_file), 0)
        elif re.match(r"\t[a-z]|\.LBB", row):
            yield row.partition(";")[0].strip(), 0 if row.startswith(".LBB") else line


def _parse(row: str, line: int) -> Instruction | str:
    if row.startswith(".LBB"):
        return row.partition(":")[0]
    name = row.split()[0].removesuffix("_e32").removesuffix("_e64")
    width = next((size for pattern, size in _WIDTHS.items() if re.search(pattern, name)), 4)
    targets = tuple(re.findall(r"\.LBB\w+", row)) if "branch" in name else ()
    return Instruction(name, _kind(name), line, width, 0, targets, name not in ("s_branch", "s_endpgm"))
