"""Implements `workbench.tune`, which checks its input and the set-up before it makes a folder or pays an agent."""

import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import scratch
from workbench.agents.choose import make_agent
from workbench.agents.protocol import Agent
from workbench.cluster.executor import open_executor
from workbench.errors import DeviceError, UserError, describe_os_error
from workbench.evaluation.jobs import Executor, PrepareJob, WorkerInfo
from workbench.hardware.detect import Target
from workbench.harness.fork_server import ForkServer
from workbench.languages import registry
from workbench.problems import locate
from workbench.problems.locate import read_candidate
from workbench.problems.overrides import Overrides
from workbench.records import Progress, quiet
from workbench.runs import writer
from workbench.runs.environment import COST_MODEL
from workbench.runs.reader import RESULTS, Run, open_run
from workbench.runs.schema import Resumed, Settings
from workbench.tuning import create_run, lineages
from workbench.tuning.loop import Loop
from workbench.tuning.strategy import Strategy

if TYPE_CHECKING:
    from workbench.evaluation.inductor_start import Inductor
    from workbench.problems.problem import Problem

STRATEGY: Strategy = lineages


def tune(
    problem: "str | Path | Problem | Callable[..., Any] | None" = None,
    example_inputs: Any = None,
    *,
    start: str | Path | None = None,
    out: str | Path = RESULTS,
    resume: str | Path | None = None,
    ray: str | None = None,
    announce: Progress = quiet,
    progress: Progress = quiet,
    on_round: Callable[[Run], None] = lambda run: None,
    proposer: Agent | None = None,
    server: ForkServer | None = None,
    inductor: "Inductor | None" = None,
    stations: Executor | None = None,
    **settings: Any,
) -> Run:
    """Has an agent make a kernel faster, round by round, and returns the run.

    Args:
        problem: A Problem, the name of a shipped one, the path of one, or a function or module.
        example_inputs: The arguments of a function or module, which give the timed shape.
        start: The path of a kernel to begin from, in place of the problem's start.py.
        out: The folder that holds the runs.
        resume: A run to go on with: its folder, its name under `out`, or `latest`.
        ray: A Ray cluster's address, or `local`. It is not recorded, because a run's folder names no host.
        announce: Is called with each line of news.
        progress: Is called with the current step.
        on_round: Is called with the run after each round.
        proposer: An Agent to use in place of the one that the setting `agent` names.
        server: A fork server that several runs share. It stays open, and so do the next two.
        inductor: The process that writes TorchInductor's starts, shared likewise.
        stations: An Executor that does the evaluations, shared likewise.
        **settings: The fields of `Settings` and, with `example_inputs`, those that `write_problem` takes.

    Raises:
        UserError: The input or the set-up is bad. A run that had begun is kept.
    """
    if example_inputs is not None or not isinstance(problem, str | os.PathLike | None):
        from workbench.problems.from_python.writing import FIELDS, name_of, write_problem

        is_field = {"allow": example_inputs is not None and settings.get("allow") is not None}  # Else it is --allow.
        fields = {name: settings.pop(name) for name in FIELDS if is_field.get(name, name in settings)}
        with scratch.Folder() as temporary:
            file = write_problem(problem, example_inputs, Path(temporary, name_of(problem)), **fields)
            reports: dict[str, Any] = {"announce": announce, "progress": progress, "on_round": on_round}
            places: dict[str, Any] = {"ray": ray, "server": server, "inductor": inductor, "stations": stations}
            return tune(file, start=start, out=out, resume=resume, proposer=proposer, **places, **reports, **settings)
    given = given_settings(settings)
    if "language" in given or not resume:
        given = {"extended": "language" not in given} | given
    earlier = open_run(resume, out) if resume else None
    if earlier:
        _check_resumable(earlier, problem, start, given)
        file = (earlier.folder / "problem" / "problem.py").resolve()
        # The recorded base URL is dropped if the agent has changed, because it was given for the old one.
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
    chosen = Settings.given(given)
    first = Path(start) if start else registry.start_of(file, chosen.language)
    if first and "language" not in given:
        chosen = chosen.model_copy(update={"language": registry.language_of(first)})
    variants = [
        each for name in registry.family(chosen.language, chosen.extended) for each in registry.variants_of(file, name)
    ]
    kernels = {f"variants/{path.name}": read_candidate(path) for path in variants}
    kernels |= {"start.py": read_candidate(first)} if first else {}
    agent = proposer or agent_for(chosen, variants)

    gpu = chosen.gpu or (earlier.info.gpu.key if earlier and earlier.info.evidence == "estimated" else None)
    jobs = 1 if agent.channel == "submit" else chosen.jobs
    writer.check_writable(earlier.folder if earlier else Path(out))
    with ExitStack() as opened:
        executor = stations or opened.enter_context(open_executor(gpu, jobs, ray, announce, progress, server, inductor))
        _check_target(executor.info.target, chosen, earlier)
        announce(executor.info.target.announcement)
        for warning in executor.info.target.warnings:
            announce(f"warning: {warning}")
        announce(f"Agent: {agent.description}.")
        if earlier and _has_another_cost_model(earlier, executor.info):
            announce(
                "warning: the cost model has changed since this run began, so a gain over its rounds may be false."
            )
        spec = create_run.spec_for(file, chosen)
        known = earlier.last_passing if earlier and earlier.info.versions == executor.info.versions else None
        preparing = [executor.start(PrepareJob(spec=spec, known=known), progress) for _ in range(jobs)]
        preparing[0]()
        if not (earlier or first):
            needed = chosen.agent == "builtin" and not variants
            kernels |= create_run.first_kernel(executor, spec, chosen, announce, progress, needed=needed)
        folder = (
            earlier.folder
            if earlier
            else create_run.create(Path(out), file, spec, kernels, executor, chosen, agent, progress)
        )
        log = opened.enter_context(writer.Writer(folder))
        try:
            if earlier and (log.run.stopped or agent.channel != "submit" or chosen != log.run.settings):
                log.append(Resumed(settings=create_run.publishable(chosen), agent_description=agent.description))
            Loop(log, executor, spec, agent, STRATEGY, jobs, progress, on_round, announce).go()
        except (UserError, OSError) as error:
            cause = str(error) if isinstance(error, UserError) else f"{describe_os_error(error)}."
            kind = DeviceError if isinstance(error, DeviceError | OSError) else UserError
            raise kind(f"{cause} The run is kept: go on with --resume {shlex.quote(str(folder))}") from None
        return log.run


