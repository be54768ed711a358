"""Turns a failed case into a reason that teaches, by trying it again with one thing changed at a time."""

from dataclasses import replace

from workbench.judge.cases import LONG, Case
from workbench.judge.numerics import Outcome, Trials
from workbench.judge.values import KINDS
from workbench.records import Shape
from workbench.text import format_shape
from workbench.workers.worker import Failed

MAX_PROBES = 12
"""For each axis, in the search for the smallest failing shape."""


def diagnose(trials: Trials, failed: Outcome) -> Failed:
    assert failed.failure is not None
    verdict, reason = failed.failure.verdict, f"At {failed.case}: {failed.failure.reason}"
    if verdict == "rejected":
        return Failed(verdict, failed.failure.reason)
    if verdict != "wrong" or not trials.oracle.cases.affordable(failed.case.shape, LONG):
        return Failed(verdict, reason)
    try:
        if _passes_afresh(trials, failed):
            return Failed(
                "rejected",
                "its result depends on earlier calls: it caches results, or changes its behaviour after some calls. "
                f"A new process gets this case right. {reason}",
            )
        notes = [*_causes(trials, failed), _smallest(trials, failed)]
    except Failed:  # Out of time. The verdict stands without the notes.
        notes = []
    return Failed(verdict, "\n".join([reason, *filter(None, notes)]))


def _passes_afresh(trials: Trials, failed: Outcome, **changes: object) -> bool:
    answer = trials.oracle.answer(failed.case, keep=False)
    if isinstance(answer, str):
        return False
    with trials.crew.start(trials.kind) as worker:
        return trials.attempt(worker, failed.case, answer, failed.schedule.model_copy(update=changes)).failure is None


def _causes(trials: Trials, failed: Outcome) -> list[str]:
    called, found = failed.called, failed.comparison
    if found is None or found.malformed or "left unwritten" in found.mismatch:
        return []
    if called.undefined_lines and _passes_afresh(trials, failed, undefined_byte=0):
        lines = ", ".join(map(str, called.undefined_lines))
        return [
            f"Cause: undefined values from line {lines} reach the result. They are the masked lanes of a load "
            "without `other=`, shared memory that nothing has written, or a shuffle from an absent lane."
        ]
    if _passes_afresh(trials, failed, empty_byte=0):
        return [
            "Cause: it reads, or adds to, memory from torch.empty that nothing has written. Write it first, "
            "or use torch.zeros."
        ]
    if trials.crew.loaded.autotune_configs > 1 and _passes_afresh(trials, failed, rehearse=False):
        return [
            "Cause: @triton.autotune runs the kernel repeatedly on the same buffers. Give it reset_to_zero "
            "or restore_value."
        ]
    if trials.kind == "interpreter" and _passes_afresh(trials, failed, order="serial"):
        return [
            "Cause: a race. It is right only if programs run one at a time, in order. Use atomics or a second launch."
        ]
    unread = sorted(set(called.unread) - set(trials.oracle.mutates))
    notes = [f"No kernel reads {trials.oracle.problem.name_of(position)}." for position in unread]
    if found.slight and called.coarse:
        notes.append(f"Likely cause: {'; '.join(called.coarse[:3])}.")
    if failed.case.values != "given" and _passes_afresh(trials, replace(failed, case=Case(failed.case.sizes))):
        notes.append(f"It is right at this shape on ordinary values. {KINDS[failed.case.values].suspect}".strip())
    return notes


def _smallest(trials: Trials, failed: Outcome) -> str:
    cases, smallest, limits = trials.oracle.cases, failed.case.shape, {}

    def fails(shape: Shape) -> bool:
        answer = trials.oracle.answer(failed.case.at(shape), keep=False)
        if isinstance(answer, str):
            return False
        with trials.crew.borrow(trials.kind) as worker:
            failure = trials.attempt(worker, failed.case.at(shape), answer, failed.schedule).failure
        return failure is not None and failure.verdict == "wrong"

    for axis in sorted(set(smallest) - set(trials.oracle.problem.fixed), key=lambda axis: (smallest[axis], axis)):
        passing = 0
        for _ in range(MAX_PROBES):
            # Powers of two come first, because tile sizes and caps are.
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
