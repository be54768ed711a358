"""Applies --shape, --dtype and --allow. A run appends them to its copy of the problem, which is then complete."""

import ast
import dataclasses
import re
from typing import TYPE_CHECKING, Any

from workbench.errors import ProblemError, UserError
from workbench.records import ALLOWS, Allow, Record, Shape

if TYPE_CHECKING:
    from workbench.problems.problem import Problem

RECORD_NAME = "WORKBENCH_OVERRIDES"
_SHORT = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def parse_shape(text: str) -> Shape:
    pairs = [
        re.fullmatch(r"(\w+)=([0-9]{1,18})", each)
        for each in re.split(r"[,\s]+", re.sub(r" *= *", "=", text).strip(", "))
    ]
    shape = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(shape) != len(pairs):
        raise UserError(f"Cannot read the shape {text!r}. Give each axis once, as in --shape rows=1024,cols=512.")
    return shape


class Overrides(Record):
    shapes: list[Shape] = []
    """The shapes to time instead of the problem's. An omitted axis keeps its size in the problem's first shape."""
    dtype: str | None = None
    allow: list[Allow] = []
    """What is allowed beside the problem's own `allow`."""

    @classmethod
    def given(cls, shapes: Any, dtype: Any, allow: Any = None) -> "Overrides":
        """Validates the overrides as the user gave them. `dtype` is a torch.dtype or its name."""
        name = str(dtype).removeprefix("torch.")
        names = [allow] if isinstance(allow, str) else list(allow or [])
        if unknown := [each for each in names if each not in ALLOWS]:
            raise UserError(f"--allow names {unknown[0]!r}. Give it once for each of: {', '.join(ALLOWS)}.")
        try:
            return cls(shapes=shapes or [], dtype=_SHORT.get(name, name) if dtype else None, allow=sorted(set(names)))
        except ValueError:
            raise UserError('`shapes` must be a list such as [{"rows": 1024, "cols": 512}].') from None

    @classmethod
    def recorded_in(cls, source: str) -> "Overrides":
        lines = re.findall(rf"^{RECORD_NAME} = (.*)$", source, re.MULTILINE)
        try:
            return cls(**ast.literal_eval(lines[-1])) if lines else cls()
        except (SyntaxError, TypeError, ValueError):
            raise ProblemError(
                f"The problem's line `{RECORD_NAME} = ...` is damaged. Restore it, or delete it."
            ) from None

    def record(self, problem: "Problem") -> str:
        """Returns the lines to append to a problem's source so that it records these overrides."""
        if not (self.shapes or self.dtype or self.allow):
            return ""
        values: dict[str, Any] = {"shapes": list(problem.shapes), "dtype": str(problem.dtype).removeprefix("torch.")}
        values |= {"allow": list(problem.allow)} if problem.allow else {}
        flags = "--shape, --dtype and --allow" if self.allow else "--shape and --dtype"
        return f"\n# From {flags}: they take the place of those above.\n{RECORD_NAME} = {values!r}\n"

    def check_heeded(self, inputs: list[Any]) -> None:
        if self.dtype and f"torch.{self.dtype}" not in [str(getattr(each, "dtype", "")) for each in inputs]:
            raise ProblemError(
                f"--dtype has no effect: `inputs` makes no {self.dtype} tensor. Have it use its `dtype`."
            )

    def apply(self, problem: "Problem") -> "Problem":
        import torch

        changes: dict[str, Any] = {}
        first = problem.shapes[0]
        if unknown := [axis for shape in self.shapes for axis in shape if axis not in first]:
            raise ProblemError(f"--shape names {unknown[0]}, and the problem's axes are {', '.join(first)}.")
        if self.shapes and (shapes := [first | shape for shape in self.shapes]) != list(problem.shapes):
            changes |= {"shapes": shapes, "weights": ()}
        if self.dtype:
            changes["dtype"] = getattr(torch, self.dtype, None)
            if not isinstance(changes["dtype"], torch.dtype):
                raise ProblemError(
                    f"PyTorch has no dtype {self.dtype!r}. Give one such as float32, float16 or bfloat16."
                )
        if more := [name for name in self.allow if name not in problem.allow]:
            changes["allow"] = [*problem.allow, *more]
        if not changes:
            return problem
        try:
            changed = dataclasses.replace(problem, **changes)
        except ProblemError as error:
            raise ProblemError(f"--shape does not suit the problem: {error}") from None
        changed.file, changed.task = problem.file, problem.task
        return changed
