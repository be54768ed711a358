import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from support import FIXTURES, SHARED, needs_shared

from workbench.errors import UserError
from workbench.profiling.ncu import metrics, source_counters, tool
from workbench.profiling.ncu.analysis import analyze_text

PROFILE = FIXTURES / "ncu" / "loop_profile.csv"
NCU = shutil.which("ncu")
CHIPS = {75: "tu104", 80: "ga100", 86: "ga102", 89: "ad102", 90: "gh100", 100: "gb100", 120: "gb202"}
needs_ncu = pytest.mark.skipif(NCU is None, reason="ncu is not on PATH")


def stand_in(folder, body):
    path = folder / "ncu"
    path.write_text(f"#!{sys.executable}\nimport os, sys, time\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_find_looks_on_path_and_then_in_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert tool.find() is None
    (tmp_path / "bin").mkdir()
    assert stand_in(tmp_path / "bin", "") == tool.find()
    assert stand_in(tmp_path, "") == tool.find()


def test_the_command_leaves_the_clocks_alone_and_waits_for_the_range():
    command = " ".join(tool.profile_command("ncu", 90, Path("100%p/r.ncu-rep")))
    assert "--clock-control none" in command and "--profile-from-start off" in command
    assert "--export 100%%p/r.ncu-rep" in command and "--kernel" not in command


def test_the_export_names_no_host_user_or_path(tmp_path):
    printed = PROFILE.read_text().replace("127.0.0.1", "anns-box").replace("python3", "/home/ann/python3")
    printed = "==WARNING== /home/ann\n" + printed.replace("strided_rows", "k<lambda at /home/ann/k.cu>")
    body = f"assert os.environ['LC_ALL'] == 'C' and 'base' in sys.argv\nprint({printed!r})"
    text = tool.export_csv(stand_in(tmp_path, body), tmp_path / "r.ncu-rep")
    assert "ann" not in text
    assert analyze_text(text).kernels[0].counters == analyze_text(PROFILE.read_text()).kernels[0].counters


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("print('==ERROR== Failed to load /home/ann/r.ncu-rep'); sys.exit(1)", "Failed to load r.ncu-rep"),
        ("", "printed nothing"),
        ("time.sleep(30)", "did not export the report in"),
    ],
)
def test_a_failed_export_names_the_cause(tmp_path, monkeypatch, body, cause):
    monkeypatch.setattr(tool, "EXPORT_TIMEOUT_S", 0.2 if "sleep" in body else 60)
    with pytest.raises(UserError, match=cause):
        tool.export_csv(stand_in(tmp_path, body), tmp_path / "r.ncu-rep")


@pytest.mark.parametrize(
    ("output", "remedy"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission\n==WARNING== No kernels were profiled.", "SYS_ADMIN"),
        ("==ERROR== Profiling failed because a driver resource was unavailable.", "dcgmi"),
        ("==ERROR== Failed to find metric regex:^x", "2025.3"),
        ("==ERROR== The application returned an error code (1).", "without ncu"),
        ("==WARNING== No kernels were profiled.", "profiled range"),
        ("==ERROR== Odd\n==ERROR== at /home/ann/x.py", "(Odd at x.py)"),
    ],
)
def test_a_failure_costs_one_line(output, remedy):
    line = tool.explain_failure(output)
    assert remedy in line and "\n" not in line


def ask_ncu(*words):
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


@cache
def collection(name):
    """What ncu lists apart from the hardware's counters, by chip."""
    listed = ask_ncu(NCU, "--chips", ",".join(CHIPS.values()), "--query-metrics-collection", name)
    return {part.split()[0]: part for part in re.split(r"(?m)^Chips? ", listed)[1:]}


@needs_ncu
@pytest.mark.parametrize("arch", CHIPS)
def test_the_chip_has_every_metric(arch):
    wanted, query = metrics.to_collect(arch), [NCU, "--chips", CHIPS[arch]]
    counters = ",".join({name.partition(".")[0] for name in wanted if "." in name})
    listed = ask_ncu(*query, "--query-metrics-mode", "suffix", "--metrics", counters)
    listed += "".join(collection(name)[CHIPS[arch]] for name in ("launch", "occupancy", "source"))
    assert set(wanted) - set(re.findall(r"(?m)^(\S+) +(?:Counter|Ratio|Throughput)", listed)) == set()


@needs_ncu
def test_ncu_takes_every_flag(tmp_path):
    ncu, *flags = tool.profile_command(NCU, 90, tmp_path / "r.ncu-rep")
    program = [sys.executable, "-c", "print('the program ran')"]
    # Without a GPU, ncu stops at the driver, which it looks for after it has parsed its options.
    parsed = re.compile("the program ran|CUDA driver")
    assert parsed.search(ask_ncu(ncu, *flags, *program))
    assert not parsed.search(ask_ncu(ncu, "--no-such-flag", *flags, *program))
    assert not parsed.search(ask_ncu(ncu, *["sometimes" if flag == "none" else flag for flag in flags], *program))


def sampled_page(*launches):
    stall = "smsp__pcsamp_warps_issue_stalled_"
    headings = ["Kernel Name", metrics.DURATION, "inst_executed", f"{stall}barrier", f"{stall}long_scoreboard"]
    return [[*headings, f"{stall}barrier_not_issued"], [""] * 6, *launches]


def test_warp_samples_go_to_the_lines_of_their_addresses():
    ran = "3 (0x7f00: 1; 0x7f10: 1; 0x7f20: 1)"
    ours = [
        "void ns::k<(int)2>(float *)",
        "3,000",
        ran,
        "1,000 (0x7f10: 1,000)",
        "3000 (0x7f20: 3000)",
        "9 (0x7f10: 9)",
    ]
    first, second = source_counters.read(sampled_page(ours, ["other", "1000", ran, "0", "0", "0"]))
    assert (first.name, first.share, second.share, list(second.by_line({0: 5}))) == ("k", 0.75, 0.25, [])
    found = {line: (share, why) for line, share, why in first.by_line({0x00: 5, 0x10: 7, 0x20: 9})}
    assert {line: share for line, (share, _) in found.items()} == {7: 0.1875, 9: 0.5625}
    assert found[9][1] == "waiting for loads from global or local memory (long_scoreboard)"


@needs_shared
@pytest.mark.skipif(not tool.find(), reason="ncu is not installed")
def test_real_reports_samples_lie_on_their_instructions():
    for report in (SHARED / "profiles" / "ncu").glob("*_full.ncu-rep"):
        launches = source_counters.read(tool.export_instances(tool.find(), report))
        assert sum(each.share for each in launches) == pytest.approx(1) and any(each.samples for each in launches)
        assert all(offset % 16 == 0 and offset < 16 * e.instructions for e in launches for offset, _ in e.samples)
