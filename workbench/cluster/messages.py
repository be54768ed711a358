"""The messages from a worker to its run. Each is one line of JSON, and never holds a path or a pickle."""

from workbench.evaluation.jobs import JobResult, WorkerInfo
from workbench.records import Record


class WorkerMessage(Record):
    """A message with one field set. The first has `info`, and any later one but `progress` and `timed` ends a job."""

    info: WorkerInfo | None = None
    progress: str | None = None
    """A progress message. An empty one acknowledges that the job has arrived."""
    timed: JobResult | None = None
    answer: JobResult | None = None
    refusal: str | None = None
    """The message of a UserError, which any other worker would raise too."""
    unfit: str | None = None
    """The message of an error for which the worker's GPU or machine is at fault."""
    bug: str | None = None
