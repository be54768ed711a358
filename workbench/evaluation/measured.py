"""Times a candidate and its baselines on the GPU in alternation, on the same inputs, and checks their outputs."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Literal

from workbench.errors import ProblemError
from workbench.evaluation import duty_cycle
from workbench.evaluation.counters import NcuProfile, ProfiledCall, Profiler
from workbench.evaluation.inspection_cache import InspectionCache
from workbench.hardware import health, nvml, roofline
from workbench.hardware.gpus import Gpu
from workbench.harness.child_process import Child, Failed, TimeLimit
from workbench.harness.fork_server import ForkServer
from workbench.harness.replies import Timed
from workbench.harness.requests import Become, MeasureCeiling, Stage, Time, TimeOwnShare
from workbench.judge import mismatch, statistics
from workbench.judge.cases import Case
from workbench.judge.oracle import Oracle, OracleResult
from workbench.languages.schedule import POISON_BYTES
from workbench.records import Config, Evidence, Progress, Shape, ShapeResult, Timing, Work
from workbench.text import format_shape, one_line

BLOCKS = 10
BLOCK_US = 20_000
WARM_UP_S = 0.5
MAX_WARM_UP_BLOCKS = 25
BASELINE_TIMEOUT_S = 600
OUT_OF_THE_RACE = 1.3
"""The slowdown against the fastest above which a config gets only three samples, and a baseline is timed once a run."""
IMPOSSIBLE = 0.5
"""The fraction of the roofline's time below which a time is rejected. The margin allows for overstated work."""


