"""Detects the format of an ncu report from its content, and reads it into a DataFrame."""

import gzip
import io
import json
import os
import re
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

import pandas as pd

from workbench.errors import UserError
from workbench.profiling.ncu import csv_pages, frame, report_file, text_log, tool

MAX_BYTES = 2**29
_TOO_LARGE = (
    f"it is past the limit of {MAX_BYTES >> 20} MiB for ncu's text. Profile fewer launches, with --launch-count."
)
_WANTED = "Give a PyTorch trace, a report of Nsight Compute or Nsight Systems, or the CSV or the text that ncu prints."
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_FOREIGN = {
    r"Total Time \(\w+\)|Start \(\w+\).*Duration": "a table of Nsight Systems, which must be saved with --format csv",
    r'"traceEvents"|"schemaVersion"|"ph": *"': "a PyTorch trace with other text before it, or without its start",
    r"==\d+== (?:NVPROF|Profiling)": "from nvprof, which is not supported",
    r"\Aversion https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
    r"\APK\x03\x04": "a workbook or a zip archive, which must be saved as CSV or unpacked",
    r'"Address","Source"': "ncu's source page, which has no metrics per launch",
    r"\A\s*\Z": "empty",
    r"\x00": "a binary file of another kind",
    r"(?m)^\W*Section: |Metric Name": "a part of ncu's output without the line or the column that names the kernel",
}


def read(path: Path) -> pd.DataFrame:
    try:
        with path.open("rb") as file:
            start = file.read(len(report_file.MAGIC))
            if start == report_file.MAGIC:
                report_file.check_whole(path)
            if start == report_file.MAGIC or path.suffix == ".ncu-repz":
                return _read_report(path)
            return read_text(_decode(_bounded(start + _all_of(file))))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. {_WANTED}") from None
    except UserError as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def read_text(text: str) -> pd.DataFrame:
    """Parses ncu's CSV or text output. A UserError's message is worded to follow "Cannot read SOURCE: "."""
    lines = re.split(r"\r*\n|\r", _COLOUR.sub("", text.replace("\ufeff", "")))
    if csv_pages.has_table(lines):
        return frame.tidy(csv_pages.cells(lines))
    if text_log.has_launch(lines):
        return frame.tidy(text_log.cells(lines))
    if report := re.search(r"==PROF== Report: (.+)", text):
        raise UserError(f"it only says that ncu wrote its results to {report[1].strip()}. Give that file.")
    if "==ERROR==" in text or "==WARNING==" in text:
        raise UserError(f"it holds no results. {tool.explain_failure(text)}")
    if "Process ID" in text and "Process Name" in text:
        raise UserError(f"its header lacks Kernel Name or metrics: it is truncated or edited. {frame.EXPORT_AGAIN}")
    if "==PROF==" in text:
        raise UserError(f"it ends before ncu's results, so it is truncated. {frame.EXPORT_AGAIN}")
    kinds = (kind for pattern, kind in _FOREIGN.items() if re.search(pattern, text[:100_000]))
    raise UserError(f"it is {next(kinds, 'not the output of Nsight Compute')}. {_WANTED}")


def _read_report(path: Path) -> pd.DataFrame:
    if find_spec("ncu_report"):
        return frame.tidy(report_file.cells(path))
    if ncu := tool.find():
        return read_text(tool.export_csv(ncu, path))
    raise UserError(
        "a .ncu-rep file needs NVIDIA's reader. Run `pip install ncu-report`, or give the output of "
        "`ncu -i REPORT --csv --page raw` from a machine that has ncu."
    )


def _all_of(file: BinaryIO) -> bytes:
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise UserError(_TOO_LARGE)
    return file.read(MAX_BYTES + 1)  # The read is bounded too, because a pipe reports no size.


def _bounded(data: bytes) -> bytes:
    if len(data) > MAX_BYTES:
        raise UserError(_TOO_LARGE)
    return data


def _decode(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1))
        except (OSError, EOFError, zlib.error):
            raise UserError("it is a truncated or damaged gzip file. Copy it again.") from None
    return data.decode(json.detect_encoding(data), errors="replace")
