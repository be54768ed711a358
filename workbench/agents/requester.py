"""Gets one reply from a model. It retries, keeps to the limits, and records what each attempt costs as it happens."""

import json
import math
import time
from dataclasses import replace

from workbench.agents import conversation, retries, tools
from workbench.agents.conversation import End, Replied, Spent
from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import DEFAULT_OUTPUT_TOKENS, ModelProfile
from workbench.agents.stream import Api, Endless, ModelRequest, Stream
from workbench.agents.workspace import Workspace
from workbench.errors import AgentError
from workbench.records import Progress, Usage
from workbench.text import format_cost

MAX_UNREACHED = 6
"""The number of failed connections that end a run whose server has never answered. Its URL is probably wrong."""
MAX_TIMEOUTS = 2
MOST_OUTPUT_TOKENS = 128_000
_LONGER_CONTEXT = "Give it a longer context, as with OLLAMA_CONTEXT_LENGTH=32768"


class Rejected(AgentError):
    """The server refuses this conversation, or never finishes a reply to it. A new one may do better."""


class Requester:
    def __init__(self, profile: ModelProfile, endpoint: Endpoint, api: Api, timeout_s: float) -> None:
        self._profile, self._endpoint, self._api, self._timeout_s = profile, endpoint, api, timeout_s
        self.has_tools = profile.tools
        # Any other server knows its own context length, and may reject a token limit that exceeds it.
        needs_limit = endpoint.hosted or profile.provider == "anthropic"
        self._usual_room = self._room = profile.max_output_tokens or (DEFAULT_OUTPUT_TOKENS if needs_limit else None)
        self._may_grow, self._was_reached = True, False

    def ask(self, request: ModelRequest, workspace: Workspace, progress: Progress) -> Replied | None:
        """Records and returns a whole reply, or returns None if the run reaches a limit first. Raises AgentError."""
        waits, timeouts = retries.Retries(), 0
        while not workspace.is_over_a_limit():
            request = replace(
                request, offers_tools=request.offers_tools and self.has_tools, max_output_tokens=self._room
            )
            outcome, spent, is_late = self._attempt(request, workspace, progress)
            if isinstance(outcome, Replied):
                return outcome
            if self._adapts_to(outcome, request, workspace) or workspace.is_over_a_limit():
                continue
            timeouts += is_late
            wait_s = self._wait_s(outcome, waits, timeouts, workspace)
            asked = "" if outcome.wait_s is None else ", as the server asked"
            progress(f"{spent.failure}; attempt {waits.failures + 1} in {wait_s:.1f} s{asked}")
            retries.sleep(wait_s := min(wait_s, workspace.seconds_left()))
            workspace.record(spent.model_copy(update={"seconds": spent.seconds + wait_s}))
        return None

    def _attempt(
        self, request: ModelRequest, workspace: Workspace, progress: Progress
    ) -> tuple[Replied | ApiFailure, Spent, bool]:
        began, spent, model = time.monotonic(), workspace.new_attempt(), self._profile.model

        def so_far(usage: Usage | None, failure: str) -> Spent:
            fields = {"usage": self._priced(usage) if usage else Usage(cost_usd=0.0 if failure else None)}
            return spent.model_copy(update=fields | {"seconds": time.monotonic() - began, "failure": failure})

        progress(f"asking {model}")
        timeout_s = min(self._timeout_s, workspace.seconds_left())
        stream = Stream(model, progress, timeout_s, lambda usage: workspace.record(so_far(usage, "it was cut short")))
        failure = ApiFailure("the stream ended before the reply did")
        try:
            self._api.ask(request, stream)
        except ApiFailure as error:
            failure = error
        except Endless:
            stream.end = "too_long"
        self._was_reached |= bool(stream.end or stream.usage or stream.text or failure.status)
        # A connection that breaks after the reply's end is no reason to pay for another reply.
        if stream.end is None:
            failure = ApiFailure(f"no whole reply came in {timeout_s:g} s") if stream.is_late else failure
            workspace.record(spent := so_far(stream.usage, failure.describe(self._endpoint)))
            return failure, spent, stream.is_late
        if cut := self._cut_context(request, stream, workspace):
            workspace.record(so_far(stream.usage, cut))
            raise Rejected(f"{cut}. {_LONGER_CONTEXT}, then go on with --resume.")
        end = self._end(stream)
        reply = Replied(attempt=spent.attempt, text=stream.text, end=end, calls=stream.calls, native=stream.native)
        workspace.record(spent := so_far(stream.usage, ""), reply)
        return reply, spent, False

    def _priced(self, usage: Usage) -> Usage:
        prices = self._profile.prices
        return (
            usage.model_copy(update={"cost_usd": prices.cost_usd(usage)})
            if usage.cost_usd is None and prices
            else usage
        )

    def _end(self, stream: Stream) -> End:
        """Tells a reply that thinking has used up from one that was cut off, and gives the next one more room."""
        assert stream.end
        text = stream.text.strip()
        if (
            stream.end != "truncated"
            or stream.calls
            or (text and not (text.startswith("<think>") and "</think>" not in text))
        ):
            return stream.end
        if self._room and self._may_grow:
            self._room = max(self._room, min(2 * self._room, MOST_OUTPUT_TOKENS))
        return "only_thinking"

    def _cut_context(self, request: ModelRequest, stream: Stream, workspace: Workspace) -> str | None:
        """Notices a server that drops part of the prompt, as Ollama does. Code has 3 or 4 characters a token."""
        if self._endpoint.hosted or not (tokens := stream.usage and stream.usage.input_tokens):
            return None
        characters = len(request.system) + len(request.prompt) + sum(len(each.text) for each in request.messages)
        cut = f"The model server read only {tokens:,} tokens of a prompt of {characters:,} characters"
        characters += len(json.dumps(tools.schemas())) // 2 * request.offers_tools
        is_a_context_size = tokens > 2000 and abs(math.log2(tokens) - round(math.log2(tokens))) < 0.015
        if is_a_context_size and characters > 4.5 * tokens:
            return cut
        if characters > 6 * tokens:
            workspace.announce(f"warning: the model server seems to drop part of the prompt. {_LONGER_CONTEXT}.")
        return None

    def _adapts_to(self, failure: ApiFailure, request: ModelRequest, workspace: Workspace) -> bool:
        """Gives up an option that the server has refused, and says whether there was one."""
        has_called = any(isinstance(each, Replied) and each.calls for each in request.messages)
        if request.offers_tools and not has_called and failure.rejects_tools:
            self.has_tools = False
            workspace.announce("The model server takes no tools, so the model sends whole files, with two repairs.")
            return True
        if request.max_output_tokens != self._usual_room and failure.rejects_the_content:
            self._room, self._may_grow = self._usual_room, False
            return True
        return False

    def _wait_s(self, failure: ApiFailure, waits: retries.Retries, timeouts: int, workspace: Workspace) -> float:
        """Returns the seconds to wait before the next attempt. Raises AgentError if there should be no retry."""
        wait_s = waits.next_wait_s(failure.wait_s)
        if lasting := failure.lasting_cause(self._profile.model, self._endpoint):
            cause, step = lasting
        elif timeouts >= MAX_TIMEOUTS:
            cause, step = f"timed out {timeouts} times", "Raise --agent-timeout, or check it, then go on with --resume"
        elif wait_s is None and failure.wait_s:
            cause, step = f"asks for a wait of {failure.wait_s / 60:.0f} minutes", "Go on later with --resume"
        elif wait_s is None or (waits.failures >= MAX_UNREACHED and not self._was_reached):
            cause, step = f"failed {waits.failures} times in a row", "Check that it is up, then go on with --resume"
        else:
            return wait_s
        server = self._endpoint.host if self._endpoint.hosted else "The model server"
        message = f"{server} {cause} ({failure.describe(self._endpoint)}). {step}."
        spent = conversation.usage_of(workspace.entries)
        if tokens := spent.input_tokens + spent.output_tokens:
            message += f" The round has used {tokens:,} tokens (cost: {format_cost(spent.cost_usd)})."
        raise (Rejected if failure.rejects_the_content or timeouts >= MAX_TIMEOUTS else AgentError)(message)
