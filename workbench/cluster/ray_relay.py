"""A process that stands in for a worker, and relays each line to and from the real one that Ray has placed."""

import json
import os
import random
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import ray

from workbench.cluster.messages import WorkerMessage
from workbench.text import one_line

MOST_CORES = 8
CLIENT_TRIES = 4


class Host:
    """The Ray actor. The worker is its subprocess, so it ends with the actor and sees only the GPU that Ray gave it."""

    def __init__(self, gpu: str | None, cores: int) -> None:
        from workbench.cluster.connection import Connection

        self._connection = Connection.to_a_worker({"gpu": gpu, "remote": True, "cores": []}, WORKBENCH_LANES=str(cores))

    def send(self, line: str) -> None:
        self._connection.send(line)

    def receive(self) -> str:
        return self._connection.receive()


def _join(address: str) -> list[dict[str, float]] | str:
    """Joins the cluster. Returns the resources of each live node, or an error message."""
    # Ray's client port sometimes drops a client that connects together with others, even just after accepting it.
    for attempt in range(CLIENT_TRIES if address.startswith("ray://") else 1):
        time.sleep(random.uniform(0, attempt))
        try:
            ray.init(address=address, log_to_driver=False, logging_level="error")
            return [node["Resources"] for node in ray.nodes() if node["Alive"]]
        except Exception as error:
            cause = re.sub(r"(?s)Traceback.*\n(?=\S)", "", str(error).strip())
        with suppress(Exception):
            ray.shutdown()
    return f"Cannot join the Ray cluster: {one_line(cause, 500).rstrip('.')}. Check the address given to --ray."


def _place(address: str, gpu: str | None, kind: str | None, on_gpu: bool | None, aside: int) -> Any:
    """Returns a handle on a new actor, which may have to wait for free resources, or an error message."""
    if isinstance(joined := _join(address), str):
        return joined
    nodes = [node for node in joined if node.get("GPU")]
    label = (kind or "").upper()
    alike = [node for node in nodes if f"accelerator_type:{label}" in node]
    gpus = sum(node["GPU"] for node in alike or nodes)
    on_gpu = gpus > 0 if on_gpu is None else on_gpu
    if on_gpu and 0 < gpus <= aside:
        return "No other GPU is left in the cluster."
    shares = [int(node.get("CPU", 0) // node["GPU"]) for node in alike or nodes if on_gpu]
    cores = max(1, min([*shares, MOST_CORES])) if shares else 1
    wanted = {"num_cpus": cores, "num_gpus": int(on_gpu), "accelerator_type": label if on_gpu and alike else None}
    return ray.remote(Host).options(**wanted, max_concurrency=2).remote(gpu, cores)


def main(**arguments: Any) -> None:
    sink = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    hosts: list[Any] = []

    def pass_jobs_on() -> None:
        for line in sys.stdin.buffer:
            hosts[0].send.remote(line.decode().rstrip("\n"))
        with suppress(Exception):
            ray.kill(hosts[0])
        os.kill(os.getpid(), signal.SIGKILL)  # An orderly shutdown waits for a cluster that may have gone.

    threading.Thread(target=pass_jobs_on, daemon=True).start()
    if isinstance(host := _place(**arguments), str):
        print(WorkerMessage(refusal=host).model_dump_json(), file=sink, flush=True)
        return
    hosts.append(host)
    try:
        while True:
            print(ray.get(host.receive.remote()), file=sink, flush=True)
    except (ray.exceptions.RayError, ConnectionError) as error:
        raised_there = 'File "' in str(error)  # Its traceback ends with the cause.
        print(str(error).strip() if raised_there else "its node or its process has gone", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    os._exit(1)
