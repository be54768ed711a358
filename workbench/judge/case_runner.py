"""Puts cases to a candidate and compares what comes back with the oracle."""

import contextlib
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
    """None if the call itself failed."""


@dataclass
class CaseRunner:
    """One config of one candidate, on one kind of worker."""

    processes: CandidateProcesses
    oracle: Oracle
    kind: ChildKind
    config: Config

    def run(self, cases: list[Case], *, age: bool = False) -> list[CaseResult]:
        """In one process, up to the first failure. With `age`, the first cases are run again after many more calls."""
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
        """Past the timed sizes, a kernel that says that it cannot run is only limited. The sizes reached show it."""
        loud = outcome.failure is not None and outcome.failure.verdict in ("compile_error", "crash")
        return loud and outcome.case in self.oracle.cases.beyond + self.oracle.cases.far_beyond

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
    """Periods of 2, 3 and 4 cases, so that the combinations all come up."""
    return Schedule(
        order="reverse" if number % 3 == 1 else "forward",
        undefined_byte=POISON_BYTES[number % 2],
        empty_byte=POISON_BYTES[(number + 1) // 2 % 2],
    )
