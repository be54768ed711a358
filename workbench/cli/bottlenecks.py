"""Shows a whole program's analysis, for `analyze` and `profile`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import UserError

if TYPE_CHECKING:
    from workbench.cli.screen import Screen
    from workbench.profiling.timeline.analysis import TimelineAnalysis


def check_page(html: Path | None) -> None:
    if html and (html.is_dir() or (html.exists() and html.suffix.lower() not in (".html", ".htm"))):
        raise UserError(f"--html would write over {html}, which is not a page. Give a name that ends in .html.")


def report(screen: "Screen", files: list[Path], against: Path | None, html: Path | None) -> dict[str, Any]:
    """Shows the analysis of the traces, writes the --html page, and returns what --json prints."""
    from workbench.profiling.timeline import analysis, comparison

    check_page(html)
    before = analysis.analyze(against) if against else None
    if html:
        from workbench.profiling.timeline import page  # Loading templates takes longer than reading a small trace.

        charts = page.Charts()
    result = analysis.analyze_files(files, charts.add) if html else analysis.analyze_files(files)
    change = comparison.compare(result, before) if before else None
    if not screen.as_json:
        _show(screen, result)
        if change:
            screen.say(f"\nAgainst {against}", "bold")
            screen.say("\n".join(change.summary))
            if change.findings:
                screen.table(comparison.table(change))
    if html:
        html.parent.mkdir(parents=True, exist_ok=True)
        name = files[0].name if len(files) == 1 else files[0].absolute().parent.name
        html.write_text(page.render(name, result, charts, change), "utf-8")
        screen.say(f"Wrote {html}.")
    return result.model_dump(mode="json") | ({"against": change.model_dump(mode="json")} if change else {})


def _show(screen: "Screen", result: "TimelineAnalysis") -> None:
    from workbench.profiling.timeline import wording

    screen.say(wording.headline(result), "bold")
    for table in wording.tables(result):
        screen.table(table)
    screen.say(wording.RANKING if result.findings else wording.NO_FINDING)
    for finding in result.findings:
        where = f" at {finding.location}" if finding.location else ""
        screen.say(f"\n{wording.share(finding):>4} {finding.id}{where}; gain {wording.gain(finding)}", "bold")
        for text, style in ((finding.message, ""), (f"Cause: {finding.cause}", "dim"), (f"Fix: {finding.advice}", "")):
            screen.say(text, style, indent=5)
    for warning in result.warnings:
        screen.say(f"\nwarning: {warning}", "yellow")
