"""Helpers for the tests that profile a program in their own process."""

import sys
from pathlib import Path


def here(offset):
    caller = sys._getframe(1)
    return f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno + offset}"


def findings(recorder):
    return {each.id: each for each in recorder.analyze().findings}


def train(model, optimizer, x):
    model(x).sum().backward()
    optimizer.step()
