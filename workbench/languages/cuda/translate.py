"""Translates a kernel's PTX to C++ that calls the emulator's runtime, in native/, for memory and synchronisation."""

import re
from dataclasses import replace

from workbench.languages.cuda import arithmetic, matrices, ptx
from workbench.languages.cuda.ptx import Function, PtxInstruction
from workbench.languages.cuda.source import CudaSource
from workbench.languages.faults import Unsupported

_SPECIAL = {
    **{f"%{name}.{axis}": f"me.{name}[{at}]" for name in ("tid", "ctaid") for at, axis in enumerate("xyz")},
    **{f"%ntid.{axis}": f"launch.block[{at}]" for at, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": f"launch.grid[{at}]" for at, axis in enumerate("xyz")},
    "%laneid": "(me.number % 32)",
    "%warpid": "(me.number / 32)",
    "%lanemask_eq": "(1u << me.number % 32)",
    "%lanemask_lt": "((1u << me.number % 32) - 1)",
    "%lanemask_le": "((2u << me.number % 32) - 1)",
    "%lanemask_gt": "(~1u << me.number % 32)",
    "%lanemask_ge": "(~0u << me.number % 32)",
    "WARP_SZ": "32u",
    "_": "_",
}
_NO_EFFECT = ("membar", "fence", "prefetch", "prefetchu", "nanosleep", "applypriority", "griddepcontrol", "setmaxnreg")
_STRONG = {"volatile", "relaxed", "acquire", "release"}
_PLACEMENT = {*_STRONG, "acq_rel", "global", "shared", "cta", "gpu", "sys"}
_VOTES = {"all": "{0} == {1}", "any": "{0} != 0", "uni": "{0} == 0 || {0} == {1}", "ballot": "{0}"}
_TALLIES = {"popc": "tally.yes", "and": "tally.no == 0", "or": "tally.yes != 0"}
_TENSOR_CORES = (*matrices.NAMES, "wgmma", "tcgen05")
DYNAMIC_SHARED = ""
"""The name of the one variable that every `extern __shared__` array stands for."""


class Translation:
    def __init__(self, module: ptx.PtxModule, source: CudaSource) -> None:
        self.module, self._source = module, source
        self.sites: list[PtxInstruction] = []
        """The instructions that the runtime may report on, indexed by the site number that it is passed."""
        self.variables: dict[str, ptx.Variable] = {}
        """The variables that the kernel uses. They are the runtime's first memory regions, in this order."""
        self.special_registers: list[str] = []
        self._numbers = {block: number for number, block in enumerate(module.blocks)}
        self._functions = {function.name: f"function{number}" for number, function in enumerate(module.functions)}
        headers = [f'#include "{name}.h"' for name in ("arithmetic", "matrices", "warp")]
        self.functions = "\n".join([*headers, *map(self._function, module.functions)])

    @property
    def text(self) -> str:
        kernel = self.module.functions[-1]
        arguments = "".join(f", launch.arguments[{position}]" for position in range(len(kernel.parameters)))
        call = f"{self._functions[kernel.name]}(me{arguments});"
        return f'{self.functions}\nextern "C" void kernel(Thread& me) {{ {call} }}\n'

    def _function(self, function: Function) -> str:
        self._in_memory = {*function.parameters, *function.slots}
        labels = {block.label: f"block{self._numbers[block]}" for block in function.blocks}
        body = []
        for block in function.blocks:
            body.append(f"block{self._numbers[block]}: visit(me, {self._numbers[block]}, {len(block.ops)});")
            body += [self._guarded(op, labels) for op in block.ops]
        used = {name for block in function.blocks for op in block.ops for name in _registers(op)}
        declarations = [
            *(
                f"{_storage(kind)} {self._value(name)}{{}};"
                for name, kind in function.registers.items()
                if name in used
            ),
            *(f"char {self._value(name)}[{size}];" for name, size in function.slots.items()),
        ]
        parameters = "".join(f", char* {self._value(name)}" for name in function.parameters)
        head = f"static void {self._functions[function.name]}(Thread& me{parameters}) {{ bool carry{{}};"
        return "\n".join([head, *declarations, *body, "}"])

    def _guarded(self, op: PtxInstruction, labels: dict[str, str]) -> str:
        try:
            return (f"if ({self._value(op.guard)}) " if op.guard else "") + f"{{ {self._statement(op, labels)} }}"
        except (KeyError, IndexError, ValueError):
            what = "the tensor-core instruction" if op.name in _TENSOR_CORES else "the instruction"
            raise self._source.fault(Unsupported, f"only a GPU can run {what} {op}", op.line) from None

    def _statement(self, op: PtxInstruction, labels: dict[str, str]) -> str:
        match op.name:
            case "bra":
                return f"goto {labels[op.operands[0]]};"
            case "brx":
                cases = "".join(f"case {at}: goto {labels[label]}; " for at, label in enumerate(op.operands[1:]))
                return f"switch ({self._value(op.operands[0])}) {{ {cases}}}"
            case "ret":
                return "return;"
            case "exit":
                return "leave();"
            case "trap":
                return f"fail(trapped, {self._site(op)});"
            case "call":
                return self._call(op)
            case "ld" | "ldu" | "st":
                return self._transfer(op)
            case "atom" | "red":
                return self._atomic(op)
            case "bar" | "barrier":
                return self._barrier(op)
            case "cp":
                return self._copy(op)
            case "createpolicy":
                return f"put({self._value(op.operands[0])}, 0);"
            case name if name in matrices.NAMES:
                operands = [self._values([each.strip("[]")]) for each in op.operands]
                return matrices.statement(op, operands, self._site(op))
            case name if name in _NO_EFFECT:
                return ""
        results, sources = self._values(op.operands[:1]), self._values(op.operands[1:])
        # In the emulator, all state spaces share one address range.
        if op.name == "cvta" or (op.name == "mov" and op.operands[1] in self._in_memory):
            return f"put({results[0]}, u64({sources[0]}));"
        if op.name == "isspacep":
            space = {"global": "global", "shared": "shared", "local": "local", "const": "constant"}[op.modifiers[0]]
            return f"put({results[0]}, is_in({sources[0]}, Space::{space}));"
        if op.name in ("shfl", "vote", "redux", "match", "activemask", "elect"):
            return self._collective(op, results, sources)
        return arithmetic.statement(op, results, sources)

    def _site(self, op: PtxInstruction) -> int:
        self.sites.append(op)
        return len(self.sites) - 1

    def _values(self, operands: list[str]) -> list[str]:
        return [self._value(item) for operand in operands for item in ptx.items(operand)]

    def _value(self, operand: str) -> str:
        if operand.startswith("!"):
            return "!" + self._value(operand[1:])
        if ptx.REGISTER.fullmatch(operand):
            return f"v{operand[1:]}"
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"[-~]?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", operand):
            return f"({operand.removesuffix('U')}ull)"
        if arithmetic.DECIMAL.fullmatch(operand):
            return operand
        if operand in _SPECIAL:
            self.special_registers += [operand] * operand.startswith("%")
            return _SPECIAL[operand]
        base, plus, offset = operand.partition("+")
        if plus:
            return f"({self._value(base)} + {int(offset, 0)})"
        variable = self.module.variables[operand]
        name = DYNAMIC_SHARED if variable.length is None else operand
        self.variables.setdefault(name, variable)
        return f"launch.regions[{list(self.variables).index(name) + 1}].origin"

    def _call(self, op: PtxInstruction) -> str:
        name = ptx.callee(op)
        if name == "vprintf":
            return ""
        if name == "__assertfail":
            return f"fail(trapped, {self._site(op)});"
        if name not in self._functions:
            raise self._source.fault(Unsupported, f"only a GPU can run the call of {name}", op.line)
        arguments = self._values([each for each in op.operands if each != name])
        return f"{self._functions[name]}({', '.join(['me', *arguments])});"

    def _transfer(self, op: PtxInstruction) -> str:
        kind, stores = arithmetic.raw_type(op.types[-1]), op.name == "st"
        values = self._values([op.operands[stores]])
        place = self._value(op.address)
        if op.accesses_memory:
            place += f", {op.access_bytes}, {self._site(op)}"
        else:
            place = f"(char*){place}"
        strong = bool(_STRONG & set(op.modifiers))
        if stores:
            data = f"{kind} data[] = {{{', '.join(f'as<{kind}>({value})' for value in values)}}}; "
            if op.accesses_memory and not strong:
                return data + f"store({place}, data);"
            return (
                data + f"__builtin_memcpy({f'strong_access({place}, stores)' if strong else place}, data, sizeof data);"
            )
        if op.accesses_memory:
            place = f"strong_access({place}, loads)" if strong else f"load({place})"
        puts = (f"put({value}, (({kind}*)data)[{at}]);" for at, value in enumerate(values) if value != "_")
        return f"const char* data = {place}; " + " ".join(puts)

    def _copy(self, op: PtxInstruction) -> str:
        if op.is_copy:
            to, source, size, *rest = self._values([each.strip("[]") for each in op.operands])
            read = f"source_bytes({size}, {rest[0]})" if len(rest) > ("L2::cache_hint" in op.modifiers) else size
            return f"copy_async({to}, {source}, {size}, {read}, {self._site(op)});"
        return {
            "async.commit_group": "commit_copies();",
            "async.wait_group": "wait_for_copies({});",
            "async.wait_all": "commit_copies(); wait_for_copies(0);",
        }[".".join(op.modifiers)].format(*self._values(op.operands))

    def _atomic(self, op: PtxInstruction) -> str:
        name, *rest = (each for each in op.modifiers if each not in _PLACEMENT and "::" not in each)
        kind, returns = arithmetic.raw_type(op.types[-1]), op.name == "atom"
        results, sources = self._values(op.operands[:returns]), op.operands[returns + 1 :]
        sources = sources[: len(sources) - ("L2::cache_hint" in op.modifiers)]
        count = op.access_bytes * 8 // ptx.bits(op.types[-1])
        scalar = replace(op, modifiers=[each for each in rest if each != f"v{count}"])
        place = f"{self._value(op.address)}, {op.access_bytes}, {self._site(op)}"
        text = f"auto data = ({kind}*)strong_access({place}, updates);"
        for at, given in enumerate(zip(*(self._values([each]) for each in sources), strict=True)):
            new = arithmetic.expression(name, scalar, ["old", *given])
            text += f" {{ {kind} old = data[{at}]; put(data[{at}], {new});"
            text += f" put({results[at]}, old); }}" if results and results[at] != "_" else " }"
        return text

    def _barrier(self, op: PtxInstruction) -> str:
        values = self._values(op.operands)
        if "warp" in op.modifiers:
            return f"meet({values[0]}, 0, {self._site(op)});"
        aligned = int(op.name == "bar" or "aligned" in op.modifiers)
        if "sync" in op.modifiers and len(values) == 1:
            return f"barrier(false, {aligned}, {self._site(op)});"
        if {"sync", "arrive"} & set(op.modifiers) and len(values) == 2:
            return f"named_barrier({values[0]}, {values[1]}, {int('sync' in op.modifiers)}, {self._site(op)});"
        if "red" in op.modifiers and op.operands[1:-1] == ["0"]:
            answer = _TALLIES[op.modifiers[op.modifiers.index("red") + 1]]
            return f"Tally tally = barrier({values[2]}, {aligned}, {self._site(op)}); put({values[0]}, {answer});"
        raise KeyError(op.name)

    def _collective(self, op: PtxInstruction, results: list[str], sources: list[str]) -> str:
        if op.name == "activemask":
            return f"put({results[0]}, meet(0, 0, {self._site(op)}).lanes);"
        if op.name == "elect":
            text = f"u32 leader = __builtin_ctz(meet({sources[0]}, 0, {self._site(op)}).lanes); "
            text += f"put({results[0]}, leader); " * (results[0] != "_")
            return text + f"put({results[1]}, leader == me.number % 32);"
        mode, *rest = (each for each in op.modifiers if each != "sync")
        site, own = self._site(op), f"as<{arithmetic.raw_type(op.types[0])}>({sources[0]})"
        text = f"Meeting met = meet({sources[-1]}, as<u64>({'bool' if op.name == 'vote' else ''}({own})), {site}); "
        if op.name == "shfl":
            text += f"Shuffled got = shuffle(me, met, Shuffle::{mode}, {sources[1]}, {sources[2]}, {site}); "
            answers = ["got.value", "got.in_range"]
        elif op.name == "vote":
            answers = [_VOTES[mode].format("holding(met, 1)", "met.lanes")]
        elif op.name == "match":
            text += f"u32 same = holding(met, {own}); "
            answers = ["same"] if mode == "any" else ["same == met.lanes ? same : 0", "same == met.lanes"]
        else:
            combined = arithmetic.expression(mode, replace(op, modifiers=rest), ["a", "b"])
            answers = [f"fold(met, [](u32 a, u32 b) {{ return as<u32>({combined}); }})"]
        return text + " ".join(f"put({result}, {answer});" for result, answer in zip(results, answers, strict=False))


def _storage(type_name: str) -> str:
    try:
        return arithmetic.raw_type(type_name)
    except KeyError:
        raise Unsupported(f"only a GPU has registers of type {type_name}") from None


def _registers(op: PtxInstruction) -> list[str]:
    return ptx.REGISTER.findall(" ".join([op.guard, *op.operands]))
