"""Starts workers on a Ray cluster. Ray is imported only in separate processes, which have none of the user's keys,
because it takes over signal handlers, and kills a process whose cluster has gone."""

import importlib.util
import json
import os
import re
import socket

from workbench.cluster.connection import Connection, ConnectionLost
from workbench.errors import UserError
from workbench.evaluation.jobs import WorkerInfo
from workbench.harness.fork_server import child_environment

CONNECT_S = 10


class LocalCluster:
    """A cluster of this one machine, on loopback and behind a token of its own."""

    def __init__(self) -> None:
        environment = child_environment()
        self._connection = Connection("ray_head", {}, environment)
        try:
            started = json.loads(self._connection.receive())
        except ConnectionLost as lost:
            raise UserError(f"Ray does not start here: {lost}. `--jobs N` alone needs no Ray.") from None
        except BaseException:
            self.close()
            raise
        self.address: str = started["address"]
        self.environment: dict[str, str] = environment | started["environment"]
        """The environment variables for a process that joins this cluster."""

    def close(self) -> None:
        self._connection.close()


class RayLauncher:
    def __init__(self, gpu: str | None, address: str) -> None:
        if importlib.util.find_spec("ray") is None:
            raise UserError(
                "--ray needs Ray, which is an optional extra. Install it: pip install 'ray[client]==2.61.*'"
            )
        if address != "local":
            _check_reachable(address)
        self._gpu, self._aside = gpu, 0
        self._local = LocalCluster() if address == "local" else None
        self._address = self._local.address if self._local else address
        theirs = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        self._environment = self._local.environment if self._local else child_environment() | theirs

    def open(self, slot: int, like: WorkerInfo | None) -> Connection:
        on_gpu = None if like is None else like.target.evidence == "measured"
        kind = like.target.gpu.key if like else self._gpu
        arguments = {"address": self._address, "gpu": self._gpu, "kind": kind, "on_gpu": on_gpu, "aside": self._aside}
        return Connection("ray_relay", arguments, self._environment)

    def set_aside(self, slot: int) -> None:
        """Only counts the worker. It stays open and idle, so that Ray does not offer its GPU again."""
        self._aside += 1

    def close(self) -> None:
        if self._local:
            self._local.close()


def _check_reachable(address: str) -> None:
    """Raises UserError if nothing listens at the address. Ray itself would keep retrying for many minutes."""
    if address == "auto":
        return
    parts = re.fullmatch(r"(?:ray://)?(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if parts is None or int(parts[3]) > 65535:
        raise UserError(f"--ray takes local, auto, HOST:PORT or ray://HOST:PORT, and not {address!r}.")
    try:
        socket.create_connection((parts[1] or parts[2], int(parts[3])), CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Nothing answers at {address} ({cause}). Run `ray start --head` there first.") from None
