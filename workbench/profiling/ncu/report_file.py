"""ncu's binary report, read by NVIDIA's `ncu-report` package."""

from collections.abc import Iterator
from pathlib import Path

from workbench.errors import UserError
from workbench.profiling.ncu import metrics
from workbench.profiling.ncu.frame import Cell

MAGIC = b"NVR\0"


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
