"""Starts a module of this package as a subprocess and exchanges lines with it. It exits when its stdin closes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from workbench.harness.fork_server import child_environment
from workbench.text import SECRET_NAME, last_line

CLOSING_S = 20


class ConnectionLost(Exception):
    """The subprocess has exited. The message is the last line that it printed."""


class Connection:
    def __init__(self, module: str, arguments: dict[str, Any], environment: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"workbench.cluster.{module}", json.dumps(arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._to, self._from = self._process.stdin, self._process.stdout

    @classmethod
    def to_a_worker(cls, arguments: dict[str, Any], **variables: str) -> "Connection":
        """Starts a worker with all environment variables but the secrets, because the user's problem may need any."""
        kept = {name: value for name, value in os.environ.items() if not SECRET_NAME.search(name)}
        return cls("worker", arguments, kept | {"PYTHONPATH": child_environment()["PYTHONPATH"]} | variables)

    def send(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):  # `receive` reports the loss.
            self._to.write(line.encode() + b"\n")
            self._to.flush()

    def receive(self) -> str:
        if (line := self._from.readline()).endswith(b"\n"):
            return line.decode().rstrip("\n")
        self.close()
        last = last_line(self._log)
        raise ConnectionLost(last if self._process.returncode >= 0 and last else "its process was killed")

    def hang_up(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._to.close()

    def close(self) -> None:
        self.hang_up()
        try:
            self._process.wait(CLOSING_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
