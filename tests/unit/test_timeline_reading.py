"""The readers of PyTorch traces and of Nsight Systems' files."""

import gzip
import io
import json
import random
import subprocess
import sys

import pytest
from timelines import GEMM, database, program

from workbench.errors import UserError
from workbench.profiling.timeline import json_stream, nsys_tool, reading
from workbench.profiling.timeline.analysis import analyze

TRACE = program(lambda p: (p.launch(GEMM, 100), p.launch('odd }, {"name', 50), p.host("rest", 500))).trace()
TEXT = json.dumps(TRACE, indent=1)
SUMS = 'Time (%),Total Time (ns),Instances,Avg (ns),Name\n75.0,3000,2,1500.0,"k<a, b>"\n25.0,1000,1,1000.0,other\n'


@pytest.fixture
def analyzed(tmp_path):
    def of(content):
        (tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return analyze(tmp_path / "file")

    return of


def totals(result):
    return [(each.name, each.calls, each.duration_ns) for each in result.kernels]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(TRACE, separators=(",", ":"), sort_keys=True),
        json.dumps(TRACE["traceEvents"][::-1]),
        TEXT.replace('"kernel"', '"Kernel"').replace('"cpu_op"', '"Operator"').replace('"cuda_runtime"', '"Runtime"'),
        TEXT.replace("cudaLaunch", "hipLaunch").replace('"rest"', '"C:\\Users\tme"'),
        TEXT.replace('"traceEvents": [', '"traceEvents": [null, {"ph": "X", "cat": "kernel", "name": "no time"},'),
        TEXT.replace('"ts": ', '"ts": 166120346259'),
    ],
    ids=lambda _: "",
)
def test_every_form_of_a_trace_gives_the_same(analyzed, content):
    result = analyzed(content)
    assert totals(result) == [(GEMM, 4, 400_000), ('odd }, {"name', 4, 200_000)]
    assert (result.steps, result.gpu_busy_fraction) == (4, pytest.approx(600 / (3 * 532 + 150)))


def test_the_stream_agrees_with_json_at_any_chunk_size(monkeypatch):
    draw, whole = random.Random(0), {"n": 1234.5e3, **TRACE, "after": [{"a": 1}, {"b": "\u00e9"}], "last": 12345}
    for size in [1, 2, 3, *draw.sample(range(4, 9000), 40)]:
        monkeypatch.setattr(json_stream, "CHUNK_CHARACTERS", size)
        stream = json_stream.TraceStream(io.StringIO(json.dumps(whole, indent=draw.choice([None, 2]))))
        found = [event for batch in stream.batches() for event in batch]
        assert stream.header | {"traceEvents": found} == whole


