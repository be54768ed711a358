"""Makes a kill, a closed terminal and a closed pipe all stop a command as Ctrl-C does."""

import contextlib
import errno
import io
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any


class _Output(io.FileIO):
    """Standard output or error, which discards what is written once its reader has gone."""

    stopped_by: signal.Signals | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            _stop(signal.SIGPIPE if error.errno == errno.EPIPE else signal.SIGHUP)
            return len(data)


def _stop(number: int, *_: object) -> None:
    if _Output.stopped_by is None:  # A second one, as from both the terminal and its shell, would cut the clean-up.
        _Output.stopped_by = signal.Signals(number)
        os.kill(os.getpid(), signal.SIGTERM)  # It is the main thread that must stop, whichever one was writing.


@contextlib.contextmanager
def stopping_cleanly() -> Iterator[None]:
    """After a closed terminal or pipe, the exit status is that of its signal, and so never a verdict's."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the run goes on.
        signal.signal(signal.SIGHUP, _stop)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
            # The locale's encoding may lack a character in a name.
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True))
    try:
        yield
    finally:
        with contextlib.suppress(KeyboardInterrupt, OSError, AttributeError):
            sys.stdout.flush()
        if _Output.stopped_by:
            sys.exit(128 + _Output.stopped_by)
