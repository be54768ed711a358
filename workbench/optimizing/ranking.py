"""Finds a step's regions, and ranks them by the GPU's time that they take."""

import json
from dataclasses import dataclass
from pathlib import Path

from workbench.errors import UserError
from workbench.hardware.detect import Target
from workbench.optimizing import costs, measuring
from workbench.optimizing.observing import Observation
from workbench.optimizing.regions import Region
from workbench.optimizing.steps import ModelStep
from workbench.optimizing.survey import ForwardSurvey
from workbench.profiling.recording.plan import WrittenProblem
from workbench.profiling.recording.problems import INDEX_NAME
from workbench.records import Progress
from workbench.runs.writer import write_file
from workbench.text import format_shape, one_line

MOST_REGIONS, LEAST_SHARE = 12, 0.002


@dataclass
class RankedRegions:
    observation: Observation
    eager: costs.Tally
    is_measured: bool
    shares: dict[Region, float]
    """Each region's part of the step, the largest first."""
    savings_us: dict[Region, float]
    """For the regions that are worth tuning, the time that a kernel could save of a step."""


def rank(step: ModelStep, target: Target, progress: Progress) -> RankedRegions:
    progress("finding the regions")
    try:
        survey = ForwardSurvey(step, (eager := costs.Tally(target.gpu)).counting())
    except Exception as error:
        raise UserError(
            f"The model's step cannot be run a second time: {type(error).__name__}: {one_line(str(error), 300)}. "
            "It must not depend on state that the first run uses up."
        ) from None
    observation = Observation(step, survey)
    is_measured = target.evidence == "measured" and step.device.type == "cuda"
    times_us = {each: costs.of_a_region(each, target.gpu) for each in observation.regions}
    step_us = eager.total.time.time_us
    if is_measured:
        step_us = measuring.in_turn({"": measuring.variant(step)})[""].time_us
        times_us = {each: (_measured_us(each, step), least_us) for each, (_, least_us) in times_us.items()}
    heaviest = sorted(times_us, key=lambda each: -times_us[each][0])
    shares = {each: min(times_us[each][0] / step_us, 1) for each in heaviest}
    worthwhile = [each for each in heaviest[:MOST_REGIONS] if shares[each] >= LEAST_SHARE]
    savings_us = {each: max(times_us[each][0] - times_us[each][1], times_us[each][0] / 10) for each in worthwhile}
    return RankedRegions(observation, eager, is_measured, shares, savings_us)


def _measured_us(region: Region, step: ModelStep) -> float:
    passes = ((costs.eager_pass(region, region.examples(shape, step.device)), calls) for shape, calls in region.shapes)
    return sum(calls * measuring.alone(run) for run, calls in passes)


def write_problems(ranking: RankedRegions, folder: Path) -> list[WrittenProblem]:
    """Writes the regions that `optimize` would tune."""
    written = []
    for number, region in enumerate(ranking.savings_us, 1):
        write_file(file := folder / f"{number}_{region.name}" / "problem.py", region.problem_text)
        summary, weight = f"{region.name}({format_shape(region.shapes[0][0])})", ranking.shares[region]
        written.append(
            WrittenProblem(file=file, summary=summary, weight=weight, calls=region.calls, location=region.places[0])
        )
    if written:
        weights = {each.file.parent.name: round(each.weight, 4) for each in written}
        write_file(folder / INDEX_NAME, json.dumps(weights, indent=2) + "\n")
    return written