def given_settings(settings: dict[str, Any]) -> dict[str, Any]:
    overrides = Overrides.given(settings.get("shapes"), settings.get("dtype"), settings.get("allow"))
    settings = settings | {
        "shapes": overrides.shapes or None,
        "dtype": overrides.dtype,
        "allow": overrides.allow or None,
    }
    return {name: value for name, value in settings.items() if value is not None}


def agent_for(chosen: Settings, variants: list[Path]) -> Agent:
    timeout_s = chosen.agent_timeout_s or 4 * chosen.timeout_s
    agent = make_agent(chosen.agent, base_url=chosen.base_url, variants=variants, timeout_s=timeout_s)
    if chosen.max_cost_usd is not None and not agent.priced:
        raise UserError(
            f"--max-cost needs the prices of {chosen.agent}. Give them in a profile in agents/, or limit --rounds."
        )
    return agent


def _check_resumable(run: Run, problem: str | Path | None, start: str | Path | None, given: dict[str, Any]) -> None:
    if problem and str(problem) != run.info.problem and locate.name_of(locate.locate(problem)) != run.info.problem:
        raise UserError(
            f"{run.folder} is a run of {run.info.problem}, not of {problem}. Leave the problem out when resuming."
        )
    if start or given.get("seed", run.settings.seed) != run.settings.seed:
        raise UserError("A resumed run keeps its start and its seed. Leave out --start and --seed, or start a new run.")
    if any(given[name] != getattr(run.settings, name) for name in given.keys() & {"shapes", "dtype", "allow"}):
        raise UserError(
            "A resumed run keeps its shapes, dtype and rules. Leave out --shape, --dtype and --allow, or start anew."
        )
    if changed := writer.edited_problem(run):
        raise UserError(f"{changed} has been edited, so the run's rounds no longer compare. Undo that, or start anew.")


def _has_another_cost_model(run: Run, info: WorkerInfo) -> bool:
    return run.info.evidence == "estimated" and run.info.versions.get(COST_MODEL) != info.versions[COST_MODEL]


def _check_target(target: Target, chosen: Settings, earlier: Run | None) -> None:
    if earlier and (target.evidence, target.gpu.name) != (earlier.info.evidence, earlier.info.gpu.name):
        raise UserError(
            f"The run is {earlier.info.evidence} on the {earlier.info.gpu.name}, and here it would be "
            f"{target.evidence} on the {target.gpu.name}. The two cannot be compared: give the --ray that it had, if "
            f"any, or start a new run with --start {earlier.folder / 'best.py'}"
        )
    if target.gpu.vendor not in (language := registry.languages()[chosen.language]).vendors:
        raise UserError(
            f"{language.title} does not run on the {target.gpu.name}. Use --language triton, or another --gpu."
        )
