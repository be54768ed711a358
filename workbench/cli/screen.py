"""Prints the commands' output. A terminal gets colour and live progress; a pipe gets plain lines."""

import json
import re
import sys
from typing import Any

from rich import box
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from workbench.records import Compilation, Evaluation, KernelInfo
from workbench.runs import wording
from workbench.runs.reader import Run
from workbench.text import one_line, printable

_VERDICT_STYLES = {"pass, best": "bold green", "pass": "green", "unverified": "yellow"}
_FIGURES = re.compile(
    r"rounds?|calls|line|(est. |ncu )?share|busy|in NCCL|[CG]PU time|variants|count|cost|registers|.*bytes|occupancy"
    r"|([AB] )?round \d+|change|rank|(est. )?(time|roofline|vs .*)"
)
_LABEL = re.compile(r"(round|request) \d+: ")
LIVE_ROUNDS = 12


class Screen:
    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self._console = Console(stderr=as_json, highlight=False)
        if not self._console.is_terminal:
            self._console.width = 200
        self._live: Live | None = None
        self._spinner = Spinner("dots", _dim("starting PyTorch and the compilers"))
        self._run: Run | None = None
        self._stages: dict[str, str] = {}
        self._under_way: dict[str, str] = {}
        """The latest progress message of each round and request that is under way, with --jobs."""
        self._rounds_printed = 0

    def __enter__(self) -> "Screen":
        if self._console.is_terminal:
            self._live = Live(console=self._console, transient=True, get_renderable=self._now, refresh_per_second=8)
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def _now(self) -> RenderableType:
        lines = [_dim(f"  {message}") for message in list(self._under_way.values())]
        if not (self._run and self._run.rounds):
            return Group(self._spinner, *lines)
        return Group(
            drawn(wording.rounds_table(self._run, self._run.rounds[-LIVE_ROUNDS:]), self.columns), self._spinner, *lines
        )

    def say(self, text: str = "", style: str = "", indent: int = 0, prefix: str = "") -> None:
        """Prints prose, which is wrapped between words in a terminal. Its later lines hang under the `prefix`."""
        prefix, words = prefix or " " * indent, Text(printable(text), style=style)
        if prefix and self._console.is_terminal:
            hanging = Table.grid()
            hanging.add_column(width=len(prefix))
            hanging.add_column(overflow="fold")
            hanging.add_row(Text(prefix), words)
            self._console.print(hanging)
        else:
            self._console.print(Text(prefix) + words, soft_wrap=not self._console.is_terminal)

    def verbatim(self, text: str, style: str = "") -> None:
        """Prints code, paths and commands without wrapping, so that they can be copied."""
        self._console.print(Text(printable(text), style=style), soft_wrap=True)

    def table(self, table: wording.Table) -> None:
        self._console.print(drawn(table, self.columns))

    def draw(self, renderable: RenderableType) -> None:
        self._console.print(renderable)

    @property
    def columns(self) -> int | None:
        """The terminal's width, or None if the output is a pipe."""
        return self._console.width if self._console.is_terminal else None

    def print_json(self, value: dict[str, Any]) -> None:
        print(json.dumps(value, indent=2))

    def progress(self, message: str) -> None:
        label = found[0] if (found := _LABEL.match(message)) else ""
        stage = re.match(r"(\w+: )?\S*", message.removeprefix(label))[0]  # type: ignore[index]
        if not stage:
            self._under_way.pop(label, None)
        elif self._live and label:
            self._under_way[label] = one_line(message)
        elif self._live:
            self._spinner.update(text=_dim(one_line(message)))
        elif stage != self._stages.get(label):  # A log gets a line for each stage, not for each config.
            print(f"... {one_line(message)}\n", end="", file=sys.stderr, flush=True)
        self._stages[label] = stage

    def on_round(self, run: Run) -> None:
        self._run = run
        self.progress(f"round {run.agent_rounds}: ")
        if self._live:
            return
        headings, rows = wording.rounds_table(run, run.rounds[self._rounds_printed :])
        for number, idea, verdict, *figures in rows:
            named = [f"{heading} {value}" for heading, value in zip(headings[3:], figures, strict=True) if value]
            self.say(f"round {number}: {verdict} | {' | '.join([idea, *named])}")
        self._rounds_printed = len(run.rounds)

    @property
    def is_live(self) -> bool:
        return self._live is not None

    def evaluation(self, evaluation: Evaluation) -> None:
        self.say(f"{evaluation.verdict}: {evaluation.reason}", _VERDICT_STYLES.get(evaluation.verdict, "red"))
        self._kernels(evaluation.kernels)
        if evaluation.shapes:
            self.table(wording.shapes_table(evaluation))
            self.say(wording.speed(evaluation), "bold")
        for each in evaluation.counters:
            self.say(
                f"\nncu, {each.kernel}: " + "; ".join(f"{name} {value:.4g}" for name, value in each.values.items())
            )
        if evaluation.gpus:
            self.table(wording.fits_table(evaluation.gpus))
        self._explanation(evaluation)

    def compilation(self, compiled: Compilation) -> None:
        if compiled.ir:
            self.verbatim(compiled.ir)
        if compiled.verdict:
            self.say(f"{compiled.verdict}: {compiled.reason}", _VERDICT_STYLES.get(compiled.verdict, "red"))
        else:
            self.say(f"Compiled for the {compiled.gpu}. It has not been judged.")
        self._kernels(compiled.kernels)
        if compiled.estimate_us:
            self.say(wording.compiled_estimate(compiled), "bold")
        self._explanation(compiled)

    def _kernels(self, kernels: list[KernelInfo]) -> None:
        rows = [
            [
                k.name,
                *map(str, (k.registers, k.spill_bytes, k.shared_bytes)),
                f"{k.occupancy:.0%}",
                "yes" if k.tensor_cores else "no",
            ]
            for k in kernels
        ]
        if rows:
            self.table((["kernel", "registers", "spill bytes", "shared bytes", "occupancy", "tensor cores"], rows))
        if len({row[0] for row in rows}) < len(rows):
            self.say("A kernel has several rows where the timed shapes compile it differently.", "dim")

    def _explanation(self, found: Evaluation | Compilation) -> None:
        if found.lines:
            source = "ncu's samples" if found.lines[0].source == "counters" else "the estimated share of the time"
            self.say(f"\nThe costliest lines, by {source}:")
        for line, share, code, why in wording.lines_table(found.lines)[1]:
            self.say(one_line(f"line {line}: {code}", (self.columns or 200) - 7), prefix=f"{share:>5} ")
            self.say(why, "dim", indent=6)
        if found.findings:
            self.say("\nFindings, by the estimated share of the time at stake:")
        for finding in found.findings:
            self.say(f"{finding.id} ({finding.source}): {finding.message}", prefix=f"{finding.share:5.0%} ")
            self.say(finding.advice, "dim", indent=6)
        if found.unexplained is not None:
            self.say(wording.unexplained(found.unexplained))
        self.warnings(found)

    def warnings(self, evaluation: Evaluation | Compilation | None) -> None:
        for warning in evaluation.warnings if evaluation else []:
            self.say(f"warning: {warning}", "yellow")

    def conclusion(self, run: Run) -> None:
        for number, line in enumerate(wording.conclusion(run)):
            self.say(line, "bold" if number == 1 else "")
        self.warnings(run.result)


