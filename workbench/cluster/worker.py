"""The worker process, which reads jobs on its standard input and exits when that closes for any reason."""

import gc
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, TextIO

from workbench.cluster.messages import WorkerMessage
from workbench.errors import DeviceError, UserError, describe_os_error
from workbench.evaluation.jobs import JOB
from workbench.evaluation.local_executor import LocalExecutor

TIDYING_S = 10


def _listen(source: TextIO, lines: "queue.Queue[str]") -> None:
    for line in source:
        lines.put(line)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(TIDYING_S)
    os._exit(1)


def _outcome(work: Callable[[], WorkerMessage]) -> WorkerMessage:
    try:
        return work()
    except DeviceError as error:
        return WorkerMessage(unfit=str(error))
    except UserError as error:
        return WorkerMessage(refusal=str(error))
    except OSError as error:
        return WorkerMessage(unfit=f"{describe_os_error(error)}.")
    except Exception:
        return WorkerMessage(bug=traceback.format_exc())


def main(cores: list[int], **settings: Any) -> None:
    gc.set_threshold(100_000)  # Fewer garbage collections make PyTorch's import faster.
    if cores:
        os.sched_setaffinity(0, cores)
    # The protocol moves to other descriptors, because a problem's own code may use stdin or stdout.
    source, sink = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    lines: queue.Queue[str] = queue.Queue()
    threading.Thread(target=_listen, args=(source, lines), daemon=True).start()
    speaking, executors = threading.Lock(), []

    def say(message: WorkerMessage) -> None:
        with speaking, suppress(BrokenPipeError):
            print(message.model_dump_json(exclude_defaults=True), file=sink, flush=True)

    def arrive() -> WorkerMessage:
        executors.append(opened.enter_context(closing(LocalExecutor(**settings))))
        return WorkerMessage(info=executors[0].info)

    def work() -> WorkerMessage:
        job = JOB.validate_json(lines.get())
        say(WorkerMessage(progress=""))
        result = executors[0].do(
            job, lambda text: say(WorkerMessage(progress=text)), lambda it: say(WorkerMessage(timed=it))
        )
        return WorkerMessage(answer=result)

    with suppress(KeyboardInterrupt), ExitStack() as opened:
        say(_outcome(arrive))
        while executors:
            say(_outcome(work))
        signal.pause()  # On Ray, an unfit worker keeps its GPU from being handed out again.


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    os._exit(0)  # Tearing down PyTorch takes half a second, and nothing needs it.
