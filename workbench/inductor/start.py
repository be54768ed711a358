"""Writes a candidate for a problem: Inductor's kernels, a SPACE, and a `run` that needs nothing of Inductor's."""

import contextlib
import re
import textwrap
from collections.abc import Callable
from typing import Any

import torch

from workbench.inductor import private
from workbench.inductor.convert import Converted
from workbench.inductor.layout import Layout, Plain, Size, Tensor
from workbench.inductor.scalars import TABLE_SIZE, Scalar
from workbench.problems import gradients
from workbench.problems.outline import outline
from workbench.problems.problem import Problem, as_outputs
from workbench.records import Shape, keeps_libraries

_SPACE = {
    "BLOCK": ([256, 512, 1024, 2048, 4096], 1024),  # Inductor leaves out masks that no block up to 4096 would need.
    "ROWS": ([1, 2, 4, 8], 1),
    "COLUMNS": ([4, 16, 64, 256], 64),
    "num_warps": ([2, 4, 8, 16], 4),
}
_HEAD = '''"""TorchInductor's kernels for the reference (torch {version}), as plain Triton.

They take any size, and tensors that are laid out as the problem's `inputs` gives them.
"""

{imports}

SPACE = {space}'''
_LAUNCH = '''def _launch(kernel, arguments, block, num_warps, results, terms=None, rows=1):
    """A program holds `block` values at a time. In a reduction, they belong to at least `rows` results."""
    spans = [each.untyped_storage().nbytes() // each.itemsize for each in arguments if torch.is_tensor(each)]
    # Small launches gain nothing from 32-bit indices, so they keep the 64-bit code tested.
    index = tl.int32 if 2**16 < max(results * (terms or 1), *spans) < 2**31 - 2**16 else tl.int64
    if results * (terms or 1) >= 2**20:  # As under torch.compile, a large launch is compiled for its own sizes.
        arguments = [tl.constexpr(each) if type(each) is int else each for each in arguments]
    width = 1 if terms is None else min(block // rows, triton.next_power_of_2(max(terms, 16)))
    height = 1 if results == 1 else block // width
    sizes = (results, height) if terms is None else (results, terms, height, width)
    kernel[(triton.cdiv(results, height),)](*arguments, *sizes, index, num_warps=num_warps)'''
_VIEW = """def _view(tensor, sizes, strides, offset):
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)"""
_LAID_OUT = '''def _laid_out(tensor, sizes, strides):
    """PyTorch picks the layout of its results, and the kernels were written for one."""
    if all(size == 1 or ours == theirs for size, ours, theirs in zip(sizes, strides, tensor.stride())):
        return tensor
    copy = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
    {copying}
    return copy'''
_COPYING = (
    "_copy_kernel[(triton.cdiv(copy.numel(), 1024),)](tensor, copy, copy.numel(), sizes, tensor.stride(), strides)"
)
_COPY_KERNEL = """@triton.jit
def _copy_kernel(source, target, count, sizes, source_strides, target_strides):
    at = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    rest, read, written = at, at * 0, at * 0
    for dim in tl.static_range(len(sizes) - 1, -1, -1):
        read += rest % sizes[dim] * source_strides[dim]
        written += rest % sizes[dim] * target_strides[dim]
        rest //= sizes[dim]
    tl.store(target + written, tl.load(source + read, mask=at < count), mask=at < count)"""
_ONLY_PYTORCH = '''"""What torch.compile would run for the reference: PyTorch's own calls, and no kernel."""

{imports}'''
_AUTOGRAD = """class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(ctx, config, *arguments):
        ctx.config, ctx.plain = config, [None if torch.is_tensor(each) else each for each in arguments]
        ctx.save_for_backward(*(each if torch.is_tensor(each) else None for each in arguments))
        return _forward(*arguments, *config)

    @staticmethod
    def backward(ctx, *upstream):
        arguments = [plain if saved is None else saved for saved, plain in zip(ctx.saved_tensors, ctx.plain)]
        upstream = [upstream[position].contiguous() for position in {floats}]
        gradients = dict(zip({wanted}, _backward(*arguments, *upstream, *ctx.config)))
        return None, *map(gradients.get, range(len(arguments)))"""


