"""Estimates times with the cost model, for a GPU that this machine does not have."""

from collections.abc import Sequence

from workbench.evaluation.explanation import GUESSED
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.hardware import roofline
from workbench.hardware.gpus import Gpu
from workbench.judge.cases import Cases
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult


class EstimatedTimer:
    evidence: Evidence = "estimated"

    def __init__(self, cases: Cases, gpu: Gpu) -> None:
        self._cases, self._gpu = cases, gpu

    def get_ready(self, progress: Progress, known: Sequence[ShapeResult]) -> None:
        pass

    def trial(self, inspections: InspectionCache, shape: Shape, config: Config, to_beat_us: float) -> float:
        return inspections.inspect(shape, config).estimate_us

    def result(self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        inspected = inspections.inspect(shape, config)
        if inspected.guessed:
            warnings.append(GUESSED)
        return ShapeResult(
            shape=shape,
            sizes=inspections.sizes(shape),
            config=config,
            evidence=self.evidence,
            time_us=inspected.estimate_us,
            estimate_us=inspected.estimate_us,
            launches=inspected.launches,
            moved_bytes=inspected.moved_bytes,
            range_us=inspected.range_us,
            own_share=inspected.own_share,
            roofline=roofline.place(self._gpu, self._cases.outline(shape).work, inspected.estimate_us),
        )

    def profile(self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]) -> None:
        pass

    def close(self) -> None:
        pass
