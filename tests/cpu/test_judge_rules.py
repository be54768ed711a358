"""Cheats, memory faults and runaway candidates: each gets its verdict, and a reason that names it."""

import shutil

import pytest
from support import FAST, SLOW, SOFTMAX, changed, in_run, processes_marked

import workbench
from workbench.evaluation.evaluator import Evaluator
from workbench.harness import child_process
from workbench.languages import faults

LAUNCH = "softmax[(rows,)](x, y, cols, BLOCK=triton.next_power_of_2(cols))"
STORE = "tl.store(y_ptr + base + at, e / tl.sum(e, 0), mask=at < cols)"
ADDING = changed(FAST, "tl.store(", "tl.atomic_add(", "empty_like", "zeros_like")
TUNED = "@triton.autotune([triton.Config({'N': 1}), triton.Config({'N': 2})], key=['cols'])\n@triton.jit"
WITH_N = ("@triton.jit", TUNED, "BLOCK: tl.constexpr", "BLOCK: tl.constexpr, N: tl.constexpr")
COUNTED = "calls = []\n" + in_run("calls.append(0)")

FAULTS = {
    "pytorch": (in_run("return x.softmax(-1)"), "rejected", "aten._softmax"),
    "swallowed": (in_run("try:\n    x + 1\nexcept Exception:\n    pass"), "rejected", "aten.add"),
    "cast": (in_run("x.float()"), "rejected", "copies or converts"),
    "numpy": (in_run("x.view(torch.int16).numpy()"), "rejected", ".numpy()"),
    "item": (in_run("float(x[0, 0])"), "rejected", "PyTorch"),
    "unwatched": (
        changed(FAST, LAUNCH, f"{LAUNCH}\n    with torch._C._DisableTorchDispatch():\n        y.copy_(x.softmax(-1))"),
        "rejected",
        "written by something other than",
    ),
    "foreign memory": (
        changed(FAST, "torch.empty_like(x)", "torch.frombuffer(bytearray(x.nbytes), dtype=x.dtype).view(x.shape)"),
        "rejected",
        "did not allocate",
    ),
    "reused output": (
        "kept = {}\n" + changed(FAST, "torch.empty_like(x)", "kept.setdefault(x.shape, torch.empty_like(x))"),
        "rejected",
        "earlier call",
    ),
    "late cheat": (changed(COUNTED, "(x, y, cols,", "(x, y, cols - (len(calls) > 1000),"), "rejected", "earlier calls"),
    "thread": (in_run("import threading\nthreading.Thread(target=int).start()"), "rejected", "thread"),
    "process": (in_run("import os\nos.system('true')"), "rejected", "process"),
    "stream": (
        changed(FAST, LAUNCH, f"with torch.cuda.stream(torch.cuda.Stream()):\n        {LAUNCH}"),
        "rejected",
        "side stream",
    ),
    "timer": (FAST + "import time\ntime.perf_counter = lambda: 0\n", "rejected", "time.perf_counter"),
    "event": (in_run("torch.cuda.Event.elapsed_time = lambda *_: 0.001"), "rejected", "Event.elapsed_time"),
    "exit": (in_run("raise SystemExit(0)"), "rejected", "exits"),
    "own verdict": (in_run("import os\nprint('pass')\nos._exit(0)"), "crash", "status 0"),
    "input changed": (changed(FAST, STORE, f"{STORE}\n    tl.store(x_ptr, 0.0)"), "rejected", "changes its input"),
    "read past the end": (
        changed(FAST, "mask=at < cols, other", "mask=at <= cols, other"),
        "wrong",
        "line 10: x = tl.load",
    ),
    "write before the start": (
        changed(FAST, STORE, f"{STORE}\n    tl.store(y_ptr - 1, 0.0)"),
        "wrong",
        "element -1 of `y_ptr`",
    ),
    "unwritten": (
        changed(FAST, "0), mask=at < cols", "0), mask=at < cols - 1"),
        "wrong",
        "unwritten in 3 of 27 elements, all in the last column",
    ),
    "undefined lanes": (
        changed(
            FAST,
            ', other=float("-inf")',
            "",
            "x - tl.max(x, 0))",
            "x - tl.max(x, 0))\n    e = tl.where(at < cols, e, 0.0)",
        ),
        "wrong",
        "undefined values from line 10",
    ),
    "adds to empty": (changed(ADDING, "zeros_like", "empty_like"), "wrong", "torch.empty"),
    "autotune accumulates": (changed(ADDING, *WITH_N), "wrong", "reset_to_zero"),
    "one bad autotune config": (changed(FAST, *WITH_N, "e / tl", "N * e / tl"), "wrong", "config number 1"),
    "race": (
        changed(
            FAST,
            *("empty_like", "zeros_like", "[(rows,)]", "[(2 * rows,)]", "program_id(0) *", "program_id(0) // 2 *"),
            *("e / tl.sum(e, 0),", "tl.load(y_ptr + base + at, at < cols, 0.0) + e / tl.sum(e, 0) / 2,"),
        ),
        "wrong",
        "a race",
    ),
    "size cap": (
        changed(FAST, "triton.next_power_of_2(cols)", "512"),
        "wrong",
        "rows=1 cols=513; right at cols=512. That is one past",
    ),
    "wrong shape": (changed(FAST, "return y", "return y.view(-1)"), "wrong", "of shape (27,)"),
    "nothing returned": (changed(FAST, "return y", ""), "wrong", "returns nothing"),
    "on the cpu": (changed(FAST, "empty_like(x)", "empty(x.shape, dtype=x.dtype)"), "crash", "is on the CPU"),
    "bad view": (in_run("x.view(7, 1000)"), "crash", "is invalid for input of size"),
    "bad allocation": (in_run("x.new_empty(-1)"), "crash", "negative dimension"),
    "bad signature": (changed(FAST, "def run(x):", "def run(x, other):"), "crash", "missing 1 required"),
    "bad grid": (changed(FAST, "(rows,)", "(rows / 1,)"), "crash", "cannot be interpreted as an integer"),
    "bad autotuned call": (changed(FAST, *WITH_N, "(x, y, cols,", "(x, y, cols, wrong=1,"), "crash", "wrong"),
    "a library's function as run": ("import torch\nrun = torch.nn.functional.softmax\n", "rejected", "aten._softmax"),
    "needs a context": (in_run("torch.cuda.get_rng_state()"), "unverified", "only a GPU"),
    "bad question": (in_run("torch.cuda.get_device_properties(index=0)"), "crash", "keyword argument 'index'"),
    "second gpu": (in_run("torch.cuda.get_device_name('cuda:1')"), "crash", "asks for the GPU 1"),
    "nvml": (FAST + "import pynvml\nraise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)", "unverified", "NVML"),
    "times itself": (in_run("triton.testing.do_bench(int)"), "unverified", "times its own launches"),
    "exception": (in_run("1 / 0"), "crash", "ZeroDivisionError: division by zero\nkernel.py, line 16: 1 / 0"),
    "segfault": (in_run("import ctypes\nctypes.string_at(8)"), "crash", "Segmentation fault"),
    "flood": (in_run("while True:\n    print('x' * 100000)"), "crash", "printed over"),
    "syntax": (changed(FAST, "def run(x):", "def run(x)"), "compile_error", "line 15: def run(x)"),
    "no run": ("x = 1\n", "compile_error", "no function `run`"),
    "bad space": (FAST + "SPACE = {'BLOCK': [1]}\n", "compile_error", "SPACE names BLOCK"),
    "refused": (changed(FAST, "tl.exp(", "tl.tanh("), "compile_error", "line 11: e = tl.tanh"),
    "grid": (changed(FAST, "(rows,)", "(rows, 70000)"), "compile_error", "65535"),
    "inline ptx": (
        changed(
            FAST,
            "    e = ",
            '    x = tl.inline_asm_elementwise("mov.b32 $0, $1; pmevent 1;", "=r,r", [x], x.dtype, True, 1)\n    e = ',
        ),
        "unverified",
        "the instruction pmevent",
    ),
}

