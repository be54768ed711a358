"""From a candidate's source to its evaluation: compile, check, search, check the winners, time, profile."""

from collections.abc import Sequence

from workbench.costmodel import findings
from workbench.errors import ProblemError
from workbench.evaluation import autotune, probe, sanitizer
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.evaluation.session import Session
from workbench.evaluation.verification import Verifier, distinct_kernels
from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Failed
from workbench.judge import statistics
from workbench.records import Config, Coverage, Evaluation, Progress, ShapeResult, quiet
from workbench.text import format_config, format_shape, publishable

TRIES_IF_KILLED = 2


def prepare(session: Session, progress: Progress, *, timed: bool = True) -> None:
    """The work that is done once for a problem. Raises ProblemError, or DeviceError."""
    session.lock.progress = progress
    with probe.doubting_the_device(session):
        session.prepare(progress)
        if timed:
            session.device.get_ready(progress)


def evaluate_source(
    session: Session,
    source: str,
    *,
    timed: bool = True,
    earlier: Sequence[Config] = (),
    search: bool = True,
    counters: bool = True,
    progress: Progress = quiet,
) -> Evaluation:
    """A failed candidate is a value with a verdict. Without `timed`, it stops after the first check.

    `earlier` has for each shape the config that won in an earlier round, which the search tries early. Without
    `search`, those configs are the ones that are judged and timed. Without `counters`, ncu is left for a later call
    of `with_counters`. Raises DeviceError.
    """
    blank = Evaluation(verdict="pass", reason="", evidence=session.target.evidence, gpu=session.target.gpu.name)
    try:
        prepare(session, progress, timed=timed)
    except ProblemError as error:
        return blank.model_copy(update={"verdict": "error", "reason": publishable(str(error))})

    for _ in range(TRIES_IF_KILLED):
        with probe.doubting_the_device(session), session.processes(source) as processes:
            outcome = _judge(session, processes, timed, earlier, search, progress)
        if not processes.time_limit.was_killed:
            break
    probe.check_disks()  # Also after a pass, whose search may have lost configs to it.
    if "verdict" in outcome:
        probe.check_device(session, str(outcome["reason"]))
    evaluation = blank.model_copy(update=outcome)
    return with_counters(session, source, evaluation, progress) if counters and evaluation.shapes else evaluation


def _judge(
    session: Session,
    processes: CandidateProcesses,
    timed: bool,
    earlier: Sequence[Config],
    search: bool,
    progress: Progress,
) -> dict:
    warnings = list(session.warnings)
    verifier = Verifier(
        InspectionCache(processes, session.cases), session.oracle, on_gpu=session.target.evidence == "measured"
    )
    try:
        progress("compiling and checking")
        verifier.verify({}, session.problem.shapes)
        verifier.verify_autotuned({})
        for config in processes.loaded.winners:
            verifier.verify(config, [])
        outcome = _time(session, verifier, earlier, search, progress, warnings) if timed else {}
        outcome = {"reason": _summary(verifier.coverage), "coverage": verifier.coverage} | outcome
    except Failed as failed:
        outcome = failed.failure.model_dump()
    return {"kernels": verifier.kernels, "warnings": list(dict.fromkeys(warnings))} | outcome


def with_counters(session: Session, source: str, timed: Evaluation, progress: Progress = quiet) -> Evaluation:
    """Adds ncu's counters and their findings to a timed evaluation, where they can be had."""
    progress("profiling")
    # ncu replays each kernel many times, so it gets one shape: the one with the most time to gain.
    weighted = zip(timed.shapes, session.problem.weights, strict=True)
    furthest = max(weighted, key=lambda pair: (1 - pair[0].roofline.share) * pair[1])[0]
    warnings = list(timed.warnings)
    with probe.doubting_the_device(session), session.processes(source) as processes:
        profile = session.device.profile(processes, furthest, warnings)
    if profile is None:
        return timed.model_copy(update={"warnings": warnings})
    counted = {finding.id for finding in profile.findings}
    ranked = profile.findings + [finding for finding in timed.findings if finding.id not in counted]
    attachments = timed.attachments | {"ncu.csv": profile.csv}
    return timed.model_copy(update={"findings": ranked, "counters": profile.counters, "attachments": attachments})


def sanitized(session: Session, source: str, evaluation: Evaluation, progress: Progress = quiet) -> Evaluation:
    """The last hurdle for a measured candidate that is about to become the best."""
    progress("running compute-sanitizer")
    configs = list({repr(result.config): result.config for result in evaluation.shapes}.values())
    with probe.doubting_the_device(session), session.processes(source) as processes:
        found = sanitizer.sanitize(processes, session.oracle, configs)
    attachments = evaluation.attachments | ({"sanitizer.txt": found.output + "\n"} if found.output else {})
    if found.bad_access:
        evaluation = _after_all(session, evaluation, Failed("wrong", found.bad_access))
    warnings = [*evaluation.warnings, *filter(None, [found.warning])]
    return evaluation.model_copy(update={"warnings": warnings, "attachments": attachments})


