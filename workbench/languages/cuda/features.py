"""Tells the findings what each source line of a CUDA kernel does."""

import re

from workbench.costmodel.features import DataflowOp, Feature, by_feature, unpacking
from workbench.languages.cuda import ptx
from workbench.languages.cuda.sampling import Sample
from workbench.languages.cuda.source import CudaSource

_BITWISE = ("shr", "bfe", "lop3")
"""The compiler makes `and`, `shl` and `prmt` of a plain conversion from bfloat16 too, so those are no sign."""


def of_a_launch(source: CudaSource, sample: Sample) -> dict[str, set[int]]:
    ops = [op for block in sample.visits for op in block.ops]
    found: list[tuple[Feature, int]] = [
        ("exp", number) for number, line in enumerate(source.text.split("\n"), 1) if re.search(r"\bexpf?\(", line)
    ]
    found += [("division", op.line) for op in ops if op.name == "div" and op.types[-1].startswith("f")]
    touched = {(area, op.loads) for op, traffic in sample.traffic.items() for area in traffic.sector_bytes}
    for op, traffic in sample.traffic.items():
        holds: dict[Feature, bool] = {
            "narrow": bool(traffic.sector_bytes) and op.access_bytes < 16,
            "uncoalesced": sum(traffic.sector_bytes.values()) > 1.25 * traffic.asked_bytes,
            "scratch": any({(area, True), (area, False)} <= touched for area in traffic.sector_bytes),
        }
        found += [(feature, op.line) for feature in holds if holds[feature]]
    found += unpacking([_dataflow(op) for op in ops if op.operands])
    return by_feature((feature, source.python_line(line)) for feature, line in found)


def _dataflow(op: ptx.PtxInstruction) -> DataflowOp:
    results, *operands = (ptx.REGISTER.findall(each) for each in op.operands)
    addresses = ptx.REGISTER.findall(op.address) if op.accesses_memory else []
    results = [] if op.operands[0].startswith("[") else results
    read = [register for each in operands for register in each]
    return DataflowOp(op.line, results, read, addresses, op.accesses_memory, op.name in _BITWISE)
