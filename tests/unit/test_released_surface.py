"""The two promises: programs written against a release keep working, and its run folders open whole."""

import json
import re

import pytest
from support import FIXTURES, ROOT

import workbench
from workbench.runs.reader import run_folders
from workbench.runs.schema import FORMAT


def test_all_that_was_released_is_still_there_and_nothing_new_is_required():
    pytest.importorskip("mcp")
    import surface

    released, today = set(surface.RELEASED.read_text().splitlines()), surface.today()
    listed = {line.partition(" may be ")[0] for line in today if " may be " in line}
    open_ended = {line for line in released if " may be " in line and line.partition(" may be ")[0] in today - listed}
    assert sorted(released - today - open_ended) == []
    owners = {re.split(r"\(| requires | --", line)[0] for line in released}
    required = [line for line in today - released if re.fullmatch(r".* requires .*|python [\w.]+\([^=*]*\)", line)]
    assert [line for line in required if re.split(r"\(| requires ", line)[0] in owners] == []


def _holds(read, written):
    """Whether all that was written was read. A later release may add fields."""
    if isinstance(written, dict):
        return all(name in read and _holds(read[name], value) for name, value in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(map(_holds, read, written))
    return read == written


@pytest.mark.parametrize(
    "folder",
    [*(FIXTURES / f"run-format-{number}" for number in range(1, FORMAT + 1)), *run_folders(ROOT / "results")],
    ids=lambda folder: folder.name,
)
def test_a_released_run_opens_whole(folder):
    run = workbench.open_run(folder)
    assert _holds(run.info.model_dump(mode="json"), json.loads((folder / "run.json").read_text()))
    events = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    for kind in ("proposed", "judged"):
        read = [getattr(each, kind).model_dump(mode="json") for each in run.rounds]
        assert read and _holds(read, [each for each in events if each["event"] == kind])
    for file in folder.glob("rounds/*/evaluation.json"):
        assert _holds(run.evaluation(int(file.parent.name)).model_dump(mode="json"), json.loads(file.read_text()))
    assert run.machine_code(None)[2] and run.stopped.reason == events[-1]["reason"]
