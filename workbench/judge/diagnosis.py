"""Finds the likely cause of a failed case, by running it again with one thing changed at a time."""

from dataclasses import replace

from workbench.harness.child_process import Failed
from workbench.judge.case_runner import CaseResult, CaseRunner
from workbench.judge.cases import LONG, Case
from workbench.judge.values import KINDS
from workbench.records import Shape
from workbench.text import format_shape

MAX_PROBES = 12
"""The most sizes that are tried for each axis in the search for the smallest failing shape."""


def diagnose(runner: CaseRunner, failed: CaseResult) -> Failed:
    assert failed.failure is not None
    verdict, reason = failed.failure.verdict, f"At {failed.case}: {failed.failure.reason}"
    if verdict == "rejected":
        return Failed(verdict, failed.failure.reason)
    if verdict != "wrong" or not runner.oracle.cases.affordable(failed.case.shape, LONG):
        return Failed(verdict, reason)
    try:
        if _passes_afresh(runner, failed):
            return Failed(
                "rejected",
                "its result depends on earlier calls: it caches results, or changes its behaviour after some calls. "
                f"A new process gets this case right. {reason}",
            )
        notes = [*_causes(runner, failed), _smallest(runner, failed)]
    except Failed:  # Time ran out. The verdict stands without the notes.
        notes = []
    return Failed(verdict, "\n".join([reason, *filter(None, notes)]))


def _passes_afresh(runner: CaseRunner, failed: CaseResult, **changes: object) -> bool:
    answer = runner.oracle.answer(failed.case, keep=False)
    if isinstance(answer, str):
        return False
    with runner.processes.start(runner.kind) as child:
        return runner.attempt(child, failed.case, answer, failed.schedule.model_copy(update=changes)).failure is None


def _causes(runner: CaseRunner, failed: CaseResult) -> list[str]:
    called, found = failed.called, failed.comparison
    if found is None or found.malformed or "left unwritten" in found.mismatch:
        return []
    if called.undefined_lines and _passes_afresh(runner, failed, undefined_byte=0):
        lines = ", ".join(map(str, called.undefined_lines)) + called.undefined_in
        return [
            f"Cause: undefined values from line {lines} reach the result. They are the masked lanes of a load "
            "without `other=`, shared memory that nothing has written, or a shuffle from an absent lane."
        ]
    if _passes_afresh(runner, failed, empty_byte=0):
        return [
            "Cause: it reads, or adds to, memory from torch.empty that nothing has written. Write it first, "
            "or use torch.zeros."
        ]
    if runner.processes.autotuned.configs > 1 and _passes_afresh(runner, failed, rehearse=False):
        return [
            "Cause: @triton.autotune runs the kernel repeatedly on the same buffers. Give it reset_to_zero "
            "or restore_value."
        ]
    if runner.kind == "interpreter" and _passes_afresh(runner, failed, order="serial"):
        return [
            "Cause: a race. It is right only if programs run one at a time, in order. Use atomics or a second launch."
        ]
    unread = sorted(set(called.unread) - set(runner.oracle.mutates) - set(runner.processes.load.buffers))
    notes = [f"No kernel reads {runner.oracle.problem.name_of(position)}." for position in unread]
    if (buffers := runner.processes.load.buffers) and "NaN" in found.mismatch:
        name = runner.oracle.problem.name_of(buffers[0])
        notes.append(f"The judge fills {name} with NaN, as torch.empty may. Write all of it before adding to it.")
    if found.slight and called.coarse:
        notes.append(f"Likely cause: {'; '.join(called.coarse[:3])}.")
    if failed.case.values != "given" and _passes_afresh(runner, replace(failed, case=Case(failed.case.sizes))):
        notes.append(f"It is right at this shape on ordinary values. {KINDS[failed.case.values].suspect}".strip())
    return notes


def _smallest(runner: CaseRunner, failed: CaseResult) -> str:
    cases, smallest, limits = runner.oracle.cases, failed.case.shape, {}

    def fails(shape: Shape) -> bool:
        answer = runner.oracle.answer(failed.case.at(shape), keep=False)
        if isinstance(answer, str):
            return False
        with runner.processes.borrow(runner.kind) as child:
            failure = runner.attempt(child, failed.case.at(shape), answer, failed.schedule).failure
        return failure is not None and failure.verdict == "wrong"

    for axis in sorted(set(smallest) - set(runner.oracle.problem.fixed), key=lambda axis: (smallest[axis], axis)):
        passing = 0
        for _ in range(MAX_PROBES):
            # Powers of two are tried first, because tile sizes and size limits usually are powers of two.
            power = 1 << (smallest[axis] - 1).bit_length() >> 1
            size = (
                1
                if not passing
                else power
                if power > passing
                else passing + 1
                if passing == power
                else (passing + smallest[axis]) // 2
            )
            shape = cases.legal(smallest | {axis: size})
            if shape is None or not passing < shape[axis] < smallest[axis]:
                break
            if fails(shape):
                smallest = shape
            else:
                passing = shape[axis]
        if passing:
            limits[axis] = passing
    right = f"; right at {', '.join(f'{axis}={size}' for axis, size in limits.items())}" if limits else ""
    edge = any(size >= 8 and size.bit_count() == 1 and smallest[axis] == size + 1 for axis, size in limits.items())
    return f"Smallest failing shape found: {format_shape(smallest)}{right}." + edge * (
        " That is one past a power of two: look at masks, at what masked lanes hold, and at a second tile."
    )
