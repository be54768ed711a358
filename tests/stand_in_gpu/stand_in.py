"""A GPU at the boundary of PyTorch, Triton and NVML, with the habits of a real one that break untested code.

Its tensors refuse .numpy() and mixing with the CPU's. Launches and in-place operations wait in a queue until
something synchronises. It fails in a child forked after its first use, and stays broken after an illegal access.
Its clock is the CPU time spent on its work.

CUDA_STAND_IN_LOG names a file that gets one JSON line for each event. CUDA_STAND_IN_FLAW is `driver` for a GPU
that PyTorch cannot use, or `clock` for one whose clock does not see kernels. The machine has four cards, which
CUDA_VISIBLE_DEVICES picks among. CUDA_STAND_IN_BROKEN names one that fails every kernel, and CUDA_STAND_IN_HOT one
that is always throttled. With TRITON_LIBCUDA_PATH, launches go through Triton's real launcher first.
"""

import contextlib
import fcntl
import json
import os
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
import real_launcher
import torch
import triton
from torch.autograd.profiler_util import FunctionEvent
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.cache import get_cache_manager

import workbench
from workbench.hardware.detect import describe
from workbench.harness import wire
from workbench.languages.cuda import driver as cuda_driver
from workbench.languages.cuda import elementwise
from workbench.languages.cuda.launch import CudaLaunch
from workbench.languages.faults import LaunchFault
from workbench.languages.launch import Buffer
from workbench.languages.schedule import Schedule
from workbench.languages.triton import hooks
from workbench.languages.triton.launch import TritonLaunch
from workbench.problems.outline import Mode

FLAW = os.environ.get("CUDA_STAND_IN_FLAW")
CLOCK_HZ = 1.98e9
CUDA = torch.device("cuda", 0)
CARDS = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
PROPERTIES = SimpleNamespace(
    name="NVIDIA Stand-in",
    uuid=f"stand-in-{CARDS[0]}",
    major=9,
    minor=0,
    multi_processor_count=2,
    L2_cache_size=2**16,
    total_memory=80 * 2**30,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    shared_memory_per_multiprocessor=233472,
    shared_memory_per_block_optin=232448,
    memory_clock_rate=1_000_000,
    memory_bus_width=256,
)
state = SimpleNamespace(owner=None, broken=False, queue=[], clock_s=0.0, epoch=0, stream=0, profiling=False)
state.kernels = deque(maxlen=1000)


def log(event, **details):
    if path := os.environ.get("CUDA_STAND_IN_LOG"):
        with Path(path).open("a") as file:
            file.write(json.dumps({"event": event, "pid": os.getpid(), "card": CARDS[0], **details}) + "\n")


def is_locked():
    path = Path(os.environ.get("WORKBENCH_LOCK_DIR", "/tmp"), f"workbench-GPU-{PROPERTIES.uuid}.lock")
    try:
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def note_compilation(*, cache_hit, **_):
    if not cache_hit:
        log("compile", locked=is_locked())


def note_use_without_the_lock():
    if "CUDA_STAND_IN_LOG" not in os.environ or is_locked():
        return
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    log("unlocked", file=next((each.name for each in files if each.is_relative_to(workbench.__path__[0])), None))


def _put(memory, raw, put=wire.SharedMemory.put):
    log("shared", bytes=len(raw))
    return put(memory, raw)


def use():
    if FLAW == "driver":
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")
    state.owner = state.owner or os.getpid()
    if state.owner != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if state.broken:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def clocked(work, seen=True):
    began = time.thread_time()
    result = work()
    state.clock_s += (time.thread_time() - began) * seen
    return result


def drain():
    use()
    while state.queue:
        with _disable_current_modes():
            state.queue.pop(0)()
        use()


def synchronize(*_):
    note_use_without_the_lock()
    drain()
    state.epoch += 1


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def mark(tensor):
    tensor.untyped_storage().on_gpu = True
    return tensor


class Memory(Mode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.dispatch(func, args, dict(kwargs or {}))

    def dispatch(self, func, args, kwargs):
        if func.namespace.endswith("_kernel"):  # An exported op, whose own allocations must be seen too.
            with Memory():
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        name, target = func.overloadpacket.__name__, kwargs.get("device")
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        to_gpu = target.type == "cuda" if target is not None and target.type != "cpu" else any(map(on_gpu, tensors))
        if not to_gpu or func.is_view or name == "set_":
            return func(*args, **kwargs)
        use()
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        mixed = [each for each in tensors if not on_gpu(each) and each.dim()]
        if mixed and name != "copy_" and target is None:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})")
        if name in ("copy_", "zero_", "fill_") and not mixed and all(map(on_gpu, tensors)):
            if name == "zero_" or (name == "copy_" and args[0].dtype != torch.uint8):  # Not the refills.
                log(name, bytes=args[0].nbytes, dtype=str(args[0].dtype))
            state.queue.append(lambda: clocked(lambda: func(*args, **kwargs)))
            return args[0]
        if name == "clone":
            copy = mark(torch.empty_like(args[0], **kwargs))
            state.queue.append(lambda: copy.copy_(args[0]))
            return copy
        if "empty" not in name:
            note_use_without_the_lock()
            drain()
        result = clocked(lambda: func(*args, **kwargs))
        for each in tree_leaves(result) if name != "copy_" else []:
            mark(each) if isinstance(each, torch.Tensor) else None
        return result


