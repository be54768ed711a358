"""Finds a run's best kernel for export, and checks that neither it nor its problem changed since it was judged."""

from dataclasses import dataclass

from workbench import bundle
from workbench.errors import UserError
from workbench.languages.registry import DEFAULT
from workbench.records import Evaluation
from workbench.runs import best_file, edits
from workbench.runs.reader import Run
from workbench.runs.writer import edited_problem
from workbench.text import one_line


@dataclass(frozen=True)
class Winner:
    run: Run
    round: int
    result: Evaluation
    source: str
    """The kernel's source, followed by its table from shape to config."""

    @property
    def language(self) -> str:
        return next((each.language for each in self.result.kernels if each.language != DEFAULT), DEFAULT)


def winner_of(run: Run) -> Winner:
    best, result = run.best, run.result
    if best is None or result is None:
        raise UserError(f"No kernel has passed in {run.folder}, so there is nothing to export. Tune for more rounds.")
    if result.verdict != "pass":
        raise UserError(
            f"The best kernel of {run.folder} got the verdict {result.verdict} when it was timed again, and is not "
            f"exported: {one_line(result.reason)}"
        )
    if changed := edited_problem(run):
        raise UserError(f"{changed} has been edited since the kernel was judged. Undo that, or start a new run.")
    edits.check_best(run)
    own, published, edited = run.file(best.number, "kernel.py"), run.folder / "best.py", edits.edited_files(run, best)
    if published in edited:
        raise UserError(
            f"{published} is not the kernel that round {best.number} judged. To ship your edit, have it judged: "
            f"`workbench tune {run.folder / 'problem'} --start {published} --rounds 0`. To ship the judged kernel, "
            "move best.py away."
        )
    return Winner(run, best.number, result, best_file.compose(bundle.read(own), result.shapes))
