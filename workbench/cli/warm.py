"""A process that runs one command after another with a warm Evaluator. The MCP server keeps one for each problem.

Each line on its standard input is JSON: the command's words, its working directory, and the files for its output and
its messages. It answers with the exit status, and ends when its input closes or a signal stops a command.
"""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

from workbench.cli import app
from workbench.evaluation.local_executor import LocalExecutor

INTERRUPTED = 130


def _status_of(words: list[str]) -> object:
    sys.argv = ["workbench", *words]
    try:
        app.main()
    except SystemExit as ended:
        return ended.code or 0
    except Exception:
        traceback.print_exc()
    return 1


def main() -> None:
    # The protocol moves to other descriptors, because a problem's own code may use stdin or stdout.
    source, sink = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    LocalExecutor.outlives_commands = True
    try:
        for line in source:
            words, folder, *outputs = json.loads(line)
            os.chdir(folder)
            for descriptor, path in enumerate(outputs, 1):
                with Path(path).open("ab") as file:
                    os.dup2(file.fileno(), descriptor)
            status = _status_of(words)
            gc.unfreeze()  # A command freezes the heap for its exit, and an old Evaluator must still be collected.
            sys.stdout.flush()
            print(json.dumps(status), file=sink, flush=True)
            if status == INTERRUPTED:
                break
    finally:
        LocalExecutor.close_the_kept_one()


if __name__ == "__main__":
    main()
    os._exit(0)  # Tearing down PyTorch takes half a second, and nothing needs it.
