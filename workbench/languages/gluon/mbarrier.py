"""An mbarrier, as the PTX ISA defines it, with the checks that make its behaviour the same on every schedule.

A phase ends when all its arrivals and all the bytes that they announced have come. A wait names only a phase's parity.
So two things must hold: whatever counts towards a phase is ordered after the end of the phase before, and a wait is
ordered before the end of the phase after the one that it waits for.
"""

from dataclasses import dataclass, field

from workbench.languages.faults import DeviceFault
from workbench.languages.gluon.ordering import Action, Actor, VectorClock
from workbench.languages.triton.ir import Op


@dataclass
class _Phase:
    clock: VectorClock = field(default_factory=VectorClock)
    parts: list[Action] = field(default_factory=list)
    """The arrivals and the copies that it consists of."""
    waits: list[Action] = field(default_factory=list)
    arrivals: int = 0
    expected_bytes: int = 0
    copied_bytes: int = 0
    expected_at: int = 0
    """The line of the latest `expect`."""

    def is_known_to(self, clock: VectorClock) -> bool:
        return all(map(clock.knows, self.parts))


class Mbarrier:
    def __init__(self, name: str, count: int, op: Op) -> None:
        self.name, self._count, self._line = name, count, op.line
        self.ended = 0
        """The number of phases that have ended."""
        self.loads = Actor("TMA load", name)
        self._open, self._last, self._earlier = _Phase(), _Phase(), _Phase()

    def arrive(self, action: Action, clock: VectorClock, count: int, expected_bytes: int = 0) -> None:
        phase = self._add(action, clock, "arrives on")
        if phase.arrivals + count > self._count:
            raise DeviceFault(
                f"makes {phase.arrivals + count} arrivals on one phase of {self.name}, which line {self._line} "
                f"initialises with a count of {self._count}. An `expect` arrives too."
            )
        phase.arrivals += count
        if expected_bytes:
            phase.expected_bytes, phase.expected_at = phase.expected_bytes + expected_bytes, action.op.line
        self._end_if_complete()

    def copy(self, op: Op, clock: VectorClock, size_bytes: int) -> None:
        """Counts a TMA load's bytes. They are known to have landed only by those who wait for this phase."""
        self._add(
            Action(self.loads, self.ended + 1, op), clock, "starts a copy that signals"
        ).copied_bytes += size_bytes
        self._end_if_complete()

    def target(self, clock: VectorClock, parity: int) -> int:
        """Returns how many phases must have ended for a wait to pass. A fresh barrier passes a wait for parity 1."""
        known = self.ended - (0 if self._last.is_known_to(clock) else 1 if self._earlier.is_known_to(clock) else 2)
        return known + ((known - 1) % 2 != parity)

    def pass_wait(self, action: Action, clock: VectorClock, parity: int, target: int) -> None:
        if self.ended > target:
            raise self._overtaken(action, parity, self._last)
        self._last.waits.append(action)
        clock.join(self._last.clock)

    def lacks(self) -> str:
        """Says what the open phase still needs."""
        phase = self._open
        if phase.arrivals < self._count:
            return f"has had {phase.arrivals} of the {self._count} arrivals that line {self._line} asks for"
        return f"has had {phase.copied_bytes} of the {phase.expected_bytes} bytes that line {phase.expected_at} expects"

    def _add(self, action: Action, clock: VectorClock, verb: str) -> _Phase:
        last = self._last
        if unknown := next((part for part in last.parts if not clock.knows(part)), None):
            if action.actor is self.loads and unknown.actor is self.loads and not self._open.parts:
                raise DeviceFault(
                    f"{verb} {self.name}, whose phase has already had all the {last.expected_bytes} bytes that line "
                    f"{last.expected_at} expects: a wrong byte count. The phase can end before this copy has landed. "
                    "Expect the bytes of every copy that signals the barrier."
                )
            raise DeviceFault(
                f"{verb} {self.name} while its previous phase may still wait for line {unknown.op.line}, so it may "
                f"count towards either phase: a race. Check the count of {self._count} at line {self._line}, and that "
                "a wait keeps this line from running a whole phase ahead."
            )
        self._open.parts.append(action)
        self._open.clock.join(clock)
        self._open.clock.learn(action.actor, action.time)
        return self._open

    def _end_if_complete(self) -> None:
        phase = self._open
        if phase.arrivals < self._count or phase.copied_bytes < phase.expected_bytes:
            return
        if phase.copied_bytes > phase.expected_bytes:
            copies = sorted({part.op.line for part in phase.parts if part.actor is self.loads})
            expects = f"line {phase.expected_at}" if phase.expected_at else "it"
            raise DeviceFault(
                f"{self.name} gets {phase.copied_bytes} bytes from the copies at line {' and '.join(map(str, copies))} "
                f"in a phase for which {expects} expects {phase.expected_bytes}: a wrong byte count. Expect the bytes "
                "of every copy that signals the barrier."
            )
        if late := next((wait for wait in self._last.waits if not phase.clock.knows(wait)), None):
            raise self._overtaken(late, (self.ended - 1) % 2, phase)
        self._open, self._last, self._earlier, self.ended = _Phase(), phase, self._last, self.ended + 1

    def _overtaken(self, wait: Action, parity: int, phase: _Phase) -> DeviceFault:
        fault = DeviceFault(
            f"waits for parity {parity} of {self.name}, but line {phase.parts[-1].op.line} can end a phase of parity "
            f"{1 - parity} before this wait begins. The wait then hangs, or else it passes on an earlier phase: a "
            "wrong phase. The parity flips each time that a barrier is used, and whoever signals a barrier must not "
            "get two phases ahead of those who wait, as it can if a wait of its own is missing."
        )
        fault.line = wait.op.line
        return fault
