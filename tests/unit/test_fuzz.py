"""Damaged input to the parsers that the project wrote gives a result or a message, and never another exception.

WORKBENCH_FUZZ=N runs N times as many cases.
"""

import contextlib
import json
import os
import random
import re
import shutil
import time

import pytest
import yaml
from sources import write_definition
from support import FAST, FIXTURES, changed, reply

from workbench.agents import tools
from workbench.agents.conversation import ToolCall
from workbench.agents.reply import parse_reply
from workbench.errors import UserError
from workbench.languages.cuda import ptx, signature
from workbench.languages.faults import Unsupported
from workbench.problems.locate import locate
from workbench.profiling.ncu.analysis import analyze_text
from workbench.reports import report
from workbench.runs import readme
from workbench.runs.reader import Run
from workbench.tuning import lineages
from workbench.tuning.prompt import build_prompt
from workbench.tuning.strategy import limit_reached

TIMES = int(os.environ.get("WORKBENCH_FUZZ", "1"))
PIECES = [
    *"\"',\n\r\t\0 ()<>[]{}*/\\#`-.:=\ufeff\u2028\xe9\xb2\u0663",
    "```",
    "/*",
    "//",
    "nan",
    "inf",
    "1e999",
    "9" * 5000,
]
VALUES = [None, True, 0, -1, 7, 10**30, 1e308, 1e-320, float("nan"), "", "x", "pass", "measured", [], {}, [0, 0]]


def damaged(text, draw):
    for _ in range(draw.choice([1, 1, 2, 5])):
        start = draw.randrange(len(text) + 1)
        end, lines = start + draw.choice([0, 1, 3, 40]), text.splitlines(keepends=True) or [""]
        first, second = draw.randrange(len(lines)), draw.randrange(len(lines))
        number = draw.choice(list(re.finditer(r"\d[\d.,]*|$", text)))
        text = draw.choice(
            [
                text[:start] + draw.choice(PIECES) + text[end:],
                text[:start] + text[end:],
                text[: number.start()] + draw.choice(["0", "-1", "", *PIECES[-4:]]) + text[number.end() :],
                "".join(lines[:first] + lines[first + 1 :]),
                "".join([*lines[:first], lines[second], *lines[first:]]),
            ]
        )
    return text


def with_another_value(data, draw):
    """Still JSON, so that it gets past the syntax."""
    if not (data and isinstance(data, dict | list)) or draw.random() < 0.1:
        return draw.choice(VALUES)
    key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
    data[key] = with_another_value(data[key], draw)
    return data


@pytest.mark.parametrize("seed", range(TIMES))
def test_replies(seed):
    draw, found = random.Random(seed), 0
    for _ in range(300):
        parsed = parse_reply(damaged("<think>hm</think>\n" + reply("one pass", FAST), draw))
        assert parsed.idea and "\n" not in parsed.idea and json.loads(parsed.model_dump_json())
        found += parsed.kernel is not None
    assert found > 150


@pytest.mark.parametrize("seed", range(TIMES))
def test_cuda_signatures(seed):
    """The types are the compiler's, so no source may change them."""
    draw, kernel = random.Random(seed), (FIXTURES / "cuda" / "softmax.py").read_text()
    for _ in range(300):
        found = signature.parameters("void (float const*, P<int, 2>*, int)", damaged(kernel, draw), "softmax")
        assert [each.type for each in found] == ["float*", "P<int, 2>*", "int"] and all(each.name for each in found)


