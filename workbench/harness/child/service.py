"""A worker's main loop. The first request says which kind of worker it is; each later one names a method of it."""

import faulthandler
from pathlib import Path
from typing import Any, BinaryIO

import torch

from workbench.hardware.gpus import Gpu
from workbench.harness import wire
from workbench.harness.child.gpu import Baselines, GpuCandidate
from workbench.harness.child.inductor_start import StartWriter
from workbench.harness.child.simulated import InspectedCandidate, InterpretedCandidate
from workbench.harness.child.timers import Timers
from workbench.harness.replies import Done
from workbench.languages import registry
from workbench.records import Failure


def warm_up() -> None:
    torch.set_num_threads(1)
    registry.warm_up()


def _become(kind: str, gpu: dict, cold: bool = True, guard_bands: bool = True, problem_file: str = "") -> Any:
    target = Gpu.model_validate(gpu)
    if kind == "baselines":
        return Baselines(target, problem_file)
    if kind == "inductor":
        return StartWriter()
    if kind == "timers":
        return Timers(target)
    if kind == "gpu":
        return GpuCandidate(target, cold=cold, guard_bands=guard_bands)
    return {"interpreter": InterpretedCandidate, "inspector": InspectedCandidate}[kind](target)


def serve(source: BinaryIO, sink: BinaryIO, folder: Path) -> Failure | None:
    """Answers until the requests end. Gives the first failure, for a caller that does not read the replies."""

    def fill(room: memoryview) -> None:
        if source.readinto(room) != len(room):  # type: ignore[attr-defined]
            raise EOFError

    faulthandler.enable(all_threads=False)
    subject, first_failure = None, None
    results: list[Any]
    while True:
        try:
            request, values = wire.decode(fill, 2**62)
        except EOFError:
            return first_failure
        try:
            method = request.pop("do")
            if subject is None:
                subject, reply, results = _become(**request), Done(), []
            else:
                reply, results = getattr(subject, method)(
                    values, **request, **({"folder": folder} if method == "load" else {})
                )
            parts = wire.encode(reply.model_dump(mode="json"), results)
        except BaseException as error:
            unable = Failure(verdict="error", reason=f"a worker could not start: {type(error).__name__}: {error}")
            failure = subject.failure(error) if subject else unable
            parts, first_failure = wire.encode({"failure": failure.model_dump()}), first_failure or failure
        sink.writelines(parts)
        sink.flush()
