"""Every private interface of TorchInductor that the workbench touches.

A function is traced on tensors with symbolic sizes and no memory, and Inductor's Triton back end writes code for it
as if for a CPU. The code is taken before it is loaded, so no GPU is needed, and none is touched.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._dynamo.source import ConstantSource
from torch._inductor import config, ir
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.compile_fx import compile_fx
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from workbench.hardware import gpus
from workbench.inductor import library
from workbench.inductor.layout import Size, Tensor
from workbench.inductor.scalars import Scalar
from workbench.languages.triton.hooks import AbsentDriver
from workbench.problems.modes import RECURRENT
from workbench.records import keeps_libraries

HELPERS_FILE = triton_helpers.__file__
PROGRAMS_WANTED = 1024
"""The number of programs that fills a GPU. A long reduction with fewer results is split into two steps."""
LEAST_TERMS_PER_PROGRAM = 2**14
_LIBRARY_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "_int_mm", "_scaled_mm")
_SETTINGS = {
    "cpu_backend": "triton",
    "force_disable_caches": True,
    "compile_threads": 1,
    # Each of these would give code that suits only some sizes, or that needs Inductor's run time.
    "triton.persistent_reductions": False,
    "triton.mix_order_reduction": False,
    "triton.max_tiles": 1,
    "graph_partition": False,
    "pattern_matcher": False,
    "comprehensive_padding": False,
    "layout_optimization": False,
    "shape_padding": False,
    "size_asserts": True,  # They say how Inductor expects PyTorch's results to be laid out.
    "alignment_asserts": False,
    "scalar_asserts": False,
    "assert_indirect_indexing": False,
    "benchmark_harness": False,
    "triton.descriptive_names": "original_aten",
}


@dataclass(frozen=True)
class Generated:
    source: str
    inputs: list[str]
    """Inductor's name for each tensor."""
    symbols: dict[str, str]
    """Our name for each of Inductor's symbols."""
    reloads_rounded_values: bool
    """Whether a 16-bit intermediate is stored and read back, so that only some of its consumers see it rounded."""
    constants: dict[str, torch.Tensor]
    """The tensors that the function holds, by Inductor's names for them."""


class Frozen(ValueError):
    """A size that should have stayed symbolic was taken for a constant."""

    def __str__(self) -> str:
        return (
            f"its code would suit only one size of {self.args[0]}. Name that axis in `fixed`, or look for a len() or "
            "int() of it in the reference"
        )


class _Taken(BaseException):
    """Carries the generated code out of Inductor. It is not an Exception, which Inductor would wrap and log."""


class _LeftToPyTorch(BaseException):
    pass


class _Untraceable(TorchFunctionMode):
    """Stops at a recurrent layer, as torch.compile does, and avoids the CPU's max_pool1d, which fixes its sizes."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in RECURRENT:
            raise ValueError(f"it leaves `{func.__name__}` to PyTorch")
        if getattr(func, "__name__", "") == "max_pool1d":
            return _max_pool1d(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _max_pool1d(
    x: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Any:
    def wide(value: Any, height: int) -> tuple[int, int]:
        return height, value if isinstance(value, int) else value[0]

    window = (wide(kernel_size, 1), wide(stride or kernel_size, 1), wide(padding, 0), wide(dilation, 1))
    return torch.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def generate(
    function: Callable[..., Any], tensors: Sequence[Tensor], allow: Sequence[str], *, round_every_step: bool = False
) -> Generated:
    """Returns Inductor's Triton code with the calls to PyTorch that `allow` admits. Its exceptions propagate."""
    mode, symbols = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), dict[Size, Any]()
    graph, examples = _trace(function, tensors, allow, mode, symbols)
    if frozen := _frozen(mode.shape_env, symbols):
        raise Frozen(frozen[0])
    try:
        with _for_any_size(allow), config.patch(emulate_precision_casts=round_every_step), torch.no_grad():
            compile_fx(
                graph, examples, decompositions=select_decomp_table() | ({} if keeps_libraries(allow) else _PRODUCTS)
            )
    except _LeftToPyTorch as left:
        raise ValueError(f"it leaves `{left}` to PyTorch") from None
    except _Taken as taken:
        source, inputs, reloads, constants = taken.args
        names = {str(symbol.node._expr): size.name for size, symbol in symbols.items()}
        if frozen := _frozen(mode.shape_env, symbols):
            raise Frozen(frozen[0]) from None
        held = [*graph.parameters(), *graph.buffers()]  # These become the first inputs.
        constants |= dict(zip(inputs, held, strict=False))
        return Generated(source, inputs[len(held) :], names, reloads, constants)
    raise ValueError("it wrote no code for the reference")


def _frozen(shape_env: Any, symbols: dict[Size, Any]) -> list[str]:
    """Returns the sizes that became constants, or that are in an equation which the code needs and a shape breaks."""
    if constants := [size.name for size, symbol in symbols.items() if symbol.node.expr.is_number]:
        return constants
    sizes = {symbol.node._expr: size for size, symbol in symbols.items()}
    for equation in (guard.expr for guard in shape_env.guards if guard.expr.is_Equality):
        if equation.free_symbols <= sizes.keys():
            points = zip(*(sizes[each].values for each in equation.free_symbols), strict=True)
            if not all(equation.subs(dict(zip(equation.free_symbols, each, strict=True))) for each in points):
                return sorted(sizes[each].name for each in equation.free_symbols)
    return []