def test_a_cut_anywhere_is_called_truncated(analyzed):
    draw = random.Random(0)
    ends = [*draw.sample(range(30, len(TEXT)), 40), TEXT.index("}") + 1, TEXT.rindex("]") + 1]
    for end in ends:
        with pytest.raises(UserError, match="truncated"):
            analyzed(TEXT[:end])
    with pytest.raises(UserError, match="truncated"):
        analyzed(gzip.compress(TEXT.encode().replace(b"\n", b"\n" + b" " * 999))[:-3])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[" * 50_000 + "]" * 50_000, "nested past the limit"),
        ('{"traceEvents": [{"name": "' + "x" * 2**22 + '"}]}', "one value in it is past the limit"),
        (gzip.compress(b'{"a":' + b" " * 2**24 + b"1}"), "past the limit of"),
        (TEXT.replace('"pid": 1', '"pid": ?', 1), "damaged at line 13"),
        (TEXT + TEXT, "more follows"),
        ('{"traceEvents": []}', "without the PyTorch profiler's events"),
        (SUMS[:-10], "line 3 does not fit"),
        (SUMS.replace("3000", "many"), "line 2 has 'many'"),
        (SUMS.replace("3000", ""), "line 2 has '' where"),
        ("Name,Strm,Duration (ns),Start (ns)\nk,7,5,0\n,7,5,9\n", "has no name"),
        (SUMS.replace("Instances", "Num Calls"), "no work on the GPU"),
        (b"SQLite format 3\0" + b"\1" * 200, "damaged database"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_file_names_the_cause(analyzed, monkeypatch, content, cause):
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARACTERS", 2**20)
    monkeypatch.setattr(reading, "MAX_BYTES", 2**23)
    with pytest.raises(UserError, match=cause):
        analyzed(content)


@pytest.mark.parametrize(
    "content",
    [
        SUMS,
        "Processing [a.sqlite] with [cuda_api_sum.py]...\n\n" + SUMS.replace("Instances", "Num Calls") + "\n" + SUMS,
        "Time(%);Total Time (us);Instances;Name\n75,0;3,0;2;k<a, b>\n25,0;1,0;1;other\n",
        SUMS.replace("3000", '"3,000"').replace("1000,", '"1,000",').encode("utf-16"),
        SUMS + "\nTime (%),Total Time (ns),Count,Operation\n100.0,5,1,[CUDA memcpy Host-to-Device]\n",
    ],
    ids=lambda _: "",
)
def test_every_form_of_sums_gives_the_same(analyzed, content):
    result = analyzed(content)
    assert totals(result) == [("k<a, b>", 2, 3000), ("other", 1, 1000)] and result.gpu_busy_fraction is None


def test_an_unknown_unit_is_not_taken_for_nanoseconds(analyzed):
    with pytest.raises(UserError, match="unknown unit"):
        analyzed("Time(%),Total Time (ticks),Instances,Name\n100.0,3,2,k\n")


def test_the_csv_of_a_gpu_trace_is_a_timeline(analyzed):
    result = analyzed(
        "Start (ns),Duration (ns),CorrId,Bytes (MB),SrcMemKd,DstMemKd,Device,Strm,Name\n"
        "0,600,1,0.006,Pageable,Device,Tesla T4 (0),7,[CUDA memcpy Host-to-Device]\n"
        "900,100,2,,,,Tesla T4 (0),7,k\n"
    )
    assert (totals(result), result.gpu_busy_fraction, result.gpus) == ([("k", 1, 100)], 0.7, ["Tesla T4"])
    assert result.findings[0].id == "transfers" and "10.0 GB/s" in result.findings[0].message


def test_two_processes_in_a_database_keep_their_own_launches(tmp_path):
    work = [(0, 0, 100), (0, 900, 1000), (1, 0, 1000)]
    file = database(
        tmp_path / "odd name?.sqlite",
        StringIds=[{"id": 1, "value": "k"}, {"id": 2, "value": "cudaLaunchKernel_v7000"}],
        CUPTI_ACTIVITY_KIND_KERNEL=[
            {"start": a, "end": b, "deviceId": gpu, "globalPid": gpu << 24, "correlationId": a, "demangledName": 1}
            for gpu, a, b in work
        ],
        CUPTI_ACTIVITY_KIND_RUNTIME=[
            {"start": a, "end": a + 1, "globalTid": (gpu << 24) + 5, "correlationId": a, "nameId": 2}
            for gpu, a, _ in work
        ],
        NVTX_EVENTS=[
            {"start": 0, "end": 50_000, "text": f"{text}, op_id = 3", "globalTid": (gpu << 24) + 5}
            for gpu, text in enumerate(["saving", "forward"])
        ],
    )
    result = analyze(file)
    assert (totals(result), result.gpu_busy_fraction) == ([("k", 3, 1200)], pytest.approx(0.6))
    places = {each.id: each.location for each in result.findings}
    assert (places["gpu_idle"], places["gpu_bound"]) == ('the range "saving"', 'the range "forward"')


def test_a_report_without_nsys_says_what_to_do(analyzed, monkeypatch):
    monkeypatch.setattr(nsys_tool, "find", lambda: None)
    with pytest.raises(UserError, match="nsys export --type sqlite"):
        analyzed(b"NVIDIA Tegra Profiler Report 2025")


@pytest.mark.parametrize("writes", ["nsys-rep", "qdstrm"])
def test_the_nsys_inside_nsight_compute_records_only_once_it_has_made_a_report(tmp_path, monkeypatch, writes):
    nsys = tmp_path / "host" / "target-linux-x64" / "nsys"
    nsys.parent.mkdir(parents=True)
    script = f'#!/bin/sh\nfor word; do case $word in --output=*) f=${{word#*=}}; : >"${{f%.*}}.{writes}";; esac; done'
    for tool in (nsys, tmp_path / "ncu"):
        tool.write_text(script)
        tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert nsys_tool.find() == str(nsys)
    assert nsys_tool.find_recorder() == (str(nsys) if writes == "nsys-rep" else None)


@pytest.mark.skipif(not nsys_tool.find(), reason="nsys is not installed")
def test_the_real_nsys_takes_our_flags_and_exports_its_report(tmp_path):
    report = tmp_path / "run.nsys-rep"
    # Without a GPU nothing calls cudaProfilerStart, so the capture's range is only checked to be accepted.
    command = nsys_tool.profile_command(nsys_tool.find(), report)
    assert subprocess.run([*command, "true"], capture_output=True).returncode == 0
    script = "import time, torch\nwith torch.cuda.nvtx.range('ProfilerStep#1'): time.sleep(0.05)"
    subprocess.run([*(word for word in command if "capture" not in word), sys.executable, "-c", script], check=True)
    result = analyze(report)
    assert (result.kind, result.steps) == ("nsys", 1) and result.step_ns > 5e7


STEADY = program(lambda p: [p.launch(GEMM, 900) for _ in range(10)]).trace()


@pytest.mark.parametrize("clock", [0, 5e6, 1.7e15])
@pytest.mark.parametrize("fault", [{"ts": 0}, {"dur": 5000}, {"dur": 1e15}, {"ts": 4e15}])
def test_one_impossible_kernel_is_left_out_with_a_warning(analyzed, fault, clock):
    events = [each | {"ts": each["ts"] + clock} for each in STEADY["traceEvents"]]
    clean = analyzed(json.dumps(STEADY | {"traceEvents": events}))
    [each for each in events if each["cat"] == "kernel"][3].update(fault)
    found = analyzed(json.dumps(STEADY | {"traceEvents": events}))
    assert (clean.warnings, found.warnings) == ([], ["1 event has no possible start or duration, and is left out."])
    assert (found.kernels[0].calls, found.parts[0].wall_ns) == (clean.kernels[0].calls - 1, clean.parts[0].wall_ns)


@pytest.mark.parametrize("chunk", [64, 2**20])
def test_decimal_commas_in_a_kernels_metadata(analyzed, monkeypatch, chunk):
    monkeypatch.setattr(json_stream, "CHUNK_CHARACTERS", chunk)
    commas = TEXT.replace('"correlation"', '"blocks per SM": 1,939394, "grid": [2,1,1], "correlation"')
    assert commas != TEXT and analyzed(commas) == analyzed(TEXT)


def test_no_gain_is_given_that_no_program_could_have(analyzed):
    idle = program(lambda p: (p.launch(GEMM, 1), p.host("rest", 10**8), p.launch(GEMM, 1))).trace()
    findings = analyzed(json.dumps(idle)).findings
    assert findings[0].share > 0.99 and all((each.max_speedup or 1) <= 1000 for each in findings)
