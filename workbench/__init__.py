"""Workbench makes GPU kernels faster. Names load on first use, so that the CLI starts without PyTorch."""

from importlib import import_module

__version__ = "0.1.0"

_HOMES = {
    "CudaKernel": "workbench.languages.cuda.api",
    "Problem": "workbench.problems.problem",
    "evaluate": "workbench.evaluation.evaluate",
    "export": "workbench.packaging.export",
    "inspect": "workbench.evaluation.evaluate",
    "open_run": "workbench.runs.reader",
    "optimize": "workbench.optimizing.api",
    "profile": "workbench.profiling.recording.recorder",
    "start": "workbench.tuning.interactive",
    "stop": "workbench.tuning.interactive",
    "submit": "workbench.tuning.interactive",
    "tune": "workbench.tuning.api",
    "write_problem": "workbench.problems.from_python.writing",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
