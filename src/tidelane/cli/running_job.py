"""Opening WebSockets to a running job, through the server that leads."""

from dataclasses import dataclass
from typing import Any

import msgspec
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from tidelane.cli.commands.tokens import segment
from tidelane.cli.connecting import transport
from tidelane.client.transport import Transport
from tidelane.host.listening import trusting
from tidelane.model.errors import Forbidden, TidelaneError, Unavailable
from tidelane.model.identity import Role
from tidelane.model.shell import ToCaller
from tidelane.model.states import FINISHED
from tidelane.model.team_views import Caller
from tidelane.model.views import WorkloadView

LOST = "the connection to the job was lost."
_decoder = msgspec.msgpack.Decoder(ToCaller)


@dataclass(frozen=True)
class RunningJob:
    server: Transport
    view: WorkloadView
    rank: int | None

    @classmethod
    def named(cls, name: str, rank: int | None) -> "RunningJob":
        server = transport()
        return cls(server, server.call("GET", f"/workloads/{segment(name)}", WorkloadView), rank)

    def check_reachable(self) -> None:
        """For a command that connects only later. The server checks each connection itself."""
        me, job = self.server.call("GET", "/whoami", Caller), self.view
        if me.user != job.owner and me.role != Role.ADMIN:
            raise Forbidden(f"{job.name} belongs to {job.owner}. Ask them, or an admin.")
        if job.state in FINISHED:
            raise TidelaneError(f"{job.name} is {job.state}. It must be running.")

    def connect(self, route: str) -> ClientConnection:
        try:
            socket: ClientConnection = connect(**self.address(route))
        except (OSError, WebSocketException) as error:
            raise self.unreachable(error) from None
        return socket

    def address(self, route: str) -> dict[str, Any]:
        """The arguments for either of the library's `connect` functions."""
        url, access = self.server.leader_url, self.server.access
        query = "" if self.rank is None else f"?rank={self.rank}"
        return {
            "uri": f"ws{url.removeprefix('http')}/api/v1/workloads/{self.view.id}/{route}{query}",
            "additional_headers": {"Authorization": f"Bearer {access.token}"},
            "ssl": trusting(access.ca_file) if url.startswith("https") else None,
            "proxy": None,
            "ping_timeout": None,
            "close_timeout": 1,
        }

    def unreachable(self, error: Exception) -> Unavailable:
        return Unavailable(f"cannot open a WebSocket to {self.server.leader_url}: {error}.")


def frame_in(message: str | bytes) -> ToCaller:
    frame: ToCaller = _decoder.decode(message)  # type: ignore[arg-type]
    return frame
