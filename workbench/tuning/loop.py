"""The tuning loop: ask the agent, write its reply down, evaluate it, log the verdict, and decide whether to go on.

With --jobs, a batch of rounds is asked for and evaluated at once. Verdicts are logged in the order of the rounds,
whichever is ready first, so the log does not depend on where a job ran, or how often.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench import bundle
from workbench.agents.conversation import Answered, Edited, Opened, Replied, seconds_of
from workbench.agents.interactive import InteractiveAgent
from workbench.agents.protocol import Agent, Prompt
from workbench.errors import AgentError
from workbench.evaluation.jobs import BenchJob, EvalSpec, Executor, JobResult, RetimeJob
from workbench.evaluation.standing import Standing, is_better
from workbench.languages.registry import start_of
from workbench.records import Evaluation, Progress, labelled
from workbench.runs import changes, edits
from workbench.runs.reader import Run
from workbench.runs.schema import Judged, Proposed, Retimed, SavedTiming, Stopped
from workbench.runs.unfinished import opening
from workbench.runs.writer import Writer
from workbench.tuning import batching, lessons, similarity
from workbench.tuning.prompt import build_prompt
from workbench.tuning.round_workspace import RoundWorkspace, RunServices
from workbench.tuning.strategy import Move, Strategy, limit_reached, rounds_left

CLOSED = Stopped(reason="requested", detail="it was closed with `workbench stop`.")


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
    announce: Progress
    _memory: lessons.Recollection = field(default_factory=lessons.Recollection)
    _announced: set[str] = field(default_factory=set)
    _known: dict[int, JobResult] = field(default_factory=dict)
    _running: dict[int, _Running] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return self.writer.run

    def go(self) -> None:
        self._memory = lessons.for_run(self.run)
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
            stopped = Stopped(reason="interrupted", detail="every reply that had arrived is kept.")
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
                return self._why_no_reply()

    def _why_no_reply(self) -> Stopped | None:
        if self.agent.channel == "submit":
            return CLOSED if isinstance(self.agent, InteractiveAgent) and self.agent.closes else None
        return limit_reached(self.run) or Stopped(reason="plateau", detail="the agent has nothing left to try.")

    def _ask(self, count: int) -> None:
        first, moves = self.run.agent_rounds + 1, self.strategy.next_moves(self.run, count)
        if self.agent.channel != "submit":
            self.progress(f"asking the agent for {'a different design in ' * moves[0].redesign}{_named(first, count)}")
        ours = [
            name for name, entries in self.run.unfinished.items() if opening(entries).agent == self.agent.description
        ]

        def prompt_for(place: int) -> Prompt:
            return self._prompt(moves[place], ours[place] if place < len(ours) else None, place, count)

        for number, reply in enumerate(batching.ask(self.agent, count, prompt_for, self.progress), first):
            self._log(number, reply, first if count > 1 else None)
            self._begin(number)

    def _prompt(self, move: Move, unfinished: str | None, place: int, count: int) -> Prompt:
        """Returns a request with its Workspace. An unfinished conversation goes on, unless its hint has changed."""
        run, has_tools = self.run, getattr(self.agent, "has_tools", False)
        prompt = build_prompt(
            run, move, self._memory, self.agent.channel, has_tools=has_tools, place=place, together=count
        )
        opened = Opened(
            agent=self.agent.description,
            hint=run.settings.hint,
            batch=run.agent_rounds + 1,
            parent=move.parent.number if move.parent else None,
            redesign=move.redesign,
            system=prompt.system,
            prompt=prompt.prompt,
            source=prompt.kernel,
        )
        entries = run.unfinished.get(unfinished or "", [])
        if (
            any(isinstance(each, Replied | Edited | Answered) for each in entries)
            and opening(entries).hint == opened.hint
        ):
            opened = opening(entries)
        services = RunServices(self.writer, self.executor, self._bench_job, self._announce_once)
        progress = self.progress if count == 1 else labelled(f"request {place + 1}", self.progress)
        workspace = RoundWorkspace(services, opened, unfinished, count, progress)
        fields = {"system": opened.system, "prompt": opened.prompt, "kernel": opened.source, "workspace": workspace}
        return prompt.model_copy(update=fields)

    def _announce_once(self, news: str) -> None:
        if news not in self._announced:
            self._announced.add(news)
            self.announce(news)

    def _log(self, number: int, reply: batching.AgentReply, batch: int | None) -> None:
        """Writes a reply down as a round. A verdict that the agent's tools have already reached is kept for it."""
        (prompt, proposal, seconds), run = reply, self.run
        workspace: RoundWorkspace = prompt.workspace
        self.writer.write(number, "kernel.py", proposal.kernel)
        self.writer.write(number, "reply.md", proposal.reply)
        self.writer.write(number, "prompt.md", prompt.whole)
        fields = proposal.model_dump(exclude={"reply", "kernel"}) | {"redesign": workspace.opened.redesign}
        parent = None if workspace.opened.parent is None else run.round(workspace.opened.parent)
        if proposal.origin:  # A ready-made file is compared with the best.
            parent = run.best
        elif self.agent.channel == "submit" and proposal.kernel:
            parent, fields["new_design"] = similarity.origin_of(run, proposal.kernel, parent)
        if workspace.name in run.unfinished:
            fields |= {"conversation": workspace.name, "seconds": round(seconds_of(workspace.entries), 2)}
        fields |= {"turns": sum(isinstance(each, Replied) for each in workspace.entries)}
        if result := workspace.results.get(proposal.kernel or ""):
            self._known[number] = result
        self.writer.append(
            Proposed(round=number, parent=parent and parent.number, batch=batch, **{"seconds": seconds} | fields)
        )

    def _begin(self, number: int) -> None:
        """Starts a round's evaluation, unless an earlier round has the same code, whose evaluation will be reused."""
        source = self.run.kernel(number)
        if source is not None and similarity.twin_of(self.run, source, before=number) is None:
            self._running[number] = self._bench(number, source)

    def _standing(self) -> Standing:
        first, best = (each and self.run.evaluation(each.number) for each in (self.run.first_passing, self.run.best))
        return Standing(best=best) if self.run.info.evidence == "measured" else Standing(start=first)

    def _bench_job(self, source: str) -> BenchJob:
        earlier = [each.config for each in last.shapes] if (last := self.run.last_passing) else []
        return BenchJob(spec=self.spec, source=source, earlier=earlier, standing=self._standing())

    def _bench(self, number: int, source: str) -> _Running:
        """Starts a BenchJob. Its timing is saved at once, so a kill under ncu or the sanitizer does not lose it."""
        digest, saved = edits.digest(source), self.run.saved_timing(number)

        def save(timed: JobResult) -> None:
            timing = SavedTiming(kernel_sha256=digest, evaluation=self._save_attachments(number, timed))
            self.writer.write(number, "timed.json", timing.model_dump_json(indent=1) + "\n")

        job, known = self._bench_job(source), self._known.pop(number, None)
        if known and (verdict := known.evaluation):
            # A measured time is taken again, or an agent could bench until it was lucky. A crash may have been chance.
            is_estimate = verdict.verdict == "pass" and verdict.evidence == "estimated" and verdict.shapes
            if (is_estimate and self.run.first_passing) or verdict.verdict in (
                "compile_error",
                "wrong",
                "rejected",
                "unverified",
            ):
                return _Running(job, lambda: known, time.monotonic())
        job = job.model_copy(update={"timed": saved.evaluation if saved and saved.kernel_sha256 == digest else None})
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
