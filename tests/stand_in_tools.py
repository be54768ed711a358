"""Sets up the stand-in GPU's tools for a test, and reads what the stand-in has logged."""

import json
import sys

from support import FIXTURES, ROOT

STAND_IN = ROOT / "tests" / "stand_in_gpu"


def events(tmp_path, kind=None):
    logged = map(json.loads, (tmp_path / "events").read_text().splitlines())
    return [each for each in logged if kind in (None, each["event"])]


def install_tool(tmp_path, name, body):
    (tmp_path / name).write_text(f"#!{sys.executable} -S\n{body}")
    (tmp_path / name).chmod(0o755)


def install_ncu(tmp_path, *, permitted=True):
    install_tool(
        tmp_path,
        "ncu",
        f"PERMITTED = {permitted}\nRECORDING = {str(FIXTURES / 'ncu' / 'loop_profile.csv')!r}\n"
        + (STAND_IN / "ncu.py").read_text(),
    )
