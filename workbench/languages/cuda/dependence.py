"""Finds whether a kernel's branches or addresses depend on values that it loads from memory."""

from collections import defaultdict
from collections.abc import Collection

from workbench.languages.cuda import arithmetic, ptx

_NO_RESULT = ("cp", "bar", "red", "bra", "brx", "ret", "exit", "trap", "call")


def is_steered(module: ptx.PtxModule, unknown: Collection[ptx.PtxInstruction], *, by_floats: bool) -> bool:
    """Returns whether a branch or address depends on an `unknown` load. Float comparisons count only if `by_floats`."""
    for function in module.functions:
        ops = [op for block in function.blocks for op in block.ops]
        users: dict[str, list[ptx.PtxInstruction]] = defaultdict(list)
        for op in ops:
            for register in ptx.REGISTER.findall(
                " ".join([op.guard, *op.operands[op.name not in _NO_RESULT and not op.stores :]])
            ):
                users[register].append(op)
        # A value that has passed through shared or local memory, or through a call, counts as unknown too.
        left = [op for op in ops if op in unknown or (unknown and _is_opaque(op, function, module))]
        seen = set(left)
        while left:
            op = left.pop()
            if (
                op.name in _NO_RESULT
                or op.stores
                or (op.name == "setp" and arithmetic.is_float(op.types[-1]) and not by_floats)
            ):
                continue
            for register in ptx.REGISTER.findall(op.operands[0]):
                for user in users[register]:
                    in_address = user.accesses_memory and register in ptx.REGISTER.findall(user.guard + user.address)
                    if user.name in ("bra", "brx") or in_address:
                        return True
                    if user not in seen:
                        seen.add(user)
                        left.append(user)
    return False


def _is_opaque(op: ptx.PtxInstruction, function: ptx.Function, module: ptx.PtxModule) -> bool:
    if not op.loads or "global" in op.modifiers or "const" in op.modifiers:
        return False
    return op.accesses_memory or function is not module.functions[-1] or op.address.split("+")[0] in function.slots
