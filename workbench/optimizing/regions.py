"""A region is what all the alike places in a model compute, as one problem with a readable name."""

import functools
import json
import textwrap
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.records import Shape
from workbench.text import one_line

MOST_SHAPES = 3


@dataclass
class Argument:
    name: str
    dtype: torch.dtype
    axes: list[str | int]
    learns: bool = False
    drawn: str = ""
    """The expression that draws it, if it is not a normal distribution."""


@dataclass(eq=False)
class Region:
    name: str
    arguments: list[Argument]
    lines: list[str]
    """The reference's body, in which `{0}` stands for the first argument."""
    numbers: dict[str, float]
    fixed: dict[str, int]
    results: list[tuple[list[str | int], torch.dtype]] = field(default_factory=list)
    allows_library: bool = False
    seen: Counter[tuple[tuple[str, int], ...]] = field(default_factory=Counter)
    """The calls in one step, by the sizes of the free axes."""
    places: list[str] = field(default_factory=list)

    @property
    def key(self) -> str:
        """What is equal for two regions that one kernel serves. Names do not count."""
        axes = list(dict.fromkeys(axis for each in self.arguments for axis in each.axes))
        forms = [(each.dtype, [(axes.index(axis), self.size(axis)) for axis in each.axes]) for each in self.arguments]
        return repr(
            (
                self.lines,
                self.numbers,
                [(dtype, [(at, n) if type(n) is int else at for at, n in sizes]) for dtype, sizes in forms],
            )
        )

    @property
    def backward(self) -> bool:
        return any(each.learns for each in self.arguments)

    @property
    def calls(self) -> int:
        return self.seen.total()

    @property
    def shapes(self) -> list[tuple[Shape, int]]:
        """The shapes to time, each with its calls."""
        return [(dict(sizes) | self.fixed, calls) for sizes, calls in self.seen.most_common(MOST_SHAPES)]

    def size(self, axis: str | int) -> str | int:
        return self.fixed.get(axis, axis) if isinstance(axis, str) else axis

    def note(self, tensors: list[torch.Tensor], place: str) -> None:
        """Counts a call with these tensors, which are laid out as the kernel takes them."""
        sizes: Shape = {}
        for argument, tensor in zip(self.arguments, tensors, strict=True):
            pairs = zip(map(self.size, argument.axes), tensor.shape, strict=True)
            sizes |= {axis: size for axis, size in pairs if isinstance(axis, str)}
            argument.learns |= tensor.requires_grad and torch.is_grad_enabled()
        self.seen[tuple(sizes.items())] += 1
        self.places += [place] * (place not in self.places)

    @property
    def reference_text(self) -> str:
        names = [each.name for each in self.arguments]
        body = textwrap.indent("\n".join(self.lines).format(*names), "    ")
        return f"def reference({', '.join([*names, *self.numbers])}):\n{body}\n"

    @functools.cached_property
    def reference(self) -> Callable[..., Any]:
        names: dict[str, Any] = {"torch": torch}
        exec(self.reference_text, names)
        return names["reference"]

    def results_for(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with torch.autocast("cuda" if tensors[0].is_cuda else "cpu", enabled=False):
            result = self.reference(*tensors, *self.numbers.values())
        return list(result) if isinstance(result, tuple) else [result]

    def examples(self, shape: Shape, device: str | torch.device) -> list[torch.Tensor]:
        """Returns what the problem's `inputs` would, with the gradients that the model needs."""
        names = {"torch": torch, "device": device, "dtype": self.arguments[0].dtype, **self.fixed, **shape}
        return [eval(self._drawn(each), names).requires_grad_(each.learns) for each in self.arguments]

    def _drawn(self, argument: Argument) -> str:
        dtype = "dtype" if argument.dtype == self.arguments[0].dtype else argument.dtype
        sizes = f"[{', '.join(map(str, argument.axes))}], dtype={dtype}, device=device"
        return (argument.drawn or "torch.randn({})").format(sizes)

    @property
    def problem_text(self) -> str:
        shapes, weights = zip(*self.shapes, strict=True)
        kept = [each.name for each in self.arguments if each.dtype.is_floating_point and not each.learns]
        fields = {
            "shapes": json.dumps(shapes),
            "weights": len(shapes) > 1 and list(weights),
            "dtype": self.arguments[0].dtype,
            # The judge would be slow on a whole vocabulary, and a product's kernel takes any sizes.
            "fixed": self.fixed and not self.allows_library and json.dumps(list(self.fixed)),
            "backward": self.backward,
            "keep": self.backward and kept and json.dumps(kept),
            "allow": self.allows_library and '["library"]',
        }
        drawn = [f"{self._drawn(each)},  # {each.name}" for each in self.arguments]
        drawn += [f"{value!r},  # {name}" for name, value in self.numbers.items()]
        heading = json.dumps(one_line(f"{self.name}, from {', '.join(self.places)}.", 110))
        return (
            f'""{heading}""\n\nimport torch\n\nfrom workbench import Problem\n\n\n{self.reference_text}\n\n'
            f"def inputs({', '.join(shapes[0])}, dtype, device):\n    return (\n"
            + "".join(f"        {line}\n" for line in drawn)
            + "    )\n\n\nproblem = Problem(\n    reference=reference,\n    inputs=inputs,\n"
            + "".join(f"    {name}={value},\n" for name, value in fields.items() if value)
            + ")\n"
        )

    @property
    def spec(self) -> dict[str, Any]:
        """What the package's runtime must know to call the region's kernel."""

        def form(axes: list[str | int], dtype: torch.dtype) -> dict[str, Any]:
            return {"sizes": list(map(self.size, axes)), "dtype": str(dtype).removeprefix("torch.")}

        return {
            "name": self.name,
            "arguments": [form(each.axes, each.dtype) | {"learns": each.learns} for each in self.arguments],
            "results": [form(*each) for each in self.results],
            "numbers": list(self.numbers.values()),
        }


def of_a_head(weight: torch.Tensor, dtype: torch.dtype) -> Region:
    """Returns the region of an output projection with its cross-entropy, summed over the tokens that count."""
    ignoring = "torch.randint(vocabulary, {}).masked_fill(torch.arange(tokens, device=device) % 8 == 1, -100)"
    arguments = [
        Argument("x", dtype, ["tokens", "width"]),
        Argument("weight", dtype, ["vocabulary", "width"], drawn="torch.randn({}) * width**-0.5"),
        Argument("target", torch.int64, ["tokens"], drawn=ignoring),
    ]
    lines = [
        "logits = torch.nn.functional.linear({0}, {1})",
        'return torch.nn.functional.cross_entropy(logits.float(), {2}, reduction="sum")',
    ]
    fixed = {"width": weight.shape[1], "vocabulary": len(weight)}
    return Region("linear_cross_entropy", arguments, lines, {}, fixed, [([], torch.float32)], allows_library=True)


def name_for(operators: list[str], activations: int) -> str:
    """Returns what engineers call a chain of these operators."""
    work = [each for each in operators if each not in ("to", "float", "half", "bfloat16", "type", "type_as")]
    has, added = set(work), "add_" * (work[:1] == ["add"] and activations > 1)
    if "layer_norm" in has or {"var", "std"} & has or {"mean", "sub"} <= has:
        return f"{added}layernorm"
    if "rms_norm" in has or ("mean" in has and {"rsqrt", "sqrt"} & has):
        return f"{added}rmsnorm"
    if "mul" in has and {"cat", "stack", "concat"} & has and {"neg", "sub"} & has and activations > 2:
        return "rope"
    if {"tanh", "pow"} <= has or "erf" in has:
        return "geglu" if activations > 1 else "gelu"
    gated = {("silu", "mul"): "swiglu", ("gelu", "mul"): "geglu", ("relu", "mul"): "reglu"}
    return gated.get(tuple(work[:3]), "_".join(list(dict.fromkeys(work))[:3]) or "cast")  # type: ignore[arg-type]
