"""The stages that take one candidate from its source to its verdict. A stage that finds a fault raises Failed."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from workbench.evaluation import autotune, explanation, sanitizer
from workbench.evaluation.autotune import BestConfig
from workbench.evaluation.context import ProblemContext
from workbench.evaluation.explanation import listing_of
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.standing import Standing, is_better
from workbench.evaluation.verification import NOT_OWN, Verifier
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed
from workbench.judge import statistics
from workbench.records import Config, Evaluation, Progress, ShapeResult, Verdict
from workbench.text import format_config, format_shape


class Pipeline:
    def __init__(self, context: ProblemContext, processes: CandidateProcesses, progress: Progress) -> None:
        self.processes, self.inspections = processes, InspectionCache(processes, context.cases)
        self._context, self._problem, self._progress = context, context.problem, progress
        self._verifier = Verifier(self.inspections, context.oracle, on_gpu=context.timer.evidence == "measured")
        self._warnings, self._attachments = list(context.warnings), dict[str, str]()

    def check(self) -> Evaluation:
        self._judge_defaults()
        return self._passed()

    def bench(self, earlier: Sequence[Config], search_budget: int) -> Evaluation:
        """Runs the stages up to the timing. Their result is saved before `conclude` starts NVIDIA's slow tools."""
        self._judge_defaults()
        winners = self._search(earlier, search_budget)
        self._judge_winners(winners)
        results = self._time(winners)
        return self._explain(with_times(self._passed(), results, self._problem.weights))

    def conclude(self, timed: Evaluation, standing: Standing | None) -> Evaluation:
        """Runs the stages that follow the timing."""
        self._continue_from(timed)
        evaluation = self._profile(timed)
        if standing and timed.evidence == "estimated":
            evaluation = self._over_the_start(evaluation, standing.start or evaluation)
        elif standing and is_better(evaluation, standing.best):
            self._sanitize(evaluation)
        return evaluation.model_copy(update={"warnings": self._warnings, "attachments": self._attachments})

    def retime(self, configs: Sequence[Config], earlier: Evaluation | None) -> Evaluation:
        earlier = earlier or self.evaluation("pass", "Only its timed calls were judged.")
        self._continue_from(earlier)
        self._warnings = [each for each in self._warnings if each not in _disturbances(earlier.shapes)]
        evaluation = with_times(
            earlier, self._time([BestConfig(config, []) for config in configs]), self._problem.weights
        )
        return evaluation.model_copy(update={"warnings": list(dict.fromkeys(self._warnings))})

    def evaluation(self, verdict: Verdict, reason: str, **fields: Any) -> Evaluation:
        """Returns a verdict, with what the stages have gathered so far."""
        target, warnings = self._context.machine.target, list(dict.fromkeys(self._warnings))
        fields |= {"allow": self._problem.allow} | ({"own_share": 0.0} if reason.endswith(NOT_OWN) else {})
        fields |= {"kernels": self._verifier.kernels, "warnings": warnings, "attachments": self._attachments}
        return Evaluation(verdict=verdict, reason=reason, evidence=target.evidence, gpu=target.gpu.name, **fields)

    def _continue_from(self, earlier: Evaluation) -> None:
        self._warnings, self._attachments = list(earlier.warnings), dict(earlier.attachments)
        self._verifier.kernels = earlier.kernels

    def _judge_defaults(self) -> None:
        """Judges the default config, each of @triton.autotune's, and those in the table of a best.py."""
        self._progress("compiling and checking")
        self._verifier.verify({}, self._problem.shapes)
        self._verifier.verify_autotuned()
        for config in self.processes.loaded.winners:
            self._verifier.verify(config, [])

    def _search(self, earlier: Sequence[Config], budget: int) -> list[BestConfig]:
        if not budget:
            return [BestConfig(config, []) for config in earlier]
        return autotune.search(self._context, self.inspections, earlier, budget, self._progress, self._warnings)

    def _judge_winners(self, winners: list[BestConfig]) -> None:
        for config in {repr(each.config): each.config for each in winners}.values():
            self._progress(f"checking the winner {format_config(config)}")
            won = [shape for shape, each in zip(self._problem.shapes, winners, strict=True) if each.config == config]
            self._verifier.verify(config, won)

    def _time(self, winners: list[BestConfig]) -> list[ShapeResult]:
        results = []
        for shape, winner in zip(self._problem.shapes, winners, strict=True):
            self._progress(f"timing {format_shape(shape)}")
            result = self._context.timer.result(self.inspections, shape, winner.config, self._warnings)
            results.append(result.model_copy(update={"trials": winner.trials}))
            for name, why in result.skipped_baselines.items():
                self._warnings.append(f"The baseline {name} was skipped at {format_shape(shape)}: {why}")
        self._warnings += _disturbances(results)
        return results

    def _passed(self) -> Evaluation:
        coverage = self._verifier.coverage
        reached = ", ".join(
            f"{axis} {size}" + (f" of the timed {timed}" if size < (timed := coverage.timed_sizes[axis]) else "")
            for axis, size in coverage.sizes_reached.items()
        )
        reason = f"Right on {coverage.cases} cases, using at most {coverage.budget_used:.0%} of the error budget."
        reason += f" Sizes reached: {reached}."
        if masked := self._verifier.masked:
            reason += f" Masks of -inf were tried in {' and '.join(map(self._problem.name_of, masked))}."
        calls = self._verifier.calls
        self._warnings += sorted({warning for each in calls for warning in each.warnings})[:3]
        return self.evaluation(
            "pass",
            reason,
            coverage=coverage,
            overwrites=sorted({position for each in calls for position in each.overwrites}),
            spoils_saved=any(each.spoils_saved for each in calls),
        )

    def _explain(self, timed: Evaluation) -> Evaluation:
        """Adds the winners' machine code, and the cost model's findings on it."""
        inspected = [self.inspections.inspect(each.shape, each.config, check_bounds=True) for each in timed.shapes]
        configs, attachments = [each.config for each in timed.shapes], {"machine_code.txt": listing_of(inspected)}
        fields = explanation.of_the_cost_model(inspected, configs, self._problem, timed.roofline_share or 0)
        return timed.model_copy(update=fields | {"attachments": attachments})

    def _profile(self, timed: Evaluation) -> Evaluation:
        """Adds ncu's counters and findings for the shape with the most to gain. ncu is too slow for every shape."""
        self._progress("profiling")
        weighted = zip(timed.shapes, self._problem.weights, strict=True)
        furthest = max(weighted, key=lambda pair: (1 - pair[0].roofline.share) * pair[1])[0]
        profile = self._context.timer.profile(self.inspections, furthest.shape, furthest.config, self._warnings)
        if profile is None:
            return timed
        self._attachments["ncu.csv"] = profile.csv
        fields = explanation.with_counters(profile, timed.findings, furthest.roofline.share)
        return timed.model_copy(update=fields | {"counters": profile.counters})

    def _over_the_start(self, evaluation: Evaluation, start: Evaluation) -> Evaluation:
        results = [
            ours.model_copy(update={"baseline": "start", "speedup": theirs.time_us / ours.time_us})
            for ours, theirs in zip(evaluation.shapes, start.shapes, strict=True)
        ]
        return with_times(evaluation, results, self._problem.weights)

    def _sanitize(self, evaluation: Evaluation) -> None:
        self._progress("running compute-sanitizer")
        configs = list({repr(result.config): result.config for result in evaluation.shapes}.values())
        found = sanitizer.sanitize(self.processes, self._context.oracle, configs)
        self._attachments |= {"sanitizer.txt": found.output + "\n"} if found.output else {}
        self._warnings += filter(None, [found.warning])
        if found.bad_access:
            raise Failed("wrong", found.bad_access)


def with_times(evaluation: Evaluation, results: list[ShapeResult], weights: Sequence[float]) -> Evaluation:
    """Returns the evaluation with these results, and their weighted geometric means."""
    speedups = [result.speedup for result in results if result.speedup]
    return evaluation.model_copy(
        update={
            "shapes": results,
            "time_us": statistics.overall([result.time_us for result in results], weights),
            "interval_us": statistics.overall_interval([result.interval_us for result in results], weights),
            "range_us": statistics.overall_interval([result.range_us for result in results], weights),
            "speedup": statistics.overall(speedups, weights) if speedups else None,
            "speedup_interval": statistics.overall_interval([result.speedup_interval for result in results], weights),
            "roofline_share": statistics.overall([result.roofline.share for result in results], weights),
            "own_share": fmean([result.own_share or 0 for result in results], weights),
            "disturbed": any(result.disturbances for result in results),
        }
    )


def _disturbances(results: list[ShapeResult]) -> list[str]:
    return [
        f"The GPU was disturbed in each attempt to time {format_shape(each.shape)}: "
        f"{', and '.join(each.disturbances)}. Time it again on a quiet GPU before you rely on it."
        for each in results
        if each.disturbances
    ]
