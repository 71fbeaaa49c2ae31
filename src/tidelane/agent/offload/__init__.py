"""The ways to move a task's GPU state to host memory and back."""

from typing import NamedTuple, Protocol


class Failed(Exception):
    """A rung could not be taken. The text says why, and the core falls to the next."""


class Outlook(NamedTuple):
    """What the core needs to choose a rung. The fields are those of `Status`."""

    can_offload: bool = False
    state_mib: int = 0
    boundary_ns: int = 0
    copy_ns: int = 0
    pinned_mib: int = 0
    obstacle: str = ""
    """Why it cannot offload, for its owner to read."""


class Mover(Protocol):
    """Each move may be repeated, since a restarted agent cannot know how far the last one got."""

    def outlook(self) -> Outlook: ...

    async def prepare(self) -> None:
        """Learn whether it can offload. Called once it runs or, for a replica, is ready."""

    async def out(self) -> None: ...

    async def back(self) -> None: ...
