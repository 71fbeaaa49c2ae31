"""The folder that a task shares with its agent, and the processes that attach through it.

Each line on the socket is a JSON object with the sender's whole state, so a lost connection needs
no repair. `tidelane.torch._agent_client` is the other end.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tidelane.agent import injection
from tidelane.agent.offload import vmm
from tidelane.host.daemon import woken
from tidelane.model.protocol import Launch
from tidelane.model.states import Goal
from tidelane.model.units import SECOND

FOLDER, SOCKET, SAVED = "control", "socket", "saved"
_MAX_FIGURE = 1 << 53
_MAX_TEXT_LENGTH = 500


class Member(msgspec.Struct, frozen=True):
    """What one attached process says of itself."""

    reached: Goal = Goal.RUN
    local_peers: int = 1
    """How many processes of its job are on this node, itself included."""
    in_gang: bool = False
    state_mib: int = 0
    boundary_ns: int = 0
    copy_ns: int = 0
    pinned_mib: int = 0
    obstacle: str = ""
    """Why it could not offload, if asked."""
    fault: str = ""

    def __post_init__(self) -> None:
        figures = (self.state_mib, self.boundary_ns, self.copy_ns, self.pinned_mib)
        if not all(0 <= figure < _MAX_FIGURE for figure in figures):
            raise ValueError("a figure is out of range")
        if len(self.obstacle + self.fault) > 2 * _MAX_TEXT_LENGTH:
            raise ValueError("a text is too long")


class Order(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the agent says to every attached process."""

    goal: Goal
    pace: bool
    held_mib: tuple[int, ...] = ()
    """What the driver says that the task holds on each of its GPUs, while it shares any."""
    stopping: bool = False
    """SIGTERM is on its way, so no process should begin to move its state."""


class Control:
    def __init__(self, task_folder: Path, heard: Callable[[], None]) -> None:
        self._folder, self._heard = task_folder / FOLDER, heard
        self._server: asyncio.AbstractServer | None = None
        self._peers: dict[asyncio.StreamWriter, Member | None] = {}
        self._goal: Goal | None = None
        self._pace = self._stopping = self._yielding = False
        self._held_mib: tuple[int, ...] = ()
        self._news = asyncio.Event()

    def furnish(self, launch: Launch, emulated: bool) -> dict[str, str]:
        """Make the folder, and return the variables that lead a process to it."""
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o755)
        saved = self._folder / SAVED
        saved.touch()
        saved.chmod(0o666)
        os.utime(saved, ns=(0, 0))
        env = {"TIDELANE_CONTROL": str(self._folder), "TIDELANE_SAVED": str(saved)}
        if launch.devices:
            env["TIDELANE_GPU_MEMORY_MIB"] = str(launch.gpu_memory_mib)
        if emulated:
            env["TIDELANE_EMULATED"] = "1"
        env |= vmm.environment(launch)
        return env | injection.install(self._folder, launch)

    async def open(self) -> None:
        # A socket's path may have only 107 bytes, so name it through the folder's descriptor.
        folder, listener = os.open(self._folder, os.O_PATH), socket.socket(socket.AF_UNIX)
        try:
            (self._folder / SOCKET).unlink(missing_ok=True)
            listener.bind(f"/proc/self/fd/{folder}/{SOCKET}")
            (self._folder / SOCKET).chmod(0o666)
        except OSError:
            listener.close()
            raise
        finally:
            os.close(folder)
        self._server = await asyncio.start_server(self._attend, sock=listener)

    def close(self) -> None:
        if self._server:
            self._server.close()
        for writer in self._peers:
            writer.close()

    def saved_ns(self) -> int:
        try:
            return (self._folder / SAVED).lstat().st_mtime_ns
        except OSError:
            return 0

    @property
    def members(self) -> list[Member]:
        return [member for member in self._peers.values() if member]

    @property
    def answered(self) -> bool:
        """Whether every process that has connected has also spoken."""
        return all(self._peers.values())

    @property
    def complete(self) -> bool:
        members = self.members
        return bool(members) and len(members) >= max(member.local_peers for member in members)

    @property
    def in_gang(self) -> bool:
        return any(member.in_gang for member in self.members)

    @property
    def pauses_together(self) -> bool:
        """Whether it has several ranks, and they can agree on a point at which to pause."""
        return self.in_gang and self.complete and not any(m.obstacle for m in self.members)

    @property
    def boundary_s(self) -> float:
        """The longest wait for a point at which it can pause."""
        return max((member.boundary_ns for member in self.members), default=0) / SECOND

    @property
    def all_paused(self) -> bool:
        return all(member.reached is Goal.PAUSE for member in self.members)

    def order(self, goal: Goal) -> None:
        self._goal = goal
        self._tell_all()

    def pace(self, wanted: bool) -> None:
        if wanted != self._pace:
            self._pace = wanted
            self._tell_all()

    def yield_to_replica(self, wanted: bool) -> None:
        """Pause it at its next boundary, for as long as its order is only to run."""
        if wanted != self._yielding:
            self._yielding = wanted
            self._tell_all()

    def measured(self, held_mib: Sequence[int]) -> None:
        if tuple(held_mib) != self._held_mib:
            self._held_mib = tuple(held_mib)
            self._tell_all()

    def announce_stop(self) -> None:
        self._stopping = True
        self._tell_all()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await woken(self._news)

    def _tell_all(self) -> None:
        for writer in self._peers:
            self._tell(writer)

    def _tell(self, writer: asyncio.StreamWriter) -> None:
        if self._goal and not writer.is_closing():
            goal = Goal.PAUSE if self._yielding and self._goal is Goal.RUN else self._goal
            order = Order(goal, self._pace, self._held_mib, self._stopping)
            writer.write(msgspec.json.encode(order) + b"\n")

    async def _attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._peers[writer] = None
        self._tell(writer)
        try:
            with suppress(OSError, ValueError, msgspec.DecodeError):
                async for line in reader:
                    self._peers[writer] = msgspec.json.decode(line, type=Member)
                    self._changed()
        finally:
            del self._peers[writer]
            writer.close()
            self._changed()

    def _changed(self) -> None:
        self._news.set()
        self._heard()
