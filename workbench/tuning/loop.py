"""The tuning loop: ask the agent, write its reply down, evaluate it, log the verdict, and decide whether to go on.

With --jobs, a batch of rounds is asked for and evaluated at once. Verdicts are logged in the order of the rounds,
whichever is ready first, so the log does not depend on where a job ran, or how often.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench import bundle
from workbench.agents.protocol import Agent, Prompt
from workbench.errors import AgentError
from workbench.evaluation.jobs import BenchJob, EvalSpec, Executor, JobResult, RetimeJob
from workbench.evaluation.standing import Standing, is_better
from workbench.languages.registry import start_of
from workbench.records import Evaluation, Progress, labelled
from workbench.runs import changes, edits
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Retimed, SavedTiming, Stopped
from workbench.runs.writer import Writer
from workbench.tuning import batching, lessons, similarity
from workbench.tuning.prompt import build_prompt
from workbench.tuning.strategy import Strategy, limit_reached, rounds_left


class _Running(NamedTuple):
    job: BenchJob
    wait: Callable[[], JobResult]
    began: float


@dataclass
class Loop:
    writer: Writer
    executor: Executor
    spec: EvalSpec
    agent: Agent
    strategy: Strategy
    jobs: int
    progress: Progress
    on_round: Callable[[Run], None]
    _lessons: list[lessons.Lesson] = field(default_factory=list)
    _running: dict[int, _Running] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.writer.run

    def go(self) -> None:
        self._lessons = lessons.for_run(self.run)
        try:
            try:
                stopped = self._rounds()
            except AgentError as error:
                self._judge_all()
                stopped = Stopped(reason="agent_error", detail=str(error))
            if stopped is None:
                self.writer.publish()
                return
            self._retime_the_best()
        except KeyboardInterrupt:
            self.writer.reload()
            lost = "the round in progress is" if self.jobs == 1 else "the rounds in progress are"
            stopped = Stopped(reason="interrupted", detail=f"at most {lost} lost.")
        self.writer.append(stopped)
        self.writer.publish()

    def _rounds(self) -> Stopped | None:
        """Runs rounds, and returns why the run stopped, or None if it is waiting for a submission."""
        self.on_round(self.run)
        if not self.run.proposals and (start := start_of(self.run.folder / "problem" / "problem.py")):
            self.writer.write(0, "kernel.py", bundle.read(start))
            self.writer.append(Proposed(round=0, idea="The starting kernel"))
        for proposed in self.run.waiting:
            self._begin(proposed.round)
        while True:
            self._judge_all()
            if stopped := self.strategy.reason_to_stop(self.run) or limit_reached(self.run):
                return stopped
            self._ask(min(self.jobs, rounds_left(self.run)))
            if not self.run.waiting:
                waits = self.agent.channel == "submit"
                return None if waits else Stopped(reason="plateau", detail="the agent has nothing left to try.")

    def _ask(self, count: int) -> None:
        first, move = self.run.agent_rounds + 1, self.strategy.next_move(self.run)
        if self.agent.channel != "submit":
            self.progress(f"asking the agent for {'a different design in ' * move.redesign}{_named(first, count)}")

        def prompt_for(place: int) -> Prompt:
            return build_prompt(self.run, move, self._lessons, self.agent.channel, place=place, together=count)

        replies = batching.ask(self.agent, count, prompt_for, self.progress)
        for number, (prompt, proposal, seconds) in enumerate(replies, first):
            self.writer.write(number, "kernel.py", proposal.kernel)
            self.writer.write(number, "reply.md", proposal.reply)
            self.writer.write(number, "prompt.md", prompt.whole)
            parent = self.run.best if proposal.origin else move.parent  # A ready-made file is compared with the best.
            fields = proposal.model_dump(exclude={"reply", "kernel"}) | {"redesign": move.redesign, "seconds": seconds}
            fields |= {"parent": parent and parent.number, "batch": first if count > 1 else None}
            self.writer.append(Proposed(round=number, **fields))
            self._begin(number)

    def _begin(self, number: int) -> None:
        """Starts a round's evaluation, unless an earlier round has the same code, whose evaluation will be reused."""
        source = self.run.kernel(number)
        if source is not None and similarity.twin_of(self.run, source, before=number) is None:
            self._running[number] = self._bench(number, source)

    def _standing(self) -> Standing:
        first, best = (each and self.run.evaluation(each.number) for each in (self.run.first_passing, self.run.best))
        return Standing(best=best) if self.run.info.evidence == "measured" else Standing(start=first)

    def _bench(self, number: int, source: str) -> _Running:
        """Starts a BenchJob. Its timing is saved at once, so a kill under ncu or the sanitizer does not lose it."""
        digest, saved, last = edits.digest(source), self.run.saved_timing(number), self.run.last_passing

        def save(timed: JobResult) -> None:
            timing = SavedTiming(kernel_sha256=digest, evaluation=self._save_attachments(number, timed))
            self.writer.write(number, "timed.json", timing.model_dump_json(indent=1) + "\n")

        job = BenchJob(
            spec=self.spec,
            source=source,
            earlier=[each.config for each in last.shapes] if last else [],
            standing=self._standing(),
            timed=saved.evaluation if saved and saved.kernel_sha256 == digest else None,
        )
        progress = self.progress if self.jobs == 1 else labelled(f"round {number}", self.progress)
        on_timed = save if self.run.info.evidence == "measured" else None
        return _Running(job, self.executor.start(job, progress, on_timed), time.monotonic())

    def _save_attachments(self, number: int, result: JobResult) -> Evaluation:
        """Writes the result's attachments to the round's folder, and returns its evaluation without them."""
        assert result.evaluation is not None
        for name, text in result.attachments.items():
            self.writer.write(number, name, text)
        return result.evaluation.model_copy(update={"attachments": {}})

    def _judge_all(self) -> None:
        if self.jobs > 1 and (waiting := self.run.waiting):
            self.progress(f"judging {_named(waiting[0].round, len(waiting))}")
        while proposed := self.run.pending:
            self._judge(proposed)
            self.writer.publish(if_cheap=True)
            self.on_round(self.run)

    def _judge(self, proposed: Proposed) -> None:
        began, number, best = time.monotonic(), proposed.round, self.run.best
        if (source := self.run.kernel(number)) is None:
            self.writer.append(Judged(round=number, evidence=self.run.info.evidence))
            return
        # Timing the same kernel again would only let it win by luck.
        twin = similarity.twin_of(self.run, source, before=number)
        if twin is None or (evaluation := self.run.evaluation(twin)) is None:
            job, wait, began = self._running.pop(number) if number in self._running else self._bench(number, source)
            evaluation, standing = self._save_attachments(number, wait()), self._standing()
            if evaluation.verdict == "pass" and job.standing and job.standing.start != standing.start:
                # The job started before any kernel had passed, so its estimated speedup is redone against the first.
                again = job.model_copy(update={"timed": evaluation, "standing": standing})
                evaluation = self._save_attachments(number, self.executor.start(again, self.progress)())
        if proposed.parent is not None:
            self.writer.write(number, "change.diff", changes.unified(self.run, proposed.parent, number))
        self.writer.write(number, "evaluation.json", evaluation.model_dump_json(indent=1) + "\n")
        figures = evaluation.model_dump(include=set(Judged.model_fields))
        figures |= {"kernel_sha256": edits.digest(source), "seconds": round(time.monotonic() - began, 1)}
        improved = is_better(evaluation, self.run.evaluation(best.number) if best else None)
        self.writer.append(Judged(round=number, improved=improved, same_as=twin, **figures))
        self.writer.write(number, "timed.json", None)
        loser = best if improved else self.run.round(number)
        if loser and loser is not self.run.first_passing:  # Its machine code is long, and can be compiled again.
            self.writer.write(loser.number, "machine_code.txt", None)

    def _retime_the_best(self) -> None:
        best, result = self.run.best, self.run.result
        if best and result and result.evidence == "measured" and self.run.retimed != best.number:
            self.progress("timing the best kernel afresh")
            job = RetimeJob(spec=self.spec, source=self.run.kernel(best.number) or "", earlier=result)
            fresh = self._save_attachments(best.number, self.executor.start(job, self.progress)())
            self.writer.write(best.number, "retimed.json", fresh.model_dump_json(indent=1) + "\n")
            self.writer.append(Retimed(round=best.number))


def _named(first: int, count: int) -> str:
    return f"round {first}" if count == 1 else f"rounds {first} to {first + count - 1}"
