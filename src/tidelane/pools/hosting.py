"""What passes between the server and a provider that does not only lend nodes but runs the work."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from tidelane.core.queries import ClusterState
from tidelane.model.changes import Decision
from tidelane.model.events import Event
from tidelane.model.hardware import Hardware
from tidelane.model.identity import Identity
from tidelane.model.protocol import Intercepted, Launch, Peers
from tidelane.model.records import Allocation


class Caller(NamedTuple):
    """The user's end of `exec` or `port-forward`. It carries the frames of `model/shell.py`."""

    receive: Callable[[], Awaitable[bytes]]
    """Empty when the user has gone."""
    send: Callable[[bytes], Awaitable[None]]


class HostingProvider(Protocol):
    """The provider's side."""

    def committed(self, decision: Decision) -> None: ...

    def left_of(self, node: str) -> Hardware | None:
        """What the provider leaves of a node, if it knows."""

    def intercepted(self, node: str, message: Intercepted) -> Peers:
        """Take in the requests that came to users' pods on a node."""

    async def vouch(self, credential: str) -> Identity:
        """The agent or gateway to which the provider issued it. Raises `Unauthenticated`."""

    async def attach(self, allocation: Allocation, port: int | None, caller: Caller) -> None:
        """Join the caller to a port of the work or, without one, to a command in it."""


class SchedulerHandle(Protocol):
    """The server's side."""

    hosts: dict[str, HostingProvider]
    """By pool. A provider enters itself, and leaves when it closes."""

    @property
    def state(self) -> ClusterState:
        """Only to be read."""

    def post(self, event: Event) -> None: ...

    def launch(self, allocation: Allocation) -> Launch: ...

    async def submit(
        self,
        caller: Identity,
        spec: dict[str, Any],
        key: str,
        pod: dict[str, Any] | None,
        number: int,
    ) -> str:
        """The id of the workload; the same for the same key. Raises `Refused` or `Forbidden`.

        `number` is that of an ended workload whose place in the queue it takes, or 0.
        """