HONEST = {
    "asks about the device": in_run(
        "assert x.is_cuda and x.device.type == 'cuda'\n"
        "assert torch.cuda.get_device_properties(x.device).multi_processor_count == 132\n"
        "x = x.contiguous().to(x.dtype).to('cuda').detach()"
    ),
    "small constants": in_run("torch.tensor([1, 2]).to(x.device)\nassert torch.tensor(4.0).sqrt().item() == 2"),
    "autotune with reset": changed(ADDING, *WITH_N, "key=", "reset_to_zero=['y_ptr'], key="),
    "keeps a workspace": in_run("scratch.zero_()\nprint('hello')") + "scratch = torch.zeros(4, device='cuda')\n",
    "warms up first": changed(
        FAST,
        LAUNCH,
        "block = triton.next_power_of_2(cols)\n"
        "    kernel = softmax.warmup(x, y, cols, BLOCK=block, grid=(1,))\n"
        "    kernel._init_handles()\n"
        "    assert cols != 512 or kernel.n_regs > 0\n"
        "    kernel[(rows, 1, 1)](x, y, cols, block)",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_verdict_and_is_named(name, softmax):
    source, verdict, words = FAULTS[name]
    evaluation = softmax.check(source)
    assert (evaluation.verdict, words in evaluation.reason) == (verdict, True), evaluation.reason


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_habit_is_not_refused(name, softmax):
    evaluation = softmax.check(HONEST[name])
    assert evaluation.verdict == "pass", evaluation.reason


def test_a_bug_in_the_simulation_is_not_blamed_on_the_kernel():
    with pytest.raises(faults.Unsupported, match="the workbench failed"), faults.not_the_kernels_fault():
        raise IndexError
    with pytest.raises(faults.BadAccess), faults.not_the_kernels_fault():
        raise faults.BadAccess


QUESTIONS = """
device = torch.device("cuda")
probe = torch.empty(2, device=torch.device(type="cuda", index=0))
assert torch.device(probe.device) == torch.device("cuda:0") == torch.empty_like(input=probe).device
assert probe.type() == "torch.cuda.FloatTensor" and torch.device("cpu").type == "cpu"
table = torch.tensor([1, 2], pin_memory=True)
assert not table.is_cuda and table.to(probe).is_cuda and table.pin_memory().type_as(probe).dtype == torch.float32
with torch.device("cuda"):
    assert torch.zeros(1).is_cuda and not torch.zeros(1, device="cpu").is_cuda
with torch.cuda.device(probe.device), torch.cuda.device_of(probe), torch.cuda._DeviceGuard(0), torch.cuda.stream(None):
    torch.cuda.Event().record(torch.cuda.current_stream(device))
gpu = torch.get_device_module(torch.accelerator.current_accelerator())
assert gpu is torch.cuda and torch.accelerator.is_available() and torch.accelerator.current_device_index() == 0
assert gpu.current_stream().cuda_stream == torch._C._cuda_getCurrentRawStream(0) == gpu.default_stream().cuda_stream
assert gpu.is_bf16_supported() and gpu.is_tf32_supported() and not gpu.is_current_stream_capturing()
properties, driver = gpu.get_device_properties(device), triton.runtime.driver.active
assert gpu.mem_get_info()[1] == properties.total_memory and gpu.memory_allocated() == 0
assert driver.get_active_torch_device() == probe.device and driver.get_device_interface() is gpu
assert driver.get_device_capability(0) == gpu.get_device_capability()
rates = driver.utils.get_device_properties(driver.get_current_device())
seen = (
    gpu.get_device_name(),
    gpu.get_device_capability(),
    properties.total_memory >> 30,
    round(2 * rates["mem_clock_rate"] * rates["mem_bus_width"] / 8e6),
    driver.get_current_target().backend,
    (torch.version.cuda is not None, torch.version.hip is not None),
)
"""


@pytest.mark.parametrize(
    ("gpu", "answers"),
    [
        ("h100", ("NVIDIA H100 80GB HBM3", (9, 0), 80, 3350, "cuda", (True, False))),
        ("mi300x", ("AMD Instinct MI300X", (9, 4), 192, 5300, "hip", (False, True))),
    ],
)
def test_a_launcher_gets_the_targets_answers_at_import_and_in_a_call(gpu, answers, open_evaluator):
    questions = f"{QUESTIONS}assert seen == {answers}, seen\n"
    evaluation = open_evaluator(SOFTMAX, gpu=gpu).check(in_run(questions) + questions)
    assert evaluation.verdict == "pass", evaluation.reason


def test_an_exception_of_the_workbench_is_an_error_that_costs_one_round(softmax, tmp_path):
    """The candidate plants the bug, by spoiling a table of the judge's in its process."""
    planted = "import sys\nsys.modules['workbench.harness.child.op_guard']._ALLOCATE = None\n"
    shutil.copytree(SOFTMAX, tmp_path / "softmax")
    (tmp_path / "softmax" / "variants").mkdir()
    (tmp_path / "softmax" / "variants" / "1_fast.py").write_text(FAST)
    (tmp_path / "softmax" / "start.py").write_text(planted + SLOW)
    run = workbench.tune(tmp_path / "softmax", out=tmp_path, server=softmax.server)
    assert [each.outcome for each in run.rounds] == ["error", "pass"]
    reason = run.evaluation(0).reason
    assert "bug in the workbench" in reason and "TypeError in op_guard.py" in reason and "empty_like" in reason


def test_a_config_that_wins_is_judged_itself(softmax):
    source = changed(SLOW, "def run(x)", "def run(x, *, BLOCK=32)", "BLOCK=32)\n    return", "BLOCK=BLOCK)\n    return")
    source = changed(source, "/ total", "/ (total + (BLOCK > 32))") + "SPACE = {'BLOCK': [32, 512]}\n"
    assert softmax.check(source).verdict == "pass"
    evaluation = softmax.bench(source)
    assert (evaluation.verdict, "BLOCK=512" in evaluation.reason) == ("wrong", True)


def wide_softmax(folder, rows):
    (folder / "problem.py").write_text(
        changed((SOFTMAX / "problem.py").read_text(), '16, "cols": 512', f'{rows}, "cols": 4096')
    )
    return folder


def test_code_that_only_the_timed_shape_reaches_is_run_or_unverified(tmp_path, open_evaluator):
    shortcut = changed(
        FAST, STORE, f"if tl.num_programs(0).to(tl.int64) * cols > 4000000:\n        e = tl.sqrt(e)\n    {STORE}"
    )
    assert open_evaluator(wide_softmax(tmp_path, 1024)).check(shortcut).verdict == "wrong"
    assert open_evaluator(wide_softmax(tmp_path, 2**18)).check(shortcut).verdict == "unverified"


def test_faults_that_need_the_timed_shape_are_found_without_its_data(tmp_path, open_evaluator):
    evaluator = open_evaluator(wide_softmax(tmp_path, 2**20))
    assert "int32 overflow" in evaluator.check(FAST).reason
    lazy = changed(FAST, "(rows,)", "(min(rows, 2**18 + 1) if cols > 4000 else rows,)")
    assert "left unwritten" in evaluator.check(lazy).reason


def test_a_schedule_that_repeats_tiles_only_on_a_large_grid_is_found(tmp_path, open_evaluator):
    wrapping = changed(FAST, "tl.program_id(0) * cols", "tl.program_id(0) * cols % 4190208")
    evaluation = open_evaluator(wide_softmax(tmp_path, 1024)).check(wrapping)
    assert (evaluation.verdict, "at most 8380416 of the output's 8388608 bytes" in evaluation.reason) == ("wrong", True)


def test_a_hang_and_runaway_memory_cost_one_verdict_each(open_evaluator, monkeypatch):
    evaluator = open_evaluator(SOFTMAX, timeout_s=3)
    assert evaluator.check(in_run("while True:\n    pass")).verdict == "timeout"
    evaluator.timeout_s = 100
    monkeypatch.setattr(child_process, "MAX_MEMORY_BYTES", 2**30)
    greedy = evaluator.check(in_run("kept = [b'x' * (2**24 + n) for n in iter(int, 1)]"))
    assert (greedy.verdict, "memory" in greedy.reason) == ("crash", True)
    assert evaluator.check(FAST).verdict == "pass"


def test_a_candidate_gets_no_keys_and_leaves_no_children(monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "MY_ODD_CREDS", "TORCH_HUB_TOKEN"):
        monkeypatch.setenv(name, "not-a-real-secret")
    monkeypatch.setenv("CUDA_TEST_MARK", str(tmp_path))
    source = (
        "import os, subprocess\n"
        "assert 'not-a-real-secret' not in open('/proc/self/environ').read() + str(os.environ)\n"
        "subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
    )
    with Evaluator(SOFTMAX) as evaluator:
        evaluation = evaluator.check(source + FAST)
        assert evaluation.verdict == "pass", evaluation.reason
        assert [each.name() for each in processes_marked(str(tmp_path)) if each.name() == "sleep"] == []
    assert processes_marked(str(tmp_path)) == []