def retime(session: Session, source: str, configs: list[Config], earlier: Evaluation) -> Evaluation:
    """New samples, with a config for each shape. The best of many noisy rounds reads fast; this does not.

    Of the judge's checks, only those on the timed calls are made.
    """
    warnings = [each for each in earlier.warnings if each not in _disturbances(earlier.shapes)]
    session.device.get_ready(quiet)
    try:
        with probe.doubting_the_device(session), session.processes(source) as processes:
            inspections, pairs = (
                InspectionCache(processes, session.cases),
                zip(session.problem.shapes, configs, strict=True),
            )
            results = [session.device.result(inspections, shape, config, warnings) for shape, config in pairs]
    except Failed as failed:
        return _after_all(session, earlier, failed)
    warnings = list(dict.fromkeys(warnings + _disturbances(results)))
    return earlier.model_copy(update={"warnings": warnings} | totals(results, session.problem.weights))


def _after_all(session: Session, passed: Evaluation, failed: Failed) -> Evaluation:
    probe.check_disks()
    probe.check_device(session, failed.failure.reason)
    return Evaluation(**failed.failure.model_dump(), evidence=passed.evidence, gpu=passed.gpu, kernels=passed.kernels)


def _disturbances(results: list[ShapeResult]) -> list[str]:
    return [
        f"The GPU was disturbed in each attempt to time {format_shape(each.shape)}: "
        f"{', and '.join(each.disturbances)}. Time it again on a quiet GPU before you rely on it."
        for each in results
        if each.disturbances
    ]


def totals(results: list[ShapeResult], weights: Sequence[float]) -> dict:
    speedups = [result.speedup for result in results if result.speedup]
    return {
        "shapes": results,
        "time_us": statistics.overall([result.time_us for result in results], weights),
        "interval_us": statistics.overall_interval([result.interval_us for result in results], weights),
        "speedup": statistics.overall(speedups, weights) if speedups else None,
        "speedup_interval": statistics.overall_interval([result.speedup_interval for result in results], weights),
        "roofline_share": statistics.overall([result.roofline.share for result in results], weights),
        "disturbed": any(result.disturbances for result in results),
    }


def _time(
    session: Session,
    verifier: Verifier,
    earlier: Sequence[Config],
    search: bool,
    progress: Progress,
    warnings: list[str],
) -> dict:
    shapes, inspections = session.problem.shapes, verifier.inspections
    found = (
        autotune.search(session, inspections, earlier, progress, warnings)
        if search
        else [(each, []) for each in earlier]
    )
    chosen: list[Config] = [config for config, _ in found]
    for config in {repr(config): config for config in chosen}.values():
        progress(f"checking the winner {format_config(config)}")
        verifier.verify(config, [shape for shape, winner in zip(shapes, chosen, strict=True) if winner == config])
    results = []
    for shape, (config, trials) in zip(shapes, found, strict=True):
        progress(f"timing {format_shape(shape)}")
        results.append(
            session.device.result(inspections, shape, config, warnings).model_copy(update={"trials": trials})
        )
        warnings += [
            f"The baseline {name} was skipped at {format_shape(shape)}: {why}"
            for name, why in results[-1].skipped_baselines.items()
        ]
    warnings += _disturbances(results)
    return totals(results, session.problem.weights) | _machine_code(session, inspections, results)


def _machine_code(session: Session, inspections: InspectionCache, results: list[ShapeResult]) -> dict:
    weights = list(session.problem.weights)
    inspected = [inspections.inspect(each.shape, each.config, check_bounds=True) for each in results]
    ranked = findings.rank([each.findings for each in inspected], weights)
    listings = {
        f"// {kernel.name}: {kernel.registers} registers, {kernel.shared_bytes} bytes shared\n{listing}": None
        for each in inspected
        for kernel, listing in zip(each.kernels, each.listings, strict=True)
    }
    launches = list(zip(results, inspected, strict=True))
    return {
        "kernels": [
            kernel.model_copy(update={"config": next(won.config for won, each in launches if kernel in each.kernels)})
            for kernel in distinct_kernels(inspected)
        ],
        "findings": ranked,
        "attachments": {"machine_code.txt": "\n".join(listings)},
    }


def _summary(coverage: Coverage) -> str:
    reached = ", ".join(
        f"{axis} {size}" + (f" of the timed {timed}" if size < (timed := coverage.timed_sizes[axis]) else "")
        for axis, size in coverage.sizes_reached.items()
    )
    return (
        f"Right on {coverage.cases} cases, using at most {coverage.budget_used:.0%} of the error budget. "
        f"Sizes reached: {reached}."
    )
