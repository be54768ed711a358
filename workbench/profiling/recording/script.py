"""Runs in the script's own process: python -m workbench.profiling.recording.script PLAN OUTCOME SCRIPT [ARGS]."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from pathlib import Path

from workbench.errors import UserError
from workbench.profiling.recording.lines import place_of_error
from workbench.profiling.recording.plan import Plan
from workbench.profiling.recording.recorder import Enough, Recorder
from workbench.text import one_line

EXIT_GRACE_S = 10.0


def main(plan: str, outcome: str, script: str, *arguments: str) -> bool:
    """Runs the script under a Recorder and writes the outcome. Returns whether the script ran to its own end."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    recorder, failure = Recorder(Plan.model_validate_json(plan)), ""
    try:
        with recorder:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
    except Enough:
        pass
    except KeyboardInterrupt:
        failure = f"{script} was interrupted."
    except SystemExit as error:
        failure = f"{script} exited with {one_line(repr(error.code))}." if error.code else ""
    except UserError as error:
        failure = str(error)
    except Exception as error:
        place = place_of_error(error)
        failure = (
            f"{script} failed{f' at {place}' if place else ''} with {type(error).__name__}: "
            f"{one_line(str(error), 500).rstrip('.')}. Run it with python alone to see more."
        )
    Path(outcome).write_text(recorder.outcome.model_copy(update={"failure": failure}).model_dump_json(), "utf-8")
    return not failure and not recorder.outcome.stopped_early


def leave_soon() -> None:
    """Forces an exit after a grace period, as the script's threads and processes may wait for its interrupted loop."""

    def leave() -> None:
        for child in multiprocessing.active_children():
            child.terminate()
        sys.stdout.flush()
        os._exit(0)

    timer = threading.Timer(EXIT_GRACE_S, leave)
    timer.daemon = True
    timer.start()


if __name__ == "__main__" and not main(*sys.argv[1:]):
    leave_soon()
