"""Implements `workbench.optimize`: find the regions, tune each, package them, verify the whole model, and report."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from workbench import scratch
from workbench.errors import UserError
from workbench.evaluation.evaluate import evaluate
from workbench.harness.gpu_lock import GpuLock
from workbench.languages import registry
from workbench.optimizing import budgeting, capture, costs, measuring, packing
from workbench.optimizing.observing import Observation
from workbench.optimizing.parity import Checker, Parity
from workbench.optimizing.ranking import LEAST_SHARE, MOST_REGIONS, RankedRegions, rank
from workbench.optimizing.regions import Region
from workbench.optimizing.results import Change, Optimization, RegionResult, StepTimes
from workbench.optimizing.runtime import applying
from workbench.optimizing.runtime.kernels import Kernel
from workbench.optimizing.steps import ModelStep
from workbench.optimizing.survey import ForwardSurvey
from workbench.packaging.winner import Winner, winner_of
from workbench.records import Progress, Usage, quiet
from workbench.runs.reader import RESULTS, Run
from workbench.runs.writer import write_file
from workbench.text import one_line, read_source
from workbench.tuning.suite import Suite, TaskResult

Apply = Callable[[Sequence[str] | None], Any]
"""Patches the model for the regions with these names, and returns the handle."""


def optimize(
    model: torch.nn.Module | str | Path,
    example_inputs: Any = None,
    *,
    package: str | Path,
    out: str | Path = RESULTS,
    ray: str | None = None,
    announce: Progress = quiet,
    progress: Progress = quiet,
    **settings: Any,
) -> Optimization:
    """Writes a package of kernels for a model, and returns the report. The model itself is left as it was.

    Args:
        model: A module, or the path of a script that runs one. A module in training mode gets backward passes too.
        example_inputs: A tensor, a tuple of arguments or a dict of keywords. For a script, its arguments.
        package: The folder to write to. Its name is the name to import.
        out: The folder that holds the runs. A second call goes on from the runs of the first.
        ray: A Ray cluster's address, or `local`.
        announce: Is called with each line of news.
        progress: Is called with the current step.
        **settings: Those of `tune`. `max_cost_usd` and `max_minutes` are for all the regions together.

    Raises:
        UserError: The input or the set-up is bad. The runs that had begun are kept.
    """
    _check_input(model, settings)
    written, settings = packing.ModelPackage(Path(package).absolute()), settings | {"language": registry.DEFAULT}
    if isinstance(model, str | os.PathLike) and (twin := Path(model).with_name(f"{written.module}.py")).exists():
        raise UserError(f"`import {written.module}` would find {twin}, and not the package. Choose another --package.")
    with written.reserved(), contextlib.closing(Suite([], Path(out), settings, ray, announce, progress)) as suite:
        announce(suite.target.announcement)
        announce(f"Agent: {suite.agent_description}.")
        step = _step_of(model, example_inputs, progress)
        with GpuLock(suite.target.uuid):
            job = _Job(step, rank(step, suite.target, progress), written, progress)
        if suite.target.evidence == "measured" and not job.ranking.is_measured:
            job.warnings.append(
                "The model is on the CPU, so its step is only estimated. Move it to the GPU to measure it."
            )
        for region, outcome in budgeting.tune(suite, job.ranking.savings_us, progress):
            announce(job.take(region, outcome))
        with GpuLock(suite.target.uuid):
            result = job.finish(suite.target.gpu.name, str(package))
        if result.package:
            written.publish(result)
    return result


def check(script: Path, arguments: list[str], package: Path, progress: Progress = quiet) -> Parity:
    """Compares the script's model, patched by a package as it now is on disk, with the original.

    One batch says little about a kernel's other sizes, so each kernel that has been edited also goes to the judge.
    """
    _check_input(script, {})
    if not (written := packing.ModelPackage(package.absolute())).exists:
        raise UserError(f"{package} holds no package. Leave out --check to write one.")
    step = _step_of(script, arguments, progress)
    progress("comparing the whole model with the original")
    with packing.imported(written.home) as module:
        found = Checker(step).check(functools.partial(_applier(module, step), None))
    if found.ok and found.unreached:
        return found.model_copy(update={"ok": False, "reason": f"The model never calls {', '.join(found.unreached)}."})
    edited = written.edited() if found.ok else []
    for region in Observation(step, ForwardSurvey(step, contextlib.nullcontext())).regions if edited else ():
        if (kernel := written.kernel_of(region)) in edited:
            with scratch.Folder() as temporary:
                write_file(problem := Path(temporary, region.name, "problem.py"), region.problem_text)
                judged = evaluate(problem, kernel, timed=False, progress=progress)
            said = f"{kernel.name} has been edited, and the judge's verdict on it is `{judged.verdict}`."
            if judged.verdict != "pass":
                return Parity(ok=False, reason=f"{said} {judged.reason}")
            found = found.model_copy(update={"reason": f"{found.reason} {said}"})
    return found


def _check_input(model: Any, settings: dict[str, Any]) -> None:
    if isinstance(model, str | os.PathLike):
        read_source(Path(model))
    if settings.get("language") not in (None, registry.DEFAULT):
        raise UserError(
            "A model's package holds only Triton kernels, which it can also run on a CPU. Leave out --language."
        )
    if settings.get("shapes") or settings.get("dtype") or "overwrite" in (settings.get("allow") or ()):
        raise UserError(
            "A model sets its shapes and dtypes, and reads its tensors again. Leave out --shape, --dtype and "
            "--allow overwrite."
        )


def _step_of(model: Any, given: Any, progress: Progress) -> ModelStep:
    if not isinstance(model, str | os.PathLike):
        return capture.of_examples(model, given)
    progress(f"running {model} to the end of its first step")
    return capture.of_a_script(Path(model), list(given or ()))


def _applier(module: ModuleType, step: ModelStep) -> Apply:
    def apply(names: Sequence[str] | None) -> Any:
        handle = module.apply(step.model, names)
        for kernel in handle.kernels.values():
            kernel.on_cpu = True
        return handle

    return apply


class _Job:
    """The regions that are still in the package, and why the others are not."""

    def __init__(
        self, step: ModelStep, ranking: RankedRegions, package: packing.ModelPackage, progress: Progress
    ) -> None:
        self.step, self.ranking, self.package, self.progress = step, ranking, package, progress
        self.model = type(step.model).__name__
        self.runs, self.winners, self.warnings = dict[Region, Run](), dict[Region, Winner](), list[str]()
        light = f"it is under {LEAST_SHARE:.1%} of the step, or not among the {MOST_REGIONS} heaviest."
        self.reasons = {each: light for each in ranking.shares if each not in ranking.savings_us}

    def take(self, region: Region, outcome: TaskResult) -> str:
        """Notes how a region's tuning ended, and returns that as a line of news."""
        self.runs |= {region: outcome.run} if outcome.run else {}
        try:
            if outcome.run is None:
                raise UserError(outcome.refusal)
            self.winners[region] = winner = winner_of(outcome.run)
        except UserError as error:
            last = outcome.run.evaluation(outcome.run.rounds[-1].number) if outcome.run and outcome.run.rounds else None
            self.reasons[region] = one_line(last.reason if last and last.verdict != "pass" else str(error), 400)
            return f"{region.name}: no kernel. {self.reasons[region]}"
        may_be_slower = self.ranking.is_measured or region.allows_library  # The loss is there to save memory too.
        pairs = zip(winner.result.shapes, region.shapes, strict=True)
        ours_us = sum(calls * costs.of_a_kernel(each).time.range_us[0] for each, (_, calls) in pairs)
        if not may_be_slower and ours_us > self.ranking.shares[region] * self.ranking.eager.total.time.range_us[1]:
            self._drop(region.name, "its best kernel is estimated to be slower than PyTorch's operators.")
        return f"{region.name}: round {winner.round} of {outcome.run.folder} passes."

    @property
    def names(self) -> list[str]:
        return [each.name for each in self.winners]

    def _drop(self, name: str, reason: str) -> None:
        region = next(each for each in self.winners if each.name == name)
        self.reasons[region] = reason
        del self.winners[region]

    def finish(self, gpu: str, folder: str) -> Optimization:
        parity, measured = Parity(ok=True, reason="No kernel is applied, so the model stays as it was."), {}
        if self.winners:
            self.package.write_draft(self.ranking.observation, self.winners, self.model)
            with packing.imported(self.package.draft) as module:
                parity = self._verify(apply := _applier(module, self.step)) or parity
                measured = self._measure(apply) if self.ranking.is_measured else {}
            self.package.write_draft(self.ranking.observation, self.winners, self.model)
        elif self.ranking.is_measured:
            measured = measuring.in_turn({"before": measuring.variant(self.step)})
        if not self.winners and self.package.exists:
            self.warnings.append(f"{folder} holds an earlier package, which is left as it is.")
        after = self._tally()
        before, patched = self.ranking.eager.total, after.total
        times: dict[str, Any] = measured or {
            "before": before.time,
            "after": patched.time,
            "torch_compile": after.if_compiled,
        }
        times = {"after": times["before"]} | times
        return Optimization(
            package=folder if self.winners else None,
            module=self.package.module,
            evidence="measured" if measured else "estimated",
            gpu=gpu,
            model=self.model,
            trains=self.step.trains,
            regions=[self._result(*each) for each in self.ranking.shares.items()],
            left_out=self.ranking.observation.left_out,
            parity=parity,
            launches=Change(before=round(before.launches), after=round(patched.launches)),
            moved_bytes=Change(before=round(before.bytes), after=round(patched.bytes)),
            step_us=StepTimes(
                **{name: each.time_us for name, each in times.items()},
                ranges={name: each.range_us for name, each in times.items()},
            ),
            measured=measured,
            cost_usd=Usage.total([each.usage for each in self.runs.values()]).cost_usd,
            warnings=self.warnings,
        )

    def _verify(self, apply: Apply) -> Parity | None:
        """Drops regions until the model agrees with the original: those that break it alone, or else the lightest."""
        checker = Checker(self.step)
        while self.winners:
            self.progress("comparing the whole model with the original")
            found = checker.check(functools.partial(apply, self.names))
            if found.ok and not found.unreached:
                return found
            faults = dict.fromkeys(found.unreached, "the whole-model check never reached it.") if found.ok else {}
            for name in [] if found.ok else self.names:
                if not (alone := checker.check(functools.partial(apply, [name]))).ok:
                    faults[name] = f"it fails the whole-model check. {alone.reason}"
            for name, reason in (faults or {self.names[-1]: f"with the others it fails. {found.reason}"}).items():
                self._drop(name, reason)
        return None

    def _measure(self, apply: Apply) -> dict[str, measuring.Measured]:
        self.progress("timing whole steps")
        helping = measuring.helping(self.step, apply, self.names)
        for name in [each for each in self.names if each not in helping]:
            self._drop(name, "the measured step is no slower without it.")
        variants = {
            "before": measuring.variant(self.step),
            "after": measuring.variant(self.step, lambda: apply(helping)),
        }
        try:
            compiled = measuring.variant(self.step, forward=torch.compile(self.step.model))
            return measuring.in_turn(variants | {"torch_compile": compiled})
        except Exception as error:
            self.warnings.append(f"torch.compile fails on this model: {one_line(str(error))}")
            return measuring.in_turn(variants)

    def _tally(self) -> costs.Tally:
        """Runs the patched step with PyTorch's operators standing in for the kernels, and counts what is left."""
        if not self.winners:
            return self.ranking.eager
        self.progress("counting the launches")
        tally, kernels = costs.Tally(self.ranking.eager.gpu), {}
        for region, winner in self.winners.items():
            compiled, ours_us = winner.run.info.torch_compile, winner.result.time_us or 1
            run = functools.partial(
                costs.stand_in, region, winner.result.shapes, compiled.time_us / ours_us if compiled else 1, tally
            )
            kernels[region.name] = Kernel(packing.kernel_spec(region, winner), run, on_cpu=True)
        spec, forwards = self.ranking.observation.patches(list(self.winners))
        with (
            applying.apply(self.step.model, spec, kernels, lambda file: (forwards[file], file)),
            self.step.leaving_no_trace(),
            tally.counting(),
        ):
            self.step.run()
        return tally

    def _result(self, region: Region, share: float) -> RegionResult:
        run = self.runs.get(region)
        return RegionResult(
            name=region.name,
            calls=region.calls,
            backward=region.backward,
            share=share,
            run=str(run.folder) if run else None,
            applied=region in self.winners,
            reason=self.reasons.get(region, ""),
            start=budgeting.origin_of(run) if run else "",
            places=region.places,
        )
