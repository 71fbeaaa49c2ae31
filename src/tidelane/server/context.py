"""The parts of a running server, as routes reach them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from fastapi import Depends
from fastapi.requests import HTTPConnection

from tidelane.core.queries import ClusterState
from tidelane.server.cluster import Cluster
from tidelane.server.ha.leader import Leader
from tidelane.server.links.agents import Agents
from tidelane.server.links.gateways import Gateways
from tidelane.server.links.logs import Logs
from tidelane.store.archive import Archive
from tidelane.store.journal import Journal
from tidelane.store.tokens import Tokens

T = TypeVar("T")


class Context:
    """Made anew each time that this server becomes the leader. A standby has none."""

    def __init__(self, leader: Leader, home: Path, url: str) -> None:
        self.leader, self.home, self.url = leader, home, url
        self.database = database = leader.term.database
        """It refuses every write once another server has taken over."""
        self.cluster = Cluster(Journal(database))
        self.archive = Archive(database)
        self.tokens = Tokens(database)
        self.logs = Logs(self.cluster, Path(os.environ.get("TIDELANE_LOGS") or home / "logs"))
        self.agents = Agents(self.cluster, self.logs)
        self.gateways = Gateways(self.cluster, self.tokens)
        self.cluster.on_reload.append(self.gateways.refresh)
        self._parts: dict[Callable[[Context], Any], Any] = {}

    @property
    def state(self) -> ClusterState:
        return self.cluster.state

    def part(self, make: Callable[["Context"], T]) -> T:
        """The one instance of a part that only some routes need, made on first use."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return cast(T, self._parts[make])


async def _context(connection: HTTPConnection) -> Context:
    return cast(Context, connection.app.state.context)


Server = Annotated[Context, Depends(_context)]
