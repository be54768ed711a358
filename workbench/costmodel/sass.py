"""Reads NVIDIA's machine code from a cubin."""

import re
import subprocess
from collections.abc import Iterator

from workbench import scratch
from workbench.costmodel.machine_code import Classifier, Instruction, MachineCode, split_loops

_kind = Classifier(
    {
        "matrix": r"[HQIBD]G?MMA|UTC\w*MMA",
        "fma": r"FFMA|FMUL|FADD|HFMA2|HMUL2|HADD2",
        "special": r"MUFU|I2F$|F2I$|F2F$|FRND|POPC|FLO|BREV",
        "double": r"DFMA|DMUL|DADD|DSETP",
        "mask": r"FSEL|SEL|ISETP|PLOP3|P2R|R2P",
        "address": r"IMAD|IADD|VIADD|LEA|SHF$|LOP3",
        "alu": r"FMNMX|HMNMX2|FSETP|HSETP2|F2FP|I2FP|F2IP|PRMT|V?IMNMX|IABS|MOV",
        "spill": r"LDL|STL",
        "shared": r"LDS|STS|SHFL|ATOMS",
        "async_load": r"LDGSTS|UTMALDG",
        "global": r"LDG$|STG|LD$|ST$|ATOM|RED$|REDG|UTMASTG|UTMAREDG",
        "barrier": r"BAR",
    }
)
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@!?\w+ )?\s*([\w.]+) ?(.*?) ?;")
_WIDTHS = {"256": 32, "128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


def read(cubin: bytes, *, nvdisasm: str, cuobjdump: str, function: str | None = None) -> MachineCode:
    """Disassembles a cubin. `function` picks one kernel from a cubin that holds several."""
    with scratch.Folder() as folder:
        path = folder / "kernel.cubin"
        path.write_bytes(cubin)

        def run(*command: str) -> str:
            return subprocess.run([*command, path], check=True, capture_output=True, text=True, errors="replace").stdout

        usage, text = run(cuobjdump, "-res-usage"), run(nvdisasm, "-c", "-gi", "-ndf")
        if " BRX " in text:  # Only the slower analysis finds where it jumps: to the partitions, for one.
            text = run(nvdisasm, "-c", "-gi")
    if function:
        usage = usage.partition(f"Function {function}:")[2]
        text = text.partition(f"\n.text.{function}:")[2].partition("\n//-----")[0]
    registers, stack_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return MachineCode([row[:2] for row in _rows(text)], registers, stack_bytes, *split_loops(parse(text)))


def parse(text: str) -> Iterator[Instruction | str]:
    """Yields the instructions and the labels in nvdisasm's output."""
    for row, line, caller in _rows(text):
        if not (found := _INSTRUCTION.match(row)):
            yield row[:-1]
        else:
            yield _instruction(found[2], found[3], line, caller, predicated=bool(found[1]))


def _rows(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields each row with its innermost and its outermost line in the kernel's own file."""
    own_file, lines = None, [0]
    places: list[tuple[str, str]] = []
    for row in text.splitlines():
        if "//## File" in row:
            places += re.findall(r'"([^"]*)", line (\d+)', row)
        elif row.endswith(":") and not row[0].isspace():
            yield row, 0, 0
        elif _INSTRUCTION.match(row):
            if places:
                own_file = own_file or places[-1][0]
                lines, places = [int(number) for file, number in places if file == own_file] or [0], []
            if " NOP" not in row:
                yield " ".join(row.split()), lines[0], lines[-1]


def _instruction(opcode: str, operands: str, line: int, caller: int, *, predicated: bool) -> Instruction:
    name, *modifiers = opcode.split(".")
    thread_bytes = next((_WIDTHS[modifier] for modifier in modifiers if modifier in _WIDTHS), 4)
    if name in ("LDSM", "STSM") and modifiers[-1] in ("2", "4"):
        thread_bytes = 4 * int(modifiers[-1])
    # A wgmma fetches 32 bytes along K for each row of B, and for each row of A unless A is in registers.
    size = re.search(r"GMMA\.64x(\d+)x", opcode)
    fetched = 32 * (int(size[1]) + 64 * operands.split(", ")[1].startswith("gdesc")) // 4 if size else 0
    ends = name in ("BRA", "BRX", "EXIT", "RET")
    conditional = predicated or (name == "BRA" and "," in operands)
    targets = tuple(re.findall(r"\.L_\w+", operands)) if ends else ()
    falls_through, commits = conditional or not ends, bool(size) and "gsb" in operands
    leaves = int(operands.rpartition(" ")[2], 16) if opcode.startswith("WARPGROUP.DEPBAR") else None
    return Instruction(name, _kind(name), line, thread_bytes, fetched, targets, falls_through, caller, commits, leaves)
