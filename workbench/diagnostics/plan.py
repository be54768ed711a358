"""The steps of `gpu-check`, most valuable first, because access to a GPU may last only minutes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from workbench import catalog
from workbench.errors import UserError
from workbench.languages import registry

TESTS = catalog.SHIPPED / "tests"
"""The folder of the tests, which only a checkout has."""
FIRST_PROBLEMS = ("softmax", "attention", "matmul")


@dataclass(frozen=True)
class Step:
    name: str
    kind: Literal["timer", "triton", "gluon", "cuda", "tune", "variants", "profile", "replay", "tests"]
    limit_s: float
    """The step's time limit in seconds. A step that takes longer counts as hung."""
    subject: str = ""
    """The name of a problem, or of a test file."""


def steps() -> list[Step]:
    problems = catalog.problems()
    with_variants = [name for name, file in problems.items() if len(registry.kernels_of(file)) > 1]
    tests = sorted(TESTS.glob("gpu/test_*.py"))
    return [
        Step("timer", "timer", 120),
        *(Step(name, "triton", 300, name) for name in FIRST_PROBLEMS),
        *(Step(f"gluon-{name}", "gluon", 300, name) for name in FIRST_PROBLEMS[1:]),
        Step("cuda", "cuda", 300, "softmax"),
        Step("tune", "tune", 600, "attention"),
        *(Step(name, "triton", 300, name) for name in problems if name not in FIRST_PROBLEMS),
        *(Step(f"variants-{name}", "variants", 600, name) for name in with_variants),
        Step("replay", "replay", 300),
        *([Step("profile", "profile", 300)] if tests else []),
        *(Step(f"tests-{file.stem.split('_')[1]}", "tests", 600, file.name) for file in tests),
    ]


def named(names: Sequence[str]) -> list[Step]:
    """Returns the steps with these names, in the order given. `variants`, `tests` and `all` each name several."""
    known, chosen = steps(), []
    for name in names:
        found = [step for step in known if name in (step.name, step.name.partition("-")[0], "all")]
        if not found:
            choices = dict.fromkeys(step.name.partition("-")[0] for step in known)
            raise UserError(f"gpu-check has no step {name!r}. Choose among: {', '.join(choices)}, tests-FILE or all.")
        chosen += found
    return list(dict.fromkeys(chosen))
