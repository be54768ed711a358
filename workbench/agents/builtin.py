"""The built-in agent, which needs no API key. It is not a language model: it picks among a problem's variants."""

import ast
from dataclasses import dataclass
from pathlib import Path

from workbench import bundle
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.languages.registry import runs_on
from workbench.records import Progress
from workbench.text import fenced, one_line


@dataclass(frozen=True)
class _Variant:
    origin: str
    source: str
    docstring: str = ""
    addresses: tuple[str, ...] = ()
    builds_on: str | None = None


class BuiltinAgent:
    description = "the built-in agent (not a language model: it picks among the problem's variants)"
    channel: Channel = "reply"
    priced = True

    def __init__(self, variants: list[Path]) -> None:
        self._variants = [_read(path) for path in variants]

    def propose(self, request: Prompt, progress: Progress) -> Proposal | None:
        untried = [each for each in self._variants if each.origin not in request.tried]
        untried = [each for each in untried if request.gpu is None or runs_on(each.source, request.gpu)]
        if not untried:
            return None
        # A variant waits for the one that it builds on, so that each round's diff and gain belong to one idea.
        waiting = {each.origin for each in untried}
        ready = [each for each in untried if f"variants/{each.builds_on}" not in waiting] or untried
        matches = ((each, finding) for finding in request.findings for each in ready if finding.id in each.addresses)
        variant, finding = next(matches, (ready[0], None))
        why = f"It addresses the finding {finding.id}: {finding.message}" if finding else "It is the next in order."
        summary, _, explanation = variant.docstring.partition("\n")
        idea = one_line(summary or variant.origin, 120)
        plan = f"Taken from {variant.origin}. {why}\n\n{explanation.strip()}".strip()
        reply = f"Idea: {idea}\n\n{plan}\n\n{fenced(variant.source, 'python')}\n"
        return Proposal(reply=reply, kernel=variant.source, idea=idea, plan=plan, origin=variant.origin)


def _read(path: Path) -> _Variant:
    """Parses a variant's file without running it. A broken variant is kept, so that the judge reports its error."""
    origin, source = f"variants/{path.name}", bundle.read(path)
    try:
        tree = ast.parse(bundle.part(source)[0])
        assigned = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
        addresses, builds_on = (ast.literal_eval(assigned.get(name, "None")) for name in ("ADDRESSES", "BUILDS_ON"))
        return _Variant(origin, source, ast.get_docstring(tree) or "", tuple(addresses or ()), builds_on)
    except (SyntaxError, ValueError, TypeError):
        return _Variant(origin, source)
