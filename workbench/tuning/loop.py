"""The tuning loop: ask the agent, write its reply down, evaluate it, log the verdict, and decide whether to go on.

With --jobs, a batch of rounds is asked for and evaluated at once. Verdicts are logged in the order of the rounds,
whichever is ready first, so the log does not depend on where a job ran, or how often.
"""

import time
from collections.abc import Callable
from typing import Any

from workbench.agents.protocol import Agent, Prompt
from workbench.cluster.executor import Executor
from workbench.cluster.messages import EvalSpec, Job, JobResult
from workbench.errors import AgentError
from workbench.evaluation import pipeline
from workbench.problems.locate import start_of
from workbench.records import Evaluation, Progress, labelled
from workbench.runs import changes, edits
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Retimed, SavedTiming, Stopped
from workbench.runs.writer import Writer
from workbench.text import read_source
from workbench.tuning import batching, lessons, similarity
from workbench.tuning.prompt import build_request
from workbench.tuning.stopping import is_better, needs_redesign, parent_of_the_next, reason_to_stop, rounds_left

Begun = tuple[float, Callable[[], JobResult]]
"""When a round's evaluation began, and the function that waits for it."""


class Loop:
    def __init__(
        self,
        writer: Writer,
        executor: Executor,
        spec: EvalSpec,
        agent: Agent,
        jobs: int,
        progress: Progress,
        on_round: Callable[[Run], None],
    ) -> None:
        self._writer, self._executor, self._spec, self._agent = writer, executor, spec, agent
        self._jobs, self._progress, self._on_round = jobs, progress, on_round
        self._lessons = lessons.for_run(writer.run)
        self._begun: dict[int, Begun] = {}

    @property
    def run(self) -> Run:
        return self._writer.run

    def go(self) -> None:
        try:
            try:
                stopped = self._rounds()
            except AgentError as error:
                self._judge_all()
                stopped = Stopped(reason="agent_error", detail=str(error))
            if stopped is None:
                self._writer.publish()
                return
            self._time_the_best_afresh()
        except KeyboardInterrupt:
            self._writer.reload()
            lost = "the round in progress is" if self._jobs == 1 else "the rounds in progress are"
            stopped = Stopped(reason="interrupted", detail=f"at most {lost} lost.")
        self._writer.append(stopped)
        self._writer.publish()

    def _rounds(self) -> Stopped | None:
        """None if the run waits for a submission."""
        self._on_round(self.run)
        if not self.run.proposals and (start := start_of(self.run.folder / "problem" / "problem.py")):
            self._writer.write(0, "kernel.py", read_source(start))
            self._writer.append(Proposed(round=0, idea="The starting kernel"))
        for proposed in self.run.waiting:
            self._begin(proposed.round)
        while True:
            self._judge_all()
            if stopped := reason_to_stop(self.run):
                return stopped
            self._ask(min(self._jobs, rounds_left(self.run)))
            if not self.run.waiting:
                waits = self._agent.channel == "submit"
                return None if waits else Stopped(reason="plateau", detail="the agent has nothing left to try.")

    def _ask(self, count: int) -> None:
        first, redesign = self.run.agent_rounds + 1, needs_redesign(self.run)
        if self._agent.channel != "submit":
            self._progress(f"asking the agent for {'a different design in ' * redesign}{_named(first, count)}")

        def request_for(place: int) -> Prompt:
            return build_request(self.run, self._lessons, self._agent.channel, place=place, together=count)

        replies = batching.ask(self._agent, count, request_for, self._progress)
        for number, (request, proposal, seconds) in enumerate(replies, first):
            self._writer.write(number, "kernel.py", proposal.kernel)
            self._writer.write(number, "reply.md", proposal.reply)
            self._writer.write(number, "prompt.md", request.whole)
            parent = (
                self.run.best if proposal.origin else parent_of_the_next(self.run)
            )  # A ready-made file has no other.
            fields = proposal.model_dump(exclude={"reply", "kernel"}) | {"redesign": redesign, "seconds": seconds}
            fields |= {"parent": parent and parent.number, "batch": first if count > 1 else None}
            self._writer.append(Proposed(round=number, **fields))
            self._begin(number)

    def _start(self, number: int, **job: Any) -> Callable[[], JobResult]:
        progress = self._progress if self._jobs == 1 else labelled(f"round {number}", self._progress)
        return self._executor.start(Job(spec=self._spec, source=self.run.kernel(number) or "", **job), progress)

    def _begin(self, number: int) -> None:
        """Starts a round's evaluation, unless that of the same code will do."""
        source = self.run.kernel(number)
        if source is not None and similarity.twin_of(self.run, source, before=number) is None:
            self._begun[number] = self._start_evaluating(number)

    def _start_evaluating(self, number: int) -> Begun:
        saved = self.run.saved_timing(number)
        if saved and saved.kernel_sha256 == edits.digest(self.run.kernel(number) or ""):
            return time.monotonic(), lambda: JobResult(evaluation=saved.evaluation)
        passed = next((each for each in reversed(self.run.rounds) if each.outcome == "pass"), None)
        last = self.run.evaluation(passed.number) if passed else None
        configs = [each.config for each in last.shapes] if last else []
        return time.monotonic(), self._start(number, do="evaluate", configs=configs)

    def _profiled(self, number: int, began: float, wait: Callable[[], JobResult]) -> Begun:
        """Starts ncu on a measured round. Its time is saved first, so that a kill under a slow tool keeps it."""
        if self.run.info.evidence != "measured":
            return began, wait
        evaluation = self._kept(number, wait())
        if evaluation.verdict != "pass":
            return began, lambda: JobResult(evaluation=evaluation)
        saved = SavedTiming(kernel_sha256=edits.digest(self.run.kernel(number) or ""), evaluation=evaluation)
        self._writer.write(number, "timed.json", saved.model_dump_json(indent=1) + "\n")
        return began, self._start(number, do="profile", passed=evaluation)

    def _kept(self, number: int, answer: JobResult) -> Evaluation:
        """Returns the answer's evaluation, once its attachments are in the round's folder."""
        assert answer.evaluation is not None
        for name, text in answer.attachments.items():
            self._writer.write(number, name, text)
        return answer.evaluation.model_copy(update={"attachments": {}})

    def _judge_all(self) -> None:
        if self._jobs > 1 and (waiting := self.run.waiting):
            self._progress(f"judging {_named(waiting[0].round, len(waiting))}")
        self._begun = {number: self._profiled(number, *begun) for number, begun in self._begun.items()}
        while proposed := self.run.pending:
            self._judge(proposed)
            self._writer.publish(if_cheap=True)
            self._on_round(self.run)

    def _judge(self, proposed: Proposed) -> None:
        began, number, evidence = time.monotonic(), proposed.round, self.run.info.evidence
        source, best = self.run.kernel(number), self.run.evaluation(self.run.best.number) if self.run.best else None
        if source is None:
            self._writer.append(Judged(round=number, evidence=evidence))
            return
        # Timing the same kernel again would only let it win by luck.
        twin = similarity.twin_of(self.run, source, before=number)
        evaluation = None if twin is None else self.run.evaluation(twin)
        if evaluation is None:
            if number not in self._begun:
                self._begun[number] = self._profiled(number, *self._start_evaluating(number))
            began, wait = self._begun.pop(number)
            evaluation = self._over_the_start(self._kept(number, wait()))
            if evidence == "measured" and is_better(evaluation, best):
                evaluation = self._kept(number, self._start(number, do="sanitize", passed=evaluation)())
        if proposed.parent is not None:
            self._writer.write(number, "change.diff", changes.unified(self.run, proposed.parent, number))
        self._writer.write(number, "evaluation.json", evaluation.model_dump_json(indent=1) + "\n")
        figures = evaluation.model_dump(include=set(Judged.model_fields))
        figures["kernel_sha256"], seconds = edits.digest(source), round(time.monotonic() - began, 1)
        self._writer.append(
            Judged(round=number, improved=is_better(evaluation, best), same_as=twin, seconds=seconds, **figures)
        )
        self._writer.write(number, "timed.json", None)

    def _over_the_start(self, evaluation: Evaluation) -> Evaluation:
        """An estimate's speedup is over the run's first passing kernel, which a station does not know."""
        if evaluation.verdict != "pass" or evaluation.evidence == "measured":
            return evaluation
        first = self.run.first_passing
        start = (first and self.run.evaluation(first.number)) or evaluation
        shapes = [
            ours.model_copy(update={"baseline": "start", "speedup": theirs.time_us / ours.time_us})
            for ours, theirs in zip(evaluation.shapes, start.shapes, strict=True)
        ]
        return evaluation.model_copy(update=pipeline.totals(shapes, self._spec.loaded.weights))

    def _time_the_best_afresh(self) -> None:
        best, result = self.run.best, self.run.result
        if best and result and result.evidence == "measured" and self.run.retimed != best.number:
            self._progress("timing the best kernel afresh")
            configs = [each.config for each in result.shapes]
            fresh = self._kept(best.number, self._start(best.number, do="retime", configs=configs, passed=result)())
            self._writer.write(best.number, "retimed.json", fresh.model_dump_json(indent=1) + "\n")
            self._writer.append(Retimed(round=best.number))


def _named(first: int, count: int) -> str:
    return f"round {first}" if count == 1 else f"rounds {first} to {first + count - 1}"
