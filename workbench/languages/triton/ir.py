"""Reads the IR that the compiler's front end prints, for Triton and for Gluon. The text is a private interface."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.languages.faults import Unsupported

WARP_SPECIALIZE, WGMMA = "ttg.warp_specialize", "ttng.warp_group_dot"
DOTS = ("tt.dot", WGMMA)
_VALUE = r"%[\w.$-]+"
_RESULTS = re.compile(rf"((?:{_VALUE}(?::\d+)?(?:, )?)+) = ")
_OPERAND = re.compile(rf"{_VALUE}(?:#\d+)?")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_TYPE = re.compile(r"(!tt\.tensordesc<)?((?:\d+x)*)(!tt\.ptr<)?(?<![A-Za-wyz_.])(?:[su](?=i))?(b?f\d+\w*|i\d+)\b")


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    element: str
    """The element type, such as `f32`. For a pointer, it is the type pointed to."""
    pointer: bool = False
    descriptor: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """The text after the op's name, from which attributes are read."""
    types: list[Type]
    regions: list[list["Block"]] = field(default_factory=list)
    line: int = 0
    """The innermost line of the kernel's own file, or 0."""
    caller: int = 0
    """The outermost such line, which tells the inlined copies of a function apart."""
    row: int = 0
    """The line of the IR's own text on which the op begins."""

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?([\w.-]*)', self.text)
        return found[1] if found else None

    @property
    def keyword(self) -> str:
        """The word after the name: a comparison's predicate, an atomic's operation, a program id's axis."""
        return re.split(r"[ ,]", self.text)[0]

    @property
    def order(self) -> list[int]:
        """A transposition's order of axes."""
        return list(map(int, re.findall(r"i32: ([\d, ]+)>", self.text)[0].split(",")))

    @property
    def body(self) -> "Block":
        return self.regions[0][0]

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for block in region:
                for op in block.ops:
                    yield from op.walk()


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    warps: int = 0
    """For a worker partition, its number of warps."""


@dataclass(eq=False)
class IrModule:
    entry: Op
    functions: dict[str, Op]
    file: str
    """The Python file that defines the kernel, which the ops' lines refer to."""
    warps: int = 0
    """The warps of the default partition. Only Gluon's IR has this, and layouts."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The definition of each layout of shared memory, by its name."""

    def walk(self) -> Iterator[Op]:
        for function in self.functions.values():
            yield from function.walk()


def parse(text: str) -> IrModule:
    locations = Locations(text)
    root = Op("root", [], [], "", [], [[Block()]])
    stack = [root]
    for row, raw in enumerate(text.splitlines(), 1):
        line, _, location = raw.strip().partition(" loc(") if not raw.rstrip().endswith(("{", ":")) else (raw, "", "")
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        if stack[-1].name == WARP_SPECIALIZE and (line == "}" or re.match(r"default \{|partition\d+\(", line)):
            if line != "}":  # Each partition is closed by itself, and the last with the op's types.
                warps = int(re.findall(r"num_warps\((\d+)|$", line)[0] or 0)
                stack[-1].regions.append([Block(arguments=re.findall(_VALUE, _STRING.sub("", line)), warps=warps)])
            continue
        region = stack[-1].regions[-1]
        if line.startswith("^"):
            block = Block(re.split("[(:]", line)[0], re.findall(_VALUE, _STRING.sub("", raw)))
            region[:] = [*region, block] if region[0].ops else [block]
        elif line.startswith("}") and line.endswith("{"):
            stack[-1].regions.append([Block()])
        elif line.startswith("}"):
            op = stack.pop()
            op.types = op.types or _types(line)
            op.line, op.caller = locations.line(location), locations.lines(location)[-1]
        else:
            op = _parse_op(line)
            op.row = row
            op.line, op.caller = locations.line(location), locations.lines(location)[-1]
            region[-1].ops.append(op)
            if op.regions or op.name == WARP_SPECIALIZE:
                stack.append(op)
    functions = {symbol(op): op for op in root.walk() if op.name == "tt.func"}
    entries = [op for op in functions.values() if op.keyword == "public"]
    if len(stack) != 1 or len(entries) != 1:
        raise Unsupported("this version of Triton prints its IR in a form that the interpreter does not know")
    warps = int(re.findall(r'"ttg.num-warps" = (\d+)|$', text)[0] or 0)
    aliases = dict(re.findall(r"^(#shared\d*) = (.*)$", text, re.MULTILINE))
    return IrModule(entries[0], functions, locations.file, warps, aliases)


def ends_a_block(op: Op) -> bool:
    return op.name.startswith("cf.") or op.name.endswith(("yield", "return", ".condition"))


def symbol(op: Op) -> str:
    """Returns the name of the function that an op defines or calls."""
    return re.findall(r'@("[^"]+"|[^\s(]+)', op.text)[0]


def _parse_op(line: str) -> Op:
    results: list[str] = []
    if found := _RESULTS.match(line):
        line = line[found.end() :]
        for result in found[1].split(", "):
            value, _, count = result.partition(":")
            results += [f"{value}#{i}" for i in range(int(count))] if count else [value]
    name, text = re.findall(r'"?([\w.]+)"? ?(.*)', line)[0]
    bare = _STRING.sub("", text)
    op = Op(name, results, _OPERAND.findall(bare), text, _types(bare))
    if name == "ttng.tensormap_create":  # It fills in the memory that its first operand points to.
        op.results = op.operands[:1]
    if not line.endswith("{"):
        return op
    arguments: list[str] = []
    if name == "tt.func":
        parameters = re.findall(rf"({_VALUE}): (\S+)", bare)
        arguments, op.operands = [value for value, _ in parameters], []
        op.types = [_types(": " + type_text)[0] for _, type_text in parameters]
    elif name in ("scf.for", "scf.while"):
        arguments = re.findall(rf"({_VALUE}) = ", bare)
        op.operands = _OPERAND.findall(re.sub(rf"{_VALUE} = ", "", bare))
    elif name != "scf.if":
        op.types = []  # Reductions and scans give their types after their region.
    op.regions = [[Block(arguments=arguments)]]
    return op


def _types(text: str) -> list[Type]:
    """Returns the types of an op's signature, which follows its last colon."""
    while (shorter := re.sub(r"\{[^{}]*\}", "", text)) != text:
        text = shorter
    signature = text.rpartition(": ")[2] if ": " in text else ""
    signature = signature.replace("tensordesc<tensor<", "tensordesc<")
    return [
        Type(tuple(map(int, sizes.split("x")[:-1])), element, bool(pointer), bool(descriptor))
        for descriptor, sizes, pointer, element in _TYPE.findall(signature)
    ]


class Locations:
    def __init__(self, text: str) -> None:
        self._aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))
        self._lines: dict[str, list[int]] = {}
        own = re.search(r'^#loc\d* = loc\("([^"]*)":', text, re.MULTILINE)  # The kernel's own place comes first.
        self.file = own[1] if own else ""

    def line(self, location: str) -> int:
        """Returns the innermost line in the kernel's file, or 0."""
        return self.lines(location)[0]

    def lines(self, location: str) -> list[int]:
        """Returns the lines in the kernel's file from the callee outwards, or else one 0."""
        found: list[int] = []
        for alias, file, line in re.findall(r'(#loc\d*)|"([^"]*)":(\d+)', location):
            if alias and alias not in self._lines:
                self._lines[alias] = self.lines(self._aliases.get(alias, ""))
            found += self._lines[alias] if alias else [int(line) * (file == self.file)]
        return [line for line in found if line] or [0]