def write_start(problem: Problem, shapes: list[Shape]) -> str:
    """Returns a candidate's source, or raises if Inductor has no kernel. Sizes that vary in `shapes` stay symbolic."""
    if problem.backward and problem.mutates:
        raise ValueError("its backward pass would need the arguments as they were before they were written")
    examples = [outline(problem, shape).inputs for shape in shapes]
    writer = _Writer(problem, shapes, examples)
    if numbers := [each.name for each in writer.arguments if writer.can_stay_an_argument(each)]:
        with contextlib.suppress(Exception):
            return writer.write(numbers)
    try:
        return _Writer(problem, shapes, examples).write([])
    except private.Frozen:
        if problem.backward or set(problem.shapes[0]) - set(problem.fixed):
            raise
        return _Writer(problem, shapes, examples).write([], for_each_shape=True)


class _Writer:
    def __init__(self, problem: Problem, shapes: list[Shape], examples: list[list[Any]]) -> None:
        self._problem, self._examples, layout = problem, examples, Layout(shapes)
        count = len(problem.arguments_in(examples[0]))
        names = problem.argument_names[:count]
        names += [f"input{position}" for position in range(len(names), count)]
        names += [f"grad{position}" for position in range(len(examples[0]) - count)]
        names = [layout.names.take(name) for name in names]
        self._values = [layout.describe(*each) for each in zip(names, zip(*examples, strict=True), strict=True)]
        self.arguments, self._wanted = self._values[:count], examples[0][-1]
        self._wide = problem.dtype == torch.float64
        self._converted = Converted(layout.names, keeps_libraries(problem.allow))

    def can_stay_an_argument(self, value: Tensor | Plain) -> bool:
        if not isinstance(value, Plain) or type(value.value) not in (int, float):
            return False
        try:
            return self._result_dtypes([value.name]) == self._result_dtypes([])
        except Exception:
            return False

    def write(self, numbers: list[str], *, for_each_shape: bool = False) -> str:
        """Returns the source. The Python arguments in `numbers` are passed to the kernels; others are baked in."""
        problem, names = self._problem, ", ".join(each.name for each in self.arguments)
        dtypes = self._result_dtypes(numbers) if not for_each_shape else []
        forward = self._by_shape() if for_each_shape else self._forward(self.arguments, numbers)
        if problem.backward:
            step = problem.step(problem.reference)
            backward = self._body(
                lambda *values: step(*values, self._wanted)[len(dtypes) :], self._values[:-1], numbers
            )
        space = {
            key: each for key, each in _SPACE.items() if key in {"BLOCK", "num_warps", *self._converted.parameters}
        }
        space = space if self._converted.has_kernels else {}
        keywords = ["*"] * bool(space) + [f"{key}={default}" for key, (_, default) in space.items()]
        run = f"run({', '.join([names, *keywords])})"
        checks = [
            f"if {each.name} != {_literal(each.value)}:\n    raise ValueError({_baked(each)!r})"
            for each in self.arguments
            if isinstance(each, Plain) and each.name not in numbers
        ]
        launchers = [_function(run, checks + forward)]
        if problem.backward:
            keys, floats = ", ".join(space), [place for place, each in enumerate(dtypes) if each.is_floating_point]
            launchers = [
                _function(f"_forward({names}, {keys})", forward),
                _function(f"_backward({', '.join(each.name for each in self._values[:-1])}, {keys})", backward),
                _AUTOGRAD.format(floats=floats, wanted=gradients.wanted_of([self._wanted])),
                _function(run, [*checks, f"return _Operator.apply(({keys}), {names})"]),
            ]
        views = [_VIEW] if any("_view(" in each for each in launchers) else []
        if any("_laid_out(" in each for each in launchers):
            by_pytorch = "torch" in problem.allow or not space
            views += [_COPY_KERNEL] * (not by_pytorch)
            views.append(_LAID_OUT.format(copying="copy.copy_(tensor)" if by_pytorch else _COPYING))
        code = "\n\n\n".join([*self._converted.functions.values(), *[_LAUNCH] * bool(space), *views, *launchers])
        imports = [f"import {name}" for name in ("functools", "math") if re.search(rf"(?<![\w.]){name}\.", code)]
        imports += [""] * bool(imports)
        imports += ["import torch", *["import triton", "import triton.language as tl"] * bool(space)]
        imports += ["from triton.language.extra import libdevice"] * ("libdevice." in code)
        choices = {key: values for key, (values, _) in space.items()}
        head = (_HEAD if space else _ONLY_PYTORCH).format(
            version=torch.__version__.partition("+")[0], imports="\n".join(imports), space=choices
        )
        return f"{head}\n\n\n{code}\n"

    def _forward(self, arguments: list[Tensor | Plain], numbers: list[str]) -> list[str]:
        body = self._body(self._problem.reference, arguments, numbers)
        body[-1] = re.sub(r"^return \((.*),\)$", r"return \1", body[-1])
        return [each for each in body if each != "return ()"]

    def _by_shape(self) -> list[str]:
        """Returns code of its own for each shape of a problem that has only those, as torch.compile would write."""
        tensors, branches = [each.name for each in self.arguments if isinstance(each, Tensor)], {}
        for values in self._examples:
            if (sizes := repr([list(each.shape) for each in values if torch.is_tensor(each)])) not in branches:
                fixed = [
                    Layout([{}]).describe(each.name, [value])
                    for each, value in zip(self.arguments, values, strict=True)
                ]
                branches[sizes] = textwrap.indent("\n".join(self._forward(fixed, [])), "    ")
        return [
            f"sizes = [list(each.shape) for each in [{', '.join(tensors)}]]",
            *(f"if sizes == {sizes}:\n{body}" for sizes, body in branches.items()),
            'raise ValueError("These kernels were written for the sizes above only.")',
        ]

    def _result_dtypes(self, numbers: list[str]) -> list[torch.dtype]:
        return private.results_of(
            *self._of_tensors(self._problem.reference, self.arguments, numbers, []), self._problem.allow
        )

    def _of_tensors(
        self, function: Callable[..., Any], values: list[Tensor | Plain], numbers: list[str], slots: list[str]
    ) -> tuple[Callable[..., Any], list[Tensor]]:
        """Returns `function` wrapped to take only tensors, and those tensors. The last is the table of scalars."""

        def traced(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = iter(tensors)
            plain = {each.name: each.value for each in values if isinstance(each, Plain)}
            plain |= {name: Scalar(name, tensors[-1], slots) for name in numbers}
            return as_outputs(function(*(plain[each.name] if each.name in plain else next(given) for each in values)))

        table = Tensor("", torch.float64 if self._wide else torch.float32, [TABLE_SIZE], [[]])
        return traced, [*(each for each in values if isinstance(each, Tensor)), table]

    def _body(self, function: Callable[..., Any], values: list[Tensor | Plain], numbers: list[str]) -> list[str]:
        slots: list[str] = []
        traced, tensors = self._of_tensors(function, values, numbers, slots)
        generated = private.generate(traced, tensors, self._problem.allow)
        if generated.reloads_rounded_values:
            # Round at every step, or a layer norm would subtract the unrounded values' mean from the rounded ones.
            if slots:
                raise ValueError("the numbers would be rounded too")
            generated = private.generate(traced, tensors, self._problem.allow, round_every_step=True)
        *inputs, table = generated.inputs
        renames = generated.symbols | {theirs: ours.name for theirs, ours in zip(inputs, tensors, strict=False)}
        body = self._converted.add(generated.source, generated.constants, renames, table, slots, self._wide)
        sources = {"device": f"{tensors[0].name}.device"}
        for tensor in tensors:
            for dim, (size, stride) in enumerate(zip(tensor.sizes, tensor.strides, strict=True)):
                if isinstance(size, Size):
                    sources.setdefault(size.name, f"{tensor.name}.size({dim})")
                if len(stride) == 1 and isinstance(stride[0], Size) and stride[0] not in tensor.sizes:
                    sources.setdefault(stride[0].name, f"{tensor.name}.stride({dim})")
        used = set(re.findall(r"\w+", "\n".join(body)))
        return [f"{name} = {source}" for name, source in sources.items() if name in used] + body


def _function(signature: str, statements: list[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(statements), "    ")


def _literal(value: Any) -> str:
    return f"float('{value}')" if isinstance(value, float) and "n" in repr(value) else repr(value)


def _baked(argument: Plain) -> str:
    return f"These kernels were written for {argument.name}={argument.value!r} only."
