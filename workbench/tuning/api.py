"""`workbench.tune`: everything that can be wrong is found before a folder is made or an agent is paid."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import ValidationError

from workbench.errors import NoStart, UserError
from workbench.evaluation.session import Session
from workbench.problems import locate
from workbench.problems.overrides import Overrides
from workbench.proposers.choose import make_proposer, publishable_name
from workbench.proposers.protocol import Proposer
from workbench.records import Progress, quiet
from workbench.runs import environment, writer
from workbench.runs.reader import RESULTS, Run, open_run
from workbench.runs.schema import Resumed, RunInfo, Settings
from workbench.text import read_source
from workbench.tuning.effort import EFFORTS
from workbench.workers.forks import ForkServer

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor
    from workbench.problems.problem import Problem


def tune(
    problem: "str | Path | Problem | Callable[..., Any] | None" = None,
    example_inputs: Any = None,
    *,
    start: str | Path | None = None,
    out: str | Path = RESULTS,
    resume: str | Path | None = None,
    announce: Progress = quiet,
    progress: Progress = quiet,
    on_round: Callable[[Run], None] = lambda run: None,
    proposer: Proposer | None = None,
    server: ForkServer | None = None,
    inductor: "Inductor | None" = None,
    **settings: Any,
) -> Run:
    """Tunes a problem, a function or a module, or goes on with the run `resume`.

    `settings` are the fields of `Settings` and, with `example_inputs`, those that `write_problem` takes.
    Several runs may share a `server` and an `inductor`, which then stay open.
    A `proposer` takes the place of the one that `agent` names.
    """
    if example_inputs is not None or not isinstance(problem, str | os.PathLike | None):
        from workbench.problems.from_python.writing import FIELDS, name_of, write_problem

        fields = {name: settings.pop(name) for name in FIELDS if name in settings}
        with tempfile.TemporaryDirectory() as scratch:
            file = write_problem(problem, example_inputs, Path(scratch, name_of(problem)), **fields)
            reports: dict[str, Any] = {"announce": announce, "progress": progress, "on_round": on_round}
            return tune(
                file, start=start, out=out, resume=resume, proposer=proposer, server=server, **reports, **settings
            )
    given = given_settings(settings)
    earlier = open_run(resume, out) if resume else None
    if earlier:
        _check_resumable(earlier, problem, start, given)
        file = (earlier.folder / "problem" / "problem.py").resolve()
        # A server's address belongs to the agent that it was given for.
        given = (
            earlier.settings.model_dump(
                exclude={"base_url"} if given.get("agent", earlier.settings.agent) != earlier.settings.agent else None
            )
            | given
        )
    elif problem is None:
        raise UserError(
            "Name a problem, as in `workbench tune attention`, or a run to go on with, as in --resume latest."
        )
    else:
        file = locate.locate(problem)
    chosen = validated(given)
    first = Path(start) if start else locate.start_of(file, chosen.language)
    if first and "language" not in given:
        chosen = chosen.model_copy(update={"language": locate.language_of(first)})
    variants = locate.variants_of(file, chosen.language)
    kernels = {f"variants/{path.name}": read_source(path) for path in variants}
    kernels |= {"start.py": read_source(first)} if first else {}
    agent = proposer or agent_for(chosen, variants)

    gpu = chosen.gpu or (earlier.info.gpu.key if earlier and earlier.info.evidence == "estimated" else None)
    with Session(
        file,
        gpu=gpu,
        seed=chosen.seed,
        timeout_s=chosen.timeout_s,
        search_budget=EFFORTS[chosen.effort].configs,
        server=server,
        overrides=_overrides(chosen),
    ) as session:
        from workbench.tuning.loop import Loop  # See Session for why PyTorch is imported late.

        target = session.target
        if earlier and (target.evidence, target.gpu.name) != (earlier.info.evidence, earlier.info.gpu.name):
            raise UserError(
                f"The run is {earlier.info.evidence} on the {earlier.info.gpu.name}, and here it would be "
                f"{target.evidence} on "
                f"the {target.gpu.name}. The two cannot be compared: start a new run with --start "
                f"{earlier.folder / 'best.py'}"
            )
        if chosen.language == "cuda" and target.gpu.vendor != "nvidia":
            raise UserError(f"CUDA does not run on the {target.gpu.name}. Use --language triton, or another --gpu.")
        announce(target.announcement)
        announce(f"Agent: {agent.description}.")
        progress("testing the problem")
        session.prepare()
        if not (earlier or first):
            progress("asking TorchInductor for a kernel")
            kernels |= _first_kernel(
                session, chosen, inductor, needed=chosen.agent == "builtin" and not variants, announce=announce
            )
        session.device.get_ready(progress)
        folder = earlier.folder if earlier else _create(Path(out), file, kernels, session, chosen, agent)
        session.problem.file = (folder / "problem" / "problem.py").resolve()
        with writer.Writer(folder) as log:
            if earlier and (log.run.stopped or agent.channel != "submit" or chosen != log.run.settings):
                log.append(Resumed(settings=_publishable(chosen), agent_description=agent.description))
            Loop(log, session, agent, progress, on_round).go()
            return log.run


def given_settings(settings: dict[str, Any]) -> dict[str, Any]:
    overrides = Overrides.given(settings.get("shapes"), settings.get("dtype"))
    settings = settings | {"shapes": overrides.shapes or None, "dtype": overrides.dtype}
    return {name: value for name, value in settings.items() if value is not None}


def agent_for(chosen: Settings, variants: list[Path]) -> Proposer:
    timeout_s = chosen.agent_timeout_s or 4 * chosen.timeout_s
    agent = make_proposer(chosen.agent, base_url=chosen.base_url, variants=variants, timeout_s=timeout_s)
    if chosen.max_cost_usd is not None and not agent.priced:
        raise UserError(
            f"--max-cost needs the prices of {chosen.agent}. Give them in a profile in agents/, or limit --rounds."
        )
    return agent


def _first_kernel(
    session: Session, settings: Settings, shared: "Inductor | None", *, needed: bool, announce: Progress
) -> dict[str, str]:
    """For a problem that has no start. Unless one is `needed`, the agent can do without."""
    from workbench.evaluation.inductor_start import Inductor

    with closing(Inductor()) as own:
        is_triton = settings.language == "triton"
        source, why_not = (shared or own).start_for(session) if is_triton else (None, "it writes only Triton")
    if source:
        announce("The problem has no start.py, so the starting kernel is TorchInductor's.")
        return {"start.py": source}
    if needed:
        raise NoStart(
            f"TorchInductor has no kernel for the built-in agent to start from: {why_not}. Give --start FILE, or a "
            "model with --agent."
        )
    announce(f"There is no starting kernel: the problem has none, and nor has TorchInductor ({why_not}).")
    return {}


def validated(given: dict[str, Any]) -> Settings:
    if unknown := sorted(given.keys() - Settings.model_fields.keys()):
        raise UserError(f"Unknown setting {unknown[0]!r}. The settings are: {', '.join(Settings.model_fields)}.")
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"Bad value {first['input']!r} for {first['loc'][0]}: {first['msg']}.") from None


def _check_resumable(run: Run, problem: str | Path | None, start: str | Path | None, given: dict[str, Any]) -> None:
    if problem and str(problem) != run.info.problem and locate.name_of(locate.locate(problem)) != run.info.problem:
        raise UserError(
            f"{run.folder} is a run of {run.info.problem}, not of {problem}. Leave the problem out when resuming."
        )
    if start or given.get("seed", run.settings.seed) != run.settings.seed:
        raise UserError("A resumed run keeps its start and its seed. Leave out --start and --seed, or start a new run.")
    if any(given[name] != getattr(run.settings, name) for name in given.keys() & {"shapes", "dtype"}):
        raise UserError("A resumed run keeps its shapes and dtype. Leave out --shape and --dtype, or start a new run.")
    if writer.problem_is_edited(run):
        raise UserError(
            f"The problem in {run.folder} has been edited, so its rounds no longer compare. Undo that, or "
            "start a new run."
        )


def _overrides(settings: Settings) -> Overrides:
    return Overrides(shapes=settings.shapes, dtype=settings.dtype)


def _publishable(settings: Settings) -> Settings:
    """A URL can carry a password or a token, and a command a user's name."""
    settings = settings.model_copy(update={"agent": publishable_name(settings.agent)})
    if settings.base_url is None:
        return settings
    url = urlsplit(settings.base_url)
    return settings.model_copy(update={"base_url": f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"})


def _create(
    out: Path, file: Path, kernels: dict[str, str], session: Session, settings: Settings, agent: Proposer
) -> Path:
    from workbench.hardware.detect import device_state
    from workbench.problems.load import helpers_of

    target = session.target
    info = RunInfo(
        problem=locate.name_of(file),
        problem_sha256="",
        started=datetime.now(UTC).isoformat(timespec="milliseconds"),
        evidence=target.evidence,
        gpu=target.gpu,
        gpu_state=device_state() if target.evidence == "measured" else {},
        agent_description=agent.description,
        settings=_publishable(settings),
        versions=environment.versions(),
        git_commit=_git_commit(),
    )
    helpers = {path.relative_to(file.parent).as_posix(): read_source(path) for path in helpers_of(file)}
    problem, source = session.problem, read_source(file)
    if problem.task and not source.count(note := problem.task.note):
        source += note
    return writer.create(out, info, helpers | kernels | {"problem.py": source + _overrides(settings).record(problem)})


def _git_commit() -> str | None:
    try:
        return subprocess.run(
            ["git", "rev-parse", "--verify", "HEAD"], capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
