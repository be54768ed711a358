"""Reads ncu's binary .ncu-rep report with NVIDIA's `ncu-report` package."""

from collections.abc import Iterator
from io import BytesIO
from pathlib import Path

from workbench.errors import UserError
from workbench.profiling.ncu import metrics
from workbench.profiling.ncu.frame import Cell

MAGIC = b"NVR\0"
_PAYLOAD_SIZE_FIELD = 5


def check_whole(path: Path) -> None:
    """Raises UserError if the report is truncated. NVIDIA's package would silently drop the missing launches.

    After the magic and a header, a report is a series of blocks: a length, a protobuf header and a payload
    (ProfilerReport.proto, which ships with Nsight Compute).
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        end = len(MAGIC)
        while end < size:
            file.seek(end)
            length = int.from_bytes(file.read(4), "little")
            end += 4 + length
            if end <= size:
                end += _payload_size(BytesIO(file.read(length)))
    if end != size or size == len(MAGIC):
        raise UserError(f"the report is truncated: it breaks off after {size:,} bytes. Copy it or make it again.")


def _varint(message: BytesIO) -> int:
    value = 0
    for shift in range(0, 63, 7):
        (byte,) = message.read(1) or b"\0"
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value


def _payload_size(header: BytesIO) -> int:
    while key := _varint(header):
        field, is_sized, value = key >> 3, key & 7 == 2, _varint(header)
        if field == _PAYLOAD_SIZE_FIELD:
            return value
        header.read(value if is_sized else 0)
    return 0


def cells(path: Path) -> Iterator[Cell]:
    import ncu_report

    try:
        report = ncu_report.load_report(str(path))
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(
            f"the report is truncated, damaged or newer than the ncu-report package ({error}). "
            "Copy it again, or run `pip install -U ncu-report`."
        ) from None
    for launch, action in enumerate(action for stream in report for action in stream):
        kernel = action.name(action.NameBase_DEMANGLED)
        for name in action.metric_names():
            metric = action[name]
            value = metric.value()
            if isinstance(value, int | float):
                yield Cell(launch, kernel, name, metric.unit(), float(value))
            elif name == metrics.GPU_NAME:
                yield Cell(launch, kernel, name, "", value)
