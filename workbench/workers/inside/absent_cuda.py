"""Answers a launcher's questions to torch.cuda from the GPU table, when the target GPU is not here."""

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from workbench.hardware.gpus import Gpu


class _Stream:
    _numbers = itertools.count()

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = next(self._numbers)

    def synchronize(self, *_: Any) -> None:
        pass

    wait_stream = wait_event = synchronize


def install(gpu: Gpu) -> None:
    properties = SimpleNamespace(
        name=f"{gpu.vendor.upper()} {gpu.name}",
        major=gpu.arch // 10,
        minor=gpu.arch % 10,
        multi_processor_count=gpu.sms,
        L2_cache_size=gpu.l2_bytes,
        warp_size=gpu.warp_size,
        regs_per_multiprocessor=gpu.registers_per_sm,
        max_threads_per_multi_processor=gpu.warp_size * gpu.warps_per_sm,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=gpu.shared_bytes_per_block,
        shared_memory_per_multiprocessor=gpu.shared_bytes_per_sm,
    )
    streams = [_Stream()]

    @contextlib.contextmanager
    def use_stream(stream: _Stream) -> Iterator[None]:
        streams.append(stream)
        yield
        streams.pop()

    answers = {
        "is_available": True,
        "is_bf16_supported": not 0 < gpu.arch < 80,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "synchronize": None,
        "default_stream": streams[0],
        "device": contextlib.nullcontext(),
        "device_of": contextlib.nullcontext(),
        "get_device_properties": properties,
        "get_device_name": properties.name,
        "get_device_capability": (properties.major, properties.minor),
    }
    vars(torch.cuda).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})
    vars(torch.cuda).update(
        Stream=_Stream, stream=use_stream, set_stream=streams.append, current_stream=lambda *_: streams[-1]
    )
