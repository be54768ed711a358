"""Judges and times a run's kernels again, with no agent. Nothing is written to the run."""

from dataclasses import dataclass
from pathlib import Path

from workbench import bundle
from workbench.errors import UserError
from workbench.evaluation import pipeline
from workbench.evaluation.evaluator import Evaluator
from workbench.evaluation.jobs import EvalSpec
from workbench.evaluation.local_executor import LocalExecutor
from workbench.evaluation.standing import Standing
from workbench.hardware import gpus
from workbench.hardware.detect import Target
from workbench.harness.fork_server import ForkServer
from workbench.problems.overrides import Overrides
from workbench.records import Evaluation, Progress, labelled, quiet
from workbench.replay import drift
from workbench.replay.results import Difference, Replay, Replayed
from workbench.runs import edits, environment
from workbench.runs.environment import COST_MODEL
from workbench.runs.reader import Run
from workbench.runs.schema import Round
from workbench.runs.writer import edited_problem


@dataclass(frozen=True)
class Replayer:
    server: ForkServer
    gpu: str | None = None
    """The target GPU. None means this machine's GPU, or without one the GPU that the run was made for."""
    only_best: bool = False
    threshold: float | None = None
    timeout_s: float | None = None
    progress: Progress = quiet

    def replay(self, run: Run, here: Target, earlier: Replay | None = None) -> Replay:
        """Replays a run. `earlier` is a previous replay of it, whose figures take the place of the recorded ones."""
        gpu = self.gpu
        if gpu is None and here.evidence == "estimated" and run.info.gpu.key in gpus.GPUS:
            gpu = run.info.gpu.key
        with Evaluator(
            run.folder / "problem" / "problem.py",
            gpu=gpu,
            seed=run.settings.seed,
            timeout_s=self.timeout_s or run.settings.timeout_s,
            server=self.server,
        ) as evaluator:
            target = evaluator.target
            if earlier and (earlier.evidence, earlier.gpu) != (target.evidence, target.gpu.name):
                raise UserError(
                    f"The replay given to --against is {earlier.evidence} on the {earlier.gpu}, and this one is "
                    f"{target.evidence} on the {target.gpu.name}. Make a new one here, with --json."
                )
            is_whole = not edited_problem(run)
            now = _environment(target.evidence, target.gpu.name, environment.versions() | target.state())
            recorded = _environment(run.info.evidence, run.info.gpu.name, run.info.versions | run.info.gpu_state)
            references = earlier.timed if earlier else {}
            kernels = []
            for each, file, is_edited in self._files(run) if is_whole else []:
                then = earlier.environment if earlier and each.number in references else recorded
                same_model = target.evidence == "measured" or then.get(COST_MODEL) == now[COST_MODEL]
                kernels.append(
                    self._kernel(evaluator, run, each, file, references.get(each.number), is_edited, same_model)
                )
        return Replay(
            run=str(run.folder),
            name=run.name,
            evidence=target.evidence,
            gpu=target.gpu.name,
            threshold=self._threshold(target),
            best=run.best and run.best.number,
            problem_edited=not is_whole,
            kernels=kernels,
            environment=now,
            differences=_differences(earlier.environment if earlier else recorded, now),
        )

    def _threshold(self, target: Target) -> float:
        return drift.THRESHOLDS[target.evidence] if self.threshold is None else self.threshold

    def _files(self, run: Run) -> list[tuple[Round, Path, bool]]:
        """Returns each distinct kernel's file and every edited copy of it, with its round and whether it is edited."""
        found = []
        for each in [run.best] * bool(run.best) if self.only_best else run.rounds:
            if each and each.judged.verdict:
                own, edited = run.file(each.number, "kernel.py"), edits.edited_files(run, each)
                files = dict.fromkeys([own] * (each.judged.same_as is None) + edited)
                found += [(each, file, file in edited) for file in files]
        return found

    def _kernel(
        self,
        evaluator: Evaluator,
        run: Run,
        each: Round,
        file: Path,
        then: Evaluation | None,
        is_edited: bool,
        same_model: bool,
    ) -> Replayed:
        then = then or (run.result if each is run.best else run.evaluation(each.number))
        assert then is not None
        target, name = evaluator.target, file.relative_to(run.folder).as_posix()
        threshold, progress = self._threshold(target), labelled(name, self.progress)
        try:
            source = bundle.read(file)
        except UserError as error:
            now = target.error(str(error))
            return Replayed(
                round=each.number, file=name, status="broke", why=str(error), edited=True, then=then, now=now
            )

        # The recorded configs are the claim that is tested. Another GPU, or other code, needs a search of its own.
        configs = [result.config for result in then.shapes]
        is_same = not is_edited and (then.evidence, then.gpu) == (target.evidence, target.gpu.name)
        # With an empty Standing, a measured kernel counts as the new best, and so is run under the sanitizer.
        is_sanitized = target.evidence == "measured" and (each.judged.improved or then.verdict != "pass" or not is_same)
        standing = Standing() if is_sanitized else None
        now = evaluator.bench(source, progress, earlier=configs, search=not (is_same and configs), standing=standing)
        if now.blames_the_set_up:
            raise UserError(f"{run.folder} cannot be replayed here: {now.reason}")
        if now.verdict == "pass" and now.evidence == "measured":
            first, winners = now, [result.config for result in now.shapes]
            now = drift.confirmed(
                then,
                now,
                threshold,
                lambda: evaluator.retime(source, winners, first),
                lambda last, results: pipeline.with_times(last, results, evaluator.context.problem.weights),
            )
        status, why = drift.status_of(then, now, threshold, same_model=same_model)
        if is_edited:
            status = "broke" if status == "broke" else "drifted"
            why = f"It was edited after round {each.number} was judged. {why}".strip()
        return Replayed(
            round=each.number,
            file=name,
            status=status,
            why=why,
            edited=is_edited,
            then=then,
            now=now,
            same_model=same_model,
        )


def compile_again(run: Run, number: int) -> str:
    """Returns the machine code of a round, for the run's GPU and by today's compiler."""
    evaluation, source = run.evaluation(number), run.kernel(number)
    if evaluation is None or source is None:
        raise UserError(f"{run.file(number, 'kernel.py')} is missing. Restore it from a copy of the run.")
    file, settings = (run.folder / "problem" / "problem.py").resolve(), run.settings
    with LocalExecutor.opened(run.info.gpu.key if run.info.gpu.key in gpus.GPUS else None) as executor:
        spec = EvalSpec.of(file, Overrides(), seed=settings.seed, timeout_s=settings.timeout_s, search_budget=0)
        configs = [each.config for each in evaluation.shapes]
        compiled = executor.evaluator(spec)[0].inspect(source, ir="sass", configs=configs, gpu=run.info.gpu)
    if not compiled.ir:
        raise UserError(f"Round {number} has no machine code: {compiled.reason or 'it launches no kernel of its own.'}")
    return compiled.ir


def _environment(evidence: str, gpu: str, facts: dict) -> dict[str, str]:
    return {"evidence": evidence, "GPU": gpu} | {name: str(value) for name, value in facts.items()}


def _differences(then: dict[str, str], now: dict[str, str]) -> list[Difference]:
    """Returns what differs between two environments, except the SM clock, which changes with every reading."""
    return [
        Difference(what=name, then=then.get(name), now=now.get(name))
        for name in then | now
        if then.get(name) != now.get(name) and name != "sm_clock_mhz"
    ]
