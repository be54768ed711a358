"""Where a candidate compiles, fits and spills, over every GPU in the table."""

from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.session import Session
from workbench.evaluation.verification import distinct_kernels
from workbench.hardware.gpus import GPUS, Gpu
from workbench.harness.child_process import Failed
from workbench.records import Fit, Progress


def survey(session: Session, source: str, progress: Progress) -> list[Fit]:
    def fit(gpu: Gpu) -> Fit:
        progress(f"compiling for the {gpu.name}")
        with session.processes(source, gpu) as processes:
            inspections = InspectionCache(processes, session.cases)
            try:
                inspected = [inspections.first_that_fits(shape, {}) for shape in session.problem.shapes]
            except Failed as failed:
                return Fit(gpu=gpu.key, fits=False, reason=failed.failure.reason)
        return Fit(gpu=gpu.key, fits=True, kernels=distinct_kernels(inspected))

    return [fit(gpu) for gpu in GPUS.values()]
