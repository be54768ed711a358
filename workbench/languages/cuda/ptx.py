"""Parses the PTX that NVRTC makes of a kernel into basic blocks."""

import contextlib
import graphlib
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.languages.cuda.nvrtc import FILE_NAME
from workbench.languages.faults import Unsupported

REGISTER = re.compile(r"%\d+")
"""Matches a register or parameter. The parser renumbers them all, because inline PTX declares names repeatedly."""
_NAME = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*")
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)^\}\n(?=\s*(?:\.visible|\.weak|\.func|"
    r"\.entry|\.file))",
    re.DOTALL | re.MULTILINE,
)
_VARIABLE = re.compile(
    r"\.(global|const|shared|local) +(?:\.align \d+ +)?\.[a-z](\d+)\s+([\w$]+)(?:\[(\d*)\])?(?: = \{?([^;}]*)\}?)?;"
)
_PARAMETER = re.compile(r"\.param\b.*\.[a-z](\d+)\b[^%]*?\s([\w$]+)(?:\[(\d+)\])?\s*$", re.DOTALL)
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_STATEMENT = re.compile(r"\s*(\.loc\b[^\n]*|[{}]|[\w$]+\s*:(?!:)|[^;]*;)")


@dataclass(eq=False)
class PtxInstruction:
    name: str
    modifiers: list[str]
    operands: list[str]
    guard: str
    """The predicate register that guards the instruction, or an empty string."""
    line: int
    """The innermost line of the kernel's own source, or 0."""

    @property
    def types(self) -> list[str]:
        return [each for each in self.modifiers if re.fullmatch(r"pred|([bt]f|[bsuf]|e\dm)\d+(x2)?", each)]

    @property
    def is_copy(self) -> bool:
        """Whether it is a cp.async, which loads from global memory. What it writes to shared memory is no `store`."""
        return self.name == "cp" and not {"ca", "cg"}.isdisjoint(self.modifiers)

    @property
    def loads(self) -> bool:
        return self.name in ("ld", "ldu", "ldmatrix") or self.is_copy or self.modifiers[:1] == ["load"]

    @property
    def stores(self) -> bool:
        return self.name in ("st", "stmatrix") or self.modifiers[:1] == ["store"]

    @property
    def accesses_memory(self) -> bool:
        return (self.loads or self.stores or self.name in ("atom", "red")) and "param" not in self.modifiers

    @property
    def access_bytes(self) -> int:
        if self.is_copy:
            return int(self.operands[2].removesuffix("U"), 0)
        if self.name in ("ldmatrix", "stmatrix", "wmma"):
            return 16
        count = next((int(each[1:]) for each in self.modifiers if re.fullmatch(r"v\d", each)), 1)
        return count * bits(self.types[-1]) // 8

    @property
    def address(self) -> str:
        return [each for each in self.operands if each.startswith("[")][-1][1:-1]

    def __str__(self) -> str:
        return ".".join([self.name, *self.modifiers])


@dataclass(eq=False)
class BasicBlock:
    label: str
    ops: list[PtxInstruction] = field(default_factory=list)


@dataclass
class Function:
    name: str
    parameters: list[str] = field(default_factory=list)
    """The function's parameters, preceded by its return value if it has one."""
    registers: dict[str, str] = field(default_factory=dict)
    """The PTX type of each register, by name."""
    slots: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each .param variable that the function declares for its calls."""
    blocks: list[BasicBlock] = field(default_factory=list)


@dataclass(frozen=True)
class Variable:
    space: str
    element_bytes: int
    length: int | None
    """The number of elements, or None for dynamic shared memory."""
    initial: str


@dataclass
class PtxModule:
    functions: list[Function]
    """The device functions with callees before callers, so that the kernel comes last."""
    variables: dict[str, Variable]

    @property
    def blocks(self) -> list[BasicBlock]:
        return [block for function in self.functions for block in function.blocks]

    @property
    def ops(self) -> list[PtxInstruction]:
        return [op for block in self.blocks for op in block.ops]


def bits(type_name: str) -> int:
    width = 8 if type_name[0] in "ep" else int(re.findall(r"\d+", type_name)[0])
    return width * (2 if type_name.endswith("x2") else 1)


def items(operand: str) -> list[str]:
    """Returns the parts of an operand of the form `{a, b}`, `(a, b)` or `a|b`."""
    return re.findall(r"[^\s,|{}()]+", operand)


def callee(op: PtxInstruction) -> str:
    return next(each for each in op.operands if not each.startswith("("))


def parse(text: str, kernel: str) -> PtxModule:
    with _readable():
        return _module(text, kernel)


def parse_snippet(parameter: str, body: str) -> PtxModule:
    """Parses statements as the body of a function of one parameter."""
    with _readable():
        return PtxModule([_function("", f".param .b8 {parameter}", _COMMENT.sub("", body), "")], {})


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except graphlib.CycleError:
        raise Unsupported("only a GPU can run recursive functions") from None
    except (LookupError, ValueError) as error:
        raise Unsupported(f"the emulator cannot read this kernel's PTX ({error!r}), so only a GPU can run it") from None


def _module(text: str, kernel: str) -> PtxModule:
    own_file = re.findall(rf'\.file\s+(\d+) "{FILE_NAME}"', text)[0]
    text = _COMMENT.sub("", text)
    variables = {
        name: Variable(space, int(width) // 8, None if length == "" else int(length or 1), initial or "")
        for space, width, name, length, initial in (each.groups() for each in _VARIABLE.finditer(text))
    }
    # Remove the variables, so that only the start of the next function can follow the end of one.
    text = re.sub(r"(\.(extern|visible|weak) +)*" + _VARIABLE.pattern, "", text)
    found = {each[2]: each for each in _FUNCTION.finditer(text)}
    functions: dict[str, Function] = {}
    calls: dict[str, set[str]] = {}
    wanted = {kernel}
    while wanted:
        name = wanted.pop()
        returned, _, parameters, body = found[name].groups("")
        functions[name] = _function(name, f"{returned},{parameters}", body, own_file)
        ops = (op for block in functions[name].blocks for op in block.ops)
        calls[name] = {callee(op) for op in ops if op.name == "call"} & found.keys()
        wanted |= calls[name] - functions.keys()
    return PtxModule([functions[name] for name in graphlib.TopologicalSorter(calls).static_order()], variables)


def _function(title: str, parameters: str, body: str, own_file: str) -> Function:
    function, names = Function(title, blocks=[BasicBlock("")]), ChainMap[str, str]()
    numbers = (f"%{number}" for number in range(2**31))
    for each in filter(None, map(_PARAMETER.search, parameters.split(","))):
        names[each[2]] = next(numbers)
        function.parameters.append(names[each[2]])
    line, tables = 0, dict[str, list[str]]()
    # Each copy of a piece of inline PTX has its own labels, and a branch may come before its label.
    labels, branches = ChainMap[str, str](), []
    for statement in (each[1].rstrip(";").strip() for each in _STATEMENT.finditer(body)):
        if statement in ("{", "}"):
            names = names.new_child() if statement == "{" else names.parents
            labels = labels.new_child() if statement == "{" else labels.parents
        elif statement.startswith(".loc\t"):
            places = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", statement)
            line = next((int(number) for file, number in places if file == own_file), line)
        elif statement.endswith(":"):
            label = labels[statement[:-1].strip()] = f"{statement[:-1].strip()}:{len(function.blocks)}"
            function.blocks.append(BasicBlock(label))
        elif statement.startswith(".reg"):
            for name, type_name in _registers(statement):
                names[name] = next(numbers)
                function.registers[names[name]] = type_name
        elif slot := _PARAMETER.match(statement):
            names[slot[2]] = next(numbers)
            function.slots[names[slot[2]]] = int(slot[1]) // 8 * int(slot[3] or 1)
        elif statement.startswith(".branchtargets"):
            tables[function.blocks[-1].label] = items(statement)[1:]
        elif statement and not statement.startswith(".pragma"):
            op = _op(_NAME.sub(lambda name: names.get(name[0], name[0]), statement), statement, line)  # noqa: B023
            if op.name == "brx":
                op.operands[1:] = tables[labels[op.operands[1]]]
            if op.name in ("bra", "brx"):
                branches.append((op, labels))
            function.blocks[-1].ops.append(op)
            if op.name in ("bra", "brx", "ret", "exit"):
                function.blocks.append(BasicBlock(""))
    for op, scope in branches:
        op.operands[op.name == "brx" :] = [scope[label] for label in op.operands[op.name == "brx" :]]
    function.blocks = [block for block in function.blocks if block.label or block.ops]
    return function


def _registers(declaration: str) -> Iterator[tuple[str, str]]:
    _, type_name, names = re.split(r"\.reg\s*\.(\w+)", declaration)
    for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", names):
        yield from ((f"{name}{number}", type_name) for number in (range(int(count)) if count else [""]))


def _op(renamed: str, original: str, line: int) -> PtxInstruction:
    """Parses an instruction. The opcode comes from `original`, because a register may be named like an opcode."""
    shape = re.compile(r"(?:@(\S+)\s+)?([^\s{(]*)(.*)", re.DOTALL)
    guard, _, operands = shape.findall(renamed)[0]
    name, *modifiers = shape.findall(original)[0][1].replace("::cta", "").split(".")
    return PtxInstruction(
        name, modifiers, re.findall(r"\{.*?\}|\(.*?\)|\[.*?\]|[^,]+", re.sub(r"\s", "", operands)), guard, line
    )
