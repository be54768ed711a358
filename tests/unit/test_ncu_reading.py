import csv
import gzip
import io
import random
from contextlib import suppress

import pytest
from support import ROOT

from workbench.errors import UserError
from workbench.profiling import quantities
from workbench.profiling.ncu import metrics, reading
from workbench.profiling.ncu.analysis import analyze, analyze_text

FIXTURES = ROOT / "tests" / "fixtures" / "ncu"
RAW, DETAILS, LOG = ((FIXTURES / name).read_text() for name in ("loop_profile.csv", "details.csv", "log.txt"))
LOCALES = [("", "."), (",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("\u00a0", ","), ("'", "."), ("", ",")]


def table(rows, **style):
    text = io.StringIO()
    csv.writer(text, **{"quoting": csv.QUOTE_ALL, **style}).writerows(rows)
    return text.getvalue()


def one_duration(text, unit):
    return table([["ID", "Kernel Name", metrics.DURATION], ["", "", unit], ["0", "k", text]])


def test_the_details_page_becomes_base_units():
    frame = reading.read_text(DETAILS)
    first = frame[frame["launch"] == 0].set_index("metric")
    assert first.loc[metrics.DURATION, ["value", "unit"]].tolist() == [1_250_500, "ns"]
    assert first.loc[metrics.DRAM_RATE, ["value", "unit"]].tolist() == [1.6e12, "byte/s"]
    assert first.loc[metrics.MEMORY_BUSY, "value"] == 80
    assert first.loc[metrics.IDEAL_SECTORS, "value"] == 1000
    assert metrics.L2_HITS not in first.index
    (kernel,) = analyze_text(DETAILS).kernels
    assert (kernel.name, kernel.calls, kernel.duration_ns) == ("scale(float *, int)", 2, 2_500_500)


def test_the_text_log_of_old_and_new_versions():
    new, old = analyze_text(LOG).kernels
    assert (new.name, new.duration_ns, old.name, old.duration_ns) == (
        "void tiles<(int)4>(float *)",
        2_500_000,
        "old_style(float*)",
        12_500,
    )
    assert old.findings[0].id == "compute_bound"
    assert "60% of their cycles" in new.findings[0].message and "barrier" in new.findings[0].message
    # 50.18 Kbyte is 49 KiB, of which two fit exactly.
    assert (new.occupancy.blocks, new.occupancy.limit) == (2, "shared memory")


@pytest.mark.parametrize("text", [RAW, DETAILS, LOG], ids=["raw", "details", "log"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: f'caf\xe9 "1,2\n\x1b[1mrunning\x1b[0m\n{text}\n==PROF== Report: x\n1,2\n'.encode("cp1252"),
    ],
)
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, text, save):
    (tmp_path / "profile").write_bytes(save(text))
    assert analyze(tmp_path / "profile") == analyze_text(text)


@pytest.mark.parametrize("text", [RAW, DETAILS, LOG], ids=["raw", "details", "log"])
def test_joined_files_add_up(text):
    once, twice = analyze_text(text).kernels[0], analyze_text(text + text).kernels[0]
    assert (twice.calls, twice.duration_ns) == (2 * once.calls, 2 * once.duration_ns)


def test_a_summary_counts_its_invocations():
    header = ["Kernel Name", "Invocations", "Metric Name", "Metric Unit", "Minimum", "Maximum", "Average"]
    (kernel,) = analyze_text(table([header, ["k", "4", "Duration", "us", "1.00", "9.00", "2.50"]])).kernels
    assert (kernel.calls, kernel.duration_ns) == (4, 10_000)


def test_a_launch_with_no_metric_that_is_read_is_still_a_call():
    result = analyze_text(table([["ID", "Kernel Name", "lts__t_bytes.sum"], ["", "", "byte"], ["0", "k", "1"]]))
    assert [(kernel.calls, kernel.duration_ns, kernel.counters) for kernel in result.kernels] == [(1, None, {})]


def test_units_in_the_headings():
    text = table([["ID", "Demangled Name", f"{metrics.DURATION} [us]"], ["0", "k", "2.5"], ["1", "k", "1.5"]])
    assert analyze_text(text).kernels[0].duration_ns == 4000


@pytest.mark.parametrize("seed", range(40))
def test_any_locale_scale_and_layout_gives_the_same_durations(seed):
    draw = random.Random(seed)
    group, mark = draw.choice(LOCALES)
    unit, factor = draw.choice([("ns", 1), ("nsecond", 1), ("us", 1e3), ("\u00b5s", 1e3), ("msecond", 1e6), ("s", 1e9)])
    names = ["a<int, 2>(float *)", 'say "b"; c', "[bold]c[/bold]"]
    calls = [(draw.choice(names), draw.randrange(1, 10 ** draw.randint(2, 9)) / 100) for _ in range(draw.randint(1, 9))]
    printed = [(name, f"{value:,.2f}".translate({ord(","): group, ord("."): mark})) for name, value in calls]
    if draw.random() < 0.5:
        rows = [["ID", "Kernel Name", metrics.DURATION], ["", "", unit]]
        rows += [[str(number), name, text] for number, (name, text) in enumerate(printed)]
    else:
        rows = [["ID", "Kernel Name", "Metric Name", "Metric Unit", "Metric Value"]]
        rows += [[str(number), name, "Duration", unit, text] for number, (name, text) in enumerate(printed)]
    order = draw.sample(range(len(rows[0])), len(rows[0]))
    style = {"delimiter": draw.choice(",;\t"), "quoting": draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    kernels = analyze_text(table([[row[place] for place in order] for row in rows], **style)).kernels
    assert {kernel.name: kernel.duration_ns for kernel in kernels} == {
        name: pytest.approx(factor * sum(value for other, value in calls if other == name), abs=1) for name, _ in calls
    }


@pytest.mark.parametrize(
    ("text", "unit", "duration_ns"),
    [
        ("4,812", "ns", 4812),
        ("4.812", "ns", 4812),
        ("0,125", "us", 125),
        ("12,34,567", "ns", 1234567),
        ("n/a", "", None),
    ],
)
def test_lone_numbers(text, unit, duration_ns):
    rows = [["ID", "Kernel Name", metrics.DURATION, metrics.SM_BUSY], ["", "", unit, "%"], ["0", "k", text, "5"]]
    assert analyze_text(table(rows)).kernels[0].duration_ns == duration_ns


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("cycle/nsecond", ("cycle/s", 1e9)), ("Mhz", ("cycle/s", 1e6)), ("Kbyte/block", ("byte/block", 1e3))],
)
def test_scaled_units(unit, expected):
    assert quantities.base_unit(unit) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (one_duration("1.234", "us"), r'line 3 gives .* "1.234", and nothing in the file shows'),
        (one_duration("1.5", "us") + '"1","k","1,5"\n', "mixes decimal marks"),
        (one_duration("05-Jan", "us"), "not a number"),
        (one_duration("-5", "us"), "cannot be"),
        (one_duration("5", "ticks"), "unknown unit"),
        (one_duration("5", ""), "no unit"),
        (one_duration("5", "us") + '"0","k","5"\n', "repeats an earlier launch"),
        (one_duration("5", "us") + "1,k,1,250\n", "lost its quotes"),
        (RAW[:-40], "truncated"),
        (RAW[:300], "truncated"),
        (DETAILS[: DETAILS.index('50.50"')], "truncated"),
        (LOG[: LOG.index("50.18")], "truncated"),
        ("==PROF== Connected to process 1\n==ERROR== ERR_NVGPUCTRPERM - no\n", "SYS_ADMIN"),
        ("==PROF== Report: out.ncu-rep\n", "out.ncu-rep. Give that file"),
        ('{"traceEvents": []}', "PyTorch"),
        ("Time (%),Total Time (ns),Instances,Name\n", "Nsight Systems"),
        ("a,b\n1,2\n", "not the output of Nsight Compute"),
        ("", "empty"),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_a_bad_file_names_the_cause(text, cause):
    with pytest.raises(UserError, match=cause):
        analyze_text(text)


