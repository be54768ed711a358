"""Creates a run: the problem as it will be judged, a starting kernel, and the run's folder."""

import subprocess
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from workbench import bundle
from workbench.agents.choose import publishable_name
from workbench.agents.protocol import Agent
from workbench.errors import NoStart
from workbench.evaluation.jobs import CompiledJob, EvalSpec, Executor, JobResult, StartJob
from workbench.languages.registry import languages
from workbench.problems import locate
from workbench.problems.overrides import Overrides
from workbench.records import Progress
from workbench.runs import writer
from workbench.runs.schema import RunInfo, Settings
from workbench.tuning.effort import EFFORTS


def spec_for(file: Path, settings: Settings) -> EvalSpec:
    overrides, budget = (
        Overrides(**settings.model_dump(include=set(Overrides.model_fields))),
        EFFORTS[settings.effort].configs,
    )
    return EvalSpec.of(
        file, overrides, search_budget=budget, **settings.model_dump(include={"seed", "timeout_s", "language"})
    )


def first_kernel(
    executor: Executor, spec: EvalSpec, settings: Settings, announce: Progress, progress: Progress, *, needed: bool
) -> dict[str, str]:
    """Asks TorchInductor for a start.py, for a problem without one. If it has none, raises NoStart only if `needed`."""
    answer = JobResult(why_no_start="it writes only Triton")
    if languages()[settings.language].is_written_by_inductor:
        progress("asking TorchInductor for a kernel")
        answer = executor.start(StartJob(spec=spec), progress)()
    if answer.start:
        whose = (
            "starting kernel is TorchInductor's" if "@triton.jit" in answer.start else "start is PyTorch's own calls"
        )
        announce(f"The problem has no start.py, so the {whose}.")
        return {"start.py": answer.start}
    if needed:
        raise NoStart(
            f"TorchInductor has no kernel for the built-in agent to start from: {answer.why_no_start}. Give --start "
            "FILE, or a model with --agent."
        )
    announce(f"There is no starting kernel: the problem has none, and nor has TorchInductor ({answer.why_no_start}).")
    return {}


def create(
    out: Path,
    file: Path,
    spec: EvalSpec,
    kernels: dict[str, str],
    executor: Executor,
    settings: Settings,
    agent: Agent,
    progress: Progress,
) -> Path:
    worker, compiled = executor.info, None
    if worker.target.evidence == "estimated":
        progress("estimating torch.compile")
        compiled = executor.start(CompiledJob(spec=spec), progress)().torch_compile
    info = RunInfo(
        problem=locate.name_of(file),
        problem_sha256="",
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        evidence=worker.target.evidence,
        gpu=worker.target.gpu,
        gpu_state=worker.gpu_state,
        agent_description=agent.description,
        settings=publishable(settings),
        allow=list(spec.loaded.allow),
        versions=worker.versions,
        torch_compile=compiled,
        git_commit=_git_commit(),
    )
    files = {name: text for path, source in kernels.items() for name, text in bundle.files(path, source).items()}
    return writer.create(out, info, files | spec.files)


def publishable(settings: Settings) -> Settings:
    """Returns the settings without secrets: a URL can hold a password or a token, and a command a user's name."""
    settings = settings.model_copy(update={"agent": publishable_name(settings.agent)})
    if settings.base_url is None:
        return settings
    url = urlsplit(settings.base_url)
    return settings.model_copy(update={"base_url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"})


def _git_commit() -> str | None:
    try:
        return subprocess.run(
            ["git", "rev-parse", "--verify", "HEAD"], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
