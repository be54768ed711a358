"""Finds the kernel, the idea and the plan in a model's reply, in time linear in its length."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from workbench.agents.protocol import Proposal
from workbench.records import Flaw, Record, Usage
from workbench.text import MAX_SOURCE_BYTES, one_line, printable, shorten

MAX_IDEA_CHARACTERS = 160
MAX_PLAN_CHARACTERS = 2000
MAX_NOTES_CHARACTERS = 800
NO_IDEA = "no idea stated"

_FENCE = re.compile(r"`{3,}+(?=[^`]*+$)|~{3,}")
_IDEA = re.compile(r"[\s#>*_-]*+idea[\s*_]*+(?::[\s*_]*+|$)(.*)", re.IGNORECASE)
_NOTES = re.compile(r"^[ #>*_-]*+notes[ *_]*+:[ *_]*+", re.IGNORECASE | re.MULTILINE)
# Matches a real closing </think> tag, but not a mention of one in a sentence.
_THINKING_ENDS = re.compile(r"(?<![ `])</think>|</think>$")
_DEF_RUN = re.compile(r"^def[ \t]++run[ \t]*+\(", re.MULTILINE)


class ParsedReply(Record):
    kernel: str | None
    idea: str
    plan: str
    notes: str = ""


@dataclass
class _Block:
    fence: str
    column: int
    lines: list[str] = field(default_factory=list)

    def closes_at(self, line: str) -> bool:
        # As in CommonMark, a fence that is indented further is content, such as an example in a docstring.
        mark = line.strip()
        return mark.startswith(self.fence) and not mark.strip(self.fence[0]) and _indent(line) < self.column + 4

    def code(self) -> str:
        indents = [_indent(line) for line in self.lines if line.strip()] or [0]
        # The lines of a multi-line string may be indented less than the code around them.
        margin = max(min(indents), min(self.column, indents[0]))
        return "\n".join(line[min(margin, _indent(line)) :] for line in self.lines).strip("\n") + "\n"


def parse_reply(text: str) -> ParsedReply:
    """Splits a reply into kernel, idea and plan. The kernel is the last code block that defines a top-level `run`."""
    prose, blocks = _split(text)
    kernel = next(filter(_defines_run, (block.code() for block in reversed(blocks))), None)
    return _explained(kernel, prose)


def parse_note(note: str, kernel: str | None) -> Proposal:
    """Returns the Proposal for a kernel that came as a file. The idea is the note's `Idea:` line or first sentence."""
    reply = _explained(kernel, _split(note)[0])
    return Proposal(reply=note, flaw=flaw_of(kernel), usage=Usage(cost_usd=None), **reply.model_dump())


def states_an_idea(text: str) -> bool:
    return any(map(_IDEA.match, _split(text)[0]))


def with_notes(note: str, notes: str | None) -> str:
    """Returns a note in which `parse_note` finds these notes."""
    return f"{note}\n\nNotes: {notes}" if notes else note


def flaw_of(kernel: str | None) -> Flaw | None:
    if kernel is None:
        return "no_kernel"
    return "too_long" if len(kernel.encode(errors="replace")) > MAX_SOURCE_BYTES else None


def _explained(kernel: str | None, prose: list[str]) -> ParsedReply:
    idea, rest = _take_idea(prose)
    plan, *notes = _NOTES.split(re.sub(r"\n{3,}", "\n\n", printable("\n".join(rest))), maxsplit=1)
    plan = plan.strip()
    idea = idea or _first_sentence(plan) or _first_sentence(_docstring(kernel))
    return ParsedReply(
        kernel=kernel,
        idea=one_line(idea, MAX_IDEA_CHARACTERS) or NO_IDEA,
        plan=shorten(plan, MAX_PLAN_CHARACTERS),
        notes=one_line("".join(notes), MAX_NOTES_CHARACTERS),
    )


def _split(text: str) -> tuple[list[str], list[_Block]]:
    """Returns the lines of prose and the code blocks, without the content of any <think> section."""
    prose: list[str] = []
    blocks: list[_Block] = []
    block: _Block | None = None
    thinking = False
    # splitlines() would also break at characters that Python allows inside a string.
    for line in re.split(r"\r\n?|\n", text.removeprefix("\ufeff")):
        mark = line.strip()
        if thinking or (block is None and mark.startswith("<think>")):
            _, closed, line = line.partition("</think>")
            thinking = not closed
        elif mark == "</think>" or (block is None and _THINKING_ENDS.search(mark)):
            # Some chat templates put the opening tag in the prompt, so all that came before was thinking.
            prose, blocks, block = [], [], None
            line = line.partition("</think>")[2]

        if block is not None:
            if block.closes_at(line):
                block = None
            else:
                block.lines.append(line)
        elif opening := _FENCE.match(line.lstrip()):
            blocks.append(block := _Block(opening[0], _indent(line)))
        elif line.rstrip().endswith("```python"):
            # This fence opens at the end of a sentence, or after a list's bullet.
            before = line.rstrip().removesuffix("python")
            lead = before.rstrip("`")
            prose.append(lead)
            blocks.append(block := _Block(before[len(lead) :], _indent(line) + 3))
        else:
            prose.append(line)
    return prose, blocks


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def _parse(code: str) -> ast.Module | None:
    if len(code) > MAX_SOURCE_BYTES:  # Its syntax tree could take gigabytes.
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _defines_run(code: str) -> bool:
    if "run" not in code:
        return False
    module = _parse(code)
    if module is None:
        # Code that does not parse still counts: the model learns more from a syntax error than from "no kernel".
        return _DEF_RUN.search(code) is not None
    pending: list[ast.AST] = list(module.body)
    while pending:
        match node := pending.pop():
            case ast.FunctionDef(name="run") | ast.Name(id="run", ctx=ast.Store()):
                return True
            case ast.Assign() | ast.AnnAssign() | ast.If() | ast.Try() | ast.ExceptHandler() | ast.With():
                pending.extend(ast.iter_child_nodes(node))
    return False


def _take_idea(prose: list[str]) -> tuple[str, list[str]]:
    """Returns the text that follows the first `Idea:` on its line, and the other lines."""
    for index, line in enumerate(prose):
        if found := _IDEA.match(line):
            idea = found[1].rstrip("* \t")
            # Under a bare heading, the idea is whatever comes next.
            return idea, (prose[:index] if idea else []) + prose[index + 1 :]
    return "", prose


def _first_sentence(text: str) -> str:
    line = next((line for line in text.split("\n") if any(map(str.isalpha, line))), "")
    return line.strip("#>*- \t").partition(". ")[0]


def _docstring(code: str | None) -> str:
    module = _parse(code or "")
    return (module and ast.get_docstring(module, clean=False)) or ""
