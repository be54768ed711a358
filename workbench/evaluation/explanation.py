"""Merges what the compiler, the cost model and ncu say about a candidate at its timed shapes."""

from collections.abc import Sequence
from typing import Any

from workbench.costmodel import findings, hot_lines
from workbench.evaluation.counters import NcuProfile
from workbench.evaluation.verification import distinct_kernels
from workbench.harness.replies import Inspected
from workbench.problems.problem import Problem
from workbench.records import Config, Finding
from workbench.text import shape_names

GUESSED = (
    "A loop or branch depends on data that the cost model lacks. It was counted once, so the estimate may be far off."
)


def of_the_cost_model(
    inspected: list[Inspected], configs: Sequence[Config], problem: Problem, roofline_share: float
) -> dict[str, Any]:
    """Returns the fields that an Evaluation and a Compilation have in common."""
    launches, weights = list(zip(configs, inspected, strict=True)), problem.weights
    per_shape = [
        [
            found.model_copy(update={"message": f"With {name}: " * (len(inspected) > 1) + found.message})
            for found in each.findings
        ]
        for each, name in zip(inspected, shape_names(list(problem.shapes)), strict=True)
    ]
    ranked = findings.rank(per_shape, list(weights))
    return {
        "kernels": [
            kernel.model_copy(update={"config": next(config for config, each in launches if kernel in each.kernels)})
            for kernel in distinct_kernels(inspected)
        ],
        "findings": ranked,
        "unexplained": findings.unexplained(ranked, roofline_share),
        "lines": hot_lines.merged(
            (each.hot_lines, weight / sum(weights)) for each, weight in zip(inspected, weights, strict=True)
        ),
    }


def with_counters(profile: NcuProfile, modelled: list[Finding], roofline_share: float) -> dict[str, Any]:
    """Returns the fields that ncu's counters replace. Its findings come first, with the lines of the model's."""
    lines = {each.id: each.lines for each in modelled}
    counted = [each.model_copy(update={"lines": lines.get(each.id, [])}) for each in profile.findings]
    ranked = counted + [each for each in modelled if each.id not in {finding.id for finding in counted}]
    fields = {"findings": ranked, "unexplained": findings.unexplained(counted, roofline_share)}
    return fields | ({"lines": profile.lines} if profile.lines else {})


def listing_of(inspected: list[Inspected], *, hot_only: bool = False) -> str:
    """Returns the code of each distinct kernel."""
    listings = (listing for each in inspected for listing in each.listings if listing.rows)
    return "\n".join(dict.fromkeys(listing.text(hot_only=hot_only) for listing in listings))
