"""Runs a candidate on test cases, and compares its outputs with the oracle's."""

import contextlib
import re
from dataclasses import dataclass, field

from workbench.harness.candidate_processes import CandidateProcesses
from workbench.harness.child_process import Child, Failed
from workbench.harness.replies import Called
from workbench.harness.requests import Age, Call, ChildKind
from workbench.judge import mismatch
from workbench.judge.cases import Case
from workbench.judge.oracle import Oracle, OracleResult
from workbench.languages.schedule import POISON_BYTES, Schedule
from workbench.records import Config, Failure

AGEING_CALLS = 1100


@dataclass
class CaseResult:
    case: Case
    schedule: Schedule
    failure: Failure | None = None
    called: Called = field(default_factory=lambda: Called(outputs=0))
    comparison: mismatch.OutputCheck | None = None
    """The comparison with the oracle, or None if the call itself failed."""


@dataclass
class CaseRunner:
    """Runs cases with one config of one candidate, in one kind of child process."""

    processes: CandidateProcesses
    oracle: Oracle
    kind: ChildKind
    config: Config

    def run(self, cases: list[Case], *, age: bool = False) -> list[CaseResult]:
        """Runs the cases in one process until one fails. With `age`, the first two are rerun after many more calls."""
        outcomes: list[CaseResult] = []
        with self.processes.borrow(self.kind) as child:
            for number, case in enumerate(cases + (cases[:2] if age else [])):
                answer = self.oracle.answer(case)
                if isinstance(answer, str):
                    continue
                if number == len(cases):
                    self._age(child, answer)
                outcome = self.attempt(child, case, answer, _schedule(number))
                if not self._is_declined(outcome):
                    outcomes.append(outcome)
                if outcome.failure:
                    break
        return outcomes

    def _is_declined(self, outcome: CaseResult) -> bool:
        """Whether it failed to compile or crashed beyond the timed sizes. That only limits the sizes reached."""
        loud = outcome.failure is not None and outcome.failure.verdict in ("compile_error", "crash")
        loud = loud and not re.search("a deadlock|a wrong phase", str(outcome.failure))  # A hang tells nobody why.
        cases = self.oracle.cases
        is_larger = any(size > cases.timed_sizes[axis] for axis, size in outcome.case.sizes)
        return loud and (outcome.case in cases.beyond + cases.far_beyond or (is_larger and outcome.case == cases.wide))

    def attempt(self, child: Child, case: Case, answer: OracleResult, schedule: Schedule) -> CaseResult:
        request = Call(config=self.config, schedule=schedule, mutates=self.oracle.mutates)
        try:
            called, results = child.ask(request, answer.inputs, timeout_s=self._timeout_s(case))
        except Failed as failed:
            return CaseResult(case, schedule, failed.failure)
        with self.oracle.gpu_lock if answer.is_on_gpu else contextlib.nullcontext():
            found = mismatch.examine(
                results, called.outputs, answer, self.oracle.mutates, case.shape, schedule.empty_byte
            )
        return CaseResult(
            case, schedule, Failure(verdict="wrong", reason=found.mismatch) if found.mismatch else None, called, found
        )

    def _timeout_s(self, case: Case) -> float:
        return self.processes.timeout_s(self.kind) if case in self.oracle.cases.small else float("inf")

    def _age(self, child: Child, answer: OracleResult) -> None:
        try:
            child.ask(Age(config=self.config, calls=AGEING_CALLS), answer.inputs)
        except Failed as failed:
            raise failed.within(f"When called {AGEING_CALLS} times") from None


def _schedule(number: int) -> Schedule:
    """Returns a case's schedule. The fields cycle with periods of 3, 2 and 4, so that every combination comes up."""
    return Schedule(
        order="reverse" if number % 3 == 1 else "forward",
        undefined_byte=POISON_BYTES[number % 2],
        empty_byte=POISON_BYTES[(number + 1) // 2 % 2],
    )
