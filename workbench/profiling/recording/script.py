"""Runs in the script's own process: python -m workbench.profiling.recording.script PLAN OUTCOME SCRIPT [ARGS]."""

import runpy
import signal
import sys
from pathlib import Path

from workbench.errors import UserError
from workbench.profiling.recording.lines import place_of_error
from workbench.profiling.recording.plan import Plan
from workbench.profiling.recording.recorder import Enough, Recorder
from workbench.text import one_line


def main(plan: str, outcome: str, script: str, *arguments: str) -> None:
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
    Path(outcome).write_text(recorder.outcome.model_copy(update={"failure": failure}).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
