"""The Workspace of a round in a run. Its tools use the run's Executor, and all that happens in it is saved at once."""

import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from workbench.agents.conversation import Entry, Opened, Told
from workbench.agents.tools import BenchTool, InspectTool, ReadTool, Tool
from workbench.agents.workspace import Workspace
from workbench.errors import UserError
from workbench.evaluation.jobs import BenchJob, CheckJob, Executor, InspectJob, JobResult
from workbench.records import Evaluation, Progress
from workbench.runs.writer import Writer
from workbench.text import fenced, shorten
from workbench.tuning import prompt, reading, similarity, strategy

MAX_IR_CHARACTERS = 24_000
REPAIRABLE = ("compile_error", "wrong", "rejected", "crash")


@dataclass(frozen=True)
class RunServices:
    """What the loop lends to each round."""

    writer: Writer
    executor: Executor
    bench_job: Callable[[str], BenchJob]
    announce: Progress


class RoundWorkspace(Workspace):
    def __init__(
        self, services: RunServices, opened: Opened, name: str | None, together: int, progress: Progress
    ) -> None:
        """`name` is that of an unfinished conversation to go on with. `together` requests share the budget."""
        self.name, self.opened = name or secrets.token_hex(4), opened
        self._services, self._together, self._progress = services, together, progress
        super().__init__(opened.source, services.writer.run.unfinished.get(self.name, []))
        self.turns = strategy.turns_of(services.writer.run)
        self.results: dict[str, JobResult] = {}
        """The fullest verdict so far on each version of the working file."""
        # An opening is saved only with the next entry, so that an agent that spends nothing leaves no file.
        self._unsaved: list[Entry] = [] if any(each is opened for each in self.entries) else [opened]
        self.entries += self._unsaved

    def record(self, *entries: Entry) -> None:
        self._services.writer.record(self.name, [*self._unsaved, *entries])
        self._unsaved = []
        super().record(*entries)

    def consult(self, tool: Tool) -> dict[str, Any]:
        run, source = self._services.writer.run, self.source
        if isinstance(tool, ReadTool):
            is_ours = tool.name.strip() in ("kernel.py", "kernel")
            return {"text": (source or "The working file is empty.") if is_ours else reading.read(tool.name, run)}
        if not source.strip():
            raise UserError("The working file is empty. `write` it first.")
        if isinstance(tool, InspectTool):
            return {"text": self._inspect(tool)}
        evaluation = self._judge(source, timed=isinstance(tool, BenchTool))
        is_timed = isinstance(tool, BenchTool) and evaluation.verdict == "pass"
        text = prompt.tool_answer(run, evaluation=evaluation, is_timed=is_timed)
        return {"text": text, "speed": evaluation.speedup if is_timed else None}

    def tell_fault(self, source: str) -> bool:
        # An estimate is the same every time, so the round's own evaluation is done here and not again.
        began, is_estimated = time.monotonic(), self._services.writer.run.info.evidence == "estimated"
        evaluation = self._judge(source, timed=is_estimated)
        if evaluation.verdict not in REPAIRABLE:
            return False
        text = f"Your kernel got the verdict {evaluation.verdict}:\n\n{fenced(evaluation.reason, 'text')}\n\n"
        text += "Fix that fault, and send the whole file again. This does not use up a round."
        self.record(Told(text=text, seconds=round(time.monotonic() - began, 2)))
        return True

    def is_over_a_limit(self) -> bool:
        return strategy.budget_spent(self._services.writer.run) is not None

    def seconds_left(self) -> float:
        minutes = strategy.minutes_left(self._services.writer.run)
        return math.inf if minutes is None else 60 * minutes + 0.1  # The margin makes sure that the limit is passed.

    def dollars_left(self) -> float | None:
        usd = strategy.dollars_left(self._services.writer.run)
        return usd and usd / self._together

    def announce(self, news: str) -> None:
        self._services.announce(news)

    def _known(self, source: str) -> Evaluation | None:
        """Returns a verdict on this code from this round or an earlier one."""
        run = self._services.writer.run
        if source in self.results:
            return self.results[source].evaluation
        twin = similarity.twin_of(run, source, before=0)
        return run.evaluation(twin) if twin is not None and run.kernel(twin) == source else None

    def _judge(self, source: str, *, timed: bool) -> Evaluation:
        known = self._known(source)
        if known and (known.verdict != "pass" or known.shapes or not timed):
            return known
        bench = self._services.bench_job(source)
        job = bench if timed else CheckJob(spec=bench.spec, source=source)
        result = self.results[source] = self._services.executor.start(job, self._progress)()
        assert result.evaluation is not None
        return result.evaluation

    def _inspect(self, tool: InspectTool) -> str:
        """Compiles the configs that won this code's search, if it has had one, and otherwise the defaults."""
        run, known = self._services.writer.run, self._known(self.source)
        spec, configs = self._services.bench_job(self.source).spec, [e.config for e in known.shapes] if known else []
        job = InspectJob(spec=spec, source=self.source, ir=tool.ir, configs=configs)
        result = self._services.executor.start(job, self._progress)()
        if (compiled := result.compilation) and compiled.ir:
            compiled = compiled.model_copy(update={"ir": shorten(compiled.ir, MAX_IR_CHARACTERS)})
        return prompt.tool_answer(run, evaluation=result.evaluation, compiled=compiled)
