"""Times from the cost model, for a GPU that is not here."""

from workbench.evaluation.compiler import Compiler
from workbench.hardware import roofline
from workbench.hardware.gpus import Gpu
from workbench.judge.cases import Cases
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult
from workbench.workers.crew import Crew


class Estimated:
    evidence: Evidence = "estimated"

    def __init__(self, cases: Cases, gpu: Gpu) -> None:
        self._cases, self._gpu = cases, gpu

    def get_ready(self, progress: Progress) -> None:
        pass

    def trial(self, compiler: Compiler, shape: Shape, config: Config, to_beat_us: float) -> float:
        return compiler.inspect(shape, config).estimate_us

    def result(self, compiler: Compiler, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        inspected = compiler.inspect(shape, config)
        if inspected.guessed:
            warnings.append(
                "A loop or branch depends on data that the cost model lacks. It was counted once, so the "
                "estimate may be far too low."
            )
        return ShapeResult(
            shape=shape,
            sizes=compiler.sizes(shape),
            config=config,
            evidence=self.evidence,
            time_us=inspected.estimate_us,
            estimate_us=inspected.estimate_us,
            roofline=roofline.place(self._gpu, self._cases.outline(shape).work, inspected.estimate_us),
        )

    def profile(self, crew: Crew, result: ShapeResult, warnings: list[str]) -> None:
        pass

    def close(self) -> None:
        pass
