"""Reads the SQLite export of Nsight Systems. Any table, and many columns, may be absent."""

import contextlib
import functools
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.errors import UserError
from workbench.profiling.timeline import events
from workbench.profiling.timeline.events import Collector, Timeline

_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA", 4: "AtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "HtoD", 12: "DtoH"}
_MEMORY = {0: "Pageable", 1: "Pinned", 2: "Device", 3: "Array", 4: "Managed", 5: "Device", 6: "Managed"}
_THREAD_BITS = 24
_API_VERSION = re.compile(r"(_v\d+|_pt[sd][sz])+$")
# Matches the suffix that emit_nvtx adds to an operator's name.
_DETAILS = re.compile(r", (?:seq|op_id|sizes|input_op_ids) = .*", re.DOTALL)
_SIZES = re.compile(r"sizes = (\[.*?\]\])")
_ON_GPU = "start end globalPid correlationId deviceId streamId"


def read(path: Path) -> Timeline:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as file:
            file.text_factory = lambda data: data.decode(errors="replace")
            return _Database(file).timeline()
    except (sqlite3.Error, TypeError, ValueError) as error:
        raise UserError(
            f"it is a truncated or damaged database ({error}). Run `nsys export --type sqlite` again."
        ) from None


class _Database:
    def __init__(self, file: sqlite3.Connection) -> None:
        self._file, self._rows = file, Collector(unit_ns=1)
        self._strings = dict(self._select("StringIds", "id value"))

    def timeline(self) -> Timeline:
        self._gpu_work()
        self._api_calls()
        self._ranges()
        timeline = self._rows.timeline("nsys")
        if not len(timeline.gpu) and not len(timeline.host):
            raise UserError(
                "it is a database without CUDA or NVTX events from Nsight Systems. Record with `nsys profile "
                "--trace cuda,nvtx`."
            )
        gpus = self._select("TARGET_INFO_GPU", "cuDevice id name")
        timeline.gpu_names = {index if number is None else number: str(name) for number, index, name in gpus}
        return timeline

    def _select(self, table: str, columns: str) -> Iterator[Any]:
        present = {row[1] for row in self._file.execute(f"PRAGMA table_info({table})")}
        chosen = ", ".join(f'"{column}"' if column in present else "NULL" for column in columns.split())
        return self._file.execute(f"SELECT {chosen} FROM {table}") if present else iter(())

    def _gpu_work(self) -> None:
        rows = self._rows

        def add(common: list[Any], name: str, kind: int, size: int | None = 0) -> None:
            start, end, process, correlation, device, stream = common
            owner, place = rows.places[(process or 0) >> _THREAD_BITS], rows.places[process, device, stream]
            tie = -1 if correlation is None else correlation
            rows.gpu.fromlist([start, end - start, rows.texts[name], kind, owner, tie, device or 0, place, size or 0])

        for *common, full, short in self._select("CUPTI_ACTIVITY_KIND_KERNEL", f"{_ON_GPU} demangledName shortName"):
            add(common, self._strings.get(full) or self._strings.get(short) or f"kernel {full}", events.KERNEL)
        # Unless nsys traces a graph's nodes, its launch is one record.
        for *common, graph in self._select("CUPTI_ACTIVITY_KIND_GRAPH_TRACE", f"{_ON_GPU} graphId"):
            add(common, f"CUDA graph {graph}", events.KERNEL)
        copies = self._select("CUPTI_ACTIVITY_KIND_MEMCPY", f"{_ON_GPU} bytes copyKind srcKind dstKind")
        for *common, size, direction, source, target in copies:
            ends = " -> ".join(_MEMORY.get(each, "Unknown") for each in (source, target))
            add(common, f"Memcpy {_DIRECTIONS.get(direction, 'other')} ({ends})", events.COPY, size)
        for *common, size in self._select("CUPTI_ACTIVITY_KIND_MEMSET", f"{_ON_GPU} bytes"):
            add(common, "Memset", events.FILL, size)

    def _on_host(self, start: int, end: int, name: str, kind: int, thread: int, tie: int = -1, sizes: str = "") -> None:
        rows = self._rows
        process, place = rows.places[thread >> _THREAD_BITS], rows.places["thread", thread]
        rows.host.fromlist([start, end - start, rows.texts[name], kind, process, tie, place, rows.texts[sizes], 0])

    def _api_calls(self) -> None:
        plain = functools.cache(lambda number: _API_VERSION.sub("", self._strings.get(number, "")))
        calls = self._select("CUPTI_ACTIVITY_KIND_RUNTIME", "start end nameId globalTid correlationId")
        for start, end, name, thread, tie in calls:
            self._on_host(start, end, plain(name), events.API, thread or 0, -1 if tie is None else tie)

    def _ranges(self) -> None:
        for start, end, text, number, thread in self._select("NVTX_EVENTS", "start end text textId globalTid"):
            text = text or self._strings.get(number)
            if end is None or not text:  # Skips marks, domain names and ranges that were still open.
                continue
            name = _DETAILS.sub("", text)
            kind = events.kind_of_range(name, events.OPERATOR if name.startswith("aten::") else events.RANGE)
            sizes = _SIZES.search(text) if events.HAS_TELLING_SHAPES.match(name) else None
            self._on_host(start, end, name, kind, thread or 0, sizes=sizes[1] if sizes else "")