class Event:
    def __init__(self, enable_timing=False):
        assert enable_timing
        self.at_s = self.epoch = None

    def record(self, stream=None):
        self.epoch = state.epoch
        state.queue.append(lambda: setattr(self, "at_s", state.clock_s))

    def query(self):
        return state.epoch > self.epoch

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.at_s - self.at_s)


@dataclass
class Stream:
    cuda_stream: int = 1

    def synchronize(self):
        synchronize()


def spin(cycles):
    """It takes time only on the device's clock."""
    state.queue.append(lambda: setattr(state, "clock_s", state.clock_s + cycles / CLOCK_HZ))


def enqueue(launch, warps):
    use()
    if not all(on_gpu(tensor) for _, tensor in launch.tensors):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    log("launch", name=launch.name, warps=warps, profiled=state.profiling)

    def run():
        began_s = state.clock_s
        clocked(lambda: execute(launch), FLAW != "clock")
        state.kernels.append((launch.name, 1e6 * began_s, 1e6 * state.clock_s))

    state.queue.append(run)


def launcher_of(source, metadata):
    ir = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ttir")).read_text()
    kernel = SimpleNamespace(src=source, name=metadata.name, asm={"ttir": ir})
    return lambda *raw: enqueue(TritonLaunch(hooks.as_request(kernel, raw, None)), metadata.num_warps)


class Driver(hooks.AbsentDriver):
    launcher_cls = staticmethod(launcher_of)

    def get_current_target(self):
        use()
        return super().get_current_target()

    def get_empty_cache_for_benchmark(self):
        return torch.empty(PROPERTIES.L2_cache_size, device="cuda")

    def clear_cache(self, cache):
        cache.zero_()


def _start_cuda_kernel(request, start=cuda_driver.start):
    """The real lines that call CuPy run first, over a module that loads nothing."""
    import cupy

    function = type("Function", (), {"ptr": 1, "__call__": lambda *_: None})()
    module = SimpleNamespace(load=lambda cubin: use(), get_function=lambda symbol: function)
    driver = SimpleNamespace(funcSetAttribute=lambda *_: None)
    cuda = SimpleNamespace(Module=lambda: module, Device=contextlib.nullcontext, Stream=cupy.cuda.Stream, driver=driver)
    with mock.patch.object(cupy, "cuda", cuda):
        start(request)
    enqueue(CudaLaunch(request), request.warps)


class Profile(torch.profiler.profile):
    """Asked for the device's activity alone, it lists the stand-in's kernels. Otherwise it records the CPU alone."""

    def __init__(self, *, activities, **settings):
        self.sees_only_kernels = list(activities) == [torch.profiler.ProfilerActivity.CUDA]
        super().__init__(activities=[torch.profiler.ProfilerActivity.CPU], **settings)

    def __enter__(self):
        state.kernels.clear()
        return self if self.sees_only_kernels else super().__enter__()

    def __exit__(self, *error):
        return synchronize() if self.sees_only_kernels else super().__exit__(*error)

    def events(self):
        if not self.sees_only_kernels:
            return super().events()
        return [FunctionEvent(0, name, 0, start_us, end_us) for name, start_us, end_us in state.kernels]


def _inline_assembly(text, *rest, known=elementwise.function):
    """The device runs one instruction that the judge's interpreter does not."""
    return known(text.replace("pmevent 1;", ""), *rest)


def execute(launch):
    """An overrun goes unnoticed up to the end of the allocation, as on a GPU."""
    with torch._C.DisableTorchFunction():
        storages = [tensor.untyped_storage() for _, tensor in launch.tensors]
        buffers = {s.data_ptr(): Buffer("", s.data_ptr(), getattr(s, "room", s.nbytes()), True) for s in storages}
        try:
            with mock.patch.object(elementwise, "function", _inline_assembly):
                launch.simulate(buffers, Schedule())
            state.broken = CARDS[0] == os.environ.get("CUDA_STAND_IN_BROKEN")
        except LaunchFault:
            log("illegal access")
            state.broken = True


class Attribute(property):
    """PyTorch's own attributes have a name, by which a function mode knows them."""

    def __init__(self, name, get):
        super().__init__(get)
        self.__name__ = name


