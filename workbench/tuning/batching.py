"""Asks an agent for several kernels at once."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import NamedTuple

from workbench.agents.protocol import Agent, Prompt, Proposal
from workbench.records import Progress, labelled

HEAD_START_S = 2.0
"""Seconds between two requests of one batch. A provider caches the prompt meanwhile, and a quick idea is passed on."""


class AgentReply(NamedTuple):
    request: Prompt
    proposal: Proposal
    seconds: float


def ask(agent: Agent, count: int, request_for: Callable[[int], Prompt], progress: Progress) -> Iterator[AgentReply]:
    """Yields replies as they arrive. An AgentError is raised only after the other replies, which are paid for."""
    if count == 1:
        yield from filter(None, [_ask_once(agent, request_for(0), progress)])
        return
    abandoned = threading.Event()
    asked: list[futures.Future[AgentReply | None]] = []
    given: set[futures.Future] = set()

    def arrived(done: Iterable[futures.Future[AgentReply | None]]) -> Iterator[AgentReply]:
        for future in done:
            if future not in given and not future.exception() and (reply := future.result()):
                given.add(future)
                yield reply

    try:
        for place in range(count):
            asked.append(_in_a_thread(agent, request_for(place), labelled(f"request {place + 1}", progress), abandoned))
            with contextlib.suppress(TimeoutError):
                for future in futures.as_completed(asked, HEAD_START_S):
                    yield from arrived([future])
                    if future is asked[-1]:
                        break
            if any(each.done() and (each.exception() or not each.result()) for each in asked):
                break
        yield from arrived(futures.as_completed(asked))
    finally:
        abandoned.set()
        futures.wait(asked, HEAD_START_S)  # This gives a command agent time to be stopped.
    for future in asked:
        future.result()


def _ask_once(agent: Agent, request: Prompt, progress: Progress) -> AgentReply | None:
    began = time.monotonic()
    proposal = agent.propose(request, progress)
    return AgentReply(request, proposal, round(time.monotonic() - began, 1)) if proposal else None


def _in_a_thread(
    agent: Agent, request: Prompt, progress: Progress, abandoned: threading.Event
) -> futures.Future[AgentReply | None]:
    """Asks in a daemon thread. A ThreadPoolExecutor's would delay the exit after Ctrl-C until the reply came."""
    future: futures.Future[AgentReply | None] = futures.Future()

    def report(message: str) -> None:
        if abandoned.is_set():
            raise KeyboardInterrupt
        progress(message)

    def work() -> None:
        try:
            reply = _ask_once(agent, request, report)
            progress("")
            future.set_result(reply)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
