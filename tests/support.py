"""Paths, kernels and shortcuts that several test files share."""

import atexit
import json
import subprocess
import sys
import tempfile
import textwrap
import threading
from pathlib import Path

import psutil
import pytest
from model_servers import clean_environment

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SOFTMAX = FIXTURES / "softmax"
FORMAT_1 = FIXTURES / "run-format-1"
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the third-party data in ../shared is absent")
ON_STAND_IN = "stand_in" in sys.modules
"""Whether the tests themselves run on the stand-in GPU, as those marked `gpu` do in `make rehearse`."""


def needs_hardware(what):
    return pytest.mark.skipif(ON_STAND_IN, reason=f"the stand-in GPU has no {what}")


SLOW = (SOFTMAX / "start.py").read_text()
FAST = (SOFTMAX / "fast.py").read_text()
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
COMMAND = [sys.executable, "-m", "workbench"]


def changed(source, *pairs):
    """The source with each old text, which must be there, replaced by the new one after it."""
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


def in_run(statements, source=FAST):
    """The source with these statements at the top of `run`."""
    return changed(source, "def run(x):\n", "def run(x):\n" + textwrap.indent(statements, "    ") + "\n")


def reply(idea, source):
    return f"Idea: {idea}\n\nThe plan for {idea}.\n\n```python\n{source}```\n"


def environment(**more):
    base = clean_environment()
    return (
        base
        | more
        | {"PYTHONPATH": ":".join(filter(None, [more.get("PYTHONPATH"), base.get("PYTHONPATH"), str(ROOT)]))}
    )


class WarmCommands:
    """One process that runs command after command, as under MCP. It spares each some seconds of imports."""

    def __init__(self):
        self.lock, self._process, self._variables = threading.Lock(), None, None
        atexit.register(self.close)

    def close(self):
        if self._process:
            self._process.communicate()

    def run(self, words, cwd, variables):
        if variables != self._variables or self._process.poll() is not None:
            self.close()
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._process = subprocess.Popen([sys.executable, "-m", "workbench.cli.warm"], env=variables, **pipes)
            self._variables = variables
        with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
            print(json.dumps([words, str(cwd or Path.cwd()), out.name, err.name]), file=self._process.stdin, flush=True)
            status = json.loads(self._process.stdout.readline())
            return subprocess.CompletedProcess(words, status, out.read(), err.read())


_WARM = WarmCommands()


def cli(*arguments, cwd=None, **variables):
    """Runs the command line. With --json, the result has the printed object as `.data`.

    Commands that judge share a warm process, unless they are given variables of their own or run beside another.
    """
    words, given = list(map(str, arguments)), environment(**variables)
    given.pop("PYTEST_CURRENT_TEST", None)
    judges = words[:1] and words[0] in (
        "inspect",
        "check",
        "bench",
        "tune",
        "start",
        "submit",
        "replay",
        "export",
        "doctor",
    )
    if judges and not variables and _WARM.lock.acquire(blocking=False):
        try:
            result = _WARM.run(words, cwd, given)
        finally:
            _WARM.lock.release()
    else:
        result = subprocess.run([*COMMAND, *words], capture_output=True, text=True, cwd=cwd, env=given, timeout=600)
    assert "Traceback" not in result.stderr, result.stderr
    result.data = json.loads(result.stdout) if "--json" in words else None
    return result


def write_problem(folder, reference, inputs, **fields):
    """`reference` and `inputs` are the sources of lambdas, and the fields are source too."""
    folder.mkdir(parents=True, exist_ok=True)
    more = "".join(f", {name}={value}" for name, value in fields.items())
    text = "import torch\nfrom workbench import Problem\n"
    text += f"problem = Problem(reference={reference}, inputs={inputs}{more})\n"
    (folder / "problem.py").write_text(text)
    return folder


def processes_marked(mark):
    """Those with this text in their environment, which a test gives to everything that it starts."""
    found = psutil.process_iter(["environ", "status"])
    return [each for each in found if mark in (each.info["environ"] or {}).values() and each.info["status"] != "zombie"]