@pytest.mark.parametrize("unit", ["/* ", '"\\', "__global__ ", "__global__ void k(", "<", "a ", "a[", " ", "a="])
def test_cuda_sources_take_linear_time(unit):
    started, filling = time.process_time(), unit * (200_000 // len(unit))
    assert len(signature.parameters("void (int)", f"__global__ void k({filling}!) {{}} {filling}", "k")) == 1
    assert time.process_time() - started < 5  # A quadratic pass would take minutes.


@pytest.mark.parametrize("seed", range(TIMES))
@pytest.mark.parametrize("name", ["log.txt", "details.csv", "loop_profile.csv"])
def test_ncu_output(name, seed):
    draw, text, read = random.Random(seed), (FIXTURES / "ncu" / name).read_text(), 0
    for _ in range(30):
        try:
            analysis = analyze_text(damaged(text, draw))
        except UserError as error:
            assert "\n" not in str(error)
        else:
            read += bool(json.dumps(analysis.model_dump(mode="json"), allow_nan=False))
    assert read


def test_a_launch_of_absurd_size_loses_only_that_figure():
    text = (FIXTURES / "ncu" / "log.txt").read_text()
    assert analyze_text(changed(text, "(64, 2, 1)", f"(64, 2, {'9' * 5000})")).kernels


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("log.jsonl", '"improved":false', '"improved":true'),
        ("log.jsonl", '"round":3,"verdict":"pass"', '"round":3,"verdict":null'),
        ("log.jsonl", '"speedup":1.0', '"speedup":NaN'),
        ("log.jsonl", '"output_tokens":200', f'"output_tokens":{10**400}'),
        ("rounds/003/evaluation.json", '"speedup"', '"spee"'),
        ("rounds/003/evaluation.json", '"verdict": "pass"', '"verdict": "wrong"'),
    ],
)
def test_a_record_that_is_well_typed_and_cannot_be_true_is_damage(name, old, new, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run")
    (folder / name).write_text(changed((folder / name).read_text(), old, new))
    with pytest.raises(UserError, match=f"{name}.* damaged"):
        review(folder)


def review(folder):
    run = Run(folder)
    return (
        run.summary(),
        readme.files(run),
        report.page(run),
        (lineages.reason_to_stop(run) or limit_reached(run)),
        build_prompt(run, lineages.next_moves(run, 1)[0]),
        run.to_frame(),
    )


@pytest.mark.parametrize("seed", range(TIMES))
@pytest.mark.parametrize("name", ["log.jsonl", "run.json", "rounds/003/evaluation.json"])
def test_run_folders(name, seed, tmp_path):
    draw, folder = random.Random(seed), shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run")
    text, opened = (folder / name).read_text(), 0
    for _ in range(25):
        documents = text.splitlines() if name.endswith("l") else [text]
        place = draw.randrange(len(documents))
        documents[place] = json.dumps(with_another_value(json.loads(documents[place]), draw))
        (folder / name).write_text(draw.choice([damaged(text, draw), "\n".join(documents) + "\n"]))
        with contextlib.suppress(UserError):
            opened += bool(review(folder))
    assert opened < 25


@pytest.mark.parametrize("seed", range(TIMES))
def test_tool_calls(seed):
    draw, read = random.Random(seed), 0
    for _ in range(500):
        arguments = {"old": "a = 1", "new": "a = 2"}
        text = draw.choice([damaged(json.dumps(arguments), draw), json.dumps(with_another_value(arguments, draw))])
        call = ToolCall(id="0", name=draw.choice(["edit", "edit", "edit", damaged("edit", draw)]), arguments=text)
        assert isinstance(tools.arguments_of(call), dict)
        with contextlib.suppress(UserError):
            read += isinstance(tools.parse(call).new, str)
    assert 20 < read < 480


@pytest.mark.parametrize("seed", range(TIMES))
def test_inline_ptx(seed):
    draw, read = random.Random(seed), 0
    body = "{\n.reg .pred p;\n.reg .b32 t<2>;\nsetp.gt.s32 p, %a, 0;\n@p bra DONE;\nmov.b64 {t0, t1}, %b;\nDONE:\n}"
    for _ in range(500):
        with contextlib.suppress(Unsupported):
            read += bool(ptx.parse_snippet("row", damaged(body, draw)).blocks)
    assert read > 100


@pytest.mark.parametrize("name", ["definition.json", "workload.jsonl", "task.yml"])
@pytest.mark.parametrize("seed", range(TIMES))
def test_task_files(name, seed, tmp_path):
    source = FIXTURES / "gpumode" / "scale" if name == "task.yml" else write_definition(tmp_path / "whole")
    folder, draw, read = shutil.copytree(source, tmp_path / "task"), random.Random(seed), 0
    text = (source / name).read_text()
    for _ in range(100):
        data = (
            yaml.safe_load(text)
            if name == "task.yml"
            else json.loads(text.splitlines()[0] if "jsonl" in name else text)
        )
        (folder / name).write_text(draw.choice([damaged(text, draw), json.dumps(with_another_value(data, draw))]))
        with contextlib.suppress(UserError):
            read += locate(folder).is_file()
    assert 0 < read < 100
