"""The tuning loop: ask the agent, write its reply down, evaluate it, log the verdict, and decide whether to go on."""

import time
from collections.abc import Callable

from workbench.errors import AgentError, UserError
from workbench.evaluation import pipeline
from workbench.evaluation.session import Session
from workbench.problems.locate import start_of
from workbench.proposers.protocol import Proposer
from workbench.records import Evaluation, Progress
from workbench.runs import changes, edits
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Retimed, Stopped
from workbench.runs.writer import Writer
from workbench.text import read_source
from workbench.tuning import kinship, lessons
from workbench.tuning.prompt import build_request
from workbench.tuning.stopping import is_better, needs_redesign, parent_of_the_next, reason_to_stop


class Loop:
    def __init__(
        self, writer: Writer, session: Session, agent: Proposer, progress: Progress, on_round: Callable[[Run], None]
    ) -> None:
        self._writer, self._session, self._agent = writer, session, agent
        self._progress, self._on_round = progress, on_round
        self._lessons = lessons.for_run(writer.run)

    @property
    def run(self) -> Run:
        return self._writer.run

    def go(self) -> None:
        try:
            try:
                stopped = self._rounds()
            except AgentError as error:
                stopped = Stopped(reason="agent_error", detail=str(error))
            if stopped is None:
                return
            self._time_the_best_afresh()
        except KeyboardInterrupt:
            self._writer.reload()
            stopped = Stopped(reason="interrupted", detail="at most the round in progress is lost.")
        self._writer.append(stopped)
        self._writer.publish()

    def _rounds(self) -> Stopped | None:
        """None if the run waits for a submission."""
        self._on_round(self.run)
        if not self.run.proposals and (start := start_of(self.run.folder / "problem" / "problem.py")):
            self._writer.write(0, "kernel.py", read_source(start))
            self._writer.append(Proposed(round=0, idea="The starting kernel"))
        while True:
            if self.run.pending:
                self._judge(self.run.pending)
                self._writer.publish()
                self._on_round(self.run)
            if stopped := reason_to_stop(self.run):
                return stopped
            if not self._ask(self.run.agent_rounds + 1):
                waits = self._agent.channel == "submit"
                return None if waits else Stopped(reason="plateau", detail="the agent has nothing left to try.")

    def _ask(self, number: int) -> bool:
        began, redesign = time.monotonic(), needs_redesign(self.run)
        request = build_request(self.run, self._lessons, self._agent.channel)
        if self._agent.channel != "submit":
            self._progress(f"asking the agent for {'a different design in ' if redesign else ''}round {number}")
        proposal = self._agent.propose(request, self._progress)
        if proposal is None:
            return False
        self._writer.write(number, "kernel.py", proposal.kernel)
        self._writer.write(number, "reply.md", proposal.reply)
        self._writer.write(number, "prompt.md", request.whole)
        parent = self.run.best if proposal.origin else parent_of_the_next(self.run)  # A ready-made file has no other.
        fields = proposal.model_dump(exclude={"reply", "kernel"}) | {"seconds": round(time.monotonic() - began, 1)}
        self._writer.append(Proposed(round=number, parent=parent and parent.number, redesign=redesign, **fields))
        return True

    def _judge(self, proposed: Proposed) -> None:
        began, number, evidence = time.monotonic(), proposed.round, self.run.info.evidence
        source = self.run.kernel(number)
        if source is None:
            self._writer.append(Judged(round=number, evidence=evidence))
            return
        # Timing the same kernel again would only let it win by luck.
        twin = kinship.twin_of(self.run, source)
        evaluation = (twin is not None and self.run.evaluation(twin)) or self._evaluate(source)
        best = self.run.best.judged if self.run.best else None
        if twin is None and evidence == "measured" and is_better(evaluation, best):
            self._progress("running compute-sanitizer")
            evaluation = pipeline.sanitized(self._session, source, evaluation)
        if proposed.parent is not None:
            self._writer.write(number, "change.diff", changes.unified(self.run, proposed.parent, number))
        self._writer.write(number, "evaluation.json", evaluation.model_dump_json(indent=1) + "\n")
        for name, text in evaluation.attachments.items():
            self._writer.write(number, name, text)
        figures = evaluation.model_dump(include=set(Judged.model_fields))
        figures["kernel_sha256"], seconds = edits.digest(source), round(time.monotonic() - began, 1)
        self._writer.append(
            Judged(round=number, improved=is_better(evaluation, best), same_as=twin, seconds=seconds, **figures)
        )

    def _evaluate(self, source: str) -> Evaluation:
        passed = [each.number for each in self.run.rounds if each.outcome == "pass"]
        last = self.run.evaluation(passed[-1]) if passed else None
        earlier = [each.config for each in last.shapes] if last else []
        evaluation = pipeline.evaluate_source(self._session, source, earlier=earlier, progress=self._progress)
        if evaluation.verdict == "error":
            raise UserError(f"{evaluation.reason} The run is kept: go on with --resume {self.run.folder}")
        if evaluation.verdict != "pass" or evaluation.evidence == "measured":
            return evaluation
        first = self.run.first_passing
        start = (first and self.run.evaluation(first.number)) or evaluation
        shapes = [
            ours.model_copy(update={"baseline": "start", "speedup": theirs.time_us / ours.time_us})
            for ours, theirs in zip(evaluation.shapes, start.shapes, strict=True)
        ]
        return evaluation.model_copy(update=pipeline.totals(shapes, self._session))

    def _time_the_best_afresh(self) -> None:
        best, result = self.run.best, self.run.result
        if best and result and result.evidence == "measured" and self.run.retimed != best.number:
            self._progress("timing the best kernel afresh")
            configs = [each.config for each in result.shapes]
            fresh = pipeline.timed_afresh(self._session, self.run.kernel(best.number) or "", configs, result)
            self._writer.write(best.number, "retimed.json", fresh.model_dump_json(indent=1) + "\n")
            self._writer.append(Retimed(round=best.number))
