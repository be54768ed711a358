"""`inspect`: the compiler's stages with the candidate's lines, the costliest lines, and findings that name lines."""

import re

import pytest
from support import FAST, IMPORTS, ROOT, SHARED, SLOW, SOFTMAX, changed, cli, needs_shared, write_problem

from workbench.costmodel import findings
from workbench.records import Finding

PACKED = f"""{IMPORTS}

@triton.jit
def product(x_ptr, q_ptr, y_ptr, k):
    rows, cols = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 16)
    acc = tl.zeros([64, 16], tl.float32)
    for start in range(0, k, 128):
        words = tl.load(q_ptr + rows[:, None] * (k // 8) + start // 8 + tl.arange(0, 16)[None, :])
        x = tl.load(x_ptr + (start + tl.arange(0, 128))[:, None] * 16 + cols[None, :])
        unpacked = ((words[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15).to(tl.float16)
        acc = tl.dot(tl.reshape(unpacked, [64, 128]), x, acc)
    tl.store(y_ptr + rows[:, None] * 16 + cols[None, :], acc)


def run(x, q):
    y = x.new_empty((len(q), 16))
    product[(len(q) // 64,)](x, q, y, len(x))
    return y
"""


def line_of(source, words):
    return next(number for number, line in enumerate(source.splitlines(), 1) if words in line)


def test_unpacking_and_a_trip_through_shared_memory_are_named_by_line(tmp_path, open_evaluator):
    folder = write_problem(
        tmp_path,
        "lambda x, q: torch.stack([(q >> s) & 15 for s in range(0, 32, 4)], -1).flatten(1).to(x.dtype) @ x",
        "lambda n, k, dtype, device: (torch.randn(k, 16, dtype=dtype, device=device), "
        "torch.randint(2**31 - 1, (n, k // 8), dtype=torch.int32, device=device))",
        shapes=[{"n": 16896, "k": 4096}],
        dtype="torch.float16",
    )
    with open_evaluator(folder) as evaluator:
        compiled = evaluator.inspect(PACKED, ir="ttgir", hot_only=True)
    found, unpacks, multiplies = {e.id: e for e in compiled.findings}, line_of(PACKED, ">>"), line_of(PACKED, "tl.dot")
    # Triton 3.6 converts the tile's layout and keeps it in registers. Later ones hand it over in shared memory.
    moved, word = ("shared_round_trip", "reshape") if "local_alloc" in compiled.ir else ("layout_conversion", "layout")
    assert (found["unpacking"].lines, found[moved].lines) == ([unpacks], [multiplies])
    assert f"See line {unpacks}." in found["unpacking"].message and word in found[moved].advice
    assert not re.search("Fuse|exp2|reciprocal", " ".join(each.advice for each in compiled.findings))
    assert (compiled.lines[0].line, compiled.lines[0].why[:9]) == (unpacks, "unpacking")
    assert "#ttg.nvidia_mma<" in compiled.ir and "tt.func" not in compiled.ir and 0 < compiled.unexplained < 1


@pytest.mark.parametrize(("ir", "load"), [("ttgir", "tt.load"), ("ptx", "ld.global"), ("sass", "LDG")])
def test_each_stage_has_the_candidates_lines_and_no_path(softmax, ir, load):
    whole, hot = (softmax.inspect(SLOW, ir=ir, hot_only=hot_only).ir for hot_only in (False, True))
    loads = [
        {int(re.search(r"// line (\d+)", row)[1]) for row in text.splitlines() if load in row.partition("//")[0]}
        for text in (whole, hot)
    ]
    assert loads == [{13, 19}, {13}] and "// line 13: x = tl.load(" in whole and not re.search(r"/tmp|\.py\b", whole)


def test_cuda_and_amd_have_lines_too(softmax, open_evaluator):
    source = (ROOT / "kernels" / "softmax" / "start_cuda.py").read_text()
    compiled = softmax.inspect(source, ir="ttgir")
    assert compiled.lines[0].code == source.splitlines()[compiled.lines[0].line - 1].strip()
    assert compiled.ir == "" and "have no ttgir" in compiled.warnings[-1]
    with open_evaluator(SOFTMAX, gpu="mi300x") as evaluator:
        assert re.search(r"_load_\w+ .*// line 13", evaluator.inspect(SLOW, ir="sass").ir)


def test_a_kernel_that_is_wrong_still_has_its_code_and_one_that_does_not_compile_has_a_reason(softmax, tmp_path):
    stray = softmax.inspect(changed(FAST, "tl.store(y_ptr + ", "tl.store(y_ptr + 99999 + "), ir="sass")
    assert stray.verdict is None and "STG" in stray.ir and "would fail" in stray.warnings[0]
    (tmp_path / "k.py").write_text(changed(FAST, "tl.exp(", "tl.expo("))
    result = cli("inspect", SOFTMAX, tmp_path / "k.py", "--json")
    assert (result.returncode, result.data["verdict"], "k.py, line" in result.data["reason"]) == (
        1,
        "compile_error",
        True,
    )
    assert "Use ttgir, ptx, sass" in cli("inspect", SOFTMAX, tmp_path / "k.py", "--ir", "llvm").stderr


def test_lines_are_ranked_and_share_at_most_the_whole(softmax):
    shares = [each.share for each in softmax.bench(SLOW).lines]
    assert shares == sorted(shares, reverse=True) and 0.8 < sum(shares) <= 1


def test_what_the_findings_leave_unexplained():
    half = Finding(id="latency", message="", advice="", share=0.5)
    assert [findings.unexplained([half] * count, 0.2) for count in range(4)] == [1, 0.375, 0.062, 0]
    assert findings.unexplained([half], 1.2) is None


@needs_shared
def test_the_fields_split_k_kernel():
    folder = SHARED / "cases" / "w4a16"
    found = {each["id"]: each for each in cli("bench", folder, folder / "split_k.py", "--json").data["findings"]}
    assert (found["unpacking"]["lines"], found["shared_round_trip"]["lines"]) == ([18], [19])
    assert "partial results" in found["extra_traffic"]["advice"]
