"""Draws a diff: the code, and beside it (above it, in a narrow terminal) the reasons and the figures."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from workbench.cli.screen import Screen, drawn
from workbench.reports.listing import Line, hunks
from workbench.runs import wording
from workbench.runs.comparison import Side, compare, lineage
from workbench.text import printable

SIDE_BY_SIDE_COLUMNS = 160
NOTES_COLUMNS = 62
# The terminal's own palette, which is readable on a light background and on a dark one.
_STYLES = {"comment": "italic dim", "keyword": "magenta", "string": "yellow", "number": "cyan", "name": "blue", "": ""}
_SIGNS = {"+": "reverse green", "-": "reverse red", " ": "dim"}


def show_diff(screen: Screen, before: Side, after: Side, old: str, new: str) -> None:
    hot = (side.evaluation.lines if side.evaluation else [] for side in (before, after))
    notes, found = _notes(before, after), hunks(old, new, *hot)
    if not screen.columns:
        screen.draw(notes)
        for hunk in found:
            screen.verbatim(f"@@ line {hunk[0].after or hunk[0].before}")
            screen.verbatim("\n".join(line.sign + "".join(text for _, text in line.pieces) for line in hunk))
        return
    code = Table.grid()
    code.add_column(no_wrap=True)
    code.add_column(overflow="fold")
    for place, hunk in enumerate(found):
        if place:
            code.add_row(Text("        ⋮", "dim"))
        for line in hunk:
            code.add_row(*_row(line))
    if screen.columns < SIDE_BY_SIDE_COLUMNS or not found:
        screen.draw(Group(notes, code))
        return
    both = Table.grid(padding=(0, 3), expand=True)
    both.add_column(ratio=1)
    both.add_column(width=NOTES_COLUMNS)
    both.add_row(code, notes)
    screen.draw(both)


def _row(line: Line) -> tuple[Text, Text]:
    numbers, share = f"{line.before or '':>3} {line.after or '':>3} {line.sign}", f"{line.share:.0%}" * bool(line.share)
    margin = Text.assemble((f"{share:>3} ", "bold yellow"), (numbers, _SIGNS[line.sign]), " ")
    code = Text.assemble(*((printable(text), _STYLES[kind]) for kind, text in line.pieces))
    code.stylize({"+": "bold", "-": "", " ": "dim"}[line.sign])
    return margin, code


def _notes(before: Side, after: Side) -> Group:
    comparison = compare(before, after)
    parts: list[RenderableType] = []

    def say(text: str, style: str = "") -> None:
        parts.append(Text(printable(text), style))

    for letter, side in zip("AB", (before, after), strict=True) if before.run is not after.run else []:
        say(f"{letter}: {side.run.folder}, by {side.run.agent_description}")
    say(comparison.summary, "bold")
    if before.run.kernel(before.round.number) == after.run.kernel(after.round.number):
        say("The two kernels are the same.")
    for each in lineage(before, after):
        say(f"\nRound {each.number}: {each.proposed.idea}", "bold")
        if each.proposed.plan:
            say(wording.plan(each))
    if (result := after.evaluation) and result.verdict != "pass":
        say(f"\n{result.verdict}: {result.reason}", "red")
    parts += map(drawn, comparison.tables())
    for name, lines in zip(comparison.names, (comparison.lines_before, comparison.lines_after), strict=True):
        if lines:
            say(f"The costliest lines of {name}:")
            parts.append(drawn(wording.lines_table(lines, 4)))
    for word, findings in (("No longer found", comparison.findings_gone), ("Newly found", comparison.findings_new)):
        for finding in findings:
            say(f"{word}: {finding.id}. {finding.message}")
    say("")
    return Group(*parts)
