"""Uses a language model as an agent: a conversation of a few turns, in which it calls tools or sends whole files.

Each step is decided from the recorded conversation alone, so a round that was killed goes on where it was.
"""

from workbench.agents import conversation
from workbench.agents.conversation import Answered, Edited, Message, Replied, Told
from workbench.agents.endpoint import Endpoint
from workbench.agents.profiles import ModelProfile
from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import flaw_of, parse_note, parse_reply, states_an_idea, with_notes
from workbench.agents.requester import Rejected, Requester
from workbench.agents.stream import Api, ModelRequest
from workbench.agents.workspace import Workspace
from workbench.errors import AgentError
from workbench.records import Flaw, Progress
from workbench.text import format_cost

MAX_REPAIRS = 2
_ONLY_THINKING = (
    "Thinking used up your reply's whole output limit, so none of it arrived. The limit has been raised where it can "
    "be. Think less, and make a smaller change."
)
_CUT_CALL = "Your reply was cut off at the output limit, so none of its tools ran. Make the change in smaller edits."


class ModelAgent:
    channel: Channel = "reply"

    def __init__(self, profile: ModelProfile, endpoint: Endpoint, api: Api, timeout_s: float) -> None:
        self._requester = Requester(profile, endpoint, api, timeout_s)
        # The description is published with the run, so it names no private host.
        server = "" if endpoint.hosted else " on a server of the user's choice"
        effort = f", reasoning effort {profile.reasoning_effort}" if profile.reasoning_effort else ""
        self.description = f"the language model {profile.provider}:{profile.model}{server}{effort}"
        self.priced = profile.prices is not None or not endpoint.hosted  # Another server may state each reply's cost.

    @property
    def has_tools(self) -> bool:
        return self._requester.has_tools

    def propose(self, request: Prompt, progress: Progress) -> Proposal | None:
        workspace = request.workspace or Workspace(request.kernel)
        while not _replies(workspace) or _respond(workspace):
            messages = [each for each in workspace.current if isinstance(each, Message) and _is_sent_back(each)]
            asked = ModelRequest(request.system, request.prompt, messages, workspace.turns > 1, None)
            try:
                if self._requester.ask(asked, workspace, progress) is None:
                    return _proposal(workspace) if workspace.kernel else None
            except AgentError as error:
                # A chain of tool calls is kept for --resume, unless it is what the server refuses.
                is_chain = any(each.calls for each in _replies(workspace))
                if not (_replies(workspace) if isinstance(error, Rejected) else workspace.kernel and not is_chain):
                    raise
                workspace.announce(f"warning: a round was cut short. {error}")
                break
        return _proposal(workspace)


def _replies(workspace: Workspace) -> list[Replied]:
    return [each for each in workspace.current if isinstance(each, Replied)]


def _is_sent_back(message: Message) -> bool:
    """An unfinished reply is left out, because an API refuses half a tool call or thinking block."""
    return not isinstance(message, Replied) or message.end == "complete"


def _respond(workspace: Workspace) -> bool:
    """Answers the latest reply, as far as that has not been done, and returns whether the model gets another turn."""
    replies = _replies(workspace)
    reply, left = replies[-1], workspace.turns - len(replies)
    since = workspace.current[workspace.current.index(reply) + 1 :]
    if reply.calls and reply.end == "complete":
        _run_tools(workspace, reply, [each for each in since if isinstance(each, Answered)], left)
        return left > 0 and workspace.submission is None
    if any(isinstance(each, Told) for each in since):
        return left > 0
    kernel = parse_reply(reply.text).kernel if reply.end == "complete" else None
    if kernel and not flaw_of(kernel):
        workspace.record(Edited(source=kernel))
    if left <= 0 or sum(isinstance(each, Told) for each in workspace.current) >= MAX_REPAIRS:
        return False
    if reply.end == "only_thinking":
        workspace.record(Told(text=_ONLY_THINKING))
    elif reply.end == "truncated" and reply.calls:
        workspace.record(Told(text=_CUT_CALL))
    elif not (kernel and not flaw_of(kernel) and workspace.tell_fault(kernel)):
        return False
    return True


def _run_tools(workspace: Workspace, reply: Replied, answers: list[Answered], left: int) -> None:
    for call in reply.calls[len(answers) :]:
        is_unsafe = call.name == "submit" and any(each.is_error for each in answers)
        refusal = "Nothing was submitted, because an earlier call in this reply failed." * is_unsafe
        is_last = len(answers) + 1 == len(reply.calls) and (call.name != "submit" or is_unsafe)
        answers.append(workspace.call(call, refusal=refusal, postscript=_budget(workspace, left) * is_last))


def _budget(workspace: Workspace, left: int) -> str:
    dollars = "" if (usd := workspace.dollars_left()) is None else f", and {format_cost(usd)} in the run"
    return "Your next reply is the round's last: submit in it." if left == 1 else f"({left} replies are left{dollars}.)"


def _proposal(workspace: Workspace) -> Proposal:
    replies, submission = _replies(workspace), workspace.submission
    texts, sent = [each.text for each in replies], any(isinstance(each, Edited) for each in workspace.current)
    kernel = workspace.kernel or (workspace.source if sent else None)  # A fenced file counts even if it is the parent.
    if submission:
        note = with_notes(submission.idea, submission.notes)
    else:
        fenced = [text for text in texts if parse_reply(text).kernel == kernel] or texts
        note = next((text for text in [*reversed(fenced), *reversed(texts)] if states_an_idea(text)), fenced[0])
    end = replies[-1].end
    flaw: Flaw | None = None if kernel else flaw_of(parse_reply(texts[-1]).kernel) if end == "complete" else end
    fields = {"reply": conversation.transcript(workspace.entries), "usage": conversation.usage_of(workspace.entries)}
    return parse_note(note, kernel).model_copy(update=fields | {"flaw": flaw})