class MeasuredTimer:
    evidence: Evidence = "measured"

    def __init__(self, server: ForkServer, oracle: Oracle, gpu: Gpu, uuid: str) -> None:
        self._server, self._oracle, self._gpu = server, oracle, gpu
        self._problem, self._lock, self._card = oracle.problem, oracle.gpu_lock, nvml.Card(uuid)
        self._profiler = Profiler(gpu)
        self._ceilings: dict[tuple[str, float | None], float | None] = {}
        self._baseline_child: Child | None = None
        self._screened: dict[str, tuple[dict[str, Timing], dict[str, str]]] = {}
        self._random = random.SystemRandom()  # A candidate must not be able to foresee which call is checked.

    def close(self) -> None:
        if self._baseline_child:
            self._baseline_child.close()

    def get_ready(self, progress: Progress, known: Sequence[ShapeResult]) -> None:
        for shape in self._problem.shapes:
            if repr(shape) not in self._screened:
                self._answers(shape)
                earlier = next((each for each in known if each.shape == shape and each.baselines), None)
                if not (earlier and self._take_over(earlier)):
                    self._screen_all(shape, progress)

    def _take_over(self, earlier: ShapeResult) -> bool:
        """Reuses an earlier result's baseline ranking and ceiling. Returns False if its fastest baselines now fail."""
        try:
            with self._lock:
                for name in _in_the_race(earlier.baselines):
                    self._block(self._baselines(), earlier.shape, name, 2, checked=True)
        except Failed:
            return False
        work, place = self._oracle.cases.outline(earlier.shape).work, earlier.roofline
        self._ceilings[_ceiling_key(place.bound, work)] = place.measured_ceiling
        self._screened[repr(earlier.shape)] = earlier.baselines, earlier.skipped_baselines
        return True

    def _screen_all(self, shape: Shape, progress: Progress) -> None:
        times, skipped = {}, {}
        for name in ("eager", "torch.compile", *self._problem.baselines):
            progress(f"timing the baseline {name} at {format_shape(shape)}")
            try:
                with self._lock:
                    self._block(self._baselines(), shape, name, 2, checked=True)
                    times[name] = health.watched(self._card, functools.partial(self._screen, shape, name))[0]
            except Failed as failed:
                skipped[name] = one_line(failed.failure.reason)
        if not times:
            raise ProblemError(f"No baseline runs at {format_shape(shape)}. Eager PyTorch gave: {skipped['eager']}")
        self._screened[repr(shape)] = times, skipped

    def _screen(self, shape: Shape, name: str, read_health: Callable[[], None]) -> Timing:
        blocks = [self._block(self._baselines(), shape, name, 3) for _ in range(3)]
        read_health()
        return _timing(blocks)

    def trial(self, inspections: InspectionCache, shape: Shape, config: Config, to_beat_us: float) -> float:
        with self._lock, inspections.processes.borrow("gpu") as child:
            timeout_s = inspections.processes.timeout_s("gpu")
            rough_us = min(self._block(child, shape, config, 3, timeout_s=timeout_s).samples_us)
            if rough_us > OUT_OF_THE_RACE * to_beat_us:
                return rough_us
            return median(self._block(child, shape, config, _samples(rough_us), timeout_s=timeout_s).samples_us)

    def result(self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]) -> ShapeResult:
        screened, skipped = self._screened[repr(shape)]
        fastest_us = min(timing.time_us for timing in screened.values())
        names = _in_the_race(screened)
        inspected = inspections.inspect(shape, config)  # That also compiles it, before the lock is taken.
        with self._lock, inspections.processes.borrow("gpu") as child:
            count = _samples(max(fastest_us, self._block(child, shape, config, 2, checked=True).samples_us[-1]))

            def take_block(name: str | None, checked: bool, spin_us: float) -> Timed:
                if name is None:
                    return self._block(child, shape, config, count, checked=checked, spin_us=spin_us)
                return self._baseline_block(shape, name, count, spin_us)

            race = functools.partial(self._alternate, [None, *names], take_block)
            (blocks, doubts), state = health.watched(self._card, race)
            own_share = (
                child.ask(TimeOwnShare(config=config))[0].share if 0 < inspected.own_share < 1 else inspected.own_share
            )
        warnings += doubts
        ours = _timing(blocks.pop(None))
        theirs = {name: _timing(blocks[name]) for name in names}
        baseline = min(theirs, key=lambda name: theirs[name].time_us)
        work = self._oracle.cases.outline(shape).work
        place = roofline.place(self._gpu, work, ours.time_us)
        if (
            self._problem.cache == "cold"
            and ours.time_us < IMPOSSIBLE * place.floor_us
            and theirs[baseline].time_us > place.floor_us
        ):
            raise Failed(
                "rejected",
                f"At {format_shape(shape)} it was timed at {ours.time_us:.1f} us, and this GPU needs "
                f"{place.floor_us:.1f} us "
                "for the problem's work, so work escapes the clock. If less work is really needed, set "
                "`flops` and `bytes`.",
            )
        speedup, interval = statistics.speedup(theirs[baseline].samples_us, ours.samples_us)
        return ShapeResult(
            shape=shape,
            sizes=inspections.sizes(shape),
            config=config,
            evidence=self.evidence,
            **ours.model_dump(),
            baseline=baseline,
            speedup=speedup,
            speedup_interval=interval,
            roofline=place.model_copy(update={"measured_ceiling": self._ceiling(place.bound, work)}),
            estimate_us=inspected.estimate_us,
            launches=inspected.launches,
            moved_bytes=inspected.moved_bytes,
            own_share=own_share,
            baselines=screened | theirs,
            skipped_baselines=skipped,
            health=state,
        )

    def profile(
        self, inspections: InspectionCache, shape: Shape, config: Config, warnings: list[str]
    ) -> NcuProfile | None:
        listings = inspections.first_that_fits(shape, config, "sass").listings
        with self._lock:
            call = ProfiledCall(shape, config, self._answers(shape)[0].inputs, listings)
            return self._profiler.profile(inspections.processes, call, warnings)

    def _ceiling(self, bound: Literal["compute", "memory"], work: Work) -> float | None:
        if bound == "compute" and work.matrix_bits == 8:  # PyTorch has no plain product of 8-bit matrices.
            return None
        key = _ceiling_key(bound, work)
        if key not in self._ceilings:
            self._ceilings[key] = None
            with self._lock, contextlib.suppress(Failed):
                request = MeasureCeiling(bound=bound, work=work)
                self._ceilings[key] = self._baselines().ask(request, timeout_s=BASELINE_TIMEOUT_S)[0].rate
        return self._ceilings[key]

    def _alternate(
        self,
        names: list[str | None],
        take_block: Callable[[str | None, bool, float], Timed],
        read_health: Callable[[], None],
    ) -> tuple[dict[str | None, list[Timed]], list[str]]:
        """Warms up until every time has settled, then takes the blocks that count. Returns them, and warnings.

        The candidate's name is None. The warm-up also finds the spin times that give all the same duty cycle.
        """
        blocks: dict[str | None, list[Timed]] = {name: [] for name in names}
        spins_us = dict.fromkeys(names, 0.0)

        def take_turns(number: int, *, checked: bool) -> None:
            for name in names[:: -1 if number % 2 else 1]:  # The order alternates, so that none always runs first.
                blocks[name].append(take_block(name, checked, spins_us[name]))
            spins_us.update(duty_cycle.spins_us({name: blocks[name][-1] for name in names}))

        began = time.monotonic()
        for number in range(MAX_WARM_UP_BLOCKS):
            take_turns(number, checked=False)
            settled = all(statistics.has_settled([block.samples_us for block in each]) for each in blocks.values())
            if settled and time.monotonic() - began > WARM_UP_S:
                break
        unsettled = ["Timings had not settled after the warm-up. Another process may be using the GPU."] * (not settled)
        blocks = {name: [] for name in names}
        spot_check = self._random.randrange(BLOCKS)
        for number in range(BLOCKS):
            take_turns(number, checked=number in (spot_check, BLOCKS - 1))
            read_health()
        return blocks, unsettled + [doubt for name in names for doubt in _doubts(name or "the candidate", blocks[name])]

    def _answers(self, shape: Shape) -> list[OracleResult]:
        answers = [self._oracle.answer(Case(tuple(shape.items()), draw=draw)) for draw in (0, 1)]
        if dropped := next((answer for answer in answers if isinstance(answer, str)), None):
            raise ProblemError(f"The timed shape {format_shape(shape)} cannot be checked: {dropped}")
        return [answer for answer in answers if isinstance(answer, OracleResult)]

    def _baselines(self) -> Child:
        if self._problem.file is None:
            raise ProblemError(
                "Baselines are timed in a process of their own, which loads the problem from its file. Pass that path."
            )
        if not (self._baseline_child and self._baseline_child.alive):
            self._baseline_child = Child(self._server, TimeLimit(float("inf")))
            self._baseline_child.ask(Become(kind="baselines", gpu=self._gpu, problem_file=str(self._problem.file)))
        return self._baseline_child

    def _baseline_block(self, shape: Shape, name: str, count: int, spin_us: float) -> Timed:
        try:
            return self._block(self._baselines(), shape, name, count, spin_us=spin_us)
        except Failed as failed:
            raise Failed("error", f"The baseline {name} stopped working: {failed.failure.reason}") from None

    def _block(
        self,
        child: Child,
        shape: Shape,
        what: Config | str,
        count: int,
        *,
        checked: bool = False,
        spin_us: float = 0.0,
        timeout_s: float = BASELINE_TIMEOUT_S,
    ) -> Timed:
        answers, mutates = self._answers(shape), self._oracle.mutates
        if child.staged != shape:
            child.ask(Stage(), [*answers[0].inputs, *answers[1].inputs])
            child.staged = shape
        order = [self._random.randrange(2) for _ in range(count)]
        keep = self._random.randrange(1, count)
        order[keep] = 1 - order[keep - 1]  # A stale result from the previous call then fails the check.
        request = Time(what=what, order=order, keep=keep if checked else None, mutates=mutates, spin_us=spin_us)
        began = time.perf_counter()
        timed, results = child.ask(request, timeout_s=timeout_s)
        wall_us = 1e6 * (time.perf_counter() - began)
        if len(timed.samples_us) != count or not 0 <= min(timed.samples_us) <= sum(timed.samples_us) <= wall_us:
            raise Failed("rejected", "the times from its process do not agree with the judge's own clock")
        if checked:
            found = mismatch.examine(results, timed.outputs, answers[order[keep]], mutates, shape, POISON_BYTES[0])
            if found.mismatch:
                raise Failed("wrong", f"In a timed call at {format_shape(shape)}: {found.mismatch}")
        return timed


def _in_the_race(baselines: dict[str, Timing]) -> list[str]:
    fastest_us = min(timing.time_us for timing in baselines.values())
    return [name for name, timing in baselines.items() if timing.time_us < OUT_OF_THE_RACE * fastest_us]


def _ceiling_key(bound: str, work: Work) -> tuple[str, float | None]:
    return bound, work.matrix_bits if bound == "compute" else work.bytes


def _timing(blocks: list[Timed]) -> Timing:
    timing = statistics.timing([block.samples_us for block in blocks])
    return timing.model_copy(update={"duty_cycle": median(block.duty_cycle for block in blocks)})


def _doubts(name: str, blocks: list[Timed]) -> Iterator[str]:
    if any(block.includes_host for block in blocks):
        yield f"The GPU waited for the CPU while {name} was timed, so its time includes host work."
    elif any(block.synchronizes for block in blocks):
        yield f"In each call, {name} waits for the GPU. Its time leaves the wait out, but a model would stall there."


def _samples(time_us: float) -> int:
    return max(2, min(30, round(BLOCK_US / max(time_us, 1))))
