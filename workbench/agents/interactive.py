"""The agent behind `workbench submit`: a person or a coding agent that hands in one kernel at a time."""

from workbench.agents.protocol import Channel, Prompt, Proposal
from workbench.agents.reply import parse_note
from workbench.records import Progress
from workbench.text import publishable

NAME = "outside"


def is_named(agent: str) -> bool:
    return agent.partition(":")[0] == NAME


class InteractiveAgent:
    channel: Channel = "submit"
    priced = False

    def __init__(self, agent: str, kernel: str | None = None, note: str = "", *, closes: bool = False) -> None:
        """`agent` is the agent's name in the run's settings: `outside`, or `outside:WHO`."""
        self.closes = closes
        self.description = f"{agent.partition(':')[2] or 'a person or a coding agent'}, through `workbench submit`"
        self.waiting = None if kernel is None else parse_note(publishable(note), kernel)

    def propose(self, request: Prompt, progress: Progress) -> Proposal | None:
        proposal, self.waiting = self.waiting, None
        return proposal