@pytest.mark.parametrize("text", [RAW, DETAILS, LOG], ids=["raw", "details", "log"])
def test_a_cut_never_changes_a_value(text):
    def values(text):
        return set(reading.read_text(text)[["launch", "metric", "value"]].itertuples(index=False))

    whole, draw = values(text), random.Random(0)
    for end in draw.sample(range(len(text)), 40):
        with suppress(UserError):
            assert values(text[:end]) <= whole


@pytest.mark.parametrize("text", [RAW, DETAILS, LOG], ids=["raw", "details", "log"])
def test_damage_gives_a_result_or_a_message(text):
    draw, outcomes = random.Random(0), set()
    for _ in range(30):
        start = draw.randrange(len(text))
        damaged = text[:start] + draw.choice(['"', ",", "\n", "0", "", "\0", "-"]) + text[start + draw.randrange(30) :]
        try:
            outcomes.add(bool(analyze_text(damaged).kernels))
        except UserError as error:
            outcomes.add("\n" not in str(error))
    assert outcomes == {True}


def test_a_report_with_no_reader_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "a.ncu-rep").write_bytes(b"NVR\0\2\0\0\0\x08\7")
    monkeypatch.setattr(reading, "find_spec", lambda name: None)
    monkeypatch.setattr(reading.tool, "find", lambda: None)
    with pytest.raises(UserError, match="pip install ncu-report"):
        analyze(tmp_path / "a.ncu-rep")
