"""A worker's main loop. The first request says which kind of worker it is; each later one names a method of it."""

import faulthandler
from pathlib import Path
from typing import Any, BinaryIO

import torch

from workbench.hardware.gpus import Gpu
from workbench.languages import registry
from workbench.records import Failure
from workbench.workers import wire
from workbench.workers.inside.gpu import Baselines, OnGpu
from workbench.workers.inside.simulated import Inspector, Interpreted
from workbench.workers.replies import Done


def warm_up() -> None:
    torch.set_num_threads(1)
    registry.warm_up()


def _become(
    kind: str, gpu: dict | None = None, cold: bool = True, guard_bands: bool = True, problem_file: str = ""
) -> Any:
    if kind == "baselines":
        return Baselines(problem_file)
    if kind == "gpu":
        return OnGpu(Gpu.model_validate(gpu), cold=cold, guard_bands=guard_bands)
    return {"interpreter": Interpreted, "inspector": Inspector}[kind](Gpu.model_validate(gpu))


def serve(source: BinaryIO, sink: BinaryIO, folder: Path) -> None:
    def fill(room: memoryview) -> None:
        if source.readinto(room) != len(room):  # type: ignore[attr-defined]
            raise EOFError

    faulthandler.enable(all_threads=False)
    subject = None
    results: list[Any]
    while True:
        try:
            request, values = wire.decode(fill, 2**62)
        except EOFError:
            return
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
            parts = wire.encode({"failure": (subject.failure(error) if subject else unable).model_dump()})
        sink.writelines(parts)
        sink.flush()