def results_of(function: Callable[..., Any], tensors: Sequence[Tensor], allow: Sequence[str]) -> list[torch.dtype]:
    """Returns the dtypes of the function's results. Raises if the function cannot be traced."""
    try:
        graph, _ = _trace(
            function, tensors, allow, FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), {}
        )
    except GuardOnDataDependentSymNode:
        raise ValueError("the reference's course depends on a tensor's values") from None
    if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.graph.nodes):
        raise ValueError("the reference reads a tensor's value in Python")
    return [each.meta["val"].dtype for each in graph.graph.output_node().args[0]]


def _trace(
    function: Callable[..., Any], tensors: Sequence[Tensor], allow: Sequence[str], mode: Any, symbols: dict[Size, Any]
) -> tuple[Any, list[torch.Tensor]]:
    def symbolic(size: Size | int) -> Any:
        if isinstance(size, Size) and size not in symbols:
            source = ConstantSource(f"size{len(symbols)}")
            symbol = mode.shape_env.create_symbol(size.example, source, DimDynamic.DYNAMIC)
            symbols[size] = mode.shape_env.create_symintnode(symbol, hint=size.example, source=source)
        return symbols[size] if isinstance(size, Size) else size

    def square_root(value: Any, plain: Callable[[Any], float] = math.sqrt) -> Any:
        if isinstance(value, Scalar):
            return value**0.5
        return torch.sym_float(value) ** 0.5 if isinstance(value, torch.SymInt | torch.SymFloat) else plain(value)

    with mode:
        examples = [
            torch.empty_strided(
                [symbolic(size) for size in each.sizes],
                [math.prod(map(symbolic, stride)) for stride in each.strides],
                dtype=each.dtype,
            )
            for each in tensors
        ]
    attention = library.keeping_attention() if keeps_libraries(allow) else contextlib.nullcontext()
    table = library.DECOMPOSITIONS if keeps_libraries(allow) else {}
    with sdpa_kernel(SDPBackend.MATH), attention, patch("math.sqrt", square_root), _Untraceable(), torch.no_grad():
        tracer = make_fx(lambda *values: function(*values), table, "symbolic", _allow_non_fake_inputs=True)
        graph = tracer(*examples)
    return graph, examples


@contextlib.contextmanager
def _for_any_size(allow: Sequence[str]) -> Iterator[None]:
    codegen, num_splits = GraphLowering.codegen, ir.Reduction.num_splits

    def take(graph: Any) -> None:
        for each in graph.operations:
            if isinstance(each, ir.ExternKernel) and (operator := getattr(each.op_overload, "__name__", "")):
                name = operator.partition(".")[0]
                if "torch" not in allow and not ("library" in allow and name in (*_LIBRARY_PRODUCTS, *library.SOURCES)):
                    raise _LeftToPyTorch(name)
        source = codegen(graph)[0].value
        narrow = (torch.float16, torch.bfloat16)
        own = [each for each in graph.buffers if isinstance(each, ir.ComputedBuffer)]
        read = {name for each in own for name in each.get_read_names()} - set(graph.removed_buffers)
        reloads = any(each.get_name() in read and each.get_dtype() in narrow for each in own)
        raise _Taken(source, list(graph.graph_input_names), reloads, dict(graph.constants))

    def splits(*args: Any, **kwargs: Any) -> tuple[Any, int]:
        given = dict(zip(num_splits.__code__.co_varnames, args, strict=False)) | kwargs
        sizevars: Any = V.graph.sizevars
        hint = getattr(sizevars, "optimization_hint", None) or sizevars.size_hint
        results, terms = hint(ir.sympy_product(given["ranges"])), hint(given["reduction_numel"])
        pieces = min(PROGRAMS_WANTED // results, terms // LEAST_TERMS_PER_PROGRAM)
        whole = pieces < 8 or given["reduction_type"].startswith(("scan", "arg"))
        return ir.ReductionHint.DEFAULT, 1 if whole else triton.next_power_of_2(pieces)

    known = config.get_config_copy()
    with (
        config.patch({name: value for name, value in _SETTINGS.items() if name in known}),
        patch.object(GraphLowering, "codegen", take),
        # Inductor would otherwise take a 0-dimensional tensor for a CPU scalar, and read it on the host.
        patch.object(GraphLowering, "is_unspec_arg", lambda *_: False),
        # This makes Inductor emit each kernel as a separate string, as it always does up to torch 2.14.
        patch.object(PythonWrapperCodegen, "defines_triton_kernels_as_code", lambda _: False, create=True),
        patch.object(ir.Reduction, "num_splits", staticmethod(splits)),
        patch.object(SIMDScheduling, "can_use_32bit_indexing", staticmethod(lambda *_: False)),
        patch.object(triton.runtime.driver, "_active", AbsentDriver(gpus.DEFAULT)),
    ):
        yield


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Decomposes a matmul into a multiply and a sum. That is slow, but gives a Triton kernel and not a cuBLAS call."""
    wide = torch.promote_types(a.dtype, torch.float32) if a.is_floating_point() else a.dtype
    return (a.to(wide).unsqueeze(-1) * b.to(wide).unsqueeze(-3)).sum(-2).to(a.dtype)


def _product_plus(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, beta: float = 1, alpha: float = 1) -> Any:
    product = _product(a, b) if alpha == 1 else alpha * _product(a, b)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


_aten = torch.ops.aten
_PRODUCTS: dict[Any, Callable[..., Any]] = {
    _aten.mm.default: _product,
    _aten.bmm.default: _product,
    _aten.addmm.default: _product_plus,
    _aten.baddbmm.default: _product_plus,
}
