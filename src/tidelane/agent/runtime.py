"""What an agent needs of anything that runs work, be it a process, a container or a pod."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from tidelane.model.protocol import Launch


class Ending(Struct, frozen=True):
    exit_code: int | None = None
    stopped: bool = False
    launched: bool = True
    fault: str = ""
    node_fault: str = ""


class Running(Protocol):
    """Work that was started. Its output goes to the file `log` in its folder."""

    host: str
    """Where its ports are reached from this node."""

    def pids(self) -> list[int]: ...

    def freeze(self) -> list[int]:
        """Send the stop and return at once, with the processes that have yet to show it."""

    def thaw(self) -> None: ...

    def stop(self) -> None:
        """SIGTERM now, and SIGKILL when its grace is over."""

    async def ending(self) -> Ending:
        """Returns when nothing of it is left."""


class Runtime(Protocol):
    def prepare(self, folder: Path, launch: Launch) -> None:
        """Called on a task's folder while it is still empty."""

    async def start(self, folder: Path, launch: Launch, env: Mapping[str, str]) -> Running | Ending:
        """`env` is the launch's own, with the node's additions."""

    async def adopt(self, folder: Path) -> Running | Ending | None:
        """What an earlier agent left in a folder; None if it never started."""
