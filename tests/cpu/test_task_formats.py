"""GPU MODE's folders, and FlashInfer-Bench and SOL-ExecBench definitions, on small tasks of our own."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from sources import DEFINITION, INPUTS, TWICE, write_definition
from support import FIXTURES, changed, cli

import workbench
from workbench.errors import UserError
from workbench.problems.load import load_file
from workbench.problems.locate import locate, problems_in, read_candidate

SCALE = FIXTURES / "gpumode" / "scale"
CUSTOM_KERNEL = f"""{TWICE}
from task import input_t

def custom_kernel(data: input_t):
    x, options, output = data
    return twice(-x if options["negate"] else x, output)
"""


def write_solution(file, sources, **spec):
    files = [{"path": path, "content": text} for path, text in sources.items()]
    file.write_text(
        json.dumps({"spec": {"language": "triton", "entry_point": "main.py::double"} | spec, "sources": files})
    )
    return read_candidate(file)


def test_a_gpu_mode_task_has_its_listed_sizes_and_no_others():
    problem = load_file(locate(SCALE))
    assert problem.shapes == [{"size": 2**26, "negate": 1}] and problem.fixed == ["size", "negate"]
    assert (len(problem.check_shapes), problem.buffers, problem.allow) == (2, [2], ["torch"])
    assert problems_in(SCALE.parent) == [SCALE] and not problems_in(SCALE)


def test_gpu_mode_solutions_are_judged_in_their_own_form(open_evaluator):
    evaluator = open_evaluator(SCALE)
    assert evaluator.check(CUSTOM_KERNEL).verdict == "pass"
    assert (
        evaluator.check(changed(CUSTOM_KERNEL, "triton.cdiv(x.numel(), 1024)", "max(x.numel() // 1024, 1)")).verdict
        == "wrong"
    )
    compiled = evaluator.check(f"{CUSTOM_KERNEL}\ncustom_kernel = torch.compile(custom_kernel, mode='reduce-overhead')")
    assert compiled.verdict == "pass" and "runs eagerly" in compiled.warnings[0], compiled.reason
    assert "fills argument 2" in evaluator.check(changed(CUSTOM_KERNEL, "tl.store", "tl.atomic_add")).reason
    for foreign, name in (
        ("import cutlass.cute as cute", "CuTe DSL"),
        ("torch.utils.cpp_extension.load_inline()", "load_inline"),
    ):
        result = evaluator.check(f"{CUSTOM_KERNEL}\n{foreign}")
        assert result.verdict == "unverified" and name in result.reason


def test_a_gpu_mode_run_stands_alone_and_exports_a_submission(tmp_path):
    shutil.copytree(SCALE.parent, tmp_path / "tasks")
    (tmp_path / "start.py").write_text(
        f"{TWICE}\ndef run(x, negate, output):\n    return twice(-x if negate else x, output)\n"
    )
    run = cli("tune", tmp_path / "tasks" / "scale", "--start", tmp_path / "start.py", "--out", tmp_path, "--json").data[
        "run"
    ]
    shutil.rmtree(tmp_path / "tasks")
    file = cli("export", run, "--format", "gpumode", "--out", tmp_path, "--json").data["path"]
    assert file.endswith("scale.py") and cli("check", f"{run}/problem", file, "--json").data["verdict"] == "pass"
    assert (
        "is not a run of a KernelBench task" in cli("export", run, "--format", "kernelbench", "--out", tmp_path).stderr
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_definition_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    clean, saved = write_definition(tmp_path / "a"), write_definition(tmp_path / "b", encoding, newline)
    assert locate(saved / "definition.json") == locate(clean)
    problem = load_file(locate(saved))
    assert (problem.shapes, problem.fixed) == ([{"rows": 7, "half": 32}, {"rows": 256, "half": 32}], ["half"])


def test_a_data_set_keeps_workloads_and_recorded_tensors_elsewhere(tmp_path):
    inputs = DEFINITION["inputs"] | {"picks": {"shape": ["rows"], "dtype": "int32"}}
    file = tmp_path / "definitions" / "gather" / "double.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(DEFINITION | {"inputs": inputs, "reference": "run = lambda x, factor, picks: x[picks]"}))
    with pytest.raises(UserError, match="has no workloads"):
        locate(file)
    assert problems_in(file.parent) == [file]
    (tmp_path / "workloads").mkdir()
    recorded = INPUTS | {"picks": {"type": "safetensors", "path": "./picks.safetensors", "tensor_key": "p"}}
    (tmp_path / "workloads" / "double.jsonl").write_text(
        json.dumps({"workload": {"axes": {"rows": 3}, "inputs": recorded}})
    )
    with pytest.raises(UserError, match="which is missing"):
        locate(file)
    save_file({"p": np.array([2, 0, 2], np.int32)}, tmp_path / "picks.safetensors")
    problem = load_file(locate(file))
    assert problem.fixed == ["rows", "half"] and problem.make_inputs(problem.shapes[0], "cpu")[2].tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("definition.json", "{", "it is not JSON"),
        ("definition.json", "[]", "is not a FlashInfer-Bench or SOL-ExecBench definition"),
        ("workload.jsonl", '{"axes": {}}', "no size for the axis 'rows'"),
        ("workload.jsonl", "", "holds no workload"),
        ("task.yml", "tests: [", "not valid YAML"),
        ("task.yml", "tests: [1]", "needs `benchmarks` or `tests`"),
        ("task.yml", "tests: [{size: 1}]", "has no reference.py"),
    ],
)
def test_a_damaged_task_is_named(tmp_path, name, text, message):
    (write_definition(tmp_path) / name).write_text(text)
    with pytest.raises(UserError, match=message):
        locate(tmp_path / name if name == "task.yml" else tmp_path)


def test_solutions_of_a_definition_are_read_and_written_as_json(tmp_path, softmax, open_evaluator):
    folder, file = write_definition(tmp_path / "task"), tmp_path / "solution.json"
    evaluator = open_evaluator(folder)
    assert "cuda_cpp" in evaluator.check(write_solution(file, {"main.py": "?"}, languages=["cuda_cpp"])).reason
    sources = {"main.py": "from kernel import twice\ndef double(x, factor, y):\n    twice(x, y)\n", "kernel.py": TWICE}
    assert evaluator.check(write_solution(file, sources)).verdict == "pass"

    run = workbench.tune(folder, start=file, out=tmp_path, server=softmax.server)
    exported = workbench.export(run, tmp_path, format="solution").path
    written = json.loads(exported.read_text())
    assert (exported.name, written["definition"], written["spec"]["destination_passing_style"]) == (
        "double_h64.json",
        "double_h64",
        True,
    )
    assert evaluator.check(read_candidate(exported)).verdict == "pass"
    with pytest.raises(UserError, match="Give the task's --format"):
        workbench.export(run, tmp_path / "package")
