"""What a worker says to the run that it serves: a line of JSON each time, never a path or a pickle."""

from workbench.evaluation.jobs import JobResult, WorkerInfo
from workbench.records import Record


class WorkerMessage(Record):
    """One field is set. The first message has `info`, and any but `progress` and `timed` ends a job."""

    info: WorkerInfo | None = None
    progress: str | None = None
    """An empty one says that the job has arrived."""
    timed: JobResult | None = None
    answer: JobResult | None = None
    refusal: str | None = None
    """No other worker would do better."""
    unfit: str | None = None
    """The worker's GPU or machine is at fault."""
    bug: str | None = None