def _patch_tensors():
    tensor, storage = torch.Tensor, torch.UntypedStorage
    to, numpy, get_slice = tensor.to, tensor.numpy, storage.__getitem__
    device, storage_device = torch._C.TensorBase.device, torch._C.StorageBase.device

    def move(self, *args, copy=False, **kwargs):
        target, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if target is None or target.type == "meta":
            return to(self, *args, copy=copy, **kwargs)
        if (target.type == "cuda") == on_gpu(self):
            return to(self, dtype or self.dtype, copy=copy)
        synchronize()
        with _disable_current_modes():
            moved = to(self, dtype or self.dtype, copy=True)
        return mark(moved) if target.type == "cuda" else moved

    def to_numpy(self, **kwargs):
        if on_gpu(self):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        return numpy(self, **kwargs)

    def from_data(data, *, device=None, make=torch.tensor, **kwargs):
        """PyTorch copies the data to the device behind the dispatcher's back. Interpreters replace `_lazy_init`."""
        if str(device).startswith("cuda") and torch.cuda._lazy_init is use:
            return torch.ops.aten._to_copy(make(data, **kwargs), device=CUDA)
        return make(data, device=device, **kwargs)

    def to_list(self, tolist=tensor.tolist):
        return tolist(move(self, "cpu") if on_gpu(self) else self)

    def sliced(self, index):
        part = get_slice(self, index)
        if isinstance(index, slice):
            part.on_gpu, part.room = getattr(self, "on_gpu", False), self.nbytes() - index.start
        return part

    tensor.to, tensor.numpy, storage.__getitem__ = move, to_numpy, sliced
    tensor.cpu, tensor.cuda = lambda self: move(self, "cpu"), lambda self: move(self, "cuda")
    tensor.device = Attribute("device", lambda self: CUDA if on_gpu(self) else device.__get__(self))
    tensor.get_device = lambda self: 0 if on_gpu(self) else -1
    torch.tensor, tensor.tolist = from_data, to_list
    tensor.is_cuda = Attribute("is_cuda", lambda self: self.device.type == "cuda")
    storage.device = property(lambda self: CUDA if getattr(self, "on_gpu", False) else storage_device.__get__(self))


def _compile(function, dynamic=None, fullgraph=False):
    shapes = set()

    def compiled(*args):
        if (shape := tuple(args[0].shape)) not in shapes:
            shapes.add(shape)
            log("torch.compile", shape=shape, dynamic=dynamic)
        return function(*args)

    return compiled


@contextlib.contextmanager
def _stream(stream):
    before, state.stream = state.stream, stream.cuda_stream
    yield
    state.stream = before


def _set_profiling(is_on):
    log("profiler", is_on=is_on, queued=len(state.queue))
    state.profiling = is_on


def _properties(*_):
    use()
    return PROPERTIES


def install():
    _patch_tensors()
    vars(torch.cuda).update(
        is_available=lambda: FLAW != "driver",
        _lazy_init=use,
        synchronize=synchronize,
        Event=Event,
        Stream=Stream,
        stream=_stream,
        current_stream=lambda *_: Stream(state.stream),
        get_device_properties=_properties,
        current_device=lambda: 0,
        device_count=lambda: len(CARDS),
        set_per_process_memory_fraction=lambda share: log("memory limit", bytes=share * PROPERTIES.total_memory),
        empty_cache=lambda: None,
        _sleep=spin,
        is_initialized=lambda: state.owner is not None,
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda device=0: torch.get_rng_state(),
        set_rng_state=lambda saved, device=0: torch.set_rng_state(saved),
    )
    vars(torch.cuda.nvtx).update(
        range_start=lambda text: {"text": text, "start": time.monotonic_ns()},
        range_end=lambda begun: log("range", **begun, end=time.monotonic_ns(), profiled=state.profiling),
    )
    vars(torch.cuda.profiler).update(start=lambda: _set_profiling(True), stop=lambda: _set_profiling(False))
    torch.compile, torch.profiler.profile, cuda_driver.start = _compile, Profile, _start_cuda_kernel
    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 4,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={f"GPU-stand-in-{card}": card for card in range(4)}.__getitem__,
        nvmlDeviceGetName=lambda handle: PROPERTIES.name,
        nvmlSystemGetDriverVersion=lambda: "580.0",
        nvmlDeviceGetClockInfo=lambda handle, clock: 1000 + handle,
        nvmlDeviceGetMaxClockInfo=lambda handle, clock: 2000,
        nvmlDeviceGetEnforcedPowerLimit=lambda handle: 700_000,
        nvmlDeviceGetPowerUsage=lambda handle: 650_000,
        nvmlDeviceGetTemperature=lambda handle, sensor: 60,
        nvmlDeviceGetCurrentClocksEventReasons=lambda handle: (
            pynvml.nvmlClocksEventReasonSwPowerCap
            | pynvml.nvmlClocksEventReasonHwThermalSlowdown * (str(handle) == os.environ.get("CUDA_STAND_IN_HOT"))
        ),
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [],
        nvmlDeviceGetUtilizationRates=lambda handle: SimpleNamespace(gpu=0),
    )
    if "TRITON_LIBCUDA_PATH" in os.environ:
        real_launcher.install(launcher_of)
    else:
        triton.runtime.driver.set_active(Driver(describe(PROPERTIES, rocm=False)))
    triton.knobs.compilation.listener = note_compilation
    wire.SharedMemory.put = _put
    Memory().__enter__()
    run = threading.Thread.run

    def run_with_memory(thread):  # PyTorch keeps its modes for each thread.
        with Memory():
            run(thread)

    threading.Thread.run = run_with_memory