def _dim(line: str) -> Text:
    return Text(line, style="dim", no_wrap=True, overflow="ellipsis")


def drawn(table: wording.Table, columns: int | None = None) -> Table:
    """In a terminal that is too narrow, a column that says nothing is left out, and headings wrap before text does."""
    headings, rows = table
    needed = sum(2 + max(map(len, each)) for each in zip(headings, *rows, strict=True))
    if is_narrow := bool(rows and columns and columns < needed):
        kept = [at for at in range(len(headings)) if {row[at] for row in rows} - {"", "$0.00", "unknown"}]
        headings, *rows = ([row[at] for at in kept] for row in (headings, *rows))
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        # In a narrow terminal, words wrap and short figures do not.
        widest = max([*map(len, heading.split() if is_narrow else [heading]), *(len(row[place]) for row in rows)])
        rigid = widest <= 14 or heading == "run"
        justify: JustifyMethod = "right" if _FIGURES.fullmatch(heading) else "left"
        grid.add_column(heading, justify=justify, overflow="fold", width=widest if rigid else None)
    for row in rows:
        styles = [
            _VERDICT_STYLES.get(cell, "yellow" if cell.startswith("pass") else "red") if heading == "verdict" else ""
            for heading, cell in zip(headings, row, strict=True)
        ]
        grid.add_row(*(Text(printable(cell), style=style) for cell, style in zip(row, styles, strict=True)))
    return grid
