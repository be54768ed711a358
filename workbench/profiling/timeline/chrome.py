"""Reads the PyTorch profiler's Chrome trace, from torch 1.8 on, for NVIDIA and AMD GPUs."""

import contextlib
import functools
import gc
import re
from typing import Any, TextIO

from workbench.errors import UserError
from workbench.profiling.timeline import events
from workbench.profiling.timeline.events import Collector, Notes, Timeline
from workbench.profiling.timeline.json_stream import TraceStream
from workbench.profiling.timeline.user_code import innermost_user_frame

NOTES_KEY = "workbench"
_ON_GPU = {
    "kernel": events.KERNEL,
    "gpu_memcpy": events.COPY,
    "memcpy": events.COPY,
    "gpu_memset": events.FILL,
    "memset": events.FILL,
}
_ON_HOST = {
    "cpu_op": events.OPERATOR,
    "operator": events.OPERATOR,
    "user_annotation": events.RANGE,
    "python_function": events.PYTHON,
    "cuda_runtime": events.API,
    "cuda_driver": events.API,
    "runtime": events.API,
}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def read(file: TextIO) -> Timeline:
    stream, reader = TraceStream(file), _Reader()
    collecting = gc.isenabled()
    gc.disable()  # Parsed JSON has no cycles, and looking for them takes a third of the time.
    try:
        for batch in stream.batches():
            for event in batch:
                try:
                    reader.add(event)
                except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
                    reader.malformed += 1
    finally:
        if collecting:
            gc.enable()
    timeline = reader.rows.timeline("torch")
    if not len(timeline.host) and not len(timeline.gpu):
        raise UserError(
            "it is JSON without the PyTorch profiler's events. Give what `export_chrome_trace` wrote after at least "
            "one active step, or run `workbench profile SCRIPT`."
        )
    if reader.malformed:
        timeline.warnings.append(f"{reader.malformed} events are malformed, and are left out.")
    timeline.peak_memory_bytes = reader.peak_bytes.get(bool(len(timeline.gpu)))
    _describe(timeline, stream.header)
    return timeline


def _describe(timeline: Timeline, header: dict[str, Any]) -> None:
    optional = functools.partial(contextlib.suppress, KeyError, TypeError, ValueError, OverflowError)
    with optional():
        timeline.gpu_names = {int(each["id"]): str(each["name"]) for each in header["deviceProperties"]}
    with optional():
        timeline.rank = int(header["distributedInfo"]["rank"])
    with optional():
        timeline.notes = Notes.model_validate(header[NOTES_KEY])


class _Reader:
    def __init__(self) -> None:
        self.rows = Collector(unit_ns=1000)
        self.malformed = 0
        self.peak_bytes: dict[bool, int] = {}
        """Peak allocated bytes, under the key True for the GPU and False for the CPU."""
        self._classify = functools.lru_cache(2**16)(self._classified)
        self._locate = functools.lru_cache(2**12)(innermost_user_frame)

    def add(self, event: dict[str, Any]) -> None:
        if event.get("ph") != "X":
            if event.get("name") == "[memory]":
                on_gpu, held = event["args"].get("Device Type") == 1, int(event["args"].get("Total Allocated", 0))
                if held > self.peak_bytes.get(on_gpu, 0):
                    self.peak_bytes[on_gpu] = held
            return
        on_gpu, kind, name, has_shapes = self._classify(event.get("cat", ""), event["name"])
        if kind is None:
            return
        args, rows = event.get("args") or {}, self.rows
        # The process is always 0: GPU events do not name theirs, and a trace covers only one.
        row = [float(event["ts"]), float(event["dur"]), name, kind, 0, int(args.get("correlation", -1))]
        place = rows.places[event.get("pid"), str(event.get("tid"))]
        if on_gpu:
            device = args.get("device", event.get("pid"))
            number = device if isinstance(device, int) else int(re.sub(r"\D", "", str(device)) or 0)
            rows.gpu.fromlist([*row, number, place, int(args.get("bytes", 0))])
        else:
            shapes = rows.texts[str(args.get("Input Dims") or args.get("Input dims") or "")] if has_shapes else 0
            stack = args.get("Call stack")
            rows.host.fromlist([*row, place, shapes, rows.texts[self._locate(stack)] if stack else 0])

    def _classified(self, category: str, name: str) -> tuple[bool, int | None, int, bool]:
        category, name = category.lower(), str(name).encode(errors="replace").decode()
        if category in _ON_GPU:
            return True, _ON_GPU[category], self.rows.texts[name], False
        kind = _ON_HOST.get(category)
        if kind is None:
            return False, None, 0, False
        if kind == events.OPERATOR and "#" in name:  # Old traces have no category for ranges.
            kind = events.RANGE
        number = self.rows.texts[_ADDRESS.sub("", name)]
        return False, events.kind_of_range(name, kind), number, bool(events.HAS_TELLING_SHAPES.match(name))
