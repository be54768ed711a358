"""The kernel of a run that may be shipped: the one that was judged, against the problem that it was judged on."""

from dataclasses import dataclass

from workbench.errors import UserError
from workbench.records import Evaluation, Language
from workbench.runs import best_file
from workbench.runs.reader import Run
from workbench.runs.writer import problem_hash
from workbench.text import one_line, read_source


@dataclass(frozen=True)
class Winner:
    run: Run
    round: int
    result: Evaluation
    source: str
    """With its table from shape to config."""

    @property
    def language(self) -> Language:
        return "cuda" if any(kernel.language == "cuda" for kernel in self.result.kernels) else "triton"


def winner_of(run: Run) -> Winner:
    best, result = run.best, run.result
    if best is None or result is None:
        raise UserError(f"No kernel has passed in {run.folder}, so there is nothing to export. Tune for more rounds.")
    if result.verdict != "pass":
        raise UserError(
            f"The best kernel of {run.folder} got the verdict {result.verdict} when it was timed again, and is not "
            f"exported: {one_line(result.reason)}"
        )
    if problem_hash(run.folder) != run.info.problem_sha256:
        raise UserError(
            f"The problem in {run.folder} has been edited since the kernel was judged. Undo that, or start a new run."
        )
    source = best_file.compose(read_source(run.file(best.number, "kernel.py")), result.shapes)
    published = run.folder / "best.py"
    if not run.pending and published.exists() and read_source(published) != source:
        raise UserError(
            f"{published} is not the kernel that round {best.number} judged. To ship your edit, have it judged: "
            f"`workbench tune {run.folder / 'problem'} --start {published} --rounds 0`. To ship the judged kernel, "
            "move best.py away."
        )
    return Winner(run, best.number, result, source)
