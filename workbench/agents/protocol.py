"""The Agent protocol, with the Prompt that the tuning loop sends and the Proposal that it gets back."""

from typing import Any, Literal, Protocol

from pydantic import Field

from workbench.hardware.gpus import Gpu
from workbench.records import Finding, Flaw, Progress, Record, Usage

Channel = Literal["reply", "file", "submit"]
"""How an agent hands in a kernel: in a code block, by editing kernel.py, or with `workbench submit`."""


class Prompt(Record):
    system: str
    """The system prompt. It is the same in every round of a run, so that providers can cache it."""
    prompt: str
    findings: list[Finding] = []
    tried: list[str] = []
    """The `origin` of every earlier proposal."""
    kernel: str = ""
    """The source of the kernel that the agent should start from."""
    gpu: Gpu | None = Field(None, exclude=True, repr=False)
    workspace: Any = Field(None, exclude=True, repr=False)
    """The round's Workspace. It is None outside a run."""

    @property
    def whole(self) -> str:
        return f"{self.system}\n---\n\n{self.prompt}"


class Proposal(Record):
    reply: str
    kernel: str | None
    idea: str
    """A one-line summary of the change, for the table of rounds and for later prompts."""
    plan: str = ""
    notes: str = ""
    """What the agent has learnt, for its later rounds and runs."""
    flaw: Flaw | None = None
    origin: str | None = None
    """The file that the kernel was taken from, if the agent did not write it."""
    usage: Usage = Usage()


class Agent(Protocol):
    description: str
    """One line that tells a reader what kind of agent this is."""
    channel: Channel
    priced: bool
    """Whether the cost of a proposal can be known."""
    # An agent that can call the workspace's tools also has `has_tools`, so that its prompt explains them.

    def propose(self, request: Prompt, progress: Progress) -> Proposal | None:
        """Returns the next candidate, or None if there is none, or none yet. Raises AgentError if it cannot go on."""
