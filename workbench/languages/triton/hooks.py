"""Hooks into Triton's private Python interfaces: its driver, compiler, launcher and autotuner."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.compiler
import triton.testing
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler.compiler import CompiledKernel, make_backend
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources

from workbench.costmodel import amdgcn, sass
from workbench.costmodel.machine_code import MachineCode
from workbench.fault_attribution import on_behalf
from workbench.hardware.gpus import Gpu
from workbench.hardware.occupancy import occupancy
from workbench.languages.faults import NeedsGpu
from workbench.languages.launch import Pause

_compile = triton.compiler.compile
_DRIVER_CALLS = ("cuOccupancyMaxActiveClusters", "set_printf_fifo_size", "fill_tma_descriptor")


@dataclass
class TritonRequest:
    """One launch, as Triton hands it to its launcher."""

    kernel: Any
    grid: tuple[int, int, int]
    stream: int
    arguments: list[tuple[str, Any]]
    """The run-time arguments by name, with tuples flattened and compile-time constants left out."""
    start: Callable[[], None]
    """Hands the launch to the driver."""


class CompileFailure(Exception):
    """Wraps any exception from Triton's compiler, which is its `__cause__`."""


class AbsentDriver:
    """A Triton driver that compiles and loads kernels for a GPU that is not present. It launches nothing."""

    def __init__(self, gpu: Gpu, *, builds_launchers: bool = False) -> None:
        """With `builds_launchers`, it also compiles the real driver's C modules into Triton's cache for later use."""
        self._gpu, self._builds_launchers = gpu, builds_launchers
        self.utils = self

    def get_current_target(self) -> GPUTarget:
        gpu = self._gpu
        return GPUTarget("hip" if gpu.gfx else "cuda", gpu.gfx or gpu.arch, gpu.warp_size)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        pass

    def is_active(self) -> bool:
        return True

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: int = 0) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def get_benchmarker(self) -> Callable[..., Any]:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        raise NeedsGpu("it times its own launches")

    def get_current_stream(self, device: int = 0) -> int:
        return torch.cuda.current_stream().cuda_stream

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._gpu.shared_bytes_per_block,
            "max_num_regs": self._gpu.registers_per_sm,
            "max_threads_per_sm": self._gpu.warp_size * self._gpu.warps_per_sm,
            "multiprocessor_count": self._gpu.sms,
            "warpSize": self._gpu.warp_size,
            "sm_clock_rate": round(1000 * self._gpu.clock_mhz),
            "mem_clock_rate": round(1000 * self._gpu.memory_clock_mhz),
            "mem_bus_width": self._gpu.memory_bus_bits,
        }

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        if self._builds_launchers and self._gpu.vendor == "nvidia":
            with contextlib.suppress(Exception):  # On failure, the process that needs them builds them or reports why.
                nvidia.CudaUtils()
                if hasattr(nvidia, "make_launcher"):  # Triton 3.6 builds one for each signature.
                    nvidia.CudaLauncher(source, metadata)
        return lambda *_: None

    def load_binary(self, name: str, binary: bytes, shared_bytes: int, device: int) -> tuple:
        if self._gpu.vendor == "amd":  # AMD's compiler already limits the registers to what the warps can have.
            return name, name, 0, 0, 1024
        code = sass_of(binary)
        warps = occupancy(self._gpu, warps=1, registers=code.registers, shared_bytes=0).blocks
        return name, name, code.registers, code.stack_bytes // 4, 32 * (32 if code.registers <= 64 else warps)

    def unload_module(self, module: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if hasattr(nvidia.CudaDriver, name) or name in _DRIVER_CALLS:
            return functools.partial(_refuse, name)
        raise AttributeError(f"Triton's driver has no attribute {name!r}")


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise NeedsGpu(f"it calls {name} of Triton's driver")


def file_of(kernel: Any) -> str:
    """Returns the file that defines a kernel now. Its cached IR names the one that it was first compiled from."""
    return kernel.src.fn.fn.__code__.co_filename


def machine_code(kernel: Any) -> MachineCode:
    return amdgcn.read(kernel.asm["amdgcn"]) if "amdgcn" in kernel.asm else sass_of(kernel.asm["cubin"])


@functools.cache
def sass_of(cubin: bytes, **options: Any) -> MachineCode:
    """Disassembles a cubin with the nvdisasm and cuobjdump that ship with Triton."""
    tools = triton.knobs.nvidia
    return sass.read(cubin, nvdisasm=tools.nvdisasm.path, cuobjdump=tools.cuobjdump.path, **options)


def first_ir(source: Any) -> str:
    """Returns the stage whose IR is interpreted. Triton 3.9 gives Gluon an earlier one, with nothing inlined yet."""
    return "ttgir" if source.ext == "glir" else source.ext


class _FrontEndKernel:
    """A kernel compiled only to its first IR. The rest of the compiler runs if the candidate reads its metadata."""

    function = packed_metadata = None
    __getitem__ = CompiledKernel.__getitem__

    def __init__(self, source: Any, target: GPUTarget, options: dict[str, Any], finish: Callable[[], Any]) -> None:
        backend, context, stages = make_backend(target), ir.context(), dict[str, Any]()
        parsed = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, parsed, source.language)
        self.src, self.name, self.asm, self.finish = source, source.name, {}, functools.cache(finish)
        functions, modules = backend.get_codegen_implementation(parsed), backend.get_module_map()
        stage = first_ir(source)
        self.asm[stage] = str(stages[stage](source.make_ir(target, parsed, functions, modules, context), {}))

    def _init_handles(self) -> None:
        pass

    def launch_metadata(self, *_: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name not in ("metadata", "n_regs", "n_spills", "n_max_threads"):
            raise AttributeError(name)
        self.finish()._init_handles()
        return getattr(self.finish(), name)


def later_stages(kernel: Any) -> dict[str, Any]:
    """Returns the compiler's text after each stage, by the stage's name. A kernel is compiled to its end for that."""
    return (kernel.finish() if isinstance(kernel, _FrontEndKernel) else kernel).asm


def warm_up() -> None:
    """Does the setup that every compilation needs, once, before a fork."""
    triton_key()
    make_backend(GPUTarget("cuda", 90, 32)).hash()
    import triton.compiler.code_generator  # noqa: F401


def use_absent(gpu: Gpu, *, builds_launchers: bool) -> None:
    triton.runtime.driver.set_active(AbsentDriver(gpu, builds_launchers=builds_launchers))


def use_present() -> None:
    """Starts the real driver now, because that runs a C compiler, and sets the allocator for tensor descriptors."""
    triton.runtime.driver.active.get_current_target()
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


listeners: dict[str, Callable[[TritonRequest], None]] = {}
"""Who gets the intercepted launches, by the kernel's first IR: `ttir` for Triton, and `ttgir` for Gluon."""


def intercept(pause: Pause, *, front_end_only: bool) -> None:
    """Sends every launch to its listener. Triton's own work, such as running ptxas, happens inside `pause`."""
    load = CompiledKernel._init_handles
    launcher = CompiledKernel.run.fget

    def compile_kernel(
        source: Any, target: Any = None, options: Any = None, *, whole: bool = False, **more: Any
    ) -> Any:
        with pause():
            try:
                if whole or not front_end_only:
                    return _compile(source, target, options, **more)
                return _FrontEndKernel(
                    source, target, options, lambda: compile_kernel(source, target, options, whole=True)
                )
            except Exception as error:
                raise CompileFailure from error

    def load_kernel(kernel: Any) -> None:
        with pause():
            on_behalf(load, kernel)

    def run(kernel: Any) -> Callable[..., None]:
        start = launcher(kernel) if isinstance(kernel, CompiledKernel) else lambda *_: None
        return lambda *raw: listeners[first_ir(kernel.src)](as_request(kernel, raw, lambda: on_behalf(start, *raw)))

    triton.compiler.compile = compile_kernel
    CompiledKernel._init_handles = load_kernel
    CompiledKernel.run = _FrontEndKernel.run = property(run)  # type: ignore[attr-defined]


def as_request(kernel: Any, raw: tuple, start: Callable[[], None]) -> TritonRequest:
    """Decodes a launcher's `raw` arguments: the grid, the stream, five handles and hooks, then the kernel's own."""

    def flatten(name: str, kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(kind, tuple):
            for index, pair in enumerate(zip(kind, value, strict=True)):
                yield from flatten(f"{name}[{index}]", *pair)
        elif kind != "constexpr":
            yield name, _unwrapped(value)

    signature = kernel.src.signature.items()
    arguments = [
        each for (name, kind), value in zip(signature, raw[9:], strict=False) for each in flatten(name, kind, value)
    ]
    x, y, z = (on_behalf(operator.index, size) for size in raw[:3])
    return TritonRequest(kernel, (x, y, z), raw[3], arguments, start)


def _unwrapped(value: Any) -> Any:
    """Returns the tensor inside a library's own wrapper. Triton takes anything with `data_ptr` for a pointer."""
    if isinstance(value, torch.Tensor) or not hasattr(value, "data_ptr"):
        return value
    held = (each for _, each in inspect.getmembers(value) if isinstance(each, torch.Tensor))
    return next((each for each in held if each.data_ptr() == value.data_ptr()), value)


def steer_autotuners(pause: Pause) -> SimpleNamespace:
    """Makes every @triton.autotune take config number `choice`, so that each can be judged and timed by itself.

    The chosen config still gets one trial run on the caller's buffers, inside `pause`, when `rehearse` is set.
    `most` and `distinct` describe the configs of the autotuners that have been launched.
    """
    state = SimpleNamespace(choice=0, most=1, distinct={0}, rehearse=True)
    run, prune, bench = Autotuner.run, Autotuner.prune_configs, Autotuner._bench
    loser = triton.Config({"never chosen": 0})

    def steered_run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.cache = tuner.__dict__.setdefault("caches", {}).setdefault(state.choice, {})
        tuner.cache_results = False
        tuner.do_bench = lambda call, quantiles: on_behalf(call)
        return on_behalf(run, tuner, *args, **kwargs)

    def steered_prune(tuner: Any, kwargs: Any) -> list[Any]:
        configs = list(on_behalf(prune, tuner, kwargs))
        firsts = {repr((each.kwargs, each.pre_hook)): number for number, each in reversed(list(enumerate(configs)))}
        state.most, state.distinct = max(state.most, len(configs)), {*state.distinct, *firsts.values()}
        return [configs[state.choice % len(configs)], loser]

    def steered_bench(tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
        if config is not loser and state.rehearse:
            with pause():
                on_behalf(bench, tuner, *args, config=config, **meta)
        return [float(config is loser)] * 3

    Autotuner.run, Autotuner.prune_configs, Autotuner._bench = steered_run, steered_prune, steered_bench
    return state


def explain(error: BaseException, source: str) -> tuple[str, int] | None:
    """Returns the compiler's message and the candidate's line, or None if the error is not the compiler's."""
    if isinstance(error, OutOfResources):
        unit = " bytes of" if error.name == "shared memory" else ""
        need = f"the kernel needs {error.required}{unit} {error.name} and the GPU allows {error.limit}"
        return f"does not fit the GPU: {need}. Use smaller tiles or fewer stages.", 0
    if not isinstance(error, CompileFailure):
        return None
    message, line = "", 0
    cause = error.__cause__
    while cause is not None:
        if isinstance(cause, CompilationError):
            message = cause.error_message or message
            definition = source.find(cause.src.strip()) if cause.src else -1
            if definition >= 0 and hasattr(cause.node, "lineno"):
                line = source.count("\n", 0, definition) + cause.node.lineno
        else:
            message = f"{type(cause).__name__}: {cause}"
        cause = cause.__cause__
    return f"the compiler refuses it: {message}", line
