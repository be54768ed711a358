"""A child's main loop. The first request says what kind of child it is, and that object handles the rest."""

import faulthandler
import functools
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import torch

from workbench.harness import requests, wire
from workbench.harness.child.gpu import Baselines, GpuCandidate
from workbench.harness.child.inductor_start import StartWriter
from workbench.harness.child.simulated import InspectedCandidate, InterpretedCandidate
from workbench.harness.child.timers import Timers
from workbench.harness.replies import Done, Handled
from workbench.languages import registry
from workbench.records import Failure


class Handler(Protocol):
    def handle(self, request: Any, values: list[Any]) -> Handled: ...

    def failure(self, error: BaseException) -> Failure: ...


def warm_up() -> None:
    torch.set_num_threads(1)
    for language in registry.languages().values():
        language.warm_up()


def _become(request: requests.Become, folder: Path) -> Handler:
    match request.kind:
        case "interpreter":
            return InterpretedCandidate(request, folder)
        case "inspector":
            return InspectedCandidate(request, folder)
        case "gpu":
            return GpuCandidate(request, folder)
        case "baselines":
            return Baselines(request.gpu, request.problem_file)
        case "inductor":
            return StartWriter()
        case "timers":
            return Timers(request.gpu)


def serve(source: BinaryIO, sink: BinaryIO, folder: Path) -> Failure | None:
    """Serves requests until they end. Returns the first failure, for a caller that does not read the replies."""

    def fill(room: memoryview) -> None:
        if source.readinto(room) != len(room):  # type: ignore[attr-defined]
            raise EOFError

    faulthandler.enable(all_threads=False)
    mapped = functools.cache(wire.SharedMemory)
    handler, first_failure = None, None
    while True:
        try:
            message, values = wire.decode(fill, 2**62, lambda path: mapped(path, writable=False))
        except EOFError:
            return first_failure
        try:
            request = requests.parse(message)
            if isinstance(request, requests.Become):
                handler, parts = _become(request, folder), wire.encode(Done().model_dump())
            else:
                assert handler is not None
                reply, results = handler.handle(request, values)
                if results and message.get("results"):
                    room = mapped(message["results"], writable=True)
                    room.used_bytes = 0
                    results = [wire.moved(each, "cpu", room) for each in results]
                parts = wire.encode(reply.model_dump(mode="json"), results)
        except BaseException as error:
            unable = Failure(
                verdict="error", reason=f"a child process could not start: {type(error).__name__}: {error}"
            )
            failure = handler.failure(error) if handler else unable
            parts, first_failure = wire.encode({"failure": failure.model_dump()}), first_failure or failure
        sink.writelines(parts)
        sink.flush()
