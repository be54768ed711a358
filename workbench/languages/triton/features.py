"""Tells the findings what each source line of a Triton kernel does."""

from collections.abc import Iterator

from workbench.costmodel.features import DataflowOp, Feature, by_feature, scratch, unpacking
from workbench.costmodel.listing import Row
from workbench.costmodel.machine_code import MachineCode, serialised
from workbench.languages.triton import access, ttgir
from workbench.languages.triton.ir import Op
from workbench.languages.triton.tracing import Probe

_BY_NAME: dict[str, Feature] = {"math.exp": "exp", "arith.divf": "division", "tt.precise_divf": "division"}
_BY_NAME |= {"tt.reshape": "reshape", "tt.trans": "reshape"}
_BITWISE = ("arith.shrsi", "arith.shrui", "arith.shli", "arith.andi", "arith.ori")
_BITWISE_PTX = ("and.b", "shr.", "shl.", "lop3", "prmt", "bfe.")


def of_a_launch(code: MachineCode, probe: Probe, layouts: list[Row]) -> dict[str, set[int]]:
    ops = list(probe.module.walk())
    found = [(_BY_NAME[op.name], op.line) for op in ops if op.name in _BY_NAME]
    found += [("descriptor", op.line) for op in ops if access.has_descriptor(op)]
    found += [("narrow", each.line) for each in code.instructions if each.kind == "global" and each.thread_bytes < 16]
    found += [("serialised", line) for part in (code.straight, *code.loops) for line in serialised(part)]
    flow, entry = list(map(_dataflow, ops)), probe.module.entry
    pointers = [
        name for name, kind in zip(entry.body.arguments, entry.types, strict=True) if kind.pointer or kind.descriptor
    ]
    return by_feature([*found, *unpacking(flow), *scratch(flow, pointers), *_uncoalesced(probe), *ttgir.moves(layouts)])


def _dataflow(op: Op) -> DataflowOp:
    addresses = [op.operands[place] for place in access.address_operands(op)] if op.name in access.ACCESSES else []
    is_bitwise = op.name in _BITWISE and bool(op.types) and op.types[-1].element != "i1" and op.types[-1].size > 1
    is_bitwise |= op.name == "tt.elementwise_inline_asm" and any(word in op.text for word in _BITWISE_PTX)
    return DataflowOp(op.line, op.results, op.operands, addresses, op.name in access.LOADS, is_bitwise)


def _uncoalesced(probe: Probe) -> Iterator[tuple[Feature, int]]:
    for op, samples in probe.moved.items():
        if sum(moved for _, _, moved in samples) > 1.25 * sum(asked for _, asked, _ in samples):
            yield "uncoalesced", op.line
