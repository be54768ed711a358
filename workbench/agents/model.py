"""Uses a language model as an agent: retries until a whole reply arrives, and adds up the tokens and the cost."""

import random
from time import sleep

from workbench.agents.endpoint import Endpoint
from workbench.agents.failure import ApiFailure
from workbench.agents.profiles import ModelProfile
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import flaw_of, parse_reply
from workbench.agents.stream import Api, Endless, Stream
from workbench.errors import AgentError
from workbench.records import Progress, Usage
from workbench.text import format_cost

MAX_ATTEMPTS = 6
FIRST_WAIT_S = 1.0
MAX_WAIT_S = 300.0


class ModelAgent:
    channel: Channel = "reply"

    def __init__(self, profile: ModelProfile, endpoint: Endpoint, api: Api) -> None:
        self._profile = profile
        self._endpoint = endpoint
        self._api = api
        # The description is published with the run, so it names no private host.
        server = "" if endpoint.hosted else " on a server of the user's choice"
        effort = f", reasoning effort {profile.reasoning_effort}" if profile.reasoning_effort else ""
        self.description = f"the language model {profile.provider}:{profile.model}{server}{effort}"
        self.priced = profile.prices is not None

    def propose(self, request: Prompt, progress: Progress) -> Proposal:
        attempts: list[Stream] = []
        while True:
            progress(f"asking {self._profile.model}")
            stream = Stream(self._profile.model, progress)
            attempts.append(stream)
            failure = ApiFailure("the stream ended before the reply did")
            try:
                self._api.ask(request, stream)
            except ApiFailure as error:
                failure = error
            except Endless:
                stream.end = "too_long"
            # A connection that breaks after the reply's end is no reason to pay for another reply.
            if stream.end:
                return self._proposal(attempts)
            wait_s = self._wait_s(failure, attempts)
            progress(
                f"{failure.describe(self._endpoint)}; attempt {len(attempts) + 1} of {MAX_ATTEMPTS} in {wait_s:.1f} s"
                + ("" if failure.wait_s is None else ", as the server asked")
            )
            sleep(wait_s)

    def _wait_s(self, failure: ApiFailure, attempts: list[Stream]) -> float:
        """Returns the seconds to wait before the next attempt. Raises AgentError if there should be no retry."""
        if lasting := failure.lasting_cause(self._profile.model, self._endpoint):
            cause, step = lasting
        elif len(attempts) >= MAX_ATTEMPTS:
            cause, step = f"failed {MAX_ATTEMPTS} times in a row", "Check that it is up, then go on with --resume"
        elif failure.wait_s is None:
            # The jitter keeps parallel runs that share an API key from retrying at the same moment.
            return FIRST_WAIT_S * 2 ** (len(attempts) - 1) * random.uniform(0.75, 1.0)
        elif failure.wait_s <= MAX_WAIT_S:
            return failure.wait_s
        else:
            cause, step = f"asks for a wait of {failure.wait_s / 60:.0f} minutes", "Go on later with --resume"

        server = self._endpoint.host if self._endpoint.hosted else "The model server"
        message = f"{server} {cause} ({failure.describe(self._endpoint)}). {step}."
        spent = self._usage(attempts)
        if tokens := spent.input_tokens + spent.output_tokens:
            message += f" The failed attempts used {tokens:,} tokens (cost: {format_cost(spent.cost_usd)})."
        raise AgentError(message)

    def _usage(self, attempts: list[Stream]) -> Usage:
        reported = [stream.usage for stream in attempts if stream.usage]
        tokens = Usage(
            input_tokens=sum(usage.input_tokens for usage in reported),
            cache_read_tokens=sum(usage.cache_read_tokens for usage in reported),
            cache_write_tokens=sum(usage.cache_write_tokens for usage in reported),
            output_tokens=sum(usage.output_tokens for usage in reported),
        )
        prices = self._profile.prices
        uncounted_reply = attempts[-1].end and attempts[-1].usage is None
        return tokens.model_copy(
            update={"cost_usd": prices.cost_usd(tokens) if prices and not uncounted_reply else None}
        )

    def _proposal(self, attempts: list[Stream]) -> Proposal:
        text, end = attempts[-1].text, attempts[-1].end
        reply = parse_reply(text)
        flaw = flaw_of(reply.kernel) if end in ("complete", None) else end
        return Proposal(
            reply=text,
            kernel=None if flaw else reply.kernel,
            idea=reply.idea,
            plan=reply.plan,
            flaw=flaw,
            usage=self._usage(attempts),
        )
