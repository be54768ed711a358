"""Fakes `torch.cuda` from the GPU table, so that a candidate's launch code runs in a process that uses no GPU."""

import inspect
import itertools
import sys
import uuid
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from workbench.fault_attribution import on_behalf
from workbench.hardware.gpus import Gpu
from workbench.languages.faults import DeviceFault, NeedsGpu

DEVICE = torch.device("cuda", 0)
_numbers = itertools.count()


def _nothing(*_: Any, **__: Any) -> None:
    pass


class _AbsentEvent:
    record = wait = synchronize = __init__ = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        raise NeedsGpu("it times its own launches")


class _AbsentStream:
    device, device_index, priority = DEVICE, 0, 0
    wait_stream = wait_event = synchronize = _nothing

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = next(_numbers)

    def __enter__(self) -> "_AbsentStream":
        _streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _streams.pop()

    def query(self) -> bool:
        return True

    def record_event(self, event: _AbsentEvent | None = None) -> _AbsentEvent:
        return event or _AbsentEvent()


class _ExternalStream(_AbsentStream):
    def __init__(self, stream_ptr: int, *_: Any, **__: Any) -> None:
        self.cuda_stream = stream_ptr


_streams = [_AbsentStream()]


def _properties(gpu: Gpu) -> SimpleNamespace:
    # ROCm gives gfx942 as the capability 9.4.
    major, minor = (int(gpu.gfx[3:-2]), int(gpu.gfx[-2])) if gpu.gfx else divmod(gpu.arch, 10)
    maker = "AMD Instinct " if gpu.gfx else "NVIDIA "
    name = maker + gpu.name.removeprefix(maker)
    return type("CudaDeviceProperties", (SimpleNamespace,), {})(
        name=name,
        gcnArchName=gpu.gfx or name,
        major=major,
        minor=minor,
        multi_processor_count=gpu.sms,
        total_memory=gpu.memory_bytes,
        L2_cache_size=gpu.l2_bytes,
        warp_size=gpu.warp_size,
        regs_per_multiprocessor=gpu.registers_per_sm,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=gpu.warp_size * gpu.warps_per_sm,
        shared_memory_per_block=gpu.shared_bytes_per_block if gpu.gfx else 48 * 1024,
        shared_memory_per_block_optin=gpu.shared_bytes_per_block,
        shared_memory_per_multiprocessor=gpu.shared_bytes_per_sm,
        clock_rate=round(1000 * gpu.clock_mhz),
        memory_clock_rate=round(1000 * gpu.memory_clock_mhz),
        memory_bus_width=gpu.memory_bus_bits,
        uuid=uuid.UUID(int=0),
        **dict.fromkeys(("is_integrated", "is_multi_gpu_board", "pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    )


def _answer(module: Any, **answers: Any) -> None:
    """Replaces functions by ones with a fixed answer, which refuse the arguments that the real ones would."""

    def replacement(real: Any, answer: Any) -> Callable[..., Any]:
        signature = inspect.signature(real if inspect.isfunction(real) else _nothing)

        def answered(*args: Any, **kwargs: Any) -> Any:
            device = on_behalf(signature.bind, *args, **kwargs).arguments.get("device")
            if not isinstance(device, int | None):
                device = on_behalf(torch.cuda._get_device_index, device, optional=True, allow_cpu=True)
            if device and device > 0:
                raise DeviceFault(f"it asks for the GPU {device}, and a kernel is judged on the GPU 0 alone")
            return answer

        return answered

    vars(module).update({name: replacement(getattr(module, name, None), each) for name, each in answers.items()})


def install(gpu: Gpu) -> None:
    """Patches `torch.cuda`. PyTorch derives the name, capability, supported dtypes and device guards from that."""
    properties, memory = _properties(gpu), (gpu.memory_bytes, gpu.memory_bytes)
    start_cuda = torch.cuda._lazy_init

    def needs_gpu() -> None:
        """Replaces `_lazy_init`, which every `torch.cuda` call that is not stubbed below goes through first."""
        try:
            start_cuda()
        except (RuntimeError, AssertionError):  # A CPU-only build of PyTorch raises AssertionError.
            raise NeedsGpu("it asks PyTorch for something that needs a CUDA context") from None

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.cuda") and "_lazy_init" in vars(module):  # Its submodules import it by name.
            vars(module).update(_lazy_init=needs_gpu)
    for module in (torch.cuda, torch.accelerator):
        _answer(module, is_available=True, device_count=1, synchronize=None, empty_cache=None)
        _answer(module, memory_allocated=0, memory_reserved=0, max_memory_allocated=0, max_memory_reserved=0)
        vars(module).update(set_stream=_streams.append, current_stream=lambda *_, **__: _streams[-1])
    _answer(torch.cuda, init=None, current_device=0, set_device=None, _exchange_device=0, _maybe_exchange_device=0)
    _answer(torch.cuda, get_device_properties=properties, mem_get_info=memory, default_stream=_streams[0])
    _answer(torch.cuda, is_current_stream_capturing=False, get_arch_list=[gpu.gfx or f"sm_{gpu.arch}"])
    _answer(torch.cuda, clock_rate=round(gpu.clock_mhz), is_bf16_supported=not 0 < gpu.arch < 80)
    _answer(torch.accelerator, current_accelerator=torch.device("cuda"), get_memory_info=memory)
    _answer(torch.accelerator, current_device_index=0, current_device_idx=0, set_device_index=None, set_device_idx=None)
    _answer(torch.backends.cuda, is_built=True)
    vars(torch.cuda).update(Event=_AbsentEvent, Stream=_AbsentStream, ExternalStream=_ExternalStream)
    vars(torch.cuda).update(stream=lambda stream: stream or _streams[-1])
    vars(torch.accelerator).update(device_index=torch.cuda.device)
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda _: _streams[-1].cuda_stream)
    # Launch code tells NVIDIA from AMD by which of these is None.
    hip, cuda = torch.version.hip or "7.0.0", torch.version.cuda or "13.0"
    vars(torch.version).update(hip=hip if gpu.gfx else None, cuda=None if gpu.gfx else cuda)
