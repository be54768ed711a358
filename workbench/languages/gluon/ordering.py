"""Vector clocks: what is known to have happened before what, on every schedule that a GPU may choose.

An actor is anything whose actions finish in order: a partition's threads, its wgmmas, its TMA stores, its cp.async
copies, or the phases of one mbarrier, with which TMA loads finish. A clock says how far each is known to have come.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from workbench.languages.triton.ir import Op

ActorKind = Literal["threads", "fence", "wgmma", "TMA store", "TMA load", "cp.async"]


@dataclass(eq=False)
class Actor:
    kind: ActorKind
    name: str
    """The partition or the barrier that it belongs to."""
    time: int = 0
    """The number of its latest action."""
    fenced: "Actor | None" = None
    """For threads, the actor whose time says how many of their actions lie before a proxy fence."""


class Action(NamedTuple):
    actor: Actor
    time: int
    op: Op


class VectorClock(dict[Actor, int]):
    def knows(self, action: Action) -> bool:
        return self.get(action.actor, 0) >= action.time

    def knows_fenced(self, action: Action) -> bool:
        """Whether the asynchronous proxy, through which TMA and wgmma reach shared memory, sees the action."""
        return self.get(action.actor.fenced or action.actor, 0) >= action.time

    def learn(self, actor: Actor, time: int) -> None:
        if time > self.get(actor, 0):
            self[actor] = time

    def join(self, other: "VectorClock") -> None:
        for actor, time in other.items():
            if time > self.get(actor, 0):
                self[actor] = time

    def fence(self) -> None:
        self.update({actor.fenced: time for actor, time in self.items() if actor.fenced})
